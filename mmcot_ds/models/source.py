"""Finds a model and checks it, without loading its weights."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmcot_ds import toy
from mmcot_ds.errors import InputError
from mmcot_ds.models.causal_lm import CausalLM

FAMILIES = {"llama": CausalLM, "qwen2": CausalLM, "qwen3": CausalLM}


@dataclass(frozen=True)
class ModelSource:
    setting: str  # the key that named it, for messages
    location: str  # a folder or a hub name
    config: Any
    tokenizer: Any
    stop_tokens: frozenset[int]

    @property
    def family(self) -> type[CausalLM]:
        return FAMILIES[self.config.model_type]

    @property
    def vocabulary(self) -> int:
        """How many tokens may be sampled. Heads are often padded with rows that no token has."""
        return min(len(self.tokenizer), self.config.vocab_size)

    @property
    def largest_parameter(self) -> int:
        """In elements."""
        config = self.config
        queries = config.num_attention_heads * (getattr(config, "head_dim", None) or 0)
        return config.hidden_size * max(config.vocab_size, config.intermediate_size, config.hidden_size, queries)

    @property
    def context(self) -> int:
        rotary = self.config.rope_parameters
        stretched = (
            rotary["original_max_position_embeddings"] * rotary["factor"] if rotary["rope_type"] == "yarn" else 0
        )
        return max(self.config.max_position_embeddings, int(stretched))


def open_model(path: str, setting: str) -> ModelSource:
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PretrainedConfig

    location = str(toy.model_folder()) if path == toy.MODEL else path
    if path.startswith(("/", ".", "~")) or Path(path).exists():
        location = str(Path(path).expanduser())
        if not (Path(location) / "config.json").is_file():
            raise InputError(f"{setting}: '{path}' is not a model folder: it has no config.json.")
    try:
        raw, _ = PretrainedConfig.get_config_dict(location)
    except (OSError, ValueError) as error:
        raise InputError(f"{setting}: '{path}' is not a model folder, and can't be had from the hub: {error}") from None
    if raw.get("model_type") not in FAMILIES:
        raise InputError(
            f"{setting}: '{path}' has the architecture '{raw.get('model_type')}'. Supported: {', '.join(FAMILIES)}."
        )
    config = AutoConfig.from_pretrained(location)
    feature = "quantised weights" if raw.get("quantization_config") else FAMILIES[config.model_type].unsupported(config)
    if feature:
        raise InputError(f"{setting}: '{path}' uses {feature}, which is not supported.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(location)
    except (OSError, ValueError) as error:
        raise InputError(f"{setting}: can't load the tokenizer of '{path}': {error}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when it finds no files
        raise InputError(f"{setting}: '{path}' has no tokenizer files.")
    declared = [tokenizer.eos_token_id, raw.get("eos_token_id")]
    with contextlib.suppress(OSError):  # the file is optional
        declared.append(GenerationConfig.from_pretrained(location).eos_token_id)
    stop_tokens = {i for ids in declared if ids is not None for i in (ids if isinstance(ids, list) else [ids])}
    return ModelSource(setting, location, config, tokenizer, frozenset(stop_tokens))


def check_same_vocabulary(student: ModelSource, teacher: ModelSource) -> None:
    """The teacher scores the student's very ids, so each must mean the same to both."""
    ids = list(range(student.vocabulary))
    if teacher.vocabulary < student.vocabulary:
        detail = f"{teacher.vocabulary} tokens, and the student's {student.vocabulary}"
        raise InputError(f"{teacher.setting}: the teacher's tokenizer differs: it has {detail}.")
    ours, theirs = (source.tokenizer.convert_ids_to_tokens(ids) for source in (student, teacher))
    for i in ids:
        if ours[i] != theirs[i]:
            detail = f"id {i} is {theirs[i]!r} to it, and {ours[i]!r} to the student"
            raise InputError(f"{teacher.setting}: the teacher's tokenizer differs: {detail}.")
