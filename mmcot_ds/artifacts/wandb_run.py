"""Logs a run to wandb. A fault in wandb causes a warning, and never ends the training."""

import html
import json
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from mmcot_ds.artifacts.callback import Callback
from mmcot_ds.artifacts.run_directory import RunDirectory
from mmcot_ds.artifacts.transcript import Part, thumbnail_url
from mmcot_ds.config.run import TrackingConfig
from mmcot_ds.config.schema import Config
from mmcot_ds.core.errors import InputError

logger = logging.getLogger(__name__)

_DEFAULT_PROJECT = "mmcot-ds"
# Without a limit, wandb would keep the finished job and its GPUs waiting for as long as its server is down.
_FINISH_SECONDS = 300
# How long to wait for wandb's service process to end, after a run has failed to start online.
_TEARDOWN_SECONDS = 5
_TABLE_FIELDS = ("prompt", "completion", "reward", "route", "stop_reason")


def wandb_mode(config: TrackingConfig) -> str:
    """Returns the mode in which to start wandb, such as "online", "offline" or "disabled".

    The choice is not left to wandb, because wandb would stop the run to ask for a login.
    """
    asked = os.environ.get("WANDB_MODE") if config.wandb == "auto" else config.wandb
    if asked != "disabled" and find_spec("wandb") is None:
        if config.wandb != "auto":
            raise InputError("tracking.wandb needs the wandb package. Install it, or set tracking.wandb=disabled.")
        logger.warning("wandb is not installed, so metrics go to metrics.jsonl only.")
        return "disabled"
    if asked and asked != "online":
        return asked
    try:
        import wandb

        # A setting outranks WANDB_MODE. Without either, the mode is the one that `wandb offline` or the like stored.
        mode = wandb.setup(wandb.Settings(mode="online") if asked else None).settings.mode
        if mode != "online" or wandb.login(prompt=False, verify=False):
            return mode
    except Exception as error:
        logger.warning("wandb could not check your login, so it logs offline. %s", _describe(error))
        return "offline"
    if asked:
        raise InputError(
            "wandb is set to online, but you aren't logged in. Run `wandb login`, or set tracking.wandb=offline."
        )
    logger.info("You aren't logged in to wandb, so it logs offline. `wandb sync` can upload the run later.")
    return "offline"


class WandbLog(Callback):
    """Passes metrics and samples on to wandb, which starts in the mode that `wandb_mode` gave. No method raises."""

    def __init__(self, run: RunDirectory, mode: str) -> None:
        self._run_directory = run
        self._mode = mode
        self._run: Any = None  # It stays None if wandb can't start.
        self._has_tools = False
        self._failed_actions: set[str] = set()

    def on_start(self, update: int, config: Config) -> None:
        self._has_tools = config.environment.is_set
        self._run = _start(self._run_directory, config, self._mode)

    def on_evaluation(self, update: int, metrics: Mapping[str, Any]) -> None:
        # `on_update` closes the row of every update except 0, for which it is never called.
        self._log(metrics, update, commit=update == 0)

    def on_samples(self, update: int, samples: Sequence[Mapping[str, Any]]) -> None:
        if self._run is None:
            return
        import wandb

        with self._warning_once("log a table"):
            extras = sorted({name for sample in samples for name in sample.get("extras", ())})  # from the rewards
            data = []
            for sample in samples:
                cells = [update, *(sample[name] for name in _TABLE_FIELDS)]
                if self._has_tools:
                    cells.append(wandb.Html(_as_page(sample["response"]), data_is_not_path=True))
                cells.append([wandb.Image(image) for image in sample["images"]])
                data.append(cells + [str(sample.get("extras", {}).get(name, "")) for name in extras])
            columns = ["update", *_TABLE_FIELDS, *(["transcript"] if self._has_tools else []), "images"]
            columns += [f"logged/{name}" if name in columns else name for name in extras]
            table = wandb.Table(columns=columns, data=data)
            self._run.log({"samples": table}, step=update, commit=False)

    def on_update(self, update: int, metrics: Mapping[str, Any]) -> None:
        self._log(metrics, update, commit=True)

    def on_end(self, update: int, error: BaseException | None) -> None:
        if self._run is not None:
            with self._warning_once("finish its run"):
                self._run.finish(exit_code=int(error is not None))

    def _log(self, metrics: Mapping[str, Any], update: int, commit: bool) -> None:
        """Adds metrics to the row of an update. `commit` closes that row."""
        if self._run is not None:
            with self._warning_once("log metrics"):
                self._run.log(dict(metrics), step=update, commit=commit)

    @contextmanager
    def _warning_once(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in self._failed_actions:
                logger.warning("wandb could not %s. metrics.jsonl is not affected. %s", action, _describe(error))
            self._failed_actions.add(action)


def _as_page(parts: Sequence[Part]) -> str:
    return f'<meta charset="utf-8"><div style="font: 13px monospace; white-space: pre-wrap">{_as_html(parts)}</div>'


def _as_html(parts: Sequence[Part]) -> str:
    """Shows a response with each call, its result and its pictures in place."""
    pieces = []
    for part in parts:
        if part["type"] == "text":
            pieces.append(html.escape(part["text"]))
        elif part["type"] == "image":
            pieces.append(f'<img src="{thumbnail_url(part["image"])}">')
        else:
            call = html.escape(f"{part['name']}({json.dumps(part['arguments'], ensure_ascii=False)})")
            style = f"background: {'#fbe3e0' if part['failed'] else '#e8f0fb'}; padding: 4px"
            pieces.append(f'<div style="{style}"><b>{call}</b><br>{_as_html(part["result"])}</div>')
    return "".join(pieces)


def _start(run: RunDirectory, config: Config, mode: str) -> Any:
    """Starts wandb's run in this mode, or offline if that fails. Returns None if wandb can't start at all."""
    try:
        return _init(run, config, mode)
    except Exception as error:
        if mode == "offline":
            logger.warning("wandb could not start, so metrics go to metrics.jsonl only. %s", _describe(error))
            return None
        logger.warning("wandb could not start in the mode '%s', so it logs offline. %s", mode, _describe(error))
    _stop_service()  # The failed attempt would otherwise keep the run's id in use.
    return _start(run, config, "offline")


def _stop_service() -> None:
    """Asks wandb's service process to end, so that the next `wandb.init` starts a new one.

    A service that is still answering an earlier request can miss this one, and `wandb.teardown` then never returns.
    So it runs in a thread, for which we wait only a few seconds. That is safe, because wandb disconnects from the
    service before it starts to wait. A service that is left running ends when the training process does.
    """

    def tear_down() -> None:
        # wandb raises SystemExit if the service exits with an error.
        with suppress(Exception, SystemExit):
            import wandb

            wandb.teardown()

    thread = threading.Thread(target=tear_down, daemon=True)
    thread.start()
    thread.join(_TEARDOWN_SECONDS)


def _init(run: RunDirectory, config: Config, mode: Any) -> Any:
    """Starts a run. A `tracking` setting comes first, then what the user has told wandb, and then our default."""
    import wandb

    # wandb has read these from its environment variables and its settings files.
    users = wandb.setup().settings
    defaults = {"console": "off", "quiet": True, "finish_timeout": _FINISH_SECONDS}
    settings: dict[str, Any] = {
        key: value for key, value in defaults.items() if f"WANDB_{key.upper()}" not in os.environ
    }
    return wandb.init(
        project=config.tracking.project or users.project or _DEFAULT_PROJECT,
        name=config.tracking.name or users.run_name or run.path.resolve().name,
        id=users.run_id or run.record()["id"],
        resume=users.resume or ("allow" if mode == "online" else None),
        mode=mode,
        dir=os.environ.get("WANDB_DIR") or run.path,
        config=config.model_dump(mode="json"),
        settings=wandb.Settings(**settings),
    )


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
