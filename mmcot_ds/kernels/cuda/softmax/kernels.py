"""The Triton kernels of the streamed softmax.

Only `summarize` normalises a row. Every other kernel starts from its statistics and computes a log-prob with
`_log_probs`, so all of them see the same bits. They must be compiled without fused multiply-adds.

The kernels share these arguments:
- `logits` is [rows, width], and only the first `vocabulary` columns get probability.
- `stats` is [rows, 3]. It holds each row's largest scaled logit, the log of the sum of exp(scaled logit - largest),
  and the entropy.
"""

import triton
import triton.language as tl

from mmcot_ds.kernels.sampling import UNIT_MASS

_UNIT_MASS = tl.constexpr(UNIT_MASS)
# This stands for the maximum of a block without a finite logit. Unlike -inf, it can be subtracted from itself.
_LOWEST = tl.constexpr(-1e38)


@triton.jit
def _scaled_logits(
    logits: tl.tensor, row: tl.tensor, columns: tl.tensor, width: int, vocabulary: int, inv_temperature: float
) -> tl.tensor:
    """Returns the logits divided by the temperature, in float32, with -inf beyond the vocabulary."""
    # The load is masked by the width, which unlike the vocabulary is usually a round number, so it can be vectorised.
    scaled = tl.load(logits + row * width + columns, columns < width, 0.0).to(tl.float32) * inv_temperature
    return tl.where(columns < vocabulary, scaled, float("-inf"))


@triton.jit
def _log_probs(
    logits: tl.tensor,
    stats: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    width: int,
    vocabulary: int,
    inv_temperature: float,
) -> tl.tensor:
    """Returns log-probs in three steps that each round once: scale, subtract the maximum, subtract the log-sum."""
    scaled = _scaled_logits(logits, row, columns, width, vocabulary, inv_temperature)
    shifted = scaled - tl.load(stats + row * 3)
    return shifted - tl.load(stats + row * 3 + 1)


@triton.jit
def summarize_blocks(
    logits: tl.tensor,
    block_stats: tl.tensor,  # [rows, 3, blocks]
    width: int,
    vocabulary: int,
    inv_temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes three numbers for BLOCK logits of one row.

    They are the largest scaled logit, and with the logits shifted by that, the sums of exp(shifted) and of
    exp(shifted) * shifted. The last one is for the entropy.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scaled = _scaled_logits(logits, row, columns, width, vocabulary, inv_temperature)
    block_max = tl.maximum(tl.max(scaled), _LOWEST)
    shifted = scaled - block_max
    weights = tl.exp(shifted)
    blocks = tl.num_programs(1)
    own_stats = block_stats + row * 3 * blocks + tl.program_id(1)
    tl.store(own_stats, block_max)
    tl.store(own_stats + blocks, tl.sum(weights))
    tl.store(own_stats + 2 * blocks, tl.sum(weights * tl.where(weights > 0, shifted, 0.0)))


@triton.jit
def summarize(block_stats: tl.tensor, stats: tl.tensor, BLOCKS: tl.constexpr) -> None:
    """Each program writes the statistics of one row, from those of its blocks.

    The blocks follow from the vocabulary, so the order of summation does not depend on the number of rows.
    """
    row = tl.program_id(0).to(tl.int64)
    block_ids = tl.arange(0, triton.next_power_of_2(BLOCKS))
    own_stats = block_stats + row * 3 * BLOCKS + block_ids
    maxima = tl.load(own_stats, block_ids < BLOCKS, _LOWEST)
    row_max = tl.max(maxima)
    shifts = maxima - row_max
    factors = tl.exp(shifts)
    sums = tl.load(own_stats + BLOCKS, block_ids < BLOCKS, 0.0) * factors
    moments = tl.load(own_stats + 2 * BLOCKS, block_ids < BLOCKS, 0.0) * factors + sums * shifts
    row_sum = tl.sum(sums)
    tl.store(stats + row * 3, row_max)
    tl.store(stats + row * 3 + 1, tl.log(row_sum))
    tl.store(stats + row * 3 + 2, tl.log(row_sum) - tl.sum(moments) / row_sum)


@triton.jit
def write_log_probs(
    logits: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,  # [rows, vocabulary]
    width: int,
    vocabulary: int,
    inv_temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes BLOCK log-probs of one row. It sums nothing."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    log_probs = _log_probs(logits, stats, row, columns, width, vocabulary, inv_temperature)
    tl.store(out + row * vocabulary + columns, log_probs, columns < vocabulary)


@triton.jit
def pick(
    logits: tl.tensor,
    stats: tl.tensor,
    chosen: tl.tensor,  # [rows]
    out: tl.tensor,  # [rows]
    width: int,
    vocabulary: int,
    inv_temperature: float,
) -> None:
    """Each program writes the log-prob of the chosen token of one row. It sums nothing."""
    row = tl.program_id(0).to(tl.int64)
    tl.store(out + row, _log_probs(logits, stats, row, tl.load(chosen + row), width, vocabulary, inv_temperature))


@triton.jit
def pick_backward(
    logits: tl.tensor,
    stats: tl.tensor,
    chosen: tl.tensor,  # [rows]
    grad: tl.tensor,  # [rows]
    dlogits: tl.tensor,  # [rows, width]
    width: int,
    vocabulary: int,
    inv_temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes the gradient of BLOCK logits of one row: grad (one_hot(chosen) - p) / temperature."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    probs = tl.exp(_log_probs(logits, stats, row, columns, width, vocabulary, inv_temperature))
    derivative = (columns == tl.load(chosen + row)).to(tl.float32) - probs
    tl.store(dlogits + row * width + columns, derivative * (tl.load(grad + row) * inv_temperature), columns < width)


@triton.jit
def kl(
    p_logits: tl.tensor,
    p_stats: tl.tensor,
    p_width: int,
    p_inv_temperature: float,
    q_logits: tl.tensor,
    q_stats: tl.tensor,
    q_width: int,
    q_inv_temperature: float,
    vocabulary: int,
    out: tl.tensor,  # [rows]
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes KL(p || q) for one row, summing in an order that depends only on the vocabulary."""
    row = tl.program_id(0).to(tl.int64)
    lane_sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, vocabulary, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log_p = _log_probs(p_logits, p_stats, row, columns, p_width, vocabulary, p_inv_temperature)
        log_q = _log_probs(q_logits, q_stats, row, columns, q_width, vocabulary, q_inv_temperature)
        lane_sums += tl.where(columns < vocabulary, tl.exp(log_p) * (log_p - log_q), 0.0)
    tl.store(out + row, tl.sum(lane_sums))


@triton.jit
def kl_backward(
    p_logits: tl.tensor,
    p_stats: tl.tensor,
    p_width: int,
    p_inv_temperature: float,
    q_logits: tl.tensor,
    q_stats: tl.tensor,
    q_width: int,
    q_inv_temperature: float,
    vocabulary: int,
    divergences: tl.tensor,  # [rows]: the result of `kl`
    grad: tl.tensor,  # [rows]
    dlogits: tl.tensor,  # [rows, p_width]
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes the gradient of BLOCK of p's logits in one row: grad p (log p - log q - KL) / temperature."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    log_p = _log_probs(p_logits, p_stats, row, columns, p_width, vocabulary, p_inv_temperature)
    log_q = _log_probs(q_logits, q_stats, row, columns, q_width, vocabulary, q_inv_temperature)
    derivative = tl.where(columns < vocabulary, tl.exp(log_p) * (log_p - log_q - tl.load(divergences + row)), 0.0)
    pointers = dlogits + row * p_width + columns
    tl.store(pointers, derivative * (tl.load(grad + row) * p_inv_temperature), columns < p_width)


@triton.jit
def _masses(
    logits: tl.tensor,
    stats: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    width: int,
    vocabulary: int,
    inv_temperature: float,
) -> tl.tensor:
    """Returns probabilities as integer masses, in the units that `kernels.sampling` uses."""
    log_probs = _log_probs(logits, stats, row, columns, width, vocabulary, inv_temperature)
    return (tl.exp(log_probs) * _UNIT_MASS).to(tl.int64)


@triton.jit
def sum_block_masses(
    logits: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,  # [rows, blocks]
    width: int,
    vocabulary: int,
    inv_temperature: float,
    BLOCK: tl.constexpr,
) -> None:
    """Each program writes the total mass of BLOCK tokens of one row. A sum of integers is exact in any order."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    masses = _masses(logits, stats, row, columns, width, vocabulary, inv_temperature)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.sum(masses))


@triton.jit
def draw(
    logits: tl.tensor,
    stats: tl.tensor,
    block_masses: tl.tensor,  # [rows, blocks]: the result of `sum_block_masses`
    uniforms: tl.tensor,  # [rows] float64
    out: tl.tensor,  # [rows]
    width: int,
    vocabulary: int,
    inv_temperature: float,
    BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Each program samples the token of one row, at which the cumulative mass passes the noise times the total mass.

    The program first finds the block and then the token within it. Every sum is of integers, and so is exact.
    """
    row = tl.program_id(0).to(tl.int64)
    block_ids = tl.arange(0, PADDED_BLOCKS)
    blocks = tl.cdiv(vocabulary, BLOCK)
    masses = tl.load(block_masses + row * blocks + block_ids, block_ids < blocks, 0)
    total = tl.sum(masses)
    target = tl.minimum((tl.load(uniforms + row) * total.to(tl.float64)).to(tl.int64), total - 1)
    before_target = tl.cumsum(masses) <= target
    block_start = tl.sum(before_target.to(tl.int32)) * BLOCK
    target_in_block = target - tl.sum(tl.where(before_target, masses, 0))
    token_masses = _masses(logits, stats, row, block_start + tl.arange(0, BLOCK), width, vocabulary, inv_temperature)
    out_pointer = out + row
    token = block_start + tl.sum((tl.cumsum(token_masses) <= target_in_block).to(tl.int32))
    # The minimum only affects rows of NaN, which the caller detects.
    tl.store(out_pointer, tl.minimum(token, vocabulary - 1))
