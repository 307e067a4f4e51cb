"""Fills the page's template. Everything in it is escaped, and it has no script."""

from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from mmcot_ds.artifacts.files import read_lines, write_atomically
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.commands.report import curves
from mmcot_ds.commands.report.samples import Samples
from mmcot_ds.config.loader import flatten


def write_report(run_dir: Path) -> Path:
    """The run may still be going."""
    run = RunDirectory(run_dir.expanduser())
    config, metrics = run.config(), run.read_metrics()
    held_out = config.uses("sft")  # which samples nothing else
    stored = list(run.stored("eval" if held_out else "rollouts").items())
    chosen = dict(stored[i] for i in (0, len(stored) // 2, -1)) if stored else {}
    samples = Samples(config, held_out) if chosen else None
    groups = {update: samples.groups(folder) for update, folder in chosen.items()} if samples else {}
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["figure"] = lambda value: "" if value is None else f"{value:.4g}"
    page = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8")).render(
        name=run.path.resolve().name,
        config=config,
        settings=flatten(config),
        done=len(metrics),
        size=(curves.WIDTH, curves.HEIGHT),
        curves=curves.curves(metrics, read_lines(run.evaluations)),
        phases=curves.phases(metrics),
        updates=groups,
        held_out=held_out,
        notes=dict.fromkeys(samples.notes if samples else ()),
    )
    write_atomically(run.path / "report.html", page.encode(errors="replace"))
    return run.path / "report.html"
