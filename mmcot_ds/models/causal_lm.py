"""A transformers decoder on our kernels, with a vision tower and visual codes where the model has them."""

from typing import Any

import torch
from torch import Tensor, nn

from mmcot_ds.layers import decoder
from mmcot_ds.layers.vision_tower import Tower
from mmcot_ds.media.packing import Queries, TokenBatch
from mmcot_ds.media.sequence_format import CODES, PLACE, POSITIONS, TOKEN
from mmcot_ds.models.added_codes import ATTACHED, AttachedCodes, Codes
from mmcot_ds.models.policy import Policy, Use
from mmcot_ds.models.spec import Family


class CausalLM(Policy):
    def __init__(self, network: Any, family: Family, vocabulary: int, dtype: torch.dtype, recompute: bool) -> None:
        super().__init__()
        self.model: Any = network.model
        self.lm_head: Any = network.lm_head
        self.dtype, self.recompute, self._decoder_path = dtype, recompute, family.decoder
        self._tower = Tower(self, family, network.config, dtype, recompute) if family.tower else None
        self._codes: Codes | None = family.own_codes(network)
        if hasattr(network, ATTACHED):
            self.add_module(ATTACHED, getattr(network, ATTACHED))
            self._codes = AttachedCodes(getattr(network, ATTACHED))
        text, config = self._decoder, network.config.get_text_config()
        axes = family.rotary_axes(config, len(text.rotary_emb.inv_freq))
        self.register_buffer("_axes", torch.tensor(axes), persistent=False)
        others = [self.lm_head, *(self._codes.inputs + self._codes.outputs if self._codes else ())]
        self.shapes = decoder.kernel_shapes(text, others, config, vocabulary, self._codes.size if self._codes else 0)
        for layer in text.layers:
            decoder.install_layer(layer)
        decoder.install(text.embed_tokens, decoder.embed)
        decoder.install(text.norm, decoder.norm)
        for head in self.head_modules.values():
            decoder.install(head, decoder.head)

    @property
    def _decoder(self) -> Any:
        return self.get_submodule(self._decoder_path)

    @property
    def units(self) -> list[nn.Module]:
        return [*(self._tower.units if self._tower else ()), *self._decoder.layers]

    @property
    def head_modules(self) -> dict[str, Any]:
        return {"text": self.lm_head} | ({"image": self._codes.head} if self._codes else {})

    def needs(self) -> dict[str, tuple[Use, ...]]:
        parts: list[tuple[list[nn.Module], tuple[Use, ...]]] = []
        if self._tower:
            parts.append((self._tower.units, ("prompt_images",)))
        if self._codes:
            parts.append((self._codes.inputs, ("drawn_images",) if self._tower else ("drawn_images", "prompt_images")))
            parts.append((self._codes.outputs, ("image",)))
            if self.lm_head.weight is not self._decoder.embed_tokens.weight:
                parts.append(([self.lm_head], ("text",)))
        uses = {p: needed for modules, needed in parts for module in modules for p in module.parameters()}
        return {name: uses[parameter] for name, parameter in self.named_parameters() if parameter in uses}

    def hidden_states(self, batch: TokenBatch) -> Tensor:
        text, rows = self._decoder, batch.rows
        rotary = text.rotary_emb
        angles = rows[:, POSITIONS].index_select(1, self.get_buffer("_axes")).float() * rotary.inv_freq
        cos, sin = angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling
        inputs = decoder.LayerInputs(batch, cos, sin, self.recompute)
        x = text.embed_tokens(rows[:, TOKEN], self.dtype)
        if self._codes:
            drawn = self._codes.embed(rows[:, CODES], rows[:, PLACE].clamp(min=0), self.dtype)
            x = torch.where(rows[:, PLACE, None] >= 0, drawn, x)
        # The first level of a tower's features is the embedding, and each further one is added after a layer.
        levels = self._tower(batch.pictures, x.device) if self._tower else ()
        held = rows[:0, TOKEN] if batch.picture_rows is None else batch.picture_rows
        if levels:
            x = x.index_copy(0, held, levels[0])
        for depth, layer in enumerate(text.layers, 1):
            x = layer(x, inputs)
            if depth < len(levels):
                x = x.index_add(0, held, levels[depth])
        return text.norm(x)

    def features(self, batch: TokenBatch, queries: Queries) -> dict[str, Tensor]:
        hidden = self.hidden_states(batch)
        if self._codes is None:
            return {"text": hidden[queries.text]}
        if queries.unconditional is None:
            return {"text": hidden[queries.text], "image": self._codes.features(hidden[queries.codes])}
        # The head is linear, so guiding its input guides its logits, at half the cost.
        both = self._codes.features(hidden[torch.cat([queries.codes, queries.unconditional])])
        conditional, unconditional = both.float().chunk(2)
        guided = unconditional + (conditional - unconditional) * queries.guidance
        return {"text": hidden[queries.text], "image": guided.to(self.dtype)}
