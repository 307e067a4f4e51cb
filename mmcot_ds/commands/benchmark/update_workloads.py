"""The workloads that time whole updates. Each runs the sides that it compares, and relates their times."""

from dataclasses import replace
from functools import partial

from mmcot_ds.commands.benchmark.inputs import WorkloadSpec
from mmcot_ds.commands.benchmark.ours import time_updates
from mmcot_ds.commands.benchmark.preparation import can_use_vllm, prepare_inputs
from mmcot_ds.commands.benchmark.report import Report, add_ratio
from mmcot_ds.commands.benchmark.timing import run_isolated, run_peer
from mmcot_ds.commands.benchmark.trl_peer import time_trl


def updates(spec: WorkloadSpec, report: Report) -> None:
    """Times whole updates under FSDP2, under ZeRO-3 and in TRL. `speedup` is TRL's time over the time under FSDP2."""
    prepare_inputs(spec)
    threads = 2 if spec.device == "cpu" else None
    peer_environment = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    report.record("ours", partial(run_isolated, partial(time_updates, spec), threads=threads))
    report.record("ours_zero3", partial(run_isolated, partial(time_updates, spec, zero_stage=3), threads=threads))
    report.record("peer", partial(run_peer, partial(time_trl, spec, can_use_vllm(spec)), peer_environment))
    add_ratio(report.figures, "speedup", "peer", "ours")


def ordered(spec: WorkloadSpec, report: Report) -> None:
    """Times whole updates with each backend's own reduction, and with the ordered sum."""
    prepare_inputs(spec)
    for backend, zero_stage in (("fsdp2", None), ("zero3", 3)):
        for setting, ordered_sum in (("off", False), ("on", True)):
            side = partial(time_updates, spec, zero_stage=zero_stage, ordered_sum=ordered_sum)
            figures = report.measure(backend, partial(run_isolated, side), setting)
            if figures is not None:
                report.figures.setdefault(backend, {})[setting] = figures
                add_ratio(report.figures[backend], "on_over_off", "on", "off")
                report.save()


def scale(spec: WorkloadSpec, report: Report) -> None:
    """Times a base job, and the same job with ten times the samples, the response length or the rows of data."""
    enlarged = {
        "samples": replace(spec, prompts=10 * spec.prompts),
        "response": replace(spec, new_tokens=10 * spec.new_tokens),
        "data": replace(spec, rows=10 * spec.rows),
    }
    for name, sized in {"base": spec, **enlarged}.items():
        # Each case has a folder of its own, so its start-up includes tokenising its data.
        case = replace(sized, folder=spec.folder / name)
        prepare_inputs(case)
        report.record(name, partial(run_isolated, partial(time_updates, case), threads=1))
    figures = report.figures
    if "base" not in figures:
        return
    base = figures["base"]
    figures["growth"] = {
        name: {
            "seconds": figures[name]["seconds"]["median"] / base["seconds"]["median"],
            "start_seconds": figures[name]["start_seconds"] / base["start_seconds"],
            "peak_memory_gib": figures[name]["peak_memory_gib"] / base["peak_memory_gib"],
        }
        for name in enlarged
        if name in figures
    }
