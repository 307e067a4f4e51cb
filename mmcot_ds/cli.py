"""The command line. Heavy imports wait until the arguments and the config have been read."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mmcot_ds import __version__
from mmcot_ds.core.errors import InputError, suggest
from mmcot_ds.core.log import show_log
from mmcot_ds.parallel.failures import run_or_exit

if TYPE_CHECKING:
    from mmcot_ds.config.schema import Config


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "mmcot-ds", description="GRPO and on-policy distillation with bit-identical rollouts."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "Train, or resume the run in the output folder.")
    _add_job_arguments(train, "default: runs/<name of the config>")
    _add_rank_arguments(train)
    train.add_argument("--dry-run", action="store_true", help="check the job and show it, without loading weights")
    train.set_defaults(action=_train)

    demo = command("demo", "Teach a tiny model to think by drawing. Needs no download and no GPU.")
    demo.add_argument("--output-dir", "--output_dir", default="runs/demo", metavar="D")
    demo.add_argument("--seed", type=int, default=0, metavar="N", help="of the data, the model and every draw")
    demo.set_defaults(action=_demo)

    evaluate = command("eval", "Measure the student, and the teacher with and without its privileged context.")
    _add_job_arguments(evaluate, "a run, whose last checkpoint is the student; also as the first argument")
    _add_rank_arguments(evaluate)
    evaluate.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    evaluate.set_defaults(action=_eval)

    prepare = command("prepare", "Tokenise the data and encode its images now, rather than when training starts.")
    _add_job_arguments(prepare, argparse.SUPPRESS)
    prepare.set_defaults(action=_prepare)

    verify = command("verify", "Check that rollouts and gradients don't depend on scheduling or sharding.")
    _add_job_arguments(verify, "default: runs/verify")
    verify.add_argument("--backends", type=_names, metavar="B,B", help="from zero1,zero2,zero3,fsdp2; default: all")
    verify.add_argument("--world-sizes", type=_sizes, metavar="N,N", help="default: 1,2,3, as far as there are GPUs")
    verify.add_argument("--modes", type=_names, metavar="M,M", help="from static-uncached,static-cached,dynamic-cached")
    verify.add_argument("--updates", type=_positive, metavar="N", help="also compare N updates under the ordered sum")
    verify.set_defaults(action=_verify)

    audit = command("audit", "Start a job and load its checkpoint on every rank, then stop without changing the run.")
    _add_job_arguments(audit, "the run to be started or resumed")
    _add_rank_arguments(audit)
    audit.set_defaults(action=_audit)

    smoke = command("smoke", "Run two updates of a job, and report each phase's memory in smoke_report.json.")
    _add_job_arguments(smoke, "default: runs/smoke")
    _add_rank_arguments(smoke)
    smoke.add_argument("--force-caps", action="store_true", help="drive every sample to the length and image caps")
    smoke.set_defaults(action=_smoke, output_dir="runs/smoke")

    benchmark = command("benchmark", "Time a workload on random weights, beside TRL where it can do the same work.")
    workloads = ("g1", "decode", "opd", "lora", "ordered", "interleaved", "schedule", "cpu", "scale")
    benchmark.add_argument("--workload", required=True, choices=workloads)
    benchmark.add_argument("--output", type=Path, required=True, metavar="FILE", help="for the figures, as JSON")
    benchmark.set_defaults(action=_benchmark)

    export = command("export", "Write a run's latest weights as a transformers model, a PEFT adapter or a BAGEL.")
    export.add_argument("run", type=Path, metavar="RUN")
    export.add_argument("--to", type=Path, required=True, metavar="DIR")
    export.set_defaults(action=_export)

    report = command("report", "Write report.html into a run: curves, time, memory and samples, on one page.")
    report.add_argument("run", type=Path, metavar="RUN")
    report.set_defaults(action=_report)

    args, rest = parser.parse_known_args(argv)
    # argparse takes only one run of positional arguments, and overrides may stand between the flags.
    for word in rest:
        if word.startswith("-") or not hasattr(args, "overrides"):
            flags = commands.choices[args.command]._option_string_actions
            parser.error(f"unknown argument '{word}'. {suggest(word.partition('=')[0], flags)}")
        args.overrides.append(word)
    show_log()
    run_or_exit(partial(args.action, args))


def _add_job_arguments(parser: argparse.ArgumentParser, output_help: str) -> None:
    recipes = "sft, grpo, opd, opd-privileged, hybrid, bagel-lora, bagel-full"
    parser.add_argument("--config", metavar="C", help=f"a YAML file, or a recipe: {recipes}; default: a toy task")
    parser.add_argument("--ds_config", "--ds-config", metavar="F", help="a DeepSpeed config, which selects ZeRO")
    parser.add_argument("--output-dir", "--output_dir", metavar="D", help=output_help)
    parser.add_argument("overrides", nargs="*", metavar="a.b=value", help="settings, applied over the config")


def _add_rank_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=_positive, default=1, metavar="N", help="ranks to start on this host")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # passed by the deepspeed launcher


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not '{text}'")
    return int(text)


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def _sizes(text: str) -> list[int]:
    return [_positive(name) for name in _names(text)]


def _config(args: argparse.Namespace) -> "Config":
    from mmcot_ds.config.loader import load_config

    flags = {"run.output_dir": args.output_dir, "parallel.ds_config": args.ds_config}
    return load_config(args.config, [*args.overrides, *(f"{key}={value}" for key, value in flags.items() if value)])


def _refuse_launcher(subject: str) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError(f"{subject} starts its own ranks, so it can't be used under deepspeed or torchrun.")


def _check_writable(flag: str, file: Path) -> None:
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise InputError(f"{flag}: can't write the file '{file}'.")


def _on_ranks(action: Callable[[], object], nproc: int) -> None:
    if nproc == 1:
        action()
        return
    _refuse_launcher("--nproc")
    from mmcot_ds.run.launcher import launch

    sys.exit(launch(action, nproc, forward_signals=True))


def _train(args: argparse.Namespace) -> None:
    config = _config(args)
    if args.dry_run:
        from mmcot_ds.commands.train.dry_run import dry_run

        if os.environ.get("RANK", "0") == "0":
            dry_run(config, int(os.environ.get("WORLD_SIZE", args.nproc)))
        return
    from mmcot_ds.run.loop import train

    _on_ranks(partial(train, config), args.nproc)


def _eval(args: argparse.Namespace) -> None:
    from mmcot_ds.artifacts.run_directory import RunDirectory

    if args.overrides and "=" not in args.overrides[0] and args.output_dir is None:
        args.output_dir = args.overrides.pop(0)
    run = None if args.output_dir is None else RunDirectory(Path(args.output_dir).expanduser())
    if run is not None:
        run.record()
        args.config = args.config or run.path / "config.yaml"
    if args.json is not None:
        _check_writable("--json", args.json)
    args.overrides.insert(0, "data.train=unused")
    config = _config(args)
    from mmcot_ds.commands.evaluate.comparison import compare

    _on_ranks(partial(compare, config, run, args.json), args.nproc)


def _audit(args: argparse.Namespace) -> None:
    config = _config(args)
    from mmcot_ds.commands.audit import audit

    _on_ranks(partial(audit, config), args.nproc)


def _smoke(args: argparse.Namespace) -> None:
    forced = ["rollout.force_caps=true"] * args.force_caps
    args.overrides = [
        "run.updates=2",
        "tracking.wandb=disabled",
        *args.overrides,
        "trainer.memory_profile=true",
        *forced,
    ]
    config = _config(args)
    from mmcot_ds.commands.smoke import smoke

    _on_ranks(partial(smoke, config), args.nproc)


def _prepare(args: argparse.Namespace) -> None:
    config = _config(args)
    from mmcot_ds.parallel.context import choose_device
    from mmcot_ds.run.job import prepare_job

    job = prepare_job(config, choose_device(config.parallel))
    for name, split in (("train", job.train), ("eval", job.eval)):
        if split is not None:
            packed, longest = split.packed, max(split.packed.lengths("prompts"))
            contents = f"{len(packed)} rows, {len(packed.images)} images, prompts of up to {longest} tokens"
            print(f"{name}: {contents}, in {packed.folder}")


def _demo(args: argparse.Namespace) -> None:
    _refuse_launcher("The demo")
    from mmcot_ds.commands.demo.stages import run_demo

    sys.exit(run_demo(Path(args.output_dir).expanduser(), args.seed))


def _verify(args: argparse.Namespace) -> None:
    config = _config(args)
    _refuse_launcher("The verifier")
    from mmcot_ds.commands.verify.driver import verify

    output = Path(args.output_dir or "runs/verify")
    passed = verify(config, output, args.backends, args.world_sizes, args.modes, args.updates)
    sys.exit(0 if passed else 1)


def _benchmark(args: argparse.Namespace) -> None:
    _refuse_launcher("The benchmark")
    _check_writable("--output", args.output)
    from mmcot_ds.commands.benchmark.workloads import run_benchmark

    run_benchmark(args.workload, args.output)


def _report(args: argparse.Namespace) -> None:
    from mmcot_ds.commands.report.page import write_report

    print(f"Wrote {write_report(args.run)}")


def _export(args: argparse.Namespace) -> None:
    from mmcot_ds.artifacts.export import export

    print(f"Wrote the weights of update {export(args.run, args.to)} to {args.to}")
