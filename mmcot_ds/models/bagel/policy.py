"""BAGEL's policy. Each token goes through one of the two experts, and the experts meet only in attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from mmcot_ds.config.model import ModelConfig
from mmcot_ds.kernels import ops
from mmcot_ds.kernels.memory import upload
from mmcot_ds.layers import decoder
from mmcot_ds.layers.attention import Attention
from mmcot_ds.layers.batch import PLACE, TOKEN, Queries, TokenBatch
from mmcot_ds.layers.mlp import GatedMlp
from mmcot_ds.layers.parts import LayerInputs, Part
from mmcot_ds.layers.vision_tower import VisionTower
from mmcot_ds.models.bagel.network import EXPERT_SUFFIXES, TIME_FEATURES, Architecture, part_of
from mmcot_ds.models.bagel.sequence_format import PATCH, BagelFormat
from mmcot_ds.models.decoders.qwen import Qwen3Decoder
from mmcot_ds.models.policy import Policy, Usage

# The modules of a layer that its keys and values depend on.
_KEY_AND_VALUE_MODULES = ("input_layernorm", "k_proj", "v_proj", "k_norm")


@dataclass(frozen=True, eq=False, kw_only=True)
class _ExpertInputs(LayerInputs):
    """Between layers, rows are sorted by expert, with the understanding expert's first. Attention needs batch order."""

    expert_sizes: list[int]  # the number of rows of each expert that has any
    to_expert_order: Tensor | None = None  # None if there is only one expert
    to_batch_order: Tensor | None = None

    def experts(self, x: Tensor) -> list[tuple[Tensor, str]]:
        """Returns each expert's rows of sorted hidden states, with the suffix of its modules' names."""
        return list(zip(x.split(self.expert_sizes), EXPERT_SUFFIXES, strict=False))

    def merge(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if self.to_batch_order is None else torch.cat(list(parts)).index_select(0, self.to_batch_order)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        return (
            (x,) if self.to_expert_order is None else x.index_select(0, self.to_expert_order).split(self.expert_sizes)
        )


def _layer_body(attention: Attention, mlp: GatedMlp, layer: Any, x: Tensor, inputs: _ExpertInputs) -> Tensor:
    experts = inputs.experts(x)
    projections = []
    for rows, suffix in experts:
        normed = attention.norm(getattr(layer, f"input_layernorm{suffix}"), rows)
        heads, _ = replace(attention, suffix=suffix).project(layer, normed, inputs.group)
        projections.append(heads)
    merged = [inputs.merge(parts) for parts in zip(*projections, strict=True)]
    attended = inputs.split(attention.attend(layer, merged, inputs))
    outputs = []
    for (rows, suffix), attended_rows in zip(experts, attended, strict=True):
        residual = replace(attention, suffix=suffix).output(layer, attended_rows, rows, inputs.group)
        normed = attention.norm(getattr(layer, f"post_attention_layernorm{suffix}"), residual)
        outputs.append(replace(mlp, path=f"mlp{suffix}")(layer, normed, inputs, residual))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


@cache
def _time_frequencies() -> Tensor:
    return 10000 ** -(torch.arange(TIME_FEATURES // 2, dtype=torch.float64) / (TIME_FEATURES // 2))


def _time_features(time: float) -> Tensor:
    angles = _time_frequencies() * time
    return torch.cat([angles.cos(), angles.sin()])


class Bagel(Policy):
    """Takes over the modules of BAGEL's network. Latent tokens go to the generation expert, and all others don't."""

    language_model: Any
    time_embedder: Any
    vae2llm: Any
    llm2vae: Any
    latent_pos_embed: Any
    vit_pos_embed: Any

    def __init__(
        self,
        network: nn.Module,
        tower: VisionTower,
        architecture: Architecture,
        bagel: BagelFormat,
        config: ModelConfig,
    ) -> None:
        super().__init__()
        for name, module in network.named_children():
            self.add_module(name, module)
        self.dtype = getattr(torch, config.dtype)
        self._activation_checkpointing = config.activation_checkpointing
        self._tower = tower
        self._generates_images = bagel.rollout.max_images > 0
        self._input_images: tuple[Usage, ...] = ("prompt_images",)
        if bagel.feeds_back(0):
            self._input_images += ("generated_images",)
        model = self.language_model.model
        linears = [self.vae2llm, self.time_embedder.mlp[0], self.time_embedder.mlp[2]]
        spec = Qwen3Decoder(architecture.text_config)  # BAGEL adds the norms of queries and keys to Qwen2.
        self.layer_specs = spec.layers()
        self.shapes = decoder.kernel_shapes(
            model,
            self.layer_specs,
            text_head=self.language_model.lm_head,
            logit_form=self.logit_form,
            others=[self.llm2vae, *linears],
            vocabulary=bagel.vocabulary,
            code_size=0,
        )
        head_dim = spec.attention(0).head_dim
        exponents = torch.arange(0, head_dim, 2) / head_dim
        theta = architecture.text_config.rope_parameters["rope_theta"]
        self.register_buffer("_inv_freq", 1 / theta**exponents, persistent=False)
        for depth, layer in enumerate(model.layers):
            decoder.install_layer(layer, partial(_layer_body, spec.attention(depth), spec.mlp(depth)))
        decoder.install(model.embed_tokens, decoder.embed)
        for suffix in EXPERT_SUFFIXES:
            decoder.install(getattr(model, f"norm{suffix}"), spec.norm)
        for module in linears:
            decoder.install(module, decoder.linear)
        for module in self.head_modules.values():
            decoder.install(module, decoder.head)

    @property
    def decoder(self) -> Any:
        return self.language_model.model

    def parts_of(self, depth: int) -> list[Part]:
        attention, mlp = super().parts_of(depth)
        assert isinstance(attention, Attention) and isinstance(mlp, GatedMlp)
        parts: list[Part] = [replace(attention, suffix=suffix) for suffix in EXPERT_SUFFIXES]
        return parts + [replace(mlp, path=f"mlp{suffix}") for suffix in EXPERT_SUFFIXES]

    @property
    def units(self) -> list[nn.Module]:
        return [*self._tower.units, *self.language_model.model.layers]

    @property
    def head_modules(self) -> dict[str, Any]:
        return {"text": self.language_model.lm_head, "image": self.llm2vae}

    def needs(self) -> dict[str, tuple[Usage, ...]]:
        needs: dict[str, tuple[Usage, ...]] = {}
        for name, _ in self.named_parameters():
            serves_only_its_head = self._serves_only_its_head(name)
            if part_of(name) == "vision":
                needs[name] = self._input_images
            elif part_of(name) == "generation":
                # Text attends to the latents of input images, so a loss on text can reach this expert too.
                reads_input_images = self._generates_images and not serves_only_its_head
                needs[name] = ("image", *self._input_images) if reads_input_images else ("image",)
            elif serves_only_its_head:
                needs[name] = ("text",)
        return needs

    def _serves_only_its_head(self, name: str) -> bool:
        """What comes after the last layer's keys and values can no longer affect the other expert's tokens."""
        if name.startswith(f"language_model.model.layers.{len(self.layer_specs) - 1}."):
            return not any(module in name for module in _KEY_AND_VALUE_MODULES)
        return name.startswith(("llm2vae", "language_model.lm_head", "language_model.model.norm"))

    def hidden_states(self, batch: TokenBatch) -> Tensor:
        model = self.language_model.model
        rows = batch.rows
        angles = rows[:, 1:2].float() * self.get_buffer("_inv_freq")
        rotations = {"": (angles.cos(), angles.sin())}
        inputs = _ExpertInputs(
            batch, rotations, self._activation_checkpointing, group=self.tensor_group, expert_sizes=[len(rows)]
        )
        x = self.embed(rows[:, TOKEN])
        for features in self._tower(batch.images, x.device):
            image_rows = rows[:0, TOKEN] if batch.image_rows is None else batch.image_rows
            x = x.index_copy(0, image_rows, features + self.vit_pos_embed.pos_embed[rows[image_rows, PATCH]])
        if batch.latents:
            order = (rows[:, PLACE] >= 0).int().argsort(stable=True)
            latents = self._embed_latents(batch, order)
            sizes = [len(rows) - len(latents), len(latents)]
            inputs = replace(inputs, expert_sizes=sizes, to_expert_order=order, to_batch_order=order.argsort())
            x = torch.cat([x.index_select(0, order[: sizes[0]]), latents])
        for layer in model.layers:
            x = layer(x, inputs)
        return inputs.merge([getattr(model, f"norm{suffix}")(part) for part, suffix in inputs.experts(x)])

    def features(self, batch: TokenBatch, queries: Queries) -> dict[str, Tensor]:
        hidden = self.hidden_states(batch)
        return {"text": hidden[queries.text], "image": hidden[queries.image]}

    def _embed_latents(self, batch: TokenBatch, expert_order: Tensor) -> Tensor:
        """Returns the sum of the embeddings of each latent token's values, time and place."""
        device = expert_order.device
        first_linear, _, second_linear = self.time_embedder.mlp
        values = [latents.values(device) for latents in batch.latents]
        time_features = torch.stack([_time_features(latents.time) for latents in batch.latents])
        hidden = first_linear(upload(time_features, device, self.dtype))
        times = second_linear(ops.swiglu(hidden, torch.ones_like(hidden)))  # This is SiLU, with batch-invariant bits.
        times = torch.cat([time.expand(len(latent), -1) for time, latent in zip(times, values, strict=True)])
        places = batch.rows[expert_order[len(expert_order) - len(times) :], PLACE]
        return self.vae2llm(torch.cat(values).to(self.dtype)) + times + self.latent_pos_embed.pos_embed[places]
