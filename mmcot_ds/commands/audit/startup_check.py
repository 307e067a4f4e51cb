"""The audit goes through the real start-up and checkpoint load on every rank, and stops before the first rollout."""

import json
import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers.utils.logging import disable_progress_bar

from mmcot_ds.artifacts.files import write_atomically
from mmcot_ds.artifacts.phases import Phases
from mmcot_ds.commands.audit.network_check import time_collectives
from mmcot_ds.config.schema import Config
from mmcot_ds.core.log import show_log
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.run.startup import start
from mmcot_ds.run.train import announcement

logger = logging.getLogger(__name__)


def audit(config: Config, network_seconds: float) -> None:
    """Starts the job on this rank, and writes two reports into the run's folder. Every rank must call this.

    `provenance-rank-R.json` compares the job with the stored run, and is written even if they differ.
    `startup-passed-rank-R.json` is written only after all the ranks have started. The network is tested first, and each
    part of that test may take `network_seconds`.
    """
    show_log()
    disable_progress_bar()
    folder = Path(config.run.output_dir).expanduser()
    # This comes before the ranks connect, since that may be the very thing that fails.
    if os.environ.get("RANK", "0") == "0":
        _remove_earlier_reports(folder)
    with join_ranks(config.parallel, network_seconds) as context, ExitStack() as cleanup:
        collective_seconds = time_collectives(context, network_seconds)
        if context.is_main and context.world_size > 1:
            times = [f"{seconds:.3f} s for {group}" for group, seconds in collective_seconds.items()]
            logger.info("The network works. An all-reduce took %s.", " and ".join(times))

        def write_provenance(comparison: dict[str, Any]) -> None:
            write_atomically(folder / f"provenance-rank-{context.rank}.json", json.dumps(comparison, indent=2))

        phases = Phases(context)
        started = start(config, context, cleanup, phases, write_provenance)
        assert started.trainer is not None
        report = {
            "rank": context.rank,
            "world_size": context.world_size,
            "place": context.places[context.rank],
            "checkpoint_update": started.done,
            "damaged_checkpoints": [path.name for path in started.damaged],
            "owned_parameters": sum(len(shard.master) for shard in started.trainer.backend.shards()),
            "collective_seconds": collective_seconds,
            **phases.take_times(),
            **phases.take_memory(),
        }
        context.barrier()
        write_atomically(folder / f"startup-passed-rank-{context.rank}.json", json.dumps(report, indent=2))
        context.barrier()
        if context.is_main:
            logger.info("PASSED: every rank started. A run would begin with:\n%s", announcement(started, context))


def _remove_earlier_reports(folder: Path) -> None:
    """Removes the reports of an earlier audit, which would otherwise pass for this one's if this one failed."""
    for pattern in ("provenance-rank-*.json", "startup-passed-rank-*.json"):
        for stale in folder.glob(pattern):
            stale.unlink()
