"""What differs between model families, by transformers' `model_type`."""

from mmcot_ds.models.families.janus import Janus
from mmcot_ds.models.families.qwen_vl import Qwen3VL, Qwen25VL
from mmcot_ds.models.families.smolvlm import Idefics3, SmolVLM
from mmcot_ds.models.spec import Family

FAMILIES: dict[str, Family] = {
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "idefics3": Idefics3(),
    "smolvlm": SmolVLM(),
    "qwen2_5_vl": Qwen25VL(),
    "qwen3_vl": Qwen3VL(),
    "janus": Janus(),
}
