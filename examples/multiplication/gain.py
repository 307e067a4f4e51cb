"""Prints how far a run raised held-out accuracy, with the standard error of that gain, paired by problem."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path


def accuracy_by_problem(folder: Path) -> list[float]:
    scores = defaultdict(list)
    for file in folder.glob("*.jsonl"):
        with file.open(encoding="utf-8") as lines:
            for sample in map(json.loads, lines):
                scores[sample["prompt_index"]].append(sample["rewards"]["final_number"])
    return [statistics.fmean(scores[problem]) for problem in sorted(scores)]


def summary(values: list[float]) -> str:
    return f"{100 * statistics.fmean(values):.1f} +- {100 * statistics.stdev(values) / len(values) ** 0.5:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    first, *_, last = sorted((parser.parse_args().run / "eval").iterdir())
    before, after = accuracy_by_problem(first), accuracy_by_problem(last)
    gains = [new - old for old, new in zip(before, after, strict=True)]
    print(f"{len(gains)} problems, in percent: before {summary(before)}, after {summary(after)}, gain {summary(gains)}")


if __name__ == "__main__":
    main()
