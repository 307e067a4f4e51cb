"""Compares a finished case with the reference, and says exactly where they part."""

import hashlib
import json
import struct
from pathlib import Path
from typing import Any

from torch import Tensor

from mmcot_ds.artifacts.rollouts import read_folder
from mmcot_ds.commands.verify.cases import Case
from mmcot_ds.commands.verify.workers import RESULT
from mmcot_ds.core.trajectory import Trajectory, digest, draws


def gradient_tolerance(dtype: str, case: Case) -> float:
    """Relative, in norm. Gradients are sums in another order, so unlike the draws they agree only to rounding.

    The reference has one CPU thread. With more, a backward pass may round differently, and in bfloat16 that is coarse.
    """
    return 1e-2 if dtype == "bfloat16" and (case.threads or 1) > 1 else 1e-5


def load_result(folder: Path) -> dict[str, Any]:
    digests = [digest(trajectory) for trajectory in read_folder(folder)]
    overall = hashlib.sha256("".join(digests).encode()).hexdigest()
    return json.loads((folder / RESULT).read_text()) | {"sha256": overall, "trajectory_sha256": digests}


def check(folder: Path, reference: Path, tolerance: float) -> dict[str, Any]:
    """The case's result, with its `failures`."""
    result, expected = load_result(folder), load_result(reference)
    wanted, failures = read_folder(reference), []
    if result["sha256"] != expected["sha256"]:
        failures.append(_describe_mismatch(wanted, read_folder(folder)))
    actions = expected["actions"]
    if result["logprob_gap"] != 0:
        failures.append(f"logprob_gap is {result['logprob_gap']:.3g}: training doesn't reproduce the old log-probs")
    elif not failures and result["logprob_gap_actions"] != actions:
        failures.append(f"logprob_gap covers {result['logprob_gap_actions']} of {actions} actions")
    if stepped := sorted(set(expected["unused"]) & set(result.pop("moved"))):
        failures.append(f"{stepped[0]} was stepped, though no sample used it")
    norm = expected["grad_norm"]
    error = result["gradient_error"] = result.pop("gradient_distance") / norm
    if not error <= tolerance:
        failures.append(
            f"the gradient is {error:.3g} away from one process's SUM, relative in norm (allowed: {tolerance:g}), "
            f"most of all in {result['worst_parameter']}"
        )
    elif not abs(result["grad_norm"] - norm) <= max(tolerance, 1e-3) * norm:  # some backends sum the squares in float32
        failures.append(f"grad_norm is {result['grad_norm']:.9g}, and that of one process {norm:.9g}")
    return result | {"gradient_tolerance": tolerance, "failures": failures, "passed": not failures}


def _describe_mismatch(expected: list[Trajectory], actual: list[Trajectory]) -> str:
    if len(expected) != len(actual):
        return f"{len(actual)} trajectories were stored, and the reference has {len(expected)}"
    differing = [(i, e, a) for i, (e, a) in enumerate(zip(expected, actual, strict=True)) if digest(e) != digest(a)]
    index, wanted, found = differing[0]
    candidates = []
    for order, (name, left) in enumerate(draws(wanted).items()):
        right = draws(found).get(name, left[:0])
        if (at := _first_difference(left, right)) is not None:
            # Log-probs often part before the tokens do, and the earlier place says more about the cause.
            in_sequence = name == "text_old_log_probs" and at < len(left)
            position = int(wanted.text_positions[at]) if in_sequence else at
            candidates.append((name not in ("input_ids", "text_old_log_probs"), position, order, name, left, right, at))
    _, position, _, name, left, right, at = min(candidates, key=lambda candidate: candidate[:3])
    return (
        f"trajectory {index} (group {wanted.group}, sample {wanted.sample}), position {position}: {name}[{at}] is "
        f"{_show(right, at)}, and {_show(left, at)} in the reference; {len(differing)} of {len(expected)} differ"
    )


def _first_difference(left: Tensor, right: Tensor) -> int | None:
    """By bytes, so that -0 differs from 0."""
    ours, theirs = left.flatten().numpy(), right.flatten().numpy()
    at = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a.tobytes() != b.tobytes()), None)
    return min(len(ours), len(theirs)) if at is None and left.shape != right.shape else at


def _show(tensor: Tensor, at: int) -> str:
    if at >= tensor.numel():
        return "missing"
    value = tensor.flatten()[at].item()
    return f"{value:.9g} (0x{struct.pack('>f', value).hex()})" if tensor.is_floating_point() else str(value)
