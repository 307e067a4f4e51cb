"""Walks a completion's moves over a row's `map`: lines of S (start), G (goal), H (hole) and F (free)."""

import re
from collections import deque

STEPS = {"L": (0, -1), "R": (0, 1), "U": (-1, 0), "D": (1, 0)}
MOVES = re.compile(r"\b(?:(?i:left|right|up|down)|[LRUD]+)\b")

Cell = tuple[int, int]


def walk(completions: list[str], map: list[list[str]]) -> list[float]:
    """1 at the goal and 0 without a move. Otherwise 0.1, and up to 0.5 for coming nearer; a fall halves that."""
    return [_score(_moves(text), lines) for text, lines in zip(completions, map, strict=True)]


def _moves(text: str) -> str:
    return "".join(word if set(word) <= set(STEPS) else word[0].upper() for word in MOVES.findall(text))


def _score(moves: str, lines: list[str]) -> float:
    cells = {(r, c): kind for r, line in enumerate(lines) for c, kind in enumerate(line)}
    start, goal = (next(cell for cell in cells if cells[cell] == kind) for kind in "SG")
    distances, here, fell = _distances(cells, goal), start, False
    for move in moves:
        target = (here[0] + STEPS[move][0], here[1] + STEPS[move][1])
        if target == goal:
            return 1.0
        if fell := cells.get(target) == "H":
            break
        here = target if target in cells else here  # the edge stops a move
    progress = max(0.0, 1 - distances[here] / distances[start]) if start in distances else 0.0
    return (0.1 + 0.5 * progress) / (1 + fell) if moves else 0.0


def _distances(cells: dict[Cell, str], goal: Cell) -> dict[Cell, int]:
    distances, queue = {goal: 0}, deque([goal])
    while queue:
        row, column = here = queue.popleft()
        for neighbour in ((row + down, column + right) for down, right in STEPS.values()):
            if cells.get(neighbour, "H") != "H" and neighbour not in distances:
                distances[neighbour] = distances[here] + 1
                queue.append(neighbour)
    return distances
