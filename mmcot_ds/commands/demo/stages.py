"""SFT from nothing, then GRPO and privileged OPD from that model, then the image ablation."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils.logging import disable_progress_bar

from mmcot_ds import toy
from mmcot_ds.artifacts.export import export
from mmcot_ds.artifacts.rollouts import read_folder, read_verdicts
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.commands.demo import task
from mmcot_ds.commands.demo.picture import Attempt, draw_comparison
from mmcot_ds.commands.evaluate.comparison import compare
from mmcot_ds.commands.report.page import write_report
from mmcot_ds.config.loader import load_config
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError
from mmcot_ds.data.schemas import IMAGE_MARK
from mmcot_ds.run.launcher import launch
from mmcot_ds.run.loop import train

RANKS = 2
UPDATES = {"sft": 600, "grpo": 60, "opd": 60}
_SHOWN = 8  # problems in the picture
_NOTE = (
    f"The SFT model is weakened on purpose: {task.BLANK:.0%} of its demonstrations without a hint draw blank frames."
)


def _configs(output: Path, seed: int) -> dict[str, Config]:
    common = {
        "run.seed": seed,
        "data.cache_root": output / "cache",
        "rollout.max_images": task.FRAMES,
        "rollout.max_text_tokens": 6,
        "rollout.slots": 256,
        "trainer.microbatch_tokens": 1400,
        "checkpoint.keep": 1,
        "parallel.device": "cpu",
        "tracking.wandb": "disabled",
    }
    sft = {
        "model.path": output / "random",
        "model.codec": {"name": "pixels", "width": 4, "height": 4, "grey": True, "levels": 2, "pixels_per_position": 4},
        "data.train": output / "data" / "sft.jsonl",
        "rollout.prompts": 64,
        "trainer.lr": 5e-3,
        "trainer.schedule": "linear",
        "trainer.warmup_steps": 20,
    }
    on_policy = {
        "model.path": output / "sft-model",
        "data.train": output / "data" / "train.jsonl",
        "data.eval": output / "data" / "eval.jsonl",
        "reward.functions": ["exact_match"],
        "trainer.lr": 3e-4,
        "eval.every": 0,
    }
    stages: dict[str, tuple[str, dict[str, Any]]] = {
        "sft": ("sft", sft),
        "grpo": ("grpo", on_policy | {"parallel.ds_config": output / "zero3.json"}),
        "opd": ("opd-privileged", on_policy | {"teacher.template": task.TEMPLATE}),
    }
    return {
        name: load_config(recipe, common | settings | {"run.output_dir": output / name, "run.updates": UPDATES[name]})
        for name, (recipe, settings) in stages.items()
    }


def run_demo(output: Path, seed: int) -> int:
    """Returns an exit status. Run again, it goes on from where it stopped."""
    configs = _configs(output, seed)
    _claim(output, seed)
    disable_progress_bar()
    print(f"The task: see a frame of a 4 x 4 automaton, draw the next four, and name the last top row.\n{_NOTE}")
    held_out = task.write_task(output / "data", seed)
    toy.write_model(output / "random", task.ALPHABET, seed)
    (output / "zero3.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    for name, config in configs.items():
        print(f"\n{name.upper()}", flush=True)
        if status := launch(partial(train, config), RANKS):
            return status
        if name == "sft":
            shutil.rmtree(output / "sft-model", ignore_errors=True)
            export(output / "sft", output / "sft-model")
    print("\nThe GRPO model, and the same with each image swapped for one that it drew for another problem", flush=True)
    runs, ablation = {name: RunDirectory(output / name) for name in ("grpo", "opd")}, output / "ablation.json"
    if status := launch(partial(compare, configs["opd"], runs["grpo"], ablation), RANKS):
        return status
    samples = {"sft": runs["grpo"].eval_samples(0)} | {
        name: run.eval_samples(UPDATES[name]) for name, run in runs.items()
    }
    summary = {name: _accuracy(folder) for name, folder in samples.items()}
    summary["swapped_images"] = json.loads(ablation.read_text())["swapped_images"]["accuracy"]
    (output / "summary.json").write_text(json.dumps(summary | {"problems": len(held_out), "note": _NOTE}, indent=2))
    attempts = {f"After {name.upper()}: {summary[name]:.0%}": _attempts(folder) for name, folder in samples.items()}
    draw_comparison(held_out[:_SHOWN], attempts, output / "trajectories.png")
    print(f"\nAccuracy on {len(held_out)} unseen problems:", *(f"{k} {v:.1%}" for k, v in summary.items()), sep="\n  ")
    print(f"{_NOTE}\nSee {output / 'trajectories.png'} and {output / 'summary.json'}.")
    print("Open the reports in a browser:", *(write_report(run.path) for run in runs.values()), sep="\n  ")
    return 0


def _claim(output: Path, seed: int) -> None:
    mark = output / "demo.json"
    try:
        if output.exists() and any(output.iterdir()) and not mark.exists():
            raise InputError(f"'{output}' is neither empty nor a demo's folder. Choose another --output-dir.")
        if mark.exists() and json.loads(mark.read_text())["seed"] != seed:
            raise InputError(f"'{output}' holds the demo of another seed. Choose another --output-dir.")
        output.mkdir(parents=True, exist_ok=True)
        mark.write_text(json.dumps({"seed": seed}))
    except OSError as error:
        raise InputError(f"Can't write to the output folder '{output}': {error.strerror}.") from None


def _accuracy(folder: Path) -> float:
    verdicts = read_verdicts(folder)
    return sum(verdict["reward"] for verdict in verdicts) / len(verdicts)


def _attempts(folder: Path) -> list[Attempt]:
    pairs = list(zip(read_folder(folder), read_verdicts(folder), strict=True))[:_SHOWN]
    return [
        ([tuple(image.codes.flatten().tolist()) for image in t.images], verdict["completion"].rpartition(IMAGE_MARK)[2])
        for t, verdict in pairs
    ]
