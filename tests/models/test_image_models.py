"""Seeing and drawing in one process, against unmodified transformers."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from helpers import DEVICE, relative_error, same_bytes, write_jsonl
from multimodal import CODEC, END, PLACEHOLDER, START, TOWERS, Stock, chosen, files_of, image_processor
from PIL import Image

from mmcot_ds import ImageBlock, TextBlock
from mmcot_ds.core.serialization import digest
from mmcot_ds.experience.collector import choose_prompts
from mmcot_ds.learner.scoring import Scorer
from mmcot_ds.rollout.engine import STEPS_AHEAD, RolloutEngine
from mmcot_ds.rollout.scheduling import StaticSchedule
from mmcot_ds.run.job import prepare_job
from mmcot_ds.run.job_models import load_models


class Plain:
    """A job's student on no backend."""

    def __init__(self, config):
        self.job = prepare_job(config, DEVICE)
        self.config, self.policy = self.job.config, load_models(self.job, DEVICE).student.place(DEVICE)

    def sample(self, imposed=None, **changes):
        batch = replace(choose_prompts(self.job.train, self.job.config, 1), imposed_codes=imposed or {})
        engine = RolloutEngine(self.policy, self.config.rollout.model_copy(update=changes), self.job.medium, DEVICE)
        return sorted(engine.generate(batch, StaticSchedule(len(batch), 0, 1)), key=lambda t: t.key)

    def score(self, trajectories):
        return Scorer(self.job.medium, self.config, DEVICE).score(self.policy, trajectories)


@pytest.fixture
def plain(configure, pictures):
    common = {"data__train": pictures / "pictures.jsonl", "data__shuffle": False, "rollout__max_text_tokens": 6}
    return lambda family, **changes: Plain(configure(family=family, **common | changes))


DRAWING = {"rollout__max_images": 3, "rollout__temperature": 0.9, "rollout__image_temperature": 1.3}
CASES = [
    *((family, {"model__vision__train": True}) for family in TOWERS[:4]),
    ("idefics3", {"model__vision__train": True, "model__activation_checkpointing": True}),
    ("qwen3_vl", {}),
    ("janus", DRAWING | {"model__vision__train": True}),
    ("janus", DRAWING | {"rollout__guidance": 3, "rollout__image_first": True}),
    ("drawer", DRAWING),
    ("drawer", DRAWING | {"rollout__guidance": 2}),
]


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_log_probs_and_gradients_match_transformers(plain, family, changes):
    ours = plain(family, **changes)
    trajectories, rollout, stock = ours.sample(), ours.config.rollout, Stock(ours.config.model.path, ours.config)
    temperatures = rollout.temperature, rollout.image_temperature
    each = [stock.distributions(t, files_of(ours.config, t.prompt_index), temperatures) for t in trajectories]
    assert any("image" in found for found in each) == (rollout.max_images > 0)
    for modality, scores in ours.score(trajectories).items():
        expected = torch.cat([chosen(*found[modality]) for found in each if modality in found])
        assert (scores.old_factor_log_probs.cpu() - expected).abs().max() < 1e-4
        weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
        (scores.factor_log_probs * weights.to(DEVICE)).sum().backward(retain_graph=True)
        (expected * weights).sum().backward(retain_graph=True)
    mine, theirs = dict(ours.policy.named_parameters()), dict(stock.model.named_parameters())
    assert any("vis" in name and "head" not in name for name in mine) == ours.config.model.vision.train
    for part in [
        list(mine),
        *([n for n, used in ours.policy.needs().items() if used == u] for u in set(ours.policy.needs().values())),
    ]:
        assert relative_error({n: mine[n].grad for n in part}, {n: theirs[n].grad for n in part}) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "changes"), CASES)
def test_slots_threads_and_packing_change_no_bit(plain, family, changes, dtype, monkeypatch):
    ours, threads = plain(family, model__dtype=dtype, **changes), torch.get_num_threads()
    first = ours.sample()
    monkeypatch.setitem(STEPS_AHEAD, DEVICE.type, 1 - STEPS_AHEAD[DEVICE.type])
    torch.set_num_threads(3)
    try:
        assert list(map(digest, ours.sample(slots=3, cuda_graphs=False))) == list(map(digest, first))
    finally:
        torch.set_num_threads(threads)
    for packing in (first[::-1], first[8:], first[5:6]):
        for scores in ours.score(packing).values():
            assert same_bytes(scores.factor_log_probs, scores.old_factor_log_probs)


def test_the_sequence_format(plain):
    trajectories = plain("drawer", rollout__samples=24, **DRAWING).sample()
    assert set(Counter(len(t.images) for t in trajectories)) == {0, 1, 2, 3}
    assert {(t.stop_reason, t.valid) for t in trajectories if t.images} == {("eos", True), ("length", False)}
    for t in trajectories:
        assert [type(block) for block in t.blocks] == [TextBlock, ImageBlock] * len(t.images) + [TextBlock]
        *opening, last = (block.token_ids.tolist() for block in t.blocks[::2])
        assert all(tokens[-1] == START and START not in tokens[:-1] and len(tokens) <= 6 for tokens in opening)
        assert START not in last and (last[-1] in (0, 1) if t.valid else len(last) == 6)
        assert not {PLACEHOLDER, END} & set(t.text_ids.tolist())
        assert all(image.token_ids.tolist() == [PLACEHOLDER] * 4 + [END] for image in t.images)
        assert not t.images or t.sampled_visual_codes.shape == t.visual_old_factor_log_probs.shape == (
            4 * len(t.images),
            3,
        )


@pytest.mark.parametrize("family", ["qwen2_5_vl", "drawer"])
def test_a_placeholder_with_a_huge_logit_is_masked_alike_in_sampling_and_scoring(plain, family):
    ours = plain(family)
    before = ours.sample()
    ours.policy.lm_head.weight.data[PLACEHOLDER] *= 1000
    after = ours.sample()
    assert list(map(digest, after)) == list(map(digest, before))
    assert same_bytes(ours.score(after)["text"].log_probs, torch.cat([t.text_old_log_probs for t in after]))


def test_imposed_images_change_only_what_follows_them(plain):
    ours, codes = plain("drawer", **DRAWING), torch.arange(12).view(4, 3) % 5
    before = ours.sample()
    after = ours.sample({t.key: [codes] for t in before})
    for old, new in zip(before, after, strict=True):
        assert same_bytes(old.blocks[0].old_log_probs, new.blocks[0].old_log_probs)
        assert all(torch.equal(image.codes, codes) for image in new.images)
        assert not old.images or not same_bytes(old.blocks[2].old_log_probs, new.blocks[2].old_log_probs)


@pytest.mark.parametrize("family", ["idefics3", "janus"])
def test_prompts_are_those_of_transformers_processor(plain, pictures, family):
    ours = plain(family)
    sizes = {"image_seq_len": 4} if family == "idefics3" else {"num_image_tokens": 4}
    tokenizer = transformers.AutoTokenizer.from_pretrained(pictures / family)
    processor = getattr(transformers, f"{family.title()}Processor")(image_processor(family), tokenizer, **sizes)
    mark, images = tokenizer.convert_ids_to_tokens(PLACEHOLDER), [Image.open(f) for f in files_of(ours.config, 0)]
    expected = processor(text=f"<|turn|>1+{mark}2{mark}=?<|end|><|turn|>\n", images=images, return_tensors="pt")
    assert ours.job.train.packed.prompt(0).ids.tolist() == expected["input_ids"][0].tolist()


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its Janus can't generate an image")
def test_janus_draws_and_decodes_the_image_that_transformers_generates(plain, pictures, tmp_path):
    data = write_jsonl(tmp_path / "d.jsonl", [{"prompt": text} for text in ("abc", "12+3", "h", "0=?")])
    settings = {"max_images": 1, "image_first": True, "guidance": 5, "image_temperature": 1e-4, "samples": 1}
    ours = plain("janus", data__train=data, **{f"rollout__{key}": value for key, value in settings.items()})
    stock = transformers.JanusForConditionalGeneration.from_pretrained(pictures / "janus")
    generation = transformers.GenerationConfig(
        do_sample=False, guidance_scale=5, pad_token_id=1, bos_token_id=39, max_length=40,
        generation_kwargs={"boi_token_id": START},
    )  # fmt: skip
    codec, processor, drawn = ours.job.medium.format.codec, image_processor("janus"), set()
    for t in ours.sample():
        ids = torch.cat([t.prompt_ids, torch.tensor([START])])[None]
        tokens = stock.generate(ids, torch.ones_like(ids), generation_mode="image", generation_config=generation)
        assert t.sampled_visual_codes.tolist() == tokens.T.tolist()
        with torch.no_grad():
            expected = ((stock.decode_image_tokens(tokens)[0] + 1) * 127.5).clamp(0, 255)
        assert np.abs(np.asarray(codec.decode(t.sampled_visual_codes)) - expected.numpy()).max() <= 1.01
        drawn.add(str(tokens))
    assert len(drawn) > 1
    image = Image.open(pictures / "b.png")
    expected = stock.model.vqmodel.encode(processor([image], return_tensors="pt")["pixel_values"], return_dict=True)
    assert codec.encode(image).flatten().tolist() == expected.image_tokens.flatten().tolist()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_vl"])
def test_codes_attach_to_any_model_and_start_from_the_seed_alone(plain, family):
    found = []
    for global_seed in (0, 1):
        torch.manual_seed(global_seed)
        ours = plain(family, model__codec=CODEC, rollout__samples=8, **DRAWING)
        trajectories = ours.sample()
        found.append(list(map(digest, trajectories)))
    assert found[0] == found[1] and any(t.images for t in trajectories)
    scores = ours.score(trajectories)["image"]
    assert same_bytes(scores.factor_log_probs, scores.old_factor_log_probs)
    assert scores.entropies.min() > 0.95 * 3 * np.log(5)
