"""Tiny models that see or draw, data for them, and their distributions on unmodified transformers."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from helpers import STOP_TOKENS, TOKENS, read_jsonl, saved, write_jsonl, write_model, write_tokenizer
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from mmcot_ds import ImageBlock

TOWERS = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "janus")
START, PLACEHOLDER, END, VIDEO = range(len(TOKENS), len(TOKENS) + 4)
ROW_TAGS = [f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)]
MARKS = {
    "idefics3": ["<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>", *ROW_TAGS],
    "qwen": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    "janus": ["<begin_of_image>", "<image_placeholder>", "<end_of_image>"],
    "drawer": ["<|draw|>", "<|code|>", "<|drawn|>"],
}
CODEC = {"name": "pixels", "width": 2, "height": 2, "grey": False, "levels": 5, "pixels_per_position": 1}
TEXT = {
    "hidden_size": 48, "intermediate_size": 53, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 40,
    "num_key_value_heads": 2, "max_position_embeddings": 4096, "bos_token_id": None, "eos_token_id": 1,
    "pad_token_id": 1,
}  # fmt: skip
TILES = {"hidden_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 2}
QWEN = {"hidden_size": 24, "intermediate_size": 29, "depth": 2, "num_heads": 2, "patch_size": 2, "out_hidden_size": 48}


def _config(family):
    if family in ("idefics3", "smolvlm"):
        return {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TILES | {"intermediate_size": 29}}
    if family == "janus":
        vq = {
            "num_embeddings": 11, "base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1,
            "embed_dim": 4, "latent_channels": 8, "projection_dim": 48, "image_token_embed_dim": 48, "num_patches": 2,
        }  # fmt: skip
        vision = TILES | {"image_size": 4, "projection_dim": 48, "num_image_tokens": 4, "mlp_ratio": 2.0}
        return {"text_config": TEXT | {"model_type": "llama"}, "vision_config": vision, "vq_config": vq}
    rotary = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 2, 1]}}
    ids = {"vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": VIDEO}
    if family == "qwen2_5_vl":
        return ids | {
            "text_config": TEXT | rotary,
            "vision_config": QWEN | {"window_size": 8, "fullatt_block_indexes": [1]},
        }
    vision = QWEN | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    return ids | {"text_config": TEXT | rotary | {"head_dim": 12}, "vision_config": vision}


def image_processor(family):
    if family == "janus":
        return transformers.JanusImageProcessorPil(
            size={"height": 4, "width": 4}, min_size=1, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )
    if family.startswith("qwen"):
        return transformers.Qwen2VLImageProcessorPil(patch_size=2, size={"shortest_edge": 16, "longest_edge": 400})
    name = "Idefics3ImageProcessorPil" if family == "idefics3" else "SmolVLMImageProcessorPil"
    return getattr(transformers, name)(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})


def _auto_class(family):
    return transformers.JanusForConditionalGeneration if family == "janus" else transformers.AutoModelForImageTextToText


def write_tower_model(folder, family, seed=0):
    config = transformers.AutoConfig.for_model(family, image_token_id=PLACEHOLDER, **_config(family))
    config.pad_token_id, config.tie_word_embeddings = 1, family == "qwen3_vl"
    model = _auto_class(family)(config) if family == "janus" else _auto_class(family).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = name.endswith("weight") and parameter.ndim == 1
            parameter.normal_(float(is_scale), 0.12, generator=generator)
    model.generation_config.eos_token_id = STOP_TOKENS
    model.save_pretrained(folder)
    image_processor(family).save_pretrained(folder)
    marks = MARKS["qwen" if family.startswith("qwen") else "janus" if family == "janus" else "idefics3"]
    image = "".join(marks[:3]) if family.startswith("qwen") else marks[1]
    template = (
        "{% for m in messages %}<|turn|>{% for part in m['content'] %}"
        f"{{{{ '{image}' if part['type'] == 'image' else part['text'] }}}}"
        "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>\n{% endif %}"
    )
    named = dict(zip(("boi_token", "image_token", "eoi_token"), marks, strict=False)) if family == "janus" else {}
    special = [TOKENS[0], TOKENS[2], *marks]
    write_tokenizer(folder, TOKENS + marks, chat_template=template, extra_special_tokens=special, **named)
    return folder


class CodeWeights(nn.Module):
    """As docs/images.md gives them, for 4 positions of 3 factors with 5 values."""

    def __init__(self, width):
        super().__init__()
        self.embeddings, self.places, self.head = (
            nn.Embedding(15, width),
            nn.Embedding(4, width),
            nn.Linear(width, 15, False),
        )


def write_drawer(folder, seed=0, **settings):
    """A Qwen2 with attached codes. One feature of every token's embedding makes it open images often."""
    tokens = TOKENS + MARKS["drawer"]
    write_model(folder, "qwen2", seed, tokens=tokens, **settings)
    write_tokenizer(folder, tokens, extra_special_tokens=[TOKENS[0], TOKENS[2], *MARKS["drawer"]])
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][:, 0], weights["lm_head.weight"][:, 0] = 2, 0
    weights["lm_head.weight"][START, 0] = 0.7
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    generator = torch.Generator().manual_seed(seed)
    shapes = CodeWeights(weights["lm_head.weight"].shape[1]).state_dict()
    codes = {name: 0.15 * torch.randn(x.shape, generator=generator) for name, x in shapes.items()}
    save_file(codes, folder / "image_codes.safetensors")
    (folder / "image_codes.json").write_text(json.dumps({"format": 1, "codec": CODEC}))
    return folder


def write_assets(folder):
    for family in TOWERS:
        write_tower_model(folder / family, family)
    write_drawer(folder / "drawer")
    write_drawer(folder / "drawing-teacher", seed=1, hidden_size=48, num_attention_heads=3, num_key_value_heads=1)
    rng = np.random.default_rng(0)
    for name, size in {"a": (8, 8), "b": (20, 12), "c": (7, 17), "d": (8, 8)}.items():
        Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).save(folder / f"{name}.png")
    hint = [{"type": "image", "image": "c.png"}, {"type": "text", "text": "a"}]
    rows = [
        {"question": "1+<image>2<image>=?", "images": ["b.png", "c.png"]},
        {"question": "abc abc"},
        {"question": "3=?", "image": "a.png"},
        {"question": "3=?", "image": "d.png"},
    ]
    write_jsonl(
        folder / "pictures.jsonl", [row | {"answer": str(i), "privileged_context": hint} for i, row in enumerate(rows)]
    )
    return folder


def files_of(config, row):
    record = read_jsonl(Path(config.data.train))[row]
    return [Path(config.data.train).parent / name for name in record.get("images") or [record.get("image")] if name]


def pixel_codes(file):
    return (
        (torch.tensor(np.array(Image.open(file).resize((2, 2), Image.Resampling.BOX))).view(4, 3) / 255 * 4)
        .round()
        .long()
    )


class Stock:
    """An unmodified transformers model in float64. Hooks put the codes' embeddings in, and read the hidden states."""

    def __init__(self, path, config, update=0):
        self.family = json.loads((Path(path) / "config.json").read_text())["model_type"]
        loader = _auto_class(self.family) if self.family in TOWERS else transformers.AutoModelForCausalLM
        self.model, self.config = loader.from_pretrained(path), config
        self.vocabulary = len(transformers.AutoTokenizer.from_pretrained(path))
        if update and (rank := config.model.lora.rank):
            get_peft_model(self.model, LoraConfig(r=rank, lora_alpha=rank, target_modules=r"(?!.*vis).*layers.*_proj"))
        if (file := Path(path) / "image_codes.safetensors").exists():
            self.model.image_codes = CodeWeights(self.model.config.hidden_size)
            self.model.image_codes.load_state_dict(load_file(file))
        if update:
            assert not self.model.load_state_dict(saved(config.run.output_dir, update=update), False).unexpected_keys
        self.model.double()
        self.draws = self.family == "janus" or file.exists()

    def distributions(self, trajectory, files=(), temperatures=(1, 1)):
        """Log-probs [text tokens, 1, vocabulary] and [positions, factors, size], and what was chosen from each."""
        is_text, is_code, drawn, may_draw = [], [], 0, []
        for block in trajectory.blocks:
            is_image, length = isinstance(block, ImageBlock), len(block.token_ids)
            is_text += [not is_image] * length
            is_code += [is_image and token == PLACEHOLDER for token in block.token_ids.tolist()]
            may_draw += [] if is_image else [drawn < self.config.rollout.max_images] * length
            drawn += is_image
        is_text, is_code, start = torch.tensor(is_text), torch.tensor(is_code), trajectory.prompt_length
        response, codes = trajectory.input_ids[start:], trajectory.sampled_visual_codes
        hidden, logits = self._run(trajectory.prompt_ids, response, is_code, codes, files)
        masked = torch.zeros(len(may_draw), self.vocabulary, dtype=torch.bool)
        masked[:, [PLACEHOLDER, *[END] * self.draws, *[VIDEO] * self.family.endswith("_vl")]] = True
        masked[:, START] = ~torch.tensor(may_draw) & self.draws
        text = (logits[is_text, : self.vocabulary] / temperatures[0]).masked_fill(masked, -200).log_softmax(-1)
        found = {"text": (text[:, None], response[is_text, None])}
        if drawn:
            logits = self._code_logits(hidden[is_code])
            if (scale := self.config.rollout.guidance) != 1 and not self.config.uses("sft"):
                blank = trajectory.prompt_ids.where(trajectory.prompt_ids == START, 1)
                unconditional = self._code_logits(self._run(blank, response, is_code, codes, ())[0][is_code])
                logits = unconditional + scale * (logits - unconditional)
            found["image"] = ((logits.view(*codes.shape, -1) / temperatures[1]).log_softmax(-1), codes)
        return found

    def _code_logits(self, hidden):
        return (self.model.model.generation_head if self.family == "janus" else self.model.image_codes.head)(hidden)

    def _embed(self, codes):
        if self.family == "janus":
            return self.model.prepare_embeddings_for_image_generation(codes[:, 0])
        weights = self.model.image_codes
        return weights.embeddings(codes + torch.tensor([0, 5, 10])).sum(1) + weights.places(
            torch.arange(len(codes)) % 4
        )

    def _run(self, prompt, response, is_code, codes, files):
        """The hidden states and logits that predict each token of the response."""
        ids, inputs, kept = torch.cat([prompt, response]), {}, []
        coded = torch.cat([(prompt == PLACEHOLDER) & (self.family not in TOWERS), is_code])
        if files and self.family in TOWERS:
            images = [Image.open(file) for file in files]
            inputs = dict(
                image_processor(self.family)(
                    images if "_vl" in self.family or self.family == "janus" else [images], return_tensors="pt"
                )
            )
            inputs = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
            inputs |= {"mm_token_type_ids": (ids == PLACEHOLDER).int()[None]} if "_vl" in self.family else {}
        elif files:
            codes = torch.cat([*map(pixel_codes, files), codes.view(-1, 3)])

        def put_codes(module, _, output):
            return output.index_put((torch.tensor(0), coded), self._embed(codes)) if coded.any() else output

        with (
            self.model.get_input_embeddings().register_forward_hook(put_codes),
            self.model.lm_head.register_forward_pre_hook(lambda _, given: kept.append(given[0])),
        ):
            self.model.base_model.rope_deltas = None  # Qwen keeps them from the last call
            logits = self.model(input_ids=ids.masked_fill(coded, 3)[None], use_cache=False, **inputs).logits
        return kept[0][0, len(prompt) - 1 : -1], logits[0, len(prompt) - 1 : -1]


def chosen(log_probs, choices):
    return log_probs.gather(2, choices[:, :, None])[:, :, 0]
