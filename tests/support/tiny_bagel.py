"""A tiny random BAGEL, and small jobs on it."""

from helpers import (
    DEVICE,
    same_bytes,
    write_jsonl,
)
from make_model import write_model
from PIL import Image
from plain_bagel import END, OPEN
from safetensors.torch import load_file, save_file

from mmcot_ds.config.loader import override
from mmcot_ds.experience.collector import choose_prompts
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.rollout.engine import RolloutEngine
from mmcot_ds.rollout.scheduling import StaticSchedule
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models

SIZES = {"model__bagel__vae_sides": [16, 32], "model__bagel__vit_sides": [14, 28]}
FLOW = {"height": 32, "width": 32, "timesteps": 5, "window_within": 4, "guidance_interval": [0.6, 1]}
FIRST_IMAGE = {"rollout__max_images": 1, "rollout__image_first": True}


def change_weights(folder, change, file="ema.safetensors"):
    tensors = {name: x.clone() for name, x in load_file(folder / file).items()}
    change(tensors)
    save_file(tensors, folder / file)


def write_assets(assets):
    """Ends its texts and opens images far more often than chance."""

    def lean(tensors):
        tensors["language_model.model.embed_tokens.weight"][:, 0] = 8
        tensors["language_model.lm_head.weight"][:, 0] = 0
        tensors["language_model.lm_head.weight"][END : OPEN + 1, 0] = 0.7

    for name, seed in [("bagel", 0), ("bagel-teacher", 1)]:
        change_weights(write_model(assets / name, seed=seed), lean)
    Image.effect_mandelbrot((50, 50), (-2, -1, 1, 1), 9).save(assets / "shown.png")
    rows = [
        {"prompt": f"draw {'it ' * 9 * i}{i}", "answer": i} | ({"image": "shown.png"} if i % 2 else {})
        for i in range(4)
    ]
    write_jsonl(assets / "bagel.jsonl", rows)
    return assets / "bagel"


def small_job(configure, bagel, backend="fsdp2", objective="grpo", **changes):
    settings = SIZES | {f"rollout__flow__{key}": value for key, value in FLOW.items()}
    settings |= {"data__train": bagel.parent / "bagel.jsonl", "rollout__max_images": 2, "rollout__samples": 3}
    settings |= {"teacher__path": bagel.parent / "bagel-teacher"} if objective in ("opd", "both") else {}
    return configure(backend, "bagel", objective, **settings | changes)


class Plain:
    """One process, with no backend."""

    def __init__(self, config):
        self.job = prepare_job(config, DEVICE)
        self.policy = load_models(self.job, DEVICE).student.place(DEVICE)

    def sample(self, seed=0):
        self.job.__dict__["config"] = config = override(self.job.config, {"run.seed": seed})
        batch, engine = (
            choose_prompts(self.job.train, self.job.config, 1),
            RolloutEngine(self.policy, config.rollout, self.job.medium, DEVICE),
        )
        return sorted(engine.generate(batch, StaticSchedule(len(batch), 0, 1)), key=lambda t: t.key)

    def gap(self, trajectories):
        scores = Scorer(self.job.medium, self.job.config, DEVICE).score(self.policy, trajectories)
        return any(not same_bytes(each.factor_log_probs, each.old_factor_log_probs) for each in scores.values())
