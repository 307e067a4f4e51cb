"""The slow start-up work, done once by the server that the launcher forks ranks from. None of it may start CUDA."""

import atexit
import gc
import os
from importlib import import_module

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # lets libraries ask whether there is a GPU without starting it

for _name in ("torch.distributed.fsdp", "torch._dynamo", "transformers.modeling_utils", "peft"):
    import_module(_name)

if not import_module("torch").cuda.is_available():  # with a GPU, DeepSpeed queries it on import
    os.environ["DS_ACCELERATOR"] = "cpu"
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    import_module("mmcot_ds.run.loop")
    # transformers builds a table of every architecture's weight names when it first loads a model.
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

gc.freeze()  # or each rank's first collection would visit, and so copy, all of the above
atexit.register(gc.unfreeze)  # Triton reports whatever outlives the interpreter as a leak
