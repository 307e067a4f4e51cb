"""Does the slow start-up work once, in the server from which the launcher forks the ranks.

Nothing here may initialise CUDA, because a forked process can't use its parent's CUDA state.
"""

import atexit
import gc
import os
from importlib import import_module

# With this variable, a library can ask torch whether there is a GPU without initialising CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

for _name in ("torch.distributed.fsdp", "torch._dynamo", "transformers.modeling_utils", "peft"):
    import_module(_name)

# DeepSpeed queries the GPU when it is imported, so these imports are safe only on a host without one.
if not import_module("torch").cuda.is_available():
    os.environ["DS_ACCELERATOR"] = "cpu"
    # DeepSpeed imports this module, and torch's inductor with it, when it first initialises ZeRO.
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    import_module("mmcot_ds.run.train")
    # transformers builds a table of every architecture's weight names when it first loads a model.
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

# Without the freeze, each rank's first garbage collection would touch, and so copy, every object imported above.
gc.freeze()
# Triton reports any object that outlives the interpreter as a leak.
atexit.register(gc.unfreeze)
