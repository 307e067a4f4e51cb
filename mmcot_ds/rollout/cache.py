"""The paged cache, which holds keys, values and recurrent state. It starts small, and grows with the tokens in use."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from mmcot_ds.layers.state import KeyPages, RecurrentState
from mmcot_ds.models.policy import Policy
from mmcot_ds.rollout.pages import PAGE_TOKENS, SPARE_PAGE, Allocation, Pool, RowShapes, pages_for

SHARE_OF_GPU = 1 / 3  # the most of a GPU's memory that the cache takes, unless its size is given in tokens
_FIRST_RESPONSE_TOKENS = 512  # At first, the pools have room for responses of this length.
_FIRST_TABLE_TOKENS = 8192  # At first, the tables have room for responses of this length.


class Demand(NamedTuple):
    """The most that a batch can ask of the cache at once, if no sequence waits for a tool or reads its result."""

    prompts: int
    prompt_tokens: int  # in each prompt
    responses: int
    response_tokens: int  # in each response
    scratch_tokens: int  # for denoising, whose keys no later forward pass reads

    def key_pages(self, longest_response: float) -> int:
        response_pages = pages_for(int(min(self.response_tokens, longest_response)))
        return self.prompts * pages_for(self.prompt_tokens) + self.responses * response_pages


class PagedCache:
    """Holds each layer's state in a pool of pages, and for each slot a table of where its sequence's keys lie."""

    def __init__(self, policy: Policy, most_tokens: int | None, device: torch.device) -> None:
        self.version = 0  # This changes whenever a tensor moves, which outdates the CUDA graphs.
        self.scratch = Allocation()
        self._device = device
        # A prompt and its response each end within a page, so they can need one page more than their sum.
        self._most_pages = None if most_tokens is None else pages_for(most_tokens) + 1
        self._most_bytes = math.inf
        if device.type == "cuda":
            # The ranks of a group must set the same samples aside, even if their GPUs differ.
            gpu_bytes = policy.tensor_group.from_first_rank(torch.cuda.get_device_properties(device).total_memory)
            self._most_bytes = SHARE_OF_GPU * gpu_bytes

        key_layers: dict[int | None, dict[int, RowShapes]] = defaultdict(dict)
        recurrent_layers: dict[int, RowShapes] = {}
        for layer, state in enumerate(policy.layer_states):
            if isinstance(state, KeyPages):
                key_layers[state.window][layer] = [((state.key_heads, state.head_dim), policy.dtype)] * 2
            elif isinstance(state, RecurrentState):
                recurrent_layers[layer] = [(shape, dtype or policy.dtype) for shape, dtype in state.tensors]
        self.has_recurrent_state = bool(recurrent_layers)
        self.windows = list(key_layers) or [None]
        self._key_pools = {window: Pool(key_layers[window], PAGE_TOKENS, device) for window in self.windows}
        self._state_pool = Pool(recurrent_layers, 1, device)
        self._pools = [*self._key_pools.values(), self._state_pool]
        self._pool_of_layer = {layer: pool for pool in self._pools for layer in pool.tensors}
        self._enough_pages: dict[Pool, int] = {}
        # The tables have one more row than there are slots, for the dummy inputs.
        self.tables = {window: torch.zeros(1, 0, dtype=torch.int32, device=device) for window in self.windows}

    def tensors(self, layer: int) -> tuple[Tensor, ...]:
        return self._pool_of_layer[layer].tensors[layer]

    @property
    def slots(self) -> int:
        return self.tables[self.windows[0]].shape[0] - 1

    @property
    def longest_sequence(self) -> int:
        return self.tables[self.windows[0]].shape[1]

    @property
    def nbytes(self) -> int:
        return sum(pool.pages * pool.page_bytes for pool in self._pools)

    def start_batch(self, demand: Demand) -> None:
        """Frees every page, and makes enough room that a batch of short responses will not have to move anything."""
        self.scratch = Allocation()
        for pool in self._pools:
            pool.free_all()
        response_tokens = PAGE_TOKENS * pages_for(min(demand.response_tokens, _FIRST_TABLE_TOKENS))
        self.fit_tables(demand.responses, demand.prompt_tokens + response_tokens)
        scratch_pages = pages_for(demand.scratch_tokens)
        # A window's pages are freed a whole page at a time, and the next is taken before that.
        kept_tokens = {window: math.inf if window is None else window + 2 * PAGE_TOKENS for window in self.windows}
        for window, pool in self._key_pools.items():
            self._enough_pages[pool] = demand.key_pages(kept_tokens[window]) + scratch_pages
        self._enough_pages[self._state_pool] = demand.prompts + demand.responses
        if demand.scratch_tokens:
            self.reserve({self.scratch: demand.scratch_tokens}, beyond_limit=True)
        for pool in self._key_pools.values():
            first_pages = demand.key_pages(_FIRST_RESPONSE_TOKENS) + scratch_pages
            self._grow(pool, min(first_pages, self._enough_pages[pool], self._limit(pool)))
        self._grow(self._state_pool, min(self._enough_pages[self._state_pool], self._limit(self._state_pool)))

    def reserve(self, tokens: Mapping[Allocation, int], spare_pages: int = 0, beyond_limit: bool = False) -> bool:
        """Gives each allocation room for its number of tokens, and returns whether that was possible for all of them.

        If it is not possible, or would leave fewer than `spare_pages` pages of keys, no page is taken.
        """
        new_pages = {}
        for allocation, count in tokens.items():
            new_pages[allocation] = max(0, pages_for(count) - len(allocation.key_pages.get(self.windows[0], ())))
        needed = dict.fromkeys(self._key_pools.values(), sum(new_pages.values()))
        if spare_pages and not all(self._could_free(pool, pages + spare_pages) for pool, pages in needed.items()):
            return False
        needed[self._state_pool] = sum(allocation.state_slot == SPARE_PAGE for allocation in tokens)
        if not all(self._make_free(pool, pages, beyond_limit) for pool, pages in needed.items()):
            return False
        for allocation, count in new_pages.items():
            for window, pool in self._key_pools.items():
                allocation.key_pages.setdefault(window, []).extend(pool.take(count))
            allocation.tokens = PAGE_TOKENS * len(allocation.key_pages[self.windows[0]])
            if allocation.state_slot == SPARE_PAGE:
                (allocation.state_slot,) = self._state_pool.take(1)
        return True

    def release(self, allocation: Allocation) -> None:
        for window, pages in allocation.key_pages.items():
            self._key_pools[window].give_back(pages)
        self._state_pool.give_back([allocation.state_slot])

    def free_behind_windows(self, allocation: Allocation, tokens: int) -> None:
        """Frees the pages that no token after the allocation's first `tokens` can attend to."""
        for window, pages in allocation.key_pages.items():
            if window is not None:
                behind = range(max(0, tokens - window + 1) // PAGE_TOKENS)
                for number in takewhile(pages.__getitem__, reversed(behind)):  # Earlier pages are free already.
                    self._key_pools[window].give_back([pages[number]])
                    pages[number] = SPARE_PAGE

    def copy_state(self, source: Allocation, target: Allocation) -> None:
        """Copies the recurrent state, so that a response can go on from its prompt's."""
        tensors = [tensor for layer in self._state_pool.tensors.values() for tensor in layer]
        if tensors:
            torch._foreach_copy_(
                [tensor[target.state_slot] for tensor in tensors], [tensor[source.state_slot] for tensor in tensors]
            )

    def fit_tables(self, slots: int, tokens: int) -> None:
        """Makes the tables large enough for this many slots, and for a sequence of this length."""
        if slots <= self.slots and tokens <= self.longest_sequence:
            return
        if tokens > self.longest_sequence:
            tokens = max(-(-tokens // 128) * 128, self.longest_sequence * 3 // 2 // 128 * 128)
        self._before_moving()
        shape = max(slots, self.slots) + 1, max(tokens, self.longest_sequence)
        for window, old in self.tables.items():
            self.tables[window] = old.new_zeros(shape)
            self.tables[window][: len(old), : old.shape[1]] = old

    def write_table(self, slot: int, window: int | None, key_rows: Tensor) -> None:
        """Points a slot at a sequence's keys. Each decode step adds the entries of its own tokens."""
        self.tables[window][slot, : len(key_rows)].copy_(key_rows.int(), non_blocking=True)

    def _could_free(self, pool: Pool, pages: int) -> bool:
        return pages <= len(pool.free) + max(0, self._limit(pool) - pool.pages)

    def _make_free(self, pool: Pool, pages: int, beyond_limit: bool) -> bool:
        """Grows the pool until this many of its pages are free, and returns whether its limit allowed that."""
        least = pool.pages + pages - len(pool.free)
        if least <= pool.pages:
            return True
        if not beyond_limit and not self._could_free(pool, pages):
            return False
        # Each move costs new CUDA graphs, so the pool doubles, unless less is known to be enough.
        enough = self._enough_pages[pool]
        wanted = min(2 * pool.pages, enough) if least <= enough else pool.pages * 3 // 2
        self._grow(pool, max(least, min(wanted, self._limit(pool))))
        return True

    def _limit(self, pool: Pool) -> float:
        """Returns the most pages that the pool may have."""
        if self._most_pages is not None and pool is not self._state_pool:
            return self._most_pages + len(self.scratch.key_pages.get(None, ()))
        if not pool.page_bytes or self._most_bytes == math.inf:
            return math.inf
        used_bytes = self.nbytes if self._most_pages is None else pool.pages * pool.page_bytes
        return pool.pages + (self._most_bytes - used_bytes) // pool.page_bytes

    def _grow(self, pool: Pool, pages: float) -> None:
        if pages > pool.pages:
            if pool.tensors:
                self._before_moving()
            pool.grow_to(int(pages))

    def _before_moving(self) -> None:
        if self._device.type == "cuda":  # A decode step may still be running in a graph that is about to be dropped.
            torch.cuda.synchronize(self._device)
        self.version += 1
