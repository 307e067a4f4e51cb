"""Finds a model and checks it, without loading its weights."""

import contextlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmcot_ds import toy
from mmcot_ds.config.bagel import PATCH_GRID
from mmcot_ds.config.base import Section
from mmcot_ds.config.schema import CodecConfig, ModelConfig, RolloutConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.media.codes.codec import Codec, build_codec
from mmcot_ds.media.image_processor import CodeSight, Sight
from mmcot_ds.media.sequence_format import Drawing, TokenProtocol
from mmcot_ds.models import added_codes as codes
from mmcot_ds.models.bagel import spec as bagel
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.families import FAMILIES, Family
from mmcot_ds.models.files import ModelFiles

_OF_BAGEL = (bagel.TEXT_CONFIG, bagel.VISION_CONFIG)


@dataclass(frozen=True)
class ModelSource:
    files: ModelFiles
    config: Any  # transformers'
    tokenizer: Any
    protocol: TokenProtocol
    sight: Sight | None = None
    codec: Codec | None = None
    attached: CodecConfig | None = None  # where the codes are ours rather than the family's

    @property
    def family(self) -> Family:
        return bagel.BagelFamily() if isinstance(self.protocol, FlowProtocol) else FAMILIES[self.config.model_type]

    @property
    def drawing_identity(self) -> str | None:
        """Of what turns codes or latents into images. None for a model that can't draw."""
        if isinstance(self.protocol, FlowProtocol):
            return self.protocol.autoencoder.identity
        return None if self.codec is None else self.codec.identity

    @property
    def width(self) -> int:
        return self.config.get_text_config().hidden_size

    @property
    def largest_parameter(self) -> int:
        """In elements: an upper bound."""
        text, vision = self.config.get_text_config(), getattr(self.config, "vision_config", None)
        queries = text.num_attention_heads * (getattr(text, "head_dim", None) or 0)
        drawn = max(self.codec.factors * self.codec.size, self.codec.positions) if self.codec else 0
        drawn = PATCH_GRID**2 if isinstance(self.protocol, FlowProtocol) else drawn
        rows = max(text.vocab_size, len(self.tokenizer), text.intermediate_size, self.width, queries, drawn)
        return max(self.width * rows, 16 * vision.hidden_size * max(vision.hidden_size, self.width) if vision else 0)

    @property
    def context(self) -> int:
        text = self.config.get_text_config()
        rotary = text.rope_parameters
        stretched = (
            rotary["original_max_position_embeddings"] * rotary["factor"] if rotary["rope_type"] == "yarn" else 0
        )
        return max(text.max_position_embeddings, int(stretched))


def open_model(
    path: str, setting: str, model: ModelConfig | None = None, rollout: RolloutConfig | None = None
) -> ModelSource:
    """`model` is the student's settings. A teacher's images are prepared like the student's, but it gains no codec."""
    files = ModelFiles(setting, _locate(path, setting))
    model, rollout, is_student = model or ModelConfig(path=path), rollout or RolloutConfig(), setting == "model.path"
    if _is_bagel(files):
        return _open_bagel(files, model, rollout)
    config, raw = _read_config(files)
    family, tokenizer = FAMILIES[config.model_type], _read_tokenizer(files, multimodal=bool(raw.get("vision_config")))
    if is_student:
        _refuse_unread(config.model_type, family, model, {"model.bagel.": model.bagel, "rollout.flow.": rollout.flow})
    declared, generation = [tokenizer.eos_token_id, raw.get("eos_token_id")], _generation_config(files)
    declared.append(generation.eos_token_id)
    stop_tokens = {i for ids in declared if ids is not None for i in (ids if isinstance(ids, list) else [ids])}
    placeholders = family.placeholders(config)
    vocabulary = min(len(tokenizer), config.get_text_config().vocab_size)
    protocol = TokenProtocol(
        vocabulary, frozenset(stop_tokens), tuple(token for token in placeholders if token < vocabulary),
        picture_token=placeholders[0] if placeholders else None, grid_positions=family.grid_positions,
    )  # fmt: skip
    source = ModelSource(files, config, tokenizer, protocol, family.sight(files, config, tokenizer, model.vision))
    return _with_codec(source, model.codec, is_student, generation)


def _is_bagel(files: ModelFiles) -> bool:
    with contextlib.suppress(OSError, ValueError):  # what is wrong with the name is said later
        return any(map(files.find, _OF_BAGEL))
    return False


def _open_bagel(files: ModelFiles, model: ModelConfig, rollout: RolloutConfig) -> ModelSource:
    if files.setting == "model.path":
        for_codes = RolloutConfig().model_copy(update=rollout.model_dump(include={"guidance", "image_temperature"}))
        _refuse_unread("bagel", bagel.BagelFamily(), model, {"model.codec.": model.codec, "rollout.": for_codes})
    architecture = bagel.read_architecture(files)
    tokenizer = _read_tokenizer(files, multimodal=False, config=architecture.text_config)
    protocol = bagel.flow_protocol(files, architecture, tokenizer, model.bagel, rollout)
    return ModelSource(files, architecture, tokenizer, protocol, bagel.BagelSight(model.bagel, rollout))


def _refuse_unread(architecture: str, family: Family, model: ModelConfig, unread: dict[str, Section]) -> None:
    """`unread` are the sections, by prefix, in which nothing may be set."""
    for prefix, section in (unread | {"model.vision.": model.vision}).items():
        for key, value in section.model_dump(exclude_defaults=True).items():
            if section is not model.vision or key not in family.vision_settings:
                raise InputError(f"{prefix}{key}={value} doesn't apply to the architecture '{architecture}'.")


def _locate(path: str, setting: str) -> str:
    if path == toy.MODEL:
        return str(toy.model_folder())
    if not (path.startswith(("/", ".", "~")) or Path(path).exists()):
        return path
    if not any((Path(path).expanduser() / name).is_file() for name in ("config.json", *_OF_BAGEL)):
        raise InputError(f"{setting}: '{path}' is not a model folder: it has no config.json.")
    return str(Path(path).expanduser())


def _read_config(files: ModelFiles) -> tuple[Any, dict[str, Any]]:
    from transformers import AutoConfig, PretrainedConfig

    subject = f"{files.setting}: '{files.location}'"
    try:
        raw, _ = PretrainedConfig.get_config_dict(files.location)
    except (OSError, ValueError) as error:
        raise InputError(f"{subject} is not a model folder, and can't be had from the hub: {error}") from None
    if raw.get("model_type") == "bagel":
        files.require(bagel.TEXT_CONFIG)
    if raw.get("model_type") not in FAMILIES:
        known = ", ".join([*FAMILIES, "bagel"])
        raise InputError(f"{subject} has the architecture '{raw.get('model_type')}'. Supported: {known}.")
    config = AutoConfig.from_pretrained(files.location)
    feature = "quantised weights" if raw.get("quantization_config") else FAMILIES[config.model_type].unsupported(config)
    if feature:
        raise InputError(f"{subject} uses {feature}, which is not supported.")
    return config, raw


def _read_tokenizer(files: ModelFiles, multimodal: bool, config: Any = None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(files.location, config=config)
    except (OSError, ValueError) as error:
        raise InputError(f"{files.setting}: can't load the tokenizer of '{files.location}': {error}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when it finds no files
        raise InputError(f"{files.setting}: '{files.location}' has no tokenizer files.")
    if multimodal and (template := files.find("chat_template.json")):  # the processor's, which knows of images
        tokenizer.chat_template = json.loads(template.read_text(encoding="utf-8"))["chat_template"]
    return tokenizer


def _generation_config(files: ModelFiles) -> Any:
    from transformers import GenerationConfig

    with contextlib.suppress(OSError):  # the file is optional
        return GenerationConfig.from_pretrained(files.location)
    return GenerationConfig()


def _with_codec(source: ModelSource, asked: CodecConfig, is_student: bool, generation: Any) -> ModelSource:
    tokenizer, protocol, attached, sight = source.tokenizer, source.protocol, None, source.sight
    if own := source.family.own_codec(source.files, source.config, tokenizer):
        if is_student and asked.name is not None:
            raise InputError(f"model.codec.name is set, but '{source.files.location}' has a codec of its own.")
        codec, tokens = own
    elif attached := _attached_codec(source.files, asked, is_student):
        tokenizer.add_tokens(list(codes.TOKENS), special_tokens=True)
        codec, tokens = build_codec(attached), tokenizer.convert_tokens_to_ids(list(codes.TOKENS))
        sight = sight or CodeSight(*codes.TOKENS, codec.positions)
    else:
        return source
    begin, placeholder, end = tokens
    pad = next(i for i in (generation.pad_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None)
    unblanked = tuple(i for i in (begin, generation.bos_token_id, tokenizer.bos_token_id) if i is not None)
    protocol = replace(
        protocol,
        vocabulary=max(protocol.vocabulary, max(tokens) + 1),
        forbidden=tuple({*protocol.forbidden, placeholder, end}),
        drawing=Drawing(begin, placeholder, end, codec.positions, codec.factors, pad, unblanked),
        picture_token=placeholder if protocol.picture_token is None else protocol.picture_token,
    )
    return replace(source, protocol=protocol, sight=sight, codec=codec, attached=attached)


def _attached_codec(files: ModelFiles, asked: CodecConfig, is_student: bool) -> CodecConfig | None:
    if (file := files.find(f"{codes.ATTACHED}.json")) is None:
        return asked if is_student and asked.name is not None else None
    saved = codes.saved_codec(file, files.setting)
    if saved.name != "pixels":  # a model's folder must not be able to make us run code
        if asked.name in (None, "pixels"):
            raise InputError(f"{files.setting} was trained with the codec '{saved.name}'. Name it as model.codec.name.")
        return asked
    if is_student and asked.name is not None and asked != saved:
        raise InputError(f"model.codec differs from the one that '{files.location}' was trained with: {saved}.")
    return saved


def check_teacher(student: ModelSource, teacher: ModelSource) -> None:
    """The teacher scores the student's very ids and codes, so each must mean the same to both."""
    is_bagel = any(isinstance(source.protocol, FlowProtocol) for source in (student, teacher))
    if is_bagel and student.drawing_identity != teacher.drawing_identity:
        raise InputError("teacher.path: if either of student and teacher is a BAGEL, both must be, with the same VAE.")
    if student.codec is not None and (teacher.codec is None or teacher.codec.identity != student.codec.identity):
        raise InputError("teacher.path: the student has an image codec, and the teacher must have the same.")
    ids, found = list(range(student.protocol.vocabulary)), teacher.protocol.vocabulary
    if found < len(ids):
        raise InputError(f"teacher.path: the teacher's tokenizer differs: it has {found} tokens, not {len(ids)}.")
    ours, theirs = (source.tokenizer.convert_ids_to_tokens(ids) for source in (student, teacher))
    for i in ids:
        if ours[i] != theirs[i]:
            detail = f"id {i} is {theirs[i]!r} to it, and {ours[i]!r} to the student"
            raise InputError(f"teacher.path: the teacher's tokenizer differs: {detail}.")
    if student.codec is None and teacher.codec is not None:
        raise InputError("teacher.path: the teacher has an image codec, and the student must have the same.")


def check_teacher_sees(student: ModelSource, teacher: ModelSource) -> None:
    """For data with images, which are prepared once for both."""
    assert student.sight is not None
    if teacher.sight is None:
        raise InputError("teacher.path: the data has images, and the teacher can't see them.")
    if type(teacher.family) is not type(student.family) or teacher.sight.identity != student.sight.identity:
        raise InputError("teacher.path: the teacher must have the student's architecture and image processor.")
