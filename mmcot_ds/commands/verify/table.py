"""The verifier's report, for the terminal."""

from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_RUNS_SHOWN = 5
_WIDTH = 180  # whatever the terminal's: squeezed columns would cut the ends off hashes and figures


def _producers(ranks: list[int]) -> str:
    """Such as "0x8 1x8": rank 0 sampled the first eight trajectories, and rank 1 the next."""
    runs = [f"{rank}x{len(list(run))}" for rank, run in groupby(ranks)]
    return " ".join(runs[:_RUNS_SHOWN]) + (f" +{len(runs) - _RUNS_SHOWN}" if len(runs) > _RUNS_SHOWN else "")


def print_report(report: dict[str, Any]) -> None:
    varied = "graphs" if report["device"] != "cpu" else "threads"
    headings = (
        "case",
        "slots",
        varied,
        "sampled by rank",
        "images",
        "SHA-256",
        "gap",
        "grad error",
        "seconds",
        "peak GiB",
        "",
    )
    table = Table(*headings, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    reference = report["reference"]
    table.add_row("plain process", "", "", "", "", reference["sha256"][:12], "", "", *_cost(reference), "")
    for case in report["cases"]:
        setting = ("on" if case["cuda_graphs"] else "off") if varied == "graphs" else str(case["threads"])
        figures = [""] * 7
        if "sha256" in case:
            errors = [f"{case['logprob_gap']:.2g}", f"{case['gradient_error']:.1e}"]
            images = ",".join(map(str, case["images_trained"]))
            figures = [_producers(case["producers"]), images, case["sha256"][:12], *errors, *_cost(case)]
        table.add_row(case["name"], str(case["slots"]), setting, *figures, "ok" if case["passed"] else "FAILED")
    Console(width=_WIDTH, highlight=False, markup=False).print(table)
    cases = report["cases"]
    if ordered := report.get("ordered"):
        _print_ordered(ordered)
        cases = cases + ordered["cases"]
    for case in cases:
        for failure in case["failures"]:
            print(f"FAILED {case['name']}: {failure}")
    agreeing = sum(case["passed"] for case in cases)
    print(f"{'PASSED' if report['passed'] else 'FAILED'}: {agreeing} of {len(cases)} cases agree.")


def _print_ordered(part: dict[str, Any]) -> None:
    headings = (f"{part['updates']} update(s) under the ordered sum", "SHA-256", "seconds", "peak GiB", "")
    table = Table(*headings, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    table.add_row("plain process", part["reference"]["sha256"][:12], *_cost(part["reference"]), "")
    for case in part["cases"]:
        figures = [case["sha256"][:12], *_cost(case)] if "sha256" in case else [""] * 3
        table.add_row(case["name"], *figures, "ok" if case["passed"] else "FAILED")
    Console(width=_WIDTH, highlight=False, markup=False).print(table)


def _cost(result: dict[str, Any]) -> list[str]:
    return [f"{result['seconds']:.1f}", f"{result['peak_memory_gib']:.2f}"]
