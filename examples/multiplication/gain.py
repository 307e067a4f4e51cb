"""Prints how much a run raised held-out accuracy. The standard error of the gain is paired by problem."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path


def accuracy_by_problem(folder: Path) -> list[float]:
    """Returns each problem's mean reward in one evaluation, in the order of the problems."""
    scores = defaultdict(list)
    for file in folder.glob("*.jsonl"):
        with file.open(encoding="utf-8") as lines:
            for sample in map(json.loads, lines):
                scores[sample["prompt_index"]].append(sample["rewards"]["final_number"])
    return [statistics.fmean(scores[problem]) for problem in sorted(scores)]


def mean_and_error(values: list[float]) -> str:
    """Formats the mean and its standard error, in percent."""
    mean = 100 * statistics.fmean(values)
    standard_error = 100 * statistics.stdev(values) / len(values) ** 0.5
    return f"{mean:.1f} +- {standard_error:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    first, *_, last = sorted((run / "eval").iterdir())
    before = accuracy_by_problem(first)
    after = accuracy_by_problem(last)
    gains = [new - old for old, new in zip(before, after, strict=True)]
    print(
        f"{len(gains)} problems, in percent: "
        f"before {mean_and_error(before)}, after {mean_and_error(after)}, gain {mean_and_error(gains)}"
    )


if __name__ == "__main__":
    main()
