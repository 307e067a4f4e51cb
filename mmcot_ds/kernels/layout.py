"""Which keys each query attends to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class AttentionLayout:
    """Each sequence owns a run of queries and a table of rows in the key pool; each query sees a prefix of that table.

    Tables may name the same rows, which is how a group shares its prompt. Kernels walk a table in tiles counted from
    its start, so a query's result doesn't depend on where its keys lie, or on whether it is decoded or trained on.
    """

    query_starts: Tensor  # [sequences + 1] int32: sequence s has queries query_starts[s]:query_starts[s + 1]
    table_starts: Tensor  # [sequences] int32: where each sequence's table begins in `tables`
    tables: Tensor  # [entries] int32: rows of the key pool
    last_visible: Tensor  # [queries] int32: the last entry of its table that each query sees
    max_queries: int  # in one sequence
    max_keys: int  # in one table
    derived: dict[Any, Any]  # index arithmetic that a kernel works out once and keeps for the other layers

    @classmethod
    def causal(
        cls, tables: Sequence[Tensor], queries: Sequence[int], device: torch.device, ahead: Tensor | int = 0
    ) -> "AttentionLayout":
        """Sequence s has `queries[s]` queries, which stand at the last entries of `tables[s]`.

        `ahead` is how many entries beyond its own each query sees.
        """
        lengths = [len(table) for table in tables]
        last_visible = [torch.arange(length - count, length) for length, count in zip(lengths, queries, strict=True)]
        return cls(
            query_starts=torch.tensor([0, *accumulate(queries)], dtype=torch.int32, device=device),
            table_starts=torch.tensor([0, *accumulate(lengths[:-1])], dtype=torch.int32, device=device),
            tables=torch.cat(list(tables)).to(device, torch.int32),
            last_visible=(torch.cat(last_visible) + ahead).to(device, torch.int32),
            max_queries=max(queries),
            max_keys=max(lengths),
            derived={},
        )

    @classmethod
    def full(cls, length: int, device: torch.device) -> "AttentionLayout":
        """One sequence, in which every query sees every key."""
        entries = torch.arange(length, dtype=torch.int32, device=device)
        bounds = torch.arange(2, dtype=torch.int32, device=device) * length
        return cls(bounds, bounds[:1], entries, torch.full_like(entries, length - 1), length, length, {})
