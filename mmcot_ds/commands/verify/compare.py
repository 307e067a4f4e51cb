"""Compares a finished case with the reference, and says exactly where the two first differ."""

import hashlib
import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from mmcot_ds.artifacts.rollouts import read_folder
from mmcot_ds.commands.verify.cases import Case
from mmcot_ds.commands.verify.workers import RESULT
from mmcot_ds.core.serialization import digest, draws
from mmcot_ds.core.trajectory import Trajectory


def gradient_tolerance(dtype: str, case: Case) -> float:
    """Returns how far a case's gradient may be from the reference's, as a share of the reference's norm.

    The two gradients are summed in different orders, so unlike the samples they agree only to rounding. The reference
    runs on one CPU thread. With more threads the backward pass itself may round differently, which is coarse in
    bfloat16.
    """
    has_several_threads = case.threads is not None and case.threads > 1
    return 1e-2 if dtype == "bfloat16" and has_several_threads else 1e-5


def load_result(folder: Path) -> dict[str, Any]:
    """Returns the result that a case or the reference wrote, with the hashes of its stored trajectories added."""
    digests = [digest(trajectory) for trajectory in read_folder(folder)]
    overall = hashlib.sha256("".join(digests).encode()).hexdigest()
    return json.loads((folder / RESULT).read_text()) | {"sha256": overall, "trajectory_sha256": digests}


def compare_with_reference(folder: Path, reference: Path, tolerance: float) -> dict[str, Any]:
    """Returns the entry of report.json for the case in `folder`. Its `failures` list what differs."""
    result = load_result(folder)
    expected = load_result(reference)
    failures = []

    same_samples = result["sha256"] == expected["sha256"]
    if not same_samples:
        failures.append(_describe_mismatch(read_folder(reference), read_folder(folder)))
    if result["logprob_gap"] != 0:
        failures.append(f"logprob_gap is {result['logprob_gap']:.3g}: training doesn't reproduce the old log-probs")
    elif same_samples and result["logprob_gap_actions"] != expected["actions"]:
        failures.append(f"logprob_gap covers {result['logprob_gap_actions']} of {expected['actions']} actions")

    wrongly_stepped = set(expected["unused"]) & set(result.pop("moved"))
    if wrongly_stepped:
        failures.append(f"{min(wrongly_stepped)} was stepped, though no sample used it")

    expected_norm = expected["grad_norm"]
    gradient_error = result.pop("gradient_distance") / expected_norm
    # Some backends sum the squares for the norm in float32, so the norm gets a looser limit than the gradient.
    norm_tolerance = max(tolerance, 1e-3) * expected_norm
    # Both comparisons are negated so that a NaN fails them.
    if not gradient_error <= tolerance:
        failures.append(
            f"the gradient is {gradient_error:.3g} away from one process's SUM, relative in norm "
            f"(allowed: {tolerance:g}), and differs most in {result['worst_parameter']}"
        )
    elif not abs(result["grad_norm"] - expected_norm) <= norm_tolerance:
        failures.append(f"grad_norm is {result['grad_norm']:.9g}, but {expected_norm:.9g} in the reference")

    return result | {
        "gradient_error": gradient_error,
        "gradient_tolerance": tolerance,
        "failures": failures,
        "passed": not failures,
    }


class _Difference(NamedTuple):
    """The first element in which one tensor of a trajectory differs from the reference."""

    tensor_name: str
    position: int  # in the sequence for ids and text log-probs, and in the tensor otherwise
    description: str


def _describe_mismatch(expected: list[Trajectory], actual: list[Trajectory]) -> str:
    """Describes the earliest difference in the first trajectory that differs."""
    if len(expected) != len(actual):
        return f"{len(actual)} trajectories were stored, and the reference has {len(expected)}"
    differing = [index for index in range(len(expected)) if digest(expected[index]) != digest(actual[index])]
    index = differing[0]
    trajectory = expected[index]
    # Log-probs often differ before the tokens do, and the earliest difference says most about the cause. Only the ids
    # and the text log-probs have positions in the sequence, so they go before the other tensors.
    earliest = min(
        _differences(trajectory, actual[index]),
        key=lambda difference: (difference.tensor_name not in ("input_ids", "text_old_log_probs"), difference.position),
    )
    return (
        f"trajectory {index} (group {trajectory.group}, sample {trajectory.sample}), position {earliest.position}: "
        f"{earliest.description}; {len(differing)} of {len(expected)} differ"
    )


def _differences(expected: Trajectory, actual: Trajectory) -> list[_Difference]:
    actual_tensors = draws(actual)
    differences = []
    for name, expected_tensor in draws(expected).items():
        actual_tensor = actual_tensors.get(name, expected_tensor[:0])
        index = _first_differing_index(expected_tensor, actual_tensor)
        if index is None:
            continue
        position = index
        if name == "text_old_log_probs" and index < len(expected_tensor):
            position = int(expected.text_positions[index])
        actual_value = _format_element(actual_tensor, index)
        expected_value = _format_element(expected_tensor, index)
        description = f"{name}[{index}] is {actual_value}, and {expected_value} in the reference"
        differences.append(_Difference(name, position, description))
    return differences


def _first_differing_index(expected: Tensor, actual: Tensor) -> int | None:
    """Returns the flat index of the first difference, or None. Elements are compared by bytes, so -0 differs from 0."""
    pairs = zip(expected.flatten().numpy(), actual.flatten().numpy(), strict=False)
    for index, (expected_value, actual_value) in enumerate(pairs):
        if expected_value.tobytes() != actual_value.tobytes():
            return index
    if expected.shape != actual.shape:
        return min(expected.numel(), actual.numel())
    return None


def _format_element(tensor: Tensor, index: int) -> str:
    """Formats one element for a message. A float comes with its bits, since two may differ in only the last one."""
    if index >= tensor.numel():
        return "missing"
    value = tensor.flatten()[index].item()
    if tensor.is_floating_point():
        return f"{value:.9g} (0x{struct.pack('>f', value).hex()})"
    return str(value)
