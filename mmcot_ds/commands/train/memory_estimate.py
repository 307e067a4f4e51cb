"""A rough account of a rank's memory, from shapes alone. It follows the table in docs/architecture.md."""

import torch

from mmcot_ds.kernels.vocabulary import CHUNK_ROWS
from mmcot_ds.models.bagel.sequence_format import FlowProtocol
from mmcot_ds.models.loading import count_parameters
from mmcot_ds.parallel.context import choose_device
from mmcot_ds.run.job import Job


def estimate_memory(job: Job, world_size: int) -> dict[str, float]:
    """In bytes, with every phase's share held at once."""
    config, text = job.config, job.student.config.get_text_config()
    rollout, size = config.rollout, getattr(torch, config.model.dtype).itemsize
    trained, frozen = count_parameters(job.student, config.model)
    zero = job.ds_config["zero_optimization"] if job.ds_config else {}
    offloaded = (zero.get("offload_optimizer") or {}).get("device") == "cpu"
    working = {1: size + 4, 2: size, 3: size / world_size}.get(zero.get("stage", 0), 0)
    working += 4 / world_size * (config.trainer.ordered_sum and bool(zero))
    copies = 0 if job.teacher is None else sum(count_parameters(job.teacher, config.model))
    own_teacher = config.uses("opd") and job.teacher is None
    if (config.grpo.kl_weight or (own_teacher and config.teacher.weights == "initial")) and not config.model.lora.rank:
        copies += trained + frozen
    averaged = trained if own_teacher and config.teacher.weights == "average" else 0
    head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    longest, response = max(job.train.prompt_lengths), job.protocol.longest_response(rollout)
    lanes, slots = 1 + (rollout.guidance != 1), min(rollout.slots, -(-rollout.prompts * rollout.samples // world_size))
    cached = lanes * (slots * response + min(slots, rollout.prompts) * longest)
    noised = 0
    if isinstance(job.protocol, FlowProtocol):
        noised = rollout.max_images * rollout.flow.window * rollout.flow.contexts * job.protocol.most_latents
    tokens = lanes * max(config.trainer.microbatch_tokens, longest + response + noised)
    device = choose_device(config.parallel).type
    in_layer = (
        (2 if device == "cuda" else 3) * text.intermediate_size
        + 4 * text.hidden_size
        + 2 * head * (text.num_attention_heads + text.num_key_value_heads)
    )
    layers = text.num_hidden_layers
    kept = in_layer + layers * text.hidden_size if config.model.activation_checkpointing else layers * in_layer
    rows = CHUNK_ROWS[device]
    return {
        "masters, moments and gradient": 0 if offloaded else 16 * trained / world_size,
        "the backend's working weights": working * trained,
        "gathered weights": (size if rollout.cache_autocast else 4) * trained,
        "frozen weights, teacher and reference": size * (frozen + copies + averaged) + 4 * averaged / world_size,
        "KV cache": 2 * size * layers * text.num_key_value_heads * head * cached,
        "activations, without a vision tower's": size * tokens * kept,
        "a chunk of logits": (32 if config.uses("opd") else 20) * rows * text.vocab_size,
    }
