"""The slow imports, done once by the server that the launcher forks ranks from. None of them may start CUDA."""

import os
from importlib import import_module

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # lets libraries ask whether there is a GPU without starting it

for _name in ("torch.distributed.fsdp", "torch._dynamo", "transformers.modeling_utils", "peft"):
    import_module(_name)

if not import_module("torch").cuda.is_available():  # with a GPU, DeepSpeed queries it on import
    os.environ["DS_ACCELERATOR"] = "cpu"
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")
