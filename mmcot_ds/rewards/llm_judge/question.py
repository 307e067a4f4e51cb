"""Writes the message that shows one sample to the LLM judge."""

from typing import Any

from PIL import Image

from mmcot_ds.core.images import data_url
from mmcot_ds.data.schemas import IMAGE_MARK
from mmcot_ds.rewards.builtin import text_of

# The content of a chat message is either text or a list of typed parts.
Content = str | list[dict[str, Any]]


def question(
    prompt: Any,
    completion: Any,
    prompt_images: list[Image.Image],
    completion_images: list[Image.Image],
    answer: Any,
    send_images: bool,
) -> Content:
    """Returns the user message for one sample: the task, any reference answer, and the response."""
    parts = [_text_part(f"[Task]\n{_prompt_as_text(prompt)}")]
    if send_images:
        parts += map(_image_part, prompt_images)
    reference = "" if answer is None else f"\n\n[Reference answer]\n{answer}"
    parts.append(_text_part(f"{reference}\n\n[Response]\n"))

    # Each generated image goes where the completion's text has its mark.
    for index, text in enumerate(text_of(completion).split(IMAGE_MARK, len(completion_images))):
        parts.append(_text_part(text))
        if index < len(completion_images):
            parts.append(_image_part(completion_images[index]) if send_images else _text_part(IMAGE_MARK))

    # Servers for text-only models require the content to be one string.
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return [part for part in parts if part.get("text") != ""]


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _image_part(image: Image.Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(image)}}


def _prompt_as_text(prompt: Any) -> str:
    """Returns a text prompt unchanged, and a list of messages as lines of the form "role: content"."""
    if isinstance(prompt, str):
        return prompt
    lines = []
    for message in prompt:
        content = message.get("content") or ""  # A turn that only calls tools has no content.
        if not isinstance(content, str):
            content = "".join(part.get("text") or IMAGE_MARK for part in content)
        lines.append(f"{message['role']}: {content}")
    return "\n".join(lines)
