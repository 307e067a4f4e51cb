"""The `ModelSpec` seam, which holds everything that differs between model families."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mmcot_ds.config.data import DataConfig
from mmcot_ds.config.model import ModelConfig, VisionConfig
from mmcot_ds.config.rollout import RolloutConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.layers.image_modules import ImageModules
from mmcot_ds.layers.vision_tower import Stage, VisionTower
from mmcot_ds.layers.visual_inputs import Patches
from mmcot_ds.media.image_processor import ImageProcessor
from mmcot_ds.media.sequence_format import SequenceFormat
from mmcot_ds.media.text_only import TextOnly
from mmcot_ds.models.added_codes import added_modules, with_added_codes
from mmcot_ds.models.causal_lm import CausalLM
from mmcot_ds.models.chat_encoder import ChatEncoder
from mmcot_ds.models.decoders import DECODERS, decoder_of
from mmcot_ds.models.decoders.spec import choices
from mmcot_ds.models.encoder import Encoder
from mmcot_ds.models.files import ModelFiles
from mmcot_ds.models.info import ModelInfo
from mmcot_ds.models.policy import Policy
from mmcot_ds.models.stored_extras import copy_ignored_weights, float32_vectors, restore_vectors


class ModelSpec:
    """Describes a model family: where its weights are, how it reads images and how it generates them.

    This base class describes a language model in transformers' layout. A family overrides what differs. The parts of
    the layers come from a `DecoderSpec`, which is found by the `model_type` of the text config.
    """

    auto_class = "AutoModelForCausalLM"  # the class of transformers that loads the model
    decoder_path = "model"  # of the module that holds the decoder layers
    tower_stages: Mapping[str, Stage] = {}  # by the paths of the vision tower's modules, in the order of their use
    tower_is_batch_invariant = False  # on a GPU, so that several images can share a call; see `VisionTower`
    unused_paths: tuple[str, ...] = ()  # of modules that are stored with the model but are no part of the policy
    vision_settings: tuple[str, ...] = ()  # the keys of `model.vision` that apply
    grid_positions = False  # whether the tokens of a prompt's images get rotary positions by row and column
    saves_adapters = True  # False if no other program could load its LoRA adapter, so that an export merges it
    own_config_files: tuple[str, ...] = ()  # that identify a family whose config.json is missing or can't be trusted

    # Opening a model, which reads no weights.

    def open(self, files: ModelFiles, model: ModelConfig, rollout: RolloutConfig) -> ModelInfo:
        """Reads and checks the config and the tokenizer, and chooses the medium."""
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(files.location)
        feature = "quantised weights" if files.raw_config.get("quantization_config") else self.unsupported(config)
        refuse_feature(files, feature)
        tokenizer = files.tokenizer()
        if files.raw_config.get("vision_config"):
            tokenizer.chat_template = files.processor_chat_template() or tokenizer.chat_template
        if files.is_student:
            unused = changed_settings("model.bagel", model.bagel) | changed_settings("rollout.flow", rollout.flow)
            self.refuse_unused_settings(config.model_type, unused, model.vision)
        info = ModelInfo(
            spec=self,
            files=files,
            config=config,
            tokenizer=tokenizer,
            medium=TextOnly(self._text_format(files, config, tokenizer)),
            image_processor=self.image_processor(files, config, tokenizer, model.vision),
        )
        return self.with_image_generation(info, model)

    def unsupported(self, config: Any) -> str | None:
        """Names a feature in the transformers config that our decoder layer would not compute faithfully."""
        text = config.get_text_config()
        if text.model_type not in DECODERS:
            return f"a '{text.model_type}' language model {choices(tuple(DECODERS))}"
        return decoder_of(config).unsupported()

    def refuse_unused_settings(self, architecture: str, unused: Mapping[str, Any], vision: VisionConfig) -> None:
        """Refuses a setting that the user changed but that this family would ignore."""
        changed_vision = changed_settings("model.vision", vision)
        for name in self.vision_settings:
            changed_vision.pop(f"model.vision.{name}", None)
        for key, value in {**unused, **changed_vision}.items():
            raise InputError(f"{key}={value} doesn't apply to the architecture '{architecture}'.")

    def placeholders(self, config: Any) -> list[int]:
        """Returns the tokens that stand for something else and must never be sampled. The first is for images."""
        return [config.image_token_id] if self.tower_stages else []

    def image_processor(
        self, files: ModelFiles, config: Any, tokenizer: Any, vision: VisionConfig
    ) -> ImageProcessor | None:
        """Returns what prepares a prompt's images for the vision tower, if the family has one."""
        return None

    def with_image_generation(self, info: ModelInfo, model: ModelConfig) -> ModelInfo:
        """Gives the model the medium in which it generates images. By default it has one only if a codec is added."""
        return with_added_codes(info, model.codec)

    def encoder(self, info: ModelInfo, config: DataConfig) -> Encoder:
        """Returns what turns conversations and SFT targets into token ids."""
        return ChatEncoder(info, config)

    def largest_parameter(self, info: ModelInfo) -> int:
        """Returns an upper bound on the number of elements in any one parameter."""
        sizes = [parameter.numel() for parameter in self.empty_network(info.config).parameters()]
        sizes.append(len(info.tokenizer) * info.hidden_size)  # The embeddings may grow for added tokens.
        if info.added_codes is not None:
            sizes += [parameter.numel() for parameter in info.added_codes.empty_weights().parameters()]
        return max(sizes)

    def _text_format(self, files: ModelFiles, config: Any, tokenizer: Any) -> SequenceFormat:
        stop_tokens = set()
        for ids in (tokenizer.eos_token_id, files.raw_config.get("eos_token_id"), files.generation_config.eos_token_id):
            if ids is not None:
                stop_tokens.update(ids if isinstance(ids, list) else [ids])
        placeholders = self.placeholders(config)
        vocabulary = min(len(tokenizer), config.get_text_config().vocab_size)
        return SequenceFormat(
            vocabulary=vocabulary,
            stop_tokens=frozenset(stop_tokens),
            forbidden_tokens=tuple(token for token in placeholders if token < vocabulary),
            image_token=placeholders[0] if placeholders else None,
            grid_positions=self.grid_positions,
            decode_text=tokenizer.decode,
        )

    # The network, which is the module that holds the weights under their published names.

    def weight_files(self, files: ModelFiles) -> list[Path]:
        return files.weights()

    def empty_network(self, config: Any) -> Any:
        """Returns the network with shapes but no values."""
        import transformers

        with torch.device("meta"):
            loader = getattr(transformers, self.auto_class)
            return loader.from_config(config) if hasattr(loader, "from_config") else loader(config)

    def load_network(self, files: ModelFiles, config: Any) -> Any:
        """Loads the unmodified network in the dtype of its files, so that nothing is rounded or widened yet."""
        import transformers

        vectors = float32_vectors(files)
        try:
            network, report = getattr(transformers, self.auto_class).from_pretrained(
                files.location,
                dtype=torch.bfloat16 if vectors else files.stored_dtype(),
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        except RuntimeError as error:
            if "CONVERSION" not in str(error):  # This is how transformers says that it couldn't fuse the experts.
                raise
            raise InputError(
                f"{files.setting}: some experts' weights are missing or misshapen. The report above names their layer."
            ) from None
        # transformers fills these weights with random numbers, which would differ between ranks.
        lacking = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
        if lacking:
            raise InputError(f"{files.setting}: weights are missing or misshapen: {', '.join(lacking[:5])}.")
        restore_vectors(network.get_submodule(self.decoder_path), vectors)
        return network

    def trains(self, name: str, config: ModelConfig) -> bool:
        """Returns whether full fine-tuning trains the parameter of this name."""
        frozen = self.unused_paths if config.vision.train else (*self.unused_paths, *self.tower_stages)
        return not name.startswith(tuple(f"{path}." for path in frozen))

    def lora_settings(self, network: nn.Module, config: ModelConfig) -> dict[str, Any]:
        """Returns the arguments of PEFT's `LoraConfig` that say which modules get an adapter."""
        targets = config.lora.targets
        assert targets is not None, "`for_family` has not filled in the default"
        if not self.tower_stages:
            return {"target_modules": list(targets), "task_type": "CAUSAL_LM"}
        # A vision tower has modules with the same names as the decoder's, and it gets no adapters.
        pattern = rf"{re.escape(self.decoder_path)}\.layers\..*\.({'|'.join(targets)})"
        return {"target_modules": pattern, "task_type": "CAUSAL_LM"}

    def save_network(self, network: Any, peft_model: Any | None, info: ModelInfo, target: Path) -> None:
        """Writes trained weights for other programs: the whole network, or under LoRA its adapter."""
        if peft_model is None:
            if len({parameter.dtype for parameter in network.parameters()}) > 1:
                network.float()  # Frozen weights are widened too, since a folder has one dtype.
            network.save_pretrained(target)
            copy_ignored_weights(network, info.files, target)
        else:
            peft_model.save_pretrained(target, save_embedding_layers=info.added_codes is not None)

    # The policy, which computes with the network's weights.

    def build_policy(self, network: Any, info: ModelInfo, vocabulary: int, config: ModelConfig) -> Policy:
        """Returns the policy of a loaded network. `vocabulary` is the student's, also for a teacher."""
        decoder = network.get_submodule(self.decoder_path)
        spec = decoder_of(info.config)
        counts = {name: len(spec.frequencies(decoder, name)[0]) for name in spec.rotary_parameters}
        return CausalLM(
            network,
            decoder_path=self.decoder_path,
            decoder_spec=spec,
            rotary_axes={name: self.rotary_axes(spec.config, count) for name, count in counts.items()},
            tower=self.vision_tower(network, info, config) if self.tower_stages else None,
            image_modules=self.image_modules(network),
            vocabulary=vocabulary,
            config=config,
        )

    def rotary_axes(self, text_config: Any, frequencies: int) -> list[int]:
        """Returns, for each rotary frequency, which of a token's three positions it turns with."""
        return [0] * frequencies

    def vision_tower(self, network: Any, info: ModelInfo, config: ModelConfig) -> VisionTower:
        stages = [(network.get_submodule(path), stage) for path, stage in self.tower_stages.items()]
        dtype = getattr(torch, config.dtype)
        dummy = self.dummy_patches(info.config)
        return VisionTower(stages, dummy, dtype, config.activation_checkpointing, self.tower_is_batch_invariant)

    def dummy_patches(self, config: Any) -> Patches:
        """Returns the smallest input that the vision tower accepts, for ranks that have no image."""
        return Patches(torch.zeros(1, 3, config.vision_config.image_size, config.vision_config.image_size))

    def image_modules(self, network: Any) -> ImageModules | None:
        """Returns the modules that embed and predict generated images, if the network has any."""
        return added_modules(network)


def changed_settings(prefix: str, section: Any) -> dict[str, Any]:
    """Returns the settings of a config section that differ from their defaults, by dotted key."""
    return {f"{prefix}.{key}": value for key, value in section.model_dump(exclude_defaults=True).items()}


def refuse_feature(files: ModelFiles, feature: str | None) -> None:
    if feature:
        raise InputError(f"{files.setting}: '{files.location}' uses {feature}, which is not supported.")


def encode_tile(forward: Callable[..., Any], tile: Tensor, grid: Tensor | None) -> Tensor:
    """A tower stage for one of transformers' vision encoders that takes tiles of a fixed size."""
    return forward(pixel_values=tile).last_hidden_state


def project_features(forward: Callable[..., Any], features: Tensor, grid: Tensor | None) -> Tensor:
    """A tower stage for the module that maps an encoder's features to the decoder's hidden size."""
    return forward(features)
