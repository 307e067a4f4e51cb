"""Describes which keys each query attends to, in the one form that both decoding and training use."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmcot_ds.kernels.memory import upload


class AttentionOptions(NamedTuple):
    """What one layer's attention does differently from another's, on the same layout.

    `window` and `causal` need each query's own entry in its table. The kernels count that back from a sequence's last
    query, which must therefore attend to no entry after its own.
    """

    scale: float | None = None  # of the scores; by default 1 / sqrt(head dim)
    window: int | None = None  # A query ignores every key that lies this many entries or more before its own.
    causal: bool = False  # whether a query ignores the keys after its own, even where the layout shows them
    soft_cap: float | None = None  # Scores become soft_cap * tanh(score / soft_cap).

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else float(self.scale)


PLAIN_ATTENTION = AttentionOptions()


@dataclass(frozen=True, eq=False)
class AttentionLayout:
    """Maps packed queries to the keys that they attend to.

    Keys and values lie in pools, in any order. Each sequence has a run of consecutive queries, and a table that lists
    the pool rows of its keys, like a block table with blocks of one token. Each query attends to a prefix of its
    sequence's table. Several tables may list the same rows, which is how a group shares its prompt.

    The kernels walk a table in tiles counted from its start. So a query's result does not depend on where its keys lie
    in the pool, or on whether the query is being decoded or trained on.
    """

    query_starts: Tensor  # [sequences + 1] int32: sequence s has queries query_starts[s]:query_starts[s + 1]
    table_starts: Tensor  # [sequences] int32: where each sequence's table begins in `tables`
    tables: Tensor  # [entries] int32: rows of the key pool
    last_visible: Tensor  # [queries] int32: the last entry of its table that each query attends to
    max_queries: int  # the most queries in one sequence
    max_keys: int  # the most entries in one table
    derived: dict[Any, Any]  # a cache for indices that a kernel computes in the first layer and reuses in the others
    # [sequences] int32, in a decode step: how many leading entries each table has in common with the previous table
    shared_entries: Tensor | None = None

    def gather(self, pool: Tensor) -> Tensor:
        """Returns the rows of a pool in the order of the tables."""
        return pool.index_select(0, self.tables)

    @classmethod
    def causal(
        cls, tables: Sequence[Tensor], queries: Sequence[int], device: torch.device, ahead: Tensor | int = 0
    ) -> "AttentionLayout":
        """Returns a causal layout in which the queries of sequence s are the last `queries[s]` entries of `tables[s]`.

        Each query also attends to the `ahead` entries after its own. A tensor gives that number for each query.
        """
        lengths = [len(table) for table in tables]
        positions = [torch.arange(length - count, length) for length, count in zip(lengths, queries, strict=True)]
        return cls(
            query_starts=upload(torch.tensor([0, *accumulate(queries)]), device, torch.int32),
            table_starts=upload(torch.tensor([0, *accumulate(lengths[:-1])]), device, torch.int32),
            tables=upload(torch.cat(list(tables)), device, torch.int32),
            last_visible=upload(torch.cat(positions) + ahead, device, torch.int32),
            max_queries=max(queries),
            max_keys=max(lengths),
            derived={},
        )

    @classmethod
    def full(cls, lengths: Sequence[int], device: torch.device) -> "AttentionLayout":
        """Returns the layout of consecutive sequences, in each of which every query attends to every key."""
        counts = torch.tensor(lengths)
        query_starts = upload(torch.tensor([0, *accumulate(lengths)]), device, torch.int32)
        return cls(
            query_starts=query_starts,
            table_starts=query_starts[:-1],
            tables=torch.arange(sum(lengths), dtype=torch.int32, device=device),
            last_visible=upload((counts - 1).repeat_interleave(counts), device, torch.int32),
            max_queries=max(lengths),
            max_keys=max(lengths),
            derived={},
        )
