"""Turns a trajectory into the text that rewards are shown."""

from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.data.schemas import IMAGE_MARK
from mmcot_ds.models.info import ModelInfo


def completion_text(trajectory: Trajectory, model: ModelInfo, keep_special_tokens: bool) -> str:
    """Returns the text of the response, with a mark in the place of each generated image.

    Even with `keep_special_tokens`, the text has no stop token, and no token that opens an image.
    """
    parts = []
    for number, block in enumerate(trajectory.blocks, 1):
        if block.modality != "text":
            parts.append(IMAGE_MARK)
            continue
        ids = block.token_ids.tolist()
        is_truncated = number == len(trajectory.blocks) and not trajectory.valid
        if keep_special_tokens and not is_truncated:
            # The last token stops the response or opens an image. BAGEL samples that decision after a stop token.
            ids = ids[:-1]
            if ids and ids[-1] in model.medium.format.stop_tokens:
                ids = ids[:-1]
        parts.append(model.tokenizer.decode(ids, skip_special_tokens=not keep_special_tokens))
    return "".join(parts)


def with_opened_thinking(text: str, trajectory: Trajectory, model: ModelInfo) -> str:
    """Returns the text with "<think>" before it, if it was cut off in thinking that its prompt had opened.

    Such a text has no tag at all, so a guess in it would be taken for an answer.
    """
    if trajectory.valid or "</think>" in text:
        return text
    prompt_end = model.tokenizer.decode(trajectory.prompt_ids[-16:].tolist())
    return f"<think>{text}" if prompt_end.rstrip().endswith("<think>") else text
