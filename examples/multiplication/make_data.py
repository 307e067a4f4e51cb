"""Writes the multiplication task as train.jsonl, and 200 held-out rows as eval.jsonl.

Each problem multiplies a number from 13 to 99 by a number from 3 to 9.
"""

import argparse
import json
import random
from pathlib import Path

HELD_OUT = 200
PREAMBLE = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "What is 12 * 2?"},
    {"role": "assistant", "content": "12 * 2 = 24"},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/multiplication-data"))
    folder = parser.parse_args().folder
    rows = [
        {"prompt": [*PREAMBLE, {"role": "user", "content": f"What is {a} * {b}?"}], "answer": a * b}
        for a in range(13, 100)
        for b in range(3, 10)
    ]
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in {"eval": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in split))


if __name__ == "__main__":
    main()
