"""The policy of a transformers decoder, with a vision tower and an image head where the model has them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mmcot_ds.config.model import ModelConfig
from mmcot_ds.layers import decoder
from mmcot_ds.layers.batch import CODES, PLACE, POSITIONS, TOKEN, Queries, TokenBatch
from mmcot_ds.layers.image_modules import ImageModules
from mmcot_ds.layers.parts import LayerInputs, SideInputs
from mmcot_ds.layers.vision_tower import VisionTower
from mmcot_ds.models.decoders.spec import DecoderSpec
from mmcot_ds.models.policy import Policy, Usage


class CausalLM(Policy):
    """Takes over the modules of a transformers network, and computes with them on our kernels."""

    lm_head: Any

    def __init__(
        self,
        network: Any,
        *,
        decoder_path: str,
        decoder_spec: DecoderSpec,
        rotary_axes: Mapping[str, list[int]],  # for each rotary embedding
        tower: VisionTower | None,
        image_modules: ImageModules | None,
        vocabulary: int,
        config: ModelConfig,
    ) -> None:
        super().__init__()
        for name, module in network.named_children():
            self.add_module(name, module)
        self._rotary_names = list(rotary_axes)
        for name, axes in rotary_axes.items():
            self.register_buffer(f"_rotary_axes{name}", torch.tensor(axes), persistent=False)
        self.dtype = getattr(torch, config.dtype)
        self._activation_checkpointing = config.activation_checkpointing
        self._decoder_path = decoder_path
        self._spec = decoder_spec
        self._tower = tower
        self._image_modules = image_modules
        self.layer_specs = decoder_spec.layers()
        self.logit_form = decoder_spec.logit_form
        self.shapes = decoder.kernel_shapes(
            self.decoder,
            self.layer_specs,
            text_head=self.lm_head,
            logit_form=self.logit_form,
            others=image_modules.inputs + image_modules.outputs if image_modules else [],
            vocabulary=vocabulary,
            code_size=image_modules.code_size if image_modules else 0,
        )
        if tower:
            self.shapes = replace(self.shapes, parts=(*self.shapes.parts, tower))
        for module, layer in zip(self.decoder.layers, self.layer_specs, strict=True):
            decoder.install_layer(module, layer)
        decoder.install(self.decoder.embed_tokens, partial(decoder.embed, scale=decoder_spec.embedding_scale))
        decoder.install(self.decoder.norm, decoder_spec.norm)
        decoder_spec.install_extras(self.decoder)
        decoder.install(self.lm_head, partial(decoder.head, form=self.logit_form))
        if image_modules:
            decoder.install(image_modules.head, decoder.head)

    @property
    def decoder(self) -> Any:
        return self.get_submodule(self._decoder_path)

    @property
    def units(self) -> list[nn.Module]:
        return [*(self._tower.units if self._tower else ()), *self.decoder.layers]

    @property
    def head_modules(self) -> dict[str, Any]:
        if self._image_modules is None:
            return {"text": self.lm_head}
        return {"text": self.lm_head, "image": self._image_modules.head}

    def needs(self) -> dict[str, tuple[Usage, ...]]:
        parts: list[tuple[list[nn.Module], tuple[Usage, ...]]] = []
        if self._tower:
            parts.append((self._tower.units, ("prompt_images",)))
        if self._image_modules:
            # Without a vision tower, the images of prompts go through the same embeddings as generated ones.
            embedded: tuple[Usage, ...] = (
                ("generated_images",) if self._tower else ("generated_images", "prompt_images")
            )
            parts.append((self._image_modules.inputs, embedded))
            parts.append((self._image_modules.outputs, ("image",)))
            if self.lm_head.weight is not self.decoder.embed_tokens.weight:
                parts.append(([self.lm_head], ("text",)))
        uses = {p: needed for modules, needed in parts for module in modules for p in module.parameters()}
        return {name: uses[parameter] for name, parameter in self.named_parameters() if parameter in uses}

    def hidden_states(self, batch: TokenBatch) -> Tensor:
        model = self.decoder
        rows = batch.rows
        ids = rows[:, TOKEN]
        if batch.image_rows is not None:  # Some models have no embedding for their image placeholder.
            ids = ids.index_fill(0, batch.image_rows, self._spec.image_stand_in)
        x = self.embed(ids)
        if self._image_modules:
            embedded_codes = self._image_modules.embed(rows[:, CODES], rows[:, PLACE].clamp(min=0), self.dtype)
            x = torch.where(rows[:, PLACE, None] >= 0, embedded_codes, x)
        # The first level of a tower's features is the embedding. Each further level is added after one layer.
        levels = self._tower(batch.images, x.device) if self._tower else ()
        image_rows = rows[:0, TOKEN] if batch.image_rows is None else batch.image_rows
        if levels:
            x = x.index_copy(0, image_rows, levels[0])
        rotations = {name: self._rotation(name, rows) for name in self._rotary_names}
        side = SideInputs(self._spec.per_layer_inputs(model, ids, x))
        inputs = LayerInputs(batch, rotations, self._activation_checkpointing, side, group=self.tensor_group)
        for depth, layer in enumerate(model.layers, 1):
            x = layer(x, inputs)
            if depth < len(levels):
                x = x.index_add(0, image_rows, levels[depth])
        return model.norm(x)

    def _rotation(self, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the cosines and sines of one of the model's rotary embeddings."""
        frequencies, factor = self._spec.frequencies(self.decoder, name)
        angles = rows[:, POSITIONS].index_select(1, self.get_buffer(f"_rotary_axes{name}")).float() * frequencies
        if factor == 1:
            return angles.cos(), angles.sin()
        return angles.cos() * factor, angles.sin() * factor

    def features(self, batch: TokenBatch, queries: Queries) -> dict[str, Tensor]:
        hidden = self.hidden_states(batch)
        if self._image_modules is None:
            return {"text": hidden[queries.text]}
        if queries.unconditional is None:
            return {"text": hidden[queries.text], "image": self._image_modules.features(hidden[queries.image])}
        # The head is linear, so guiding its input also guides its logits, at half the cost.
        both = self._image_modules.features(hidden[torch.cat([queries.image, queries.unconditional])])
        conditional, unconditional = both.float().chunk(2)
        guided = unconditional + (conditional - unconditional) * queries.guidance
        return {"text": hidden[queries.text], "image": guided.to(self.dtype)}
