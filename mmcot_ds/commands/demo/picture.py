"""A picture of held-out trajectories, before and after training."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from mmcot_ds.commands.demo.task import FRAMES, SIDE, Frame, future

Attempt = tuple[list[Frame], str]  # the frames that were drawn, and the answer

_CELL, _GAP, _ANSWER, _HEADING = 11, 8, 70, 34
_STEP = SIDE * _CELL + _GAP
_PANEL = FRAMES * _STEP + _ANSWER
_CELLS = {(0, True): "#e8e8e8", (1, True): "#222222", (0, False): "#f6c0b8", (1, False): "#b3261e"}


def draw_comparison(starts: Sequence[Frame], attempts: Mapping[str, Sequence[Attempt]], path: Path) -> None:
    """A line for each problem, and a panel for each model. Cells and answers that are wrong are red."""
    left = _GAP + _STEP + 3 * _GAP
    picture = Image.new("RGB", (left + len(attempts) * _PANEL, _HEADING + len(starts) * _STEP), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(15)

    def paint(frame: Frame, truth: Frame, x: int, y: int) -> None:
        for cell, (value, wanted) in enumerate(zip(frame, truth, strict=True)):
            corner = (x + cell % SIDE * _CELL, y + cell // SIDE * _CELL)
            pen.rectangle((*corner, corner[0] + _CELL - 2, corner[1] + _CELL - 2), _CELLS[value, value == wanted])

    pen.text((_GAP, _GAP), "Given", "black", font)
    for line, start in enumerate(starts):
        paint(start, start, _GAP, _HEADING + line * _STEP)
    for panel, (heading, each) in enumerate(attempts.items()):
        x = left + panel * _PANEL
        pen.text((x, _GAP), heading, "black", font)
        for line, (start, (frames, answer)) in enumerate(zip(starts, each, strict=True)):
            y, truth = _HEADING + line * _STEP, future(start)
            for number, (frame, wanted) in enumerate(zip(frames, truth, strict=False)):
                paint(frame, wanted, x + number * _STEP, y)
            is_right = answer == "".join(map(str, truth[-1][:SIDE]))
            pen.text((x + FRAMES * _STEP, y + 13), answer, "#146c2e" if is_right else "#b3261e", font)
    picture.save(path)
