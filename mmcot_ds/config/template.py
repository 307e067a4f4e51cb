"""Parses text with {placeholders}, such as `teacher.template`.

Unlike in `str.format`, a placeholder may have any name, and a dot in the name does not read an attribute.
"""

from string import Formatter

_ESCAPING_HINT = "Write a literal brace twice: {{ or }}"


def placeholders(template: str) -> list[str]:
    """Returns the names of the placeholders, in order. Raises ValueError if the template is malformed."""
    try:
        parsed = list(Formatter().parse(template))
    except ValueError:
        raise ValueError(f"a brace has no partner. {_ESCAPING_HINT}") from None
    names = []
    for _, name, format_spec, conversion in parsed:
        if name is None:  # literal text that no placeholder follows
            continue
        if not name or format_spec or conversion:
            raise ValueError(f"braces must hold a name and nothing else. {_ESCAPING_HINT}")
        names.append(name)
    return names


def pieces(template: str) -> list[tuple[str, str | None]]:
    """Returns each run of literal text, paired with the name of the placeholder that follows it, if any."""
    return [(text, name) for text, name, _, _ in Formatter().parse(template)]
