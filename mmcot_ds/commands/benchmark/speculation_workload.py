"""The workload `speculation`, which times rollouts of a real model with `rollout.speculation` off and on."""

import json
import random
import statistics
from dataclasses import replace
from functools import partial

import torch

from mmcot_ds.commands.benchmark.inputs import WorkloadSpec
from mmcot_ds.commands.benchmark.ours import job_config
from mmcot_ds.commands.benchmark.report import Report
from mmcot_ds.commands.benchmark.timing import Figures, now, run_isolated, spread
from mmcot_ds.core.serialization import digest
from mmcot_ds.core.trajectory import Trajectory
from mmcot_ds.experience.collector import choose_prompts
from mmcot_ds.parallel.context import join_ranks
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.rollout.scheduling import StaticSchedule
from mmcot_ds.rollout.serving import Rollout
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models

_PUBLISHER = "HuggingFaceTB"
_PEOPLE = ("baker", "farmer", "teacher", "sailor", "doctor", "painter", "miller", "tailor")
_VERBS = ("bought", "found", "sold", "carried", "counted", "lost", "painted", "borrowed")
_THINGS = ("apples", "baskets", "candles", "ladders", "maps", "blankets", "spoons", "barrels")
_PLACES = ("market", "harbour", "mill", "station", "bridge", "library", "orchard", "castle")
_SENTENCES = (
    "The ferry left the harbour an hour late because of the fog.",
    "A crowd had gathered outside the bakery long before it opened.",
    "Nobody in the village could remember a colder winter.",
    "The old bridge was closed while workers replaced its wooden beams.",
    "Her brother spent the afternoon repairing a fence behind the barn.",
    "Several children were flying kites on the hill above the school.",
    "By noon the market had run out of eggs, honey and fresh fish.",
    "The doctor arrived on a bicycle, carrying a small leather bag.",
    "Heavy rain had turned the road to the mill into a stream.",
    "An inspector from the city asked to see last year's accounts.",
    "Two fishermen argued about whose net had been torn.",
    "In the evening the mayor gave a short speech about the new library.",
    "Smoke rose from the chimneys as the sun went down.",
    "A letter from the coast brought news of a shipwreck.",
    "The teacher read a story aloud while the class drew maps.",
    "Most of the apples were picked before the first frost.",
    "Someone had left a lantern burning in the church tower.",
    "The night train stopped only long enough to unload the mail.",
)
_RUN_TOKENS = 4  # A token counts as repeated if it ends a run of this many tokens that the prompt has too.


def _repeating(rng: random.Random) -> list[dict[str, str]]:
    """Asks for a second copy of a numbered list. So small a model rewrites much of a text that it sees only once."""
    text = "\n".join(f"{number}. {sentence}" for number, sentence in enumerate(rng.sample(_SENTENCES, 10), 1))
    request = {"role": "user", "content": f"Repeat this text exactly:\n{text}"}
    return [request, {"role": "assistant", "content": text}, request]


def _novel(rng: random.Random) -> list[dict[str, str]]:
    words = map(rng.choice, (_PEOPLE, _VERBS, range(2, 100), _THINGS, _PLACES))
    opening = "The {} {} {} {} at the {}.".format(*words)
    return [{"role": "user", "content": f"Write a long story that begins like this: {opening}"}]


# Each task has its temperature. At 1, the slowest of a batch's copies usually strays far from its list.
_TASKS = {"repeating": (_repeating, 0.7), "straying": (_repeating, 1.0), "novel": (_novel, 1.0)}


class _CountingEngine(RolloutEngine):
    """Notes how many decode steps its last batch took."""

    steps = 0

    def serve(self, rollout: Rollout) -> None:
        super().serve(rollout)
        self.steps = rollout.steps


def speculation(spec: WorkloadSpec, report: Report) -> None:
    """Times tasks whose answers repeat their prompt, stray from it, or repeat nothing. Each task is a side."""
    if not spec.model_path.exists():
        from huggingface_hub import snapshot_download

        patterns = ["*.json", "*.txt", "*.safetensors"]
        snapshot_download(f"{_PUBLISHER}/{spec.model}", local_dir=spec.model_path, allow_patterns=patterns)
    for name, (conversation, temperature) in _TASKS.items():
        case = replace(spec, folder=spec.folder / name)
        case.folder.mkdir()
        rng = random.Random(0)
        rows = [{"prompt": conversation(rng)} for _ in range(spec.prompts * (spec.repeats + 1))]
        case.data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        report.record(name, partial(run_isolated, partial(time_speculation, case, temperature)))


@torch.no_grad()
def time_speculation(spec: WorkloadSpec, temperature: float) -> Figures:
    """Samples each batch without speculation and with it, and checks that the two give the same bytes."""
    config = job_config(spec, {"rollout.temperature": temperature})
    seconds: dict[bool, list[float]] = {False: [], True: []}
    steps: dict[bool, list[int]] = {False: [], True: []}
    trajectories: list[Trajectory] = []
    with join_ranks(config.parallel) as context:
        job = prepare_job(config, context.device, context.world_size)
        policy = load_models(job, context.device).student.place(context.device)
        settings = {is_on: job.config.rollout.model_copy(update={"speculation": is_on}) for is_on in seconds}
        engines = {is_on: _CountingEngine(policy, settings[is_on], job.medium, context.device) for is_on in seconds}
        for update in range(1, spec.repeats + 2):
            batch = choose_prompts(job.train, job.config, update)
            digests = []
            for is_on, engine in engines.items():
                began = now(spec.device)
                sampled = engine.generate(batch, StaticSchedule(len(batch), 0, 1))
                seconds[is_on].append(now(spec.device) - began)
                steps[is_on].append(engine.steps)
                digests.append(sorted(map(digest, sampled)))
            if digests[0] != digests[1]:
                raise RuntimeError(f"Speculation changed the trajectories of batch {update}.")
            trajectories += sampled
    off, on = seconds[False][1:], seconds[True][1:]  # The first batch is the warm-up.
    timed = trajectories[spec.batch_size :]
    lengths = [len(trajectory.text_ids) for trajectory in timed]
    return {
        "off_seconds": spread(off),
        "on_seconds": spread(on),
        "speedup": spread([plain / guessing for plain, guessing in zip(off, on, strict=True)]),
        "off_steps": spread(steps[False][1:]),
        "on_steps": spread(steps[True][1:]),
        "temperature": temperature,
        "mean_length": statistics.fmean(lengths),
        "repeated_share": sum(map(_repeated_tokens, timed)) / sum(lengths),
    }


def _repeated_tokens(trajectory: Trajectory) -> int:
    """Returns how many of the response's tokens repeat its prompt."""
    ids = trajectory.input_ids.tolist()
    runs = [tuple(ids[max(0, end - _RUN_TOKENS) : end]) for end in range(1, len(ids) + 1)]
    in_prompt = set(runs[: trajectory.prompt_length])
    return sum(run in in_prompt for run in runs[trajectory.prompt_length :])
