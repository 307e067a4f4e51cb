"""Reports a run's progress to metrics.jsonl, the terminal and wandb."""

import json
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from mmcot_ds.artifacts.files import append_lines
from mmcot_ds.artifacts.rollouts import sample_records
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.artifacts.wandb_run import start_wandb
from mmcot_ds.config.schema import Config
from mmcot_ds.core.trajectory import Groups, Trajectory
from mmcot_ds.data.rows import Row, as_text
from mmcot_ds.rewards.manager import Verdict

_PRINTED_METRICS = ("loss", "reward", "grad_norm", "logprob_gap", "completions/mean_length", "time/update")
_PRINTED_EVAL_METRICS = (
    "eval/loss",
    "eval/reward",
    "eval/accuracy",
    "eval/accuracy_stderr",
    "eval/teacher_kl",
    "eval/teacher_kl_stderr",
)
_MAX_TABLE_ROWS = 32
_TABLE_FIELDS = ("completion", "reward", "route", "stop_reason")


class Tracker:
    """Logs metrics and samples, and shows a progress bar inside a `with` block. Only the main rank has a Tracker.

    `mode` is the result of `wandb_mode`, and `done` is the number of updates that a resumed run has already finished.
    """

    def __init__(self, run: RunDirectory, config: Config, mode: str, done: int) -> None:
        self._run = run
        self._total_updates = config.run.updates
        self._wandb = start_wandb(run, config, mode)
        console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        self._progress = Progress(*columns, console=console, disable=not console.is_terminal)
        self._task = self._progress.add_task("training", total=config.run.updates, completed=done)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._progress.stop()
        if self._wandb is not None:
            self._wandb.finish(failed=error is not None)

    def log_update(self, update: int, metrics: Mapping[str, Any]) -> None:
        """Logs an update's metrics. This closes the update's row in wandb, so it must be the update's last call."""
        append_lines(self._run.metrics, [metrics])
        self._print(f"update {update}/{self._total_updates}", metrics, _PRINTED_METRICS)
        self._progress.update(self._task, completed=update)
        if self._wandb is not None:
            self._wandb.log(metrics, update, commit=True)

    def log_evaluation(self, update: int, metrics: Mapping[str, Any]) -> None:
        """Logs the evaluation that follows `update`. Update 0 is the evaluation before training."""
        append_lines(self._run.evaluations, [{"update": update, **metrics}])
        self._print(f"after {update} updates", metrics, _PRINTED_EVAL_METRICS)
        if self._wandb is not None:
            # `log_update` commits the row of every update except 0, for which it is never called.
            self._wandb.log(metrics, update, commit=update == 0)

    def log_samples(
        self,
        update: int,
        rows: Sequence[Row],
        groups: Groups,
        verdicts: Sequence[Sequence[Verdict]],
        pictures: Callable[[Trajectory], list[Any]],
    ) -> None:
        """Logs a table of the first samples to wandb. `pictures` returns the images to show for a sample."""
        if self._wandb is None:
            return
        table = []
        trajectories = [trajectory for group in groups for trajectory in group][:_MAX_TABLE_ROWS]
        for trajectory, sample in zip(trajectories, sample_records(groups, verdicts), strict=False):
            prompt = rows[sample["prompt_index"]].prompt
            prompt_text = prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=as_text)
            cells = {"update": update, "prompt": prompt_text} | {name: sample[name] for name in _TABLE_FIELDS}
            table.append((cells, pictures(trajectory)))
        self._wandb.log_table("samples", table, update)

    def _print(self, heading: str, metrics: Mapping[str, Any], names: Sequence[str]) -> None:
        figures = [f"{name} {metrics[name]:.4g}" for name in names if metrics.get(name) is not None]
        self._progress.console.print("  ".join([heading, *figures]))
