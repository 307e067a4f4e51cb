"""An automaton on a 4 x 4 torus. The model sees a frame, draws the next four, and names the last one's top row.

The demonstrations are flawed on purpose, to leave GRPO and OPD something to mend: in most of those without a hint, the
frames are blank. Those with a hint, which is the last frame, are always right, and so a hint makes a better teacher.
"""

import json
import random
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from mmcot_ds.core.images import data_url

SIDE, FRAMES = 4, 4
ALPHABET = "01?!"
TEMPLATE = "{privileged_context}{prompt}"
DEMONSTRATIONS, PROBLEMS, HELD_OUT = 6000, 1000, 500
HINTED, BLANK = 1 / 3, 0.6

Frame = tuple[int, ...]  # cells in reading order


def advance(frame: Frame) -> Frame:
    """Each cell becomes left XOR (itself OR up)."""

    def at(row: int, column: int) -> int:
        return frame[row % SIDE * SIDE + column % SIDE]

    return tuple(at(r, c - 1) ^ (at(r, c) | at(r - 1, c)) for r in range(SIDE) for c in range(SIDE))


def future(frame: Frame) -> list[Frame]:
    frames = [frame]
    for _ in range(FRAMES):
        frames.append(advance(frames[-1]))
    return frames[1:]


@cache
def _image(frame: Frame) -> dict[str, str]:
    image = Image.frombytes("L", (SIDE, SIDE), bytes(255 * cell for cell in frame))
    return {"type": "image", "image": data_url(image)}


def _top_row(frame: Frame) -> str:
    return "".join(map(str, frame[:SIDE]))


def _problem(start: Frame) -> dict[str, Any]:
    last = future(start)[-1]
    hint = [_image(last), {"type": "text", "text": "!"}]
    return {"prompt": "?", "image": _image(start)["image"], "answer": _top_row(last), "privileged_context": hint}


def _demonstration(start: Frame, rng: random.Random) -> dict[str, Any]:
    frames, prompt, images = future(start), "<image>?", [start]
    if rng.random() < HINTED:
        prompt, images = f"<image>!{prompt}", [frames[-1], start]
    elif rng.random() < BLANK:
        frames = [(0,) * SIDE**2] * FRAMES
    completion = [*map(_image, frames), {"type": "text", "text": _top_row(frames[-1])}]
    return {"prompt": prompt, "images": [_image(frame)["image"] for frame in images], "completion": completion}


def write_task(folder: Path, seed: int) -> list[Frame]:
    """Writes sft.jsonl, train.jsonl and eval.jsonl, and returns the held-out frames. No other row shows one of them."""
    rng = random.Random(seed)
    numbers = rng.sample(range(2 ** (SIDE**2)), 2 ** (SIDE**2))
    starts = [tuple(number >> cell & 1 for cell in range(SIDE**2)) for number in numbers]
    held_out, unseen = starts[:HELD_OUT], set(starts[:HELD_OUT])
    others = (start for start in starts[HELD_OUT:] if unseen.isdisjoint(future(start)))
    splits = {
        "eval": [_problem(start) for start in held_out],
        "train": [_problem(next(others)) for _ in range(PROBLEMS)],
        "sft": [_demonstration(next(others), rng) for _ in range(DEMONSTRATIONS)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return held_out
