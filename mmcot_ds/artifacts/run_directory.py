"""The folder of a run. Only the main rank calls the methods that write."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from mmcot_ds.artifacts.files import FORMAT, check_format, write_atomically
from mmcot_ds.artifacts.provenance import Identity, differences
from mmcot_ds.config.loader import load_config, override
from mmcot_ds.config.schema import Config
from mmcot_ds.errors import InputError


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

    def rollouts(self, update: int) -> Path:
        return self.path / "rollouts" / f"update-{update:06d}"

    def eval_samples(self, update: int) -> Path:
        return self.path / "eval" / f"update-{update:06d}"

    def checkpoint(self, update: int) -> Path:
        return self.path / "checkpoints" / f"update-{update:06d}"

    def checkpoints(self) -> dict[int, Path]:
        """The complete ones, oldest first."""
        return _by_update(self.path / "checkpoints")

    def record(self) -> dict[str, Any]:
        """run.json: the format, the run's id and its identity."""
        path = self.path / "run.json"
        if not path.is_file():
            raise InputError(f"'{self.path}' is not a run: it has no run.json.")
        record = json.loads(path.read_text())
        check_format(record["format"], path)
        return record

    def config(self) -> Config:
        self.record()
        return load_config(self.path / "config.yaml")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes this process the only writer. The lock ends with the process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self.path.iterdir()} - {".lock", ".run.json.tmp"}
            if names and "run.json" not in names:
                raise InputError(f"'{self.path}' is neither empty nor a run. Choose another --output-dir.")
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another process is writing to '{self.path}'. Choose another --output-dir.") from None
        except OSError as error:
            raise InputError(f"Can't write to the output folder '{self.path}': {error.strerror}.") from None
        with lock:
            yield

    def check_resumable(self, identity: Identity, updates: int) -> None:
        """A folder that holds results may only go on with the job that made them."""
        if not self._has_results():
            return
        if lines := differences(self.record()["identity"], identity):
            heading = f"'{self.path}' holds a different run. Choose another --output-dir, or restore these to resume:"
            raise InputError("\n".join([heading, *lines]))
        if (done := max(self.checkpoints(), default=0)) > updates:
            raise InputError(f"run.updates is {updates}, but '{self.path}' has already done {done}.")

    def begin(self, config: Config, identity: Identity, done: int, ds_config: dict[str, Any] | None) -> None:
        """Records the job, and drops whatever an earlier attempt wrote after update `done`."""
        if done == config.run.updates:
            return
        run_id = self.record()["id"] if self._has_results() else uuid.uuid4().hex[:12]
        record = {"format": FORMAT, "id": run_id, "identity": identity}
        write_atomically(self.path / "run.json", json.dumps(record, indent=2))
        write_atomically(
            self.path / "config.yaml", yaml.safe_dump(_anchored(config).model_dump(mode="json"), sort_keys=False)
        )
        for name in ("COMPLETE", "ds_config.json"):
            (self.path / name).unlink(missing_ok=True)
        if ds_config is not None:
            write_atomically(self.path / "ds_config.json", json.dumps(ds_config, indent=2))
        for samples in ("rollouts", "eval"):
            for update, folder in _by_update(self.path / samples).items():
                if update > done or not done:
                    shutil.rmtree(folder)
        for log in (self.metrics, self.evaluations):
            if log.exists():
                *lines, _ = log.read_text(encoding="utf-8").split("\n")  # a line without an end was cut by a crash
                write_atomically(
                    log, "".join(f"{line}\n" for line in lines if done and json.loads(line)["update"] <= done)
                )

    def finish(self) -> None:
        (self.path / "COMPLETE").touch()

    def _has_results(self) -> bool:
        return bool(self.checkpoints()) or (self.metrics.exists() and self.metrics.stat().st_size > 0)


def _anchored(config: Config) -> Config:
    """With an absolute path for a local model, so that `export` finds it from anywhere."""
    model = Path(config.model.path).expanduser()
    return override(config, {"model.path": model.resolve()}) if model.exists() else config
