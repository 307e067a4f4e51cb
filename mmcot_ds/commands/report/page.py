"""Renders a run's report from the template page.html. Every value is escaped, and the page has no script."""

from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined, Template

from mmcot_ds.artifacts.files import read_lines, write_atomically
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.commands.report import curves
from mmcot_ds.commands.report.samples import Samples
from mmcot_ds.config.loader import flatten


def write_report(run_dir: Path) -> Path:
    """Writes report.html into a run, which may still be training, and returns the file's path."""
    run = RunDirectory(run_dir.expanduser())
    config = run.config()
    metrics = run.read_metrics()

    # SFT samples only when it evaluates, so its report shows the held-out samples.
    held_out = config.uses("sft")
    folders = _first_middle_and_last(run.stored("eval" if held_out else "rollouts"))
    groups_by_update = {}
    notes = []
    if folders:
        samples = Samples(config, held_out)
        groups_by_update = {update: samples.groups(folder) for update, folder in folders.items()}
        notes = list(dict.fromkeys(samples.notes))

    page = _load_template().render(
        name=run.path.resolve().name,
        config=config,
        settings=flatten(config),
        finished_updates=len(metrics),
        chart_width=curves.WIDTH,
        chart_height=curves.HEIGHT,
        curves=curves.curves(metrics, read_lines(run.evaluations)),
        phases=curves.phases(metrics),
        groups_by_update=groups_by_update,
        held_out=held_out,
        notes=notes,
    )
    path = run.path / "report.html"
    write_atomically(path, page.encode(errors="replace"))
    return path


def _first_middle_and_last(folders: dict[int, Path]) -> dict[int, Path]:
    """Chooses the updates whose samples the report shows."""
    updates = list(folders)
    if not updates:
        return {}
    return {update: folders[update] for update in (updates[0], updates[len(updates) // 2], updates[-1])}


def _load_template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = lambda value: "" if value is None else f"{value:.4g}"
    return environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
