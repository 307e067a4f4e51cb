"""Runs a job for a few updates under a memory profile, and keeps a report that is up to date whenever it dies."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from mmcot_ds.artifacts.files import write_atomically
from mmcot_ds.artifacts.phases import Phases
from mmcot_ds.artifacts.rollouts import read_folder, read_verdicts
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.objectives.outcome import wants_privilege
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.parallel.failures import describe
from mmcot_ds.run.loop import run_job


def smoke(config: Config) -> None:
    """On every rank. The main one prints the verdict, and exits with 1 if that is a failure."""
    run = RunDirectory(Path(config.run.output_dir).expanduser())
    with join_ranks(config.parallel) as context:
        if context.is_main:
            _clear(run, config, context.world_size)
        context.barrier()

        def refresh() -> None:
            if context.is_main or failed:
                write_report(config, context.world_size)

        failed, phases = False, Phases(context, refresh)
        try:
            run_job(config, context, phases)
        except Exception as error:
            failed = True
            phases.record_error(describe(error))
            raise
    if context.is_main and not print_verdict(write_report(config, context.world_size), run):
        raise SystemExit(1)


def _clear(run: RunDirectory, config: Config, world_size: int) -> None:
    """Each test starts afresh, but never at the cost of a real run. Training in a test's folder removes its report."""
    if not ((run.path / "run.json").exists() or run.smoke_report.exists()):
        return
    with run.claim():
        if not run.smoke_report.exists():
            raise InputError(f"'{run.path}' holds a run. Give the smoke test an --output-dir of its own.")
        run.clear()
        write_report(config, world_size)


def write_report(config: Config, world_size: int) -> dict[str, Any]:
    """From the run's files alone, so that any process can write it."""
    run = RunDirectory(Path(config.run.output_dir).expanduser())
    ranks: list[dict[str, Any]] = []
    rows = run.read_metrics()
    for number in range(world_size):
        file = run.memory / f"rank-{number:05d}.json"
        blank = {"rank": number, "phases_completed": {}, "current_phase": None, "memory_gib": {}, "errors": []}
        ranks.append(json.loads(file.read_text()) if file.exists() else blank)
    counts = {name: sum(row[f"count/{name}"] for row in rows) for name in config.components}
    completed = (run.path / "COMPLETE").exists()
    failures = [] if completed else ["the run did not complete"]
    for rank in ranks:
        if rank["current_phase"]:
            failures.append(f"rank {rank['rank']} stopped in the phase '{rank['current_phase']}'")
        if not rank["phases_completed"].get("step"):
            failures.append(f"rank {rank['rank']} finished no optimizer step")
    if rows and all(row["grad_norm"] is None for row in rows):
        failures.append("no gradient was finite, so the optimizer never ran")
    failures += [f"the component {name} saw no tokens" for name, count in counts.items() if not count]
    caps = {key: getattr(config.rollout, key) for key in ("max_images", "max_text_tokens", "force_caps")}
    report = {
        "passed": not failures,
        "failures": failures,
        "completed": completed,
        "component_tokens": counts,
        "rollouts": _rollouts(run, config),
        "caps": caps | {"image_positions": ranks[0].get("image_positions")},
        "ranks": ranks,
    }
    write_atomically(run.smoke_report, json.dumps(report, indent=2))
    return report


def _rollouts(run: RunDirectory, config: Config) -> dict[str, Any]:
    folders = [run.rollouts(update) for update in range(1, config.run.updates + 1)]
    samples = [trajectory for folder in folders for trajectory in read_folder(folder)]
    routes = [row["route"] for folder in folders for row in read_verdicts(folder)]
    texts = [block for t in samples for block, _ in t.text_blocks_after_images]
    sizes = [len(i.codes) for t in samples for i in t.images] + [len(i.latent) for t in samples for i in t.flows]
    return {
        "samples": len(samples),
        "valid": sum(t.valid for t in samples),
        "awaiting_verdict": max(0, len(samples) - len(routes)),
        "routed_to_privileged_teacher": sum(wants_privilege(route, config) for route in routes),
        "most_images": max((t.drawn for t in samples), default=0),
        "longest_text_block": max((len(block.token_ids) for block in texts), default=0),
        "largest_image_positions": max(sizes, default=0),
        "longest_prompt": max((t.prompt_length for t in samples), default=0),
        "stop_reasons": dict(Counter(t.stop_reason for t in samples)),
    }


def print_verdict(report: dict[str, Any], run: RunDirectory) -> bool:
    for rank in report["ranks"]:
        peaks = [f"{phase} {max(kinds.values()):.2f}" for phase, kinds in rank["memory_gib"].items()]
        print(f"Peak GiB on rank {rank['rank']}: {', '.join(peaks)}")
    print("PASSED" if report["passed"] else f"FAILED: {'; '.join(report['failures'])}", f"(see {run.smoke_report})")
    return report["passed"]
