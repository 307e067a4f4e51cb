"""The table of model families, by the `model_type` in their config. A model of any other type is refused."""

from mmcot_ds.models.bagel.spec import BagelSpec
from mmcot_ds.models.families.janus import JanusSpec
from mmcot_ds.models.families.qwen_vl import Qwen3VLSpec, Qwen25VLSpec
from mmcot_ds.models.families.smolvlm import Idefics3Spec, SmolVLMSpec
from mmcot_ds.models.spec import ModelSpec

FAMILIES: dict[str, ModelSpec] = {
    "llama": ModelSpec(),
    "qwen2": ModelSpec(),
    "qwen3": ModelSpec(),
    "idefics3": Idefics3Spec(),
    "smolvlm": SmolVLMSpec(),
    "qwen2_5_vl": Qwen25VLSpec(),
    "qwen3_vl": Qwen3VLSpec(),
    "janus": JanusSpec(),
    "bagel": BagelSpec(),
}
