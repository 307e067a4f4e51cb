"""Text with {placeholders}. Unlike str.format, it reads no attribute and takes any name."""

from string import Formatter

_ESCAPING = "Write a literal brace twice: {{ or }}"


def placeholders(template: str) -> list[str]:
    try:
        fields = [field[1:] for field in Formatter().parse(template) if field[1] is not None]
    except ValueError:
        raise ValueError(f"a brace has no partner. {_ESCAPING}") from None
    if any(not name or spec or conversion for name, spec, conversion in fields):
        raise ValueError(f"braces must hold a name and nothing else. {_ESCAPING}")
    return [name for name, _, _ in fields if name]


def pieces(template: str) -> list[tuple[str, str | None]]:
    """Each literal text, and the placeholder that follows it."""
    return [(text, name) for text, name, _, _ in Formatter().parse(template)]
