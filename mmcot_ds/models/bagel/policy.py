"""BAGEL on our kernels. Each token goes through its own expert, and the two meet only in attention."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from mmcot_ds.kernels import ops
from mmcot_ds.layers import decoder
from mmcot_ds.layers.vision_tower import Tower
from mmcot_ds.media.packing import Queries, TokenBatch
from mmcot_ds.media.sequence_format import PLACE, TOKEN
from mmcot_ds.models.bagel.network import GENERATION, SUFFIXES, TIME_FEATURES, Architecture, part_of
from mmcot_ds.models.bagel.sequence_format import PATCH, FlowProtocol
from mmcot_ds.models.policy import Policy, Use
from mmcot_ds.models.spec import Family

_KEY_MAKERS = ("input_layernorm", "k_proj", "v_proj", "k_norm")


@dataclass(frozen=True, eq=False)
class _Inputs(decoder.LayerInputs):
    """Between layers, the understanding expert's rows come first. Attention needs them in the batch's order."""

    sizes: list[int]  # the rows of each expert that has any
    order: Tensor | None = None  # of the batch's rows, by expert
    inverse: Tensor | None = None

    def merged(self, parts: Any) -> Tensor:
        return parts[0] if self.inverse is None else torch.cat(list(parts)).index_select(0, self.inverse)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x,) if self.order is None else x.index_select(0, self.order).split(self.sizes)


def _layer_body(layer: Any, x: Tensor, inputs: _Inputs) -> Tensor:
    experts = list(zip(x.split(inputs.sizes), SUFFIXES.values(), strict=False))
    q, k, v = map(inputs.merged, zip(*(decoder.project(layer, part, suffix) for part, suffix in experts), strict=True))
    attended = inputs.split(decoder.attend(layer.self_attn.layer_idx, q, k, v, inputs))
    parts = [
        decoder.finish(layer, part, mixed, suffix) for (part, suffix), mixed in zip(experts, attended, strict=True)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@cache
def _frequencies() -> Tensor:
    return 10000 ** -(torch.arange(TIME_FEATURES // 2, dtype=torch.float64) / (TIME_FEATURES // 2))


def _time_features(time: float) -> Tensor:
    angles = _frequencies() * time
    return torch.cat([angles.cos(), angles.sin()])


class Bagel(Policy):
    language_model: Any
    time_embedder: Any
    vae2llm: Any
    llm2vae: Any
    latent_pos_embed: Any
    vit_pos_embed: Any

    def __init__(
        self,
        network: nn.Module,
        family: Family,
        architecture: Architecture,
        protocol: FlowProtocol,
        dtype: torch.dtype,
        recompute: bool,
    ) -> None:
        super().__init__()
        for name, module in network.named_children():
            self.add_module(name, module)
        self.dtype, self.recompute = dtype, recompute
        self._tower = Tower(self, family, architecture, dtype, recompute)
        self._inputs: tuple[Use, ...] = ("prompt_images", *(("drawn_images",) if protocol.feeds_back(0) else ()))
        self._draws = protocol.rollout.max_images > 0
        text, config = self.language_model.model, architecture.text_config
        linears = [self.vae2llm, self.time_embedder.mlp[0], self.time_embedder.mlp[2]]
        self.shapes = decoder.kernel_shapes(
            text, [*self.head_modules.values(), *linears], config, protocol.vocabulary, 0
        )
        exponents = torch.arange(0, self.shapes.head_dim, 2) / self.shapes.head_dim
        self.register_buffer("_inv_freq", 1 / config.rope_parameters["rope_theta"] ** exponents, persistent=False)
        for layer in text.layers:
            decoder.install_layer(layer, _layer_body)
        for modules, forward in (
            ([text.embed_tokens], decoder.embed),
            ([text.norm, getattr(text, "norm" + GENERATION)], decoder.norm),
            (linears, decoder.linear),
            (self.head_modules.values(), decoder.head),
        ):
            for module in modules:
                decoder.install(module, forward)

    @property
    def units(self) -> list[nn.Module]:
        return [*self._tower.units, *self.language_model.model.layers]

    @property
    def head_modules(self) -> dict[str, Any]:
        return {"text": self.language_model.lm_head, "image": self.llm2vae}

    def needs(self) -> dict[str, tuple[Use, ...]]:
        """After the last layer's keys and values, an expert's weights serve only its own head."""
        last, needs = f"language_model.model.layers.{self.shapes.layers - 1}.", {}
        for name, _ in self.named_parameters():
            final = name.startswith(("llm2vae", "language_model.lm_head", "language_model.model.norm")) or (
                name.startswith(last) and not any(maker in name for maker in _KEY_MAKERS)
            )
            if part_of(name) == "vision":
                needs[name] = self._inputs
            elif part_of(name) == "generation":
                needs[name] = ("image", *(self._inputs if self._draws and not final else ()))
            elif final:
                needs[name] = ("text",)
        return needs

    def hidden_states(self, batch: TokenBatch) -> Tensor:
        text, rows = self.language_model.model, batch.rows
        angles = rows[:, 1:2].float() * self.get_buffer("_inv_freq")
        inputs = _Inputs(batch, angles.cos(), angles.sin(), self.recompute, [len(rows)])
        x = text.embed_tokens(rows[:, TOKEN], self.dtype)
        for features in self._tower(batch.pictures, x.device):
            held = rows[:0, TOKEN] if batch.picture_rows is None else batch.picture_rows
            x = x.index_copy(0, held, features + self.vit_pos_embed.pos_embed[rows[held, PATCH]])
        if batch.latents:
            order = (rows[:, PLACE] >= 0).int().argsort(stable=True)
            latents = self._embed_latents(batch, order)
            sizes = [len(rows) - len(latents), len(latents)]
            inputs = _Inputs(batch, inputs.cos, inputs.sin, self.recompute, sizes, order, order.argsort())
            x = torch.cat([x.index_select(0, order[: sizes[0]]), latents])
        for layer in text.layers:
            x = layer(x, inputs)
        experts = zip(x.split(inputs.sizes), SUFFIXES.values(), strict=False)
        return inputs.merged([getattr(text, f"norm{suffix}")(part) for part, suffix in experts])

    def features(self, batch: TokenBatch, queries: Queries) -> dict[str, Tensor]:
        hidden = self.hidden_states(batch)
        return {"text": hidden[queries.text], "image": hidden[queries.codes]}

    def _embed_latents(self, batch: TokenBatch, order: Tensor) -> Tensor:
        device, (first, _, second) = order.device, self.time_embedder.mlp
        values = [latents.values(device) for latents in batch.latents]
        hidden = first(torch.stack([_time_features(latents.time) for latents in batch.latents]).to(device, self.dtype))
        times = second(ops.swiglu(hidden, torch.ones_like(hidden)))
        times = torch.cat([time.expand(len(each), -1) for time, each in zip(times, values, strict=True)])
        places = batch.rows[order[len(order) - len(times) :], PLACE]
        return self.vae2llm(torch.cat(values).to(self.dtype)) + times + self.latent_pos_embed.pos_embed[places]
