"""The folder of a run. Only the main rank calls the methods that write."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from mmcot_ds.artifacts.files import FORMAT, check_format, json_line, read_lines, write_atomically
from mmcot_ds.artifacts.provenance import Provenance, differences
from mmcot_ds.config.loader import load_config, override
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError

# What may be in a folder before it is a run: the lock, drafts, and what the audit and the smoke test write.
_BEFORE_A_RUN = (
    ".lock",
    ".*.json.*.tmp",
    "provenance-rank-*.json",
    "startup-passed-rank-*.json",
    "smoke_report.json",
    "memory-profile",
)
_RESULTS = ("rollouts", "eval", "superseded", "checkpoints", "memory-profile", "wandb")


def _by_update(folder: Path) -> dict[int, Path]:
    return dict(sorted((int(path.name.removeprefix("update-")), path) for path in folder.glob("update-[0-9]*")))


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def evaluations(self) -> Path:
        return self.path / "eval.jsonl"

    @property
    def memory(self) -> Path:
        return self.path / "memory-profile"

    @property
    def smoke_report(self) -> Path:
        return self.path / "smoke_report.json"

    def superseded(self, update: int) -> list[Path]:
        """What attempts that got past the checkpoint stored for this update."""
        return sorted((self.path / "superseded").glob(f"update-{update:06d}.*"))

    def rollouts(self, update: int) -> Path:
        return self.path / "rollouts" / f"update-{update:06d}"

    def eval_samples(self, update: int) -> Path:
        return self.path / "eval" / f"update-{update:06d}"

    def checkpoint(self, update: int) -> Path:
        return self.path / "checkpoints" / f"update-{update:06d}"

    def stored(self, kind: str) -> dict[int, Path]:
        """The folders of `rollouts` or of `eval`, oldest first."""
        return _by_update(self.path / kind)

    def checkpoints(self) -> dict[int, Path]:
        """The complete ones, oldest first."""
        return _by_update(self.path / "checkpoints")

    def record(self) -> dict[str, Any]:
        """run.json: the format, the run's id and its identity."""
        path = self.path / "run.json"
        if not path.is_file():
            raise InputError(f"'{self.path}' is not a run: it has no run.json.")
        try:
            record = json.loads(path.read_text())
            check_format(record["format"], path)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(f"'{self.path}' is not a run, or is damaged: its run.json is not ours.") from None
        return record

    def config(self) -> Config:
        self.record()
        return load_config(self.path / "config.yaml")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes this process the only writer. The lock ends with the process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self.path.iterdir()}
            if "run.json" in names:
                self.record()
            elif any(not any(fnmatch(name, pattern) for pattern in _BEFORE_A_RUN) for name in names):
                raise InputError(f"'{self.path}' is neither empty nor a run. Choose another --output-dir.")
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another process is writing to '{self.path}'. Choose another --output-dir.") from None
        except OSError as error:
            raise InputError(f"Can't write to the output folder '{self.path}': {error.strerror}.") from None
        with lock:
            yield

    def provenance(self) -> Provenance | None:
        """Of the job that made the folder's results, if it has any."""
        return Provenance(self.record()["identity"], self.record()["environment"]) if self._has_results() else None

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.metrics)

    def begin(
        self, config: Config, provenance: Provenance, done: int, damaged: list[Path], ds_config: dict[str, Any] | None
    ) -> None:
        """Records the job, and clears away whatever an earlier attempt wrote after update `done`."""
        record: dict[str, Any] = self.record() if self._has_results() else {"id": uuid.uuid4().hex[:12], "changes": []}
        if changed := differences(record.get("identity", {}), provenance.identity):
            record["changes"].append({"after_update": done, "keys": changed})
        write_atomically(self.path / "run.json", json.dumps({"format": FORMAT} | record | asdict(provenance), indent=2))
        # A permission is for one resume, and must not stay in a file that may be given back as --config.
        settings = override(_anchored(config), {"run.allow_changes": []}).model_dump(mode="json")
        write_atomically(self.path / "config.yaml", yaml.safe_dump(settings, sort_keys=False))
        for name in ("COMPLETE", "ds_config.json", self.smoke_report.name):
            (self.path / name).unlink(missing_ok=True)
        if ds_config is not None:
            write_atomically(self.path / "ds_config.json", json.dumps(ds_config, indent=2))
        for folder in damaged:
            folder.rename(folder.with_name(f"damaged-{folder.name}.{uuid.uuid4().hex[:8]}"))
        shutil.rmtree(self.path / "checkpoints" / "incomplete", ignore_errors=True)
        for update, folder in self.stored("rollouts").items():
            if update > done:
                (self.path / "superseded").mkdir(exist_ok=True)
                folder.rename(self.path / "superseded" / f"{folder.name}.{uuid.uuid4().hex[:8]}")
        for update, folder in self.stored("eval").items():
            if update > done or not done:
                shutil.rmtree(folder)
        for log in (self.metrics, self.evaluations):
            if log.exists():
                write_atomically(log, "".join(json_line(row) for row in read_lines(log) if 0 < done >= row["update"]))

    def drop_superseded(self, checkpointed: int) -> None:
        for folder in (self.path / "superseded").glob("update-*"):
            if int(folder.stem.removeprefix("update-")) <= checkpointed:
                shutil.rmtree(folder)

    def finish(self) -> None:
        for leftover in ("superseded", "checkpoints/incomplete"):
            shutil.rmtree(self.path / leftover, ignore_errors=True)
        (self.path / "COMPLETE").touch()

    def clear(self) -> None:
        """Removes the results, so that any job may start here."""
        for name in _RESULTS:
            shutil.rmtree(self.path / name, ignore_errors=True)
        for file in (self.metrics, self.evaluations, self.path / "COMPLETE"):
            file.unlink(missing_ok=True)

    def _has_results(self) -> bool:
        return bool(self.checkpoints()) or (self.metrics.exists() and self.metrics.stat().st_size > 0)


def _anchored(config: Config) -> Config:
    """With absolute paths for a local model and data, so that `export`, `eval` and `report` find them from anywhere."""
    named = {"model.path": config.model.path, "teacher.path": config.teacher.path}
    named |= {"data.train": config.data.train, "data.eval": config.data.eval}
    paths = {key: Path(name).expanduser() for key, name in named.items() if name is not None}
    return override(config, {key: path.absolute() for key, path in paths.items() if path.exists()})
