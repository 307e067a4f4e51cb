"""Janus-Pro, which sees through a vision tower and draws the codes of its own VQ model."""

import hashlib
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from safetensors import safe_open
from torch import Tensor, nn

from mmcot_ds.config.schema import VisionConfig
from mmcot_ds.core.errors import InputError
from mmcot_ds.kernels import ops
from mmcot_ds.kernels.third_party import deterministic_library_kernels
from mmcot_ds.layers import decoder
from mmcot_ds.media.codes.codec import Codec
from mmcot_ds.media.image_processor import Grid, Patches, TowerSight
from mmcot_ds.models.added_codes import Codes
from mmcot_ds.models.files import ModelFiles
from mmcot_ds.models.spec import Family, last_hidden_state, projected

_PROCESSOR = "JanusImageProcessorPil"
_VQ = "model.vqmodel"


def _pixels(processor: Any, image: Image.Image) -> Tensor:
    return processor([image], return_tensors="pt", input_data_format="channels_last")["pixel_values"]


class _Sight(TowerSight):
    def __init__(self, processor: Any, tokenizer: Any, side: int) -> None:
        super().__init__(processor, tokenizer.image_token)
        self._text, self._side = tokenizer.boi_token + self.marker * side**2 + tokenizer.eoi_token, side

    def expand(self, image: Image.Image) -> tuple[str, Grid]:
        return self._text, (self._side, self._side)

    def patches(self, image: Image.Image) -> list[Patches]:
        return [Patches(_pixels(self.processor, image))]


class _VqCodec:
    """Read from the model's files by itself, in float32, so that data can be prepared without the rest."""

    factors = 1

    def __init__(self, files: ModelFiles, config: Any) -> None:
        self._config, self._processor = config.vq_config, files.image_processor(_PROCESSOR)
        self.positions, self.size = self._config.num_patches**2, self._config.num_embeddings
        self._weights: dict[str, Tensor] = {}
        for path in files.weights():
            with safe_open(path, "pt") as file:
                names = [name for name in file.keys() if name.startswith(_VQ)]  # noqa: SIM118
                self._weights |= {name.removeprefix(f"{_VQ}."): file.get_tensor(name) for name in names}
        sha = hashlib.sha256(self._processor.to_json_string().encode())
        for _, weight in sorted(self._weights.items()):
            sha.update(weight.flatten().view(torch.uint8).numpy().data)
        self.identity, self._setting = sha.hexdigest(), files.setting

    @cached_property
    def _model(self) -> Any:
        from transformers import JanusVQVAE

        model = JanusVQVAE(self._config).eval()
        try:
            model.load_state_dict(self._weights)
        except RuntimeError as error:
            raise InputError(f"{self._setting}: the VQ model's weights don't fit it: {error}") from None
        return model.cuda() if torch.cuda.is_initialized() else model

    @torch.no_grad()
    def encode(self, image: Image.Image) -> Tensor:
        with deterministic_library_kernels(self._model.device):
            pixels = _pixels(self._processor, image).to(self._model.device)
            return self._model.encode(pixels, return_dict=True).image_tokens.view(-1, 1).cpu()

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Image.Image:
        with deterministic_library_kernels(self._model.device):
            pixels = self._model.decode(codes.view(1, -1).to(self._model.device))[0].permute(1, 2, 0).cpu()
        mean, deviation = torch.tensor(self._processor.image_mean), torch.tensor(self._processor.image_std)
        return Image.fromarray(((pixels * deviation + mean) * 255).clamp(0, 255).to(torch.uint8).contiguous().numpy())


class _Codes(Codes):
    def __init__(self, model: Any) -> None:
        self._embeddings, self._aligner = model.generation_embeddings, model.generation_aligner
        self._projection, self.head = model.generation_head.proj_out, model.generation_head.vision_head
        self.size = self.head.out_features
        self.inputs, self.outputs = [self._embeddings, self._aligner], [model.generation_head]
        decoder.install(self._embeddings, decoder.embed)
        for module in (*self._aligner.modules(), self._projection):
            if isinstance(module, nn.Linear):
                decoder.install(module, decoder.linear)

    def embed(self, codes: Tensor, places: Tensor, dtype: torch.dtype) -> Tensor:
        x = self._aligner.fc1(self._embeddings(codes[:, 0], dtype))
        for layer in self._aligner.hidden_layers:
            x = layer(ops.gelu(x))
        return x

    def features(self, hidden: Tensor) -> Tensor:
        return ops.gelu(self._projection(hidden))


class Janus(Family):
    auto_class = "JanusForConditionalGeneration"
    decoder = "model.language_model"
    tower = {"model.vision_model": last_hidden_state, "model.aligner": projected}  # noqa: RUF012
    detached = (_VQ,)
    vision_settings = ("train",)

    def unsupported(self, config: Any) -> str | None:
        if config.vq_config.hidden_act != "gelu":
            return f"the '{config.vq_config.hidden_act}' activation for its codes"
        return super().unsupported(config)

    def sight(self, files: ModelFiles, config: Any, tokenizer: Any, vision: VisionConfig) -> TowerSight:
        if not all(getattr(tokenizer, name, None) for name in ("boi_token", "image_token", "eoi_token")):
            raise InputError(f"{files.setting}: the tokenizer must name a boi_token, an image_token and an eoi_token.")
        side = config.vision_config.image_size // config.vision_config.patch_size
        return _Sight(files.image_processor(_PROCESSOR), tokenizer, side)

    def own_codec(self, files: ModelFiles, config: Any, tokenizer: Any) -> tuple[Codec, list[int]]:
        begin, end = tokenizer.convert_tokens_to_ids([tokenizer.boi_token, tokenizer.eoi_token])
        return _VqCodec(files, config), [begin, config.image_token_id, end]

    def own_codes(self, network: Any) -> Codes:
        return _Codes(network.model)
