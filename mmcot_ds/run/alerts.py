"""Warnings about an update, read off its metrics."""

import logging
import math

from mmcot_ds.config.schema import Config
from mmcot_ds.experience.metrics import Metrics

logger = logging.getLogger(__name__)


class Alerts:
    """Faults are reported each time; advice is given once in a run."""

    def __init__(self, config: Config, world_size: int) -> None:
        self._config, self._world_size = config, world_size
        self._advised: set[str] = set()

    def check(self, metrics: Metrics) -> None:
        heading, batches = f"Update {metrics['update']}:", metrics["micro_batches"] or 0
        if not math.isfinite(metrics["grad_norm"] or 0):
            logger.warning("%s the gradient is not finite, so all ranks skipped the step.", heading)
        if not batches:
            logger.warning("%s no loss component has a sample to train on, so the step was skipped.", heading)
        if gap := metrics["logprob_gap"]:
            logger.warning("%s logprob_gap is %g, not 0. Run `mmcot-ds verify` with this config.", heading, gap)
        if 0 < batches < self._world_size * self._config.trainer.steps_per_batch * self._config.trainer.passes:
            self._advise(heading, "there are fewer micro-batches than ranks. Lower trainer.microbatch_tokens.")
        if self._config.uses("grpo") and metrics["frac_reward_zero_std"] == 1:
            self._advise(heading, "rewards are equal within every group, which gives GRPO no gradient.")
        if self._config.is_privileged and (metrics["routes/no_context"] or 0) > 0.5:
            self._advise(heading, "for most samples teacher.template has nothing to show, so they are not distilled.")
        if (metrics["completions/clipped_ratio"] or 0) > 0.5:
            self._advise(heading, "most samples are truncated before they end. Raise rollout.max_text_tokens.")
        for name in self._config.components:
            if not metrics[f"count/{name}"]:
                self._advise(heading, f"the component {name} has a weight, but saw no tokens.")

    def _advise(self, heading: str, advice: str) -> None:
        if advice not in self._advised:
            self._advised.add(advice)
            logger.warning("%s %s This won't be repeated.", heading, advice)
