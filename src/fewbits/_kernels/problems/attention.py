"""What a backend is asked for attention, and for writing to its pages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._formats import as_bits
from fewbits._kernels.problems import Access, Map, Plan, Strided

LARGEST_VALUE, LARGEST_KEY = 512, 576  # the sizes of heads. These two are those of MLA
LONGEST = 1 << 24  # tokens


class AttentionInputs(NamedTuple):
    """Something for each input of a plan, in their order: the tensors, their layouts, or their slots."""

    q: Any
    q_scale: Any
    k: Any
    k_scale: Any
    v: Any
    v_scale: Any
    mask: Any
    lengths: Any
    sinks: Any
    query_lengths: Any
    table: Any
    starts: Any


SLOTS = AttentionInputs(*range(len(AttentionInputs._fields)))
# What follows the inputs: the two results, the factor of the scores and their cap. A plan may put its own memory last.
RESULT_SLOT, LSE_SLOT, FACTOR_SLOT, CAP_SLOT, SCRATCH_SLOT = range(len(SLOTS), len(SLOTS) + 5)


class Heads(NamedTuple):
    """Queries, keys or values: [batch, heads, length, size]. An element is its data times its scale."""

    data: Access  # f32, f16 or bf16 without a scale, and e4m3, e5m2 or int8 with one
    scale: Access | None  # f32 or e8m0 ("uint8"). It is the same all along the last axis

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.layout.shape)


class Attention(NamedTuple):
    """Softmax of the scores along the keys, times the values. No size is 0.

    The plan runs on the `AttentionInputs`, with None for what is absent, then the result, the log-sum-exp or None, and
    the two numbers. It may take only addresses from tensors.

    k and v may be a KV cache. With GQA, query head h reads KV head `h // gqa_group`. With n keys and m queries in
    use, query i is at position `n - m + i`. A query that is not in use sees no key.

    With a `table` the first axis of k and v counts pages, and the batch is of requests. Their queries lie one after
    another along the third axis of q, whose first has size 1. A page that does not exist holds zeros. One that lies
    wholly before the windows of a request's queries may not reach its result.

    A score is `factor * q . k`, then `cap * tanh(score / cap)` if `capped`, and then an additive mask joins it. A key
    that is not allowed has weight 0 whatever its score. A row in which every weight is 0 gives zeros.
    """

    q: Heads
    k: Heads
    v: Heads  # those of the three that have no scale have one storage
    mask: Access | None  # over [batch, heads, queries, keys]: "bool", true where allowed, or floats that are added
    lengths: Access | None  # over [batch], int32 or int64, clamped: the keys in use. No other may reach a result
    sinks: Access | None  # over [heads], floats: one more score in each row, whose value is 0
    query_lengths: Access | None  # like `lengths`, for the queries
    table: Access | None  # over [requests, pages of each], int32. It comes with `lengths` and `starts`, and no mask
    starts: Access | None  # over [requests + 1], int32, clamped: where each request's queries start, and the last's end
    result: Access  # [batch, heads, queries, v's size], f32, f16 or bf16
    lse: Access | None  # [batch, heads, queries], f32: the logarithm of the sum of a row's exponentials
    causal: bool  # whether keys after the query's position are not allowed
    window: int  # unless it is 0, keys that are this far before the query's position, or further, are not allowed
    capped: bool
    latent: bool  # whether v's data is the first columns of k's, as in MLA

    @property
    def batch(self) -> int:
        return (self.table or self.q.data).layout.shape[0]

    @property
    def most_keys(self) -> int:
        """That one query can have."""
        return self.k.shape[2] * (self.table.layout.shape[1] if self.table else 1)

    def has_token_scales(self, heads: Heads) -> bool:
        """Whether a query's keys, or its values, may differ in their scales."""
        return heads.scale is not None and bool(heads.scale.strides[2] or (self.table and heads.scale.strides[0]))

    @property
    def gqa_group(self) -> int:
        """The query heads that share a KV head."""
        return self.q.shape[1] // self.k.shape[1]


class PageWrite(NamedTuple):
    """Runs programs on the heads of each token, and stores their results in the token's slot, if that exists.

    The plan runs on the programs' tensors and then their numbers.
    """

    maps: tuple[Map, ...]  # over [tokens, heads, size]. Each stores as if to contiguous tensors of that rank
    targets: dict[int, Strided]  # the tensors that they really store to: [pages, heads, page size, size or 1]
    slots: Strided  # [tokens], int32 or int64
    slots_slot: int


def write_in_steps(problem: PageWrite, inner: Sequence[Plan]) -> Plan:
    """Off the GPU each program is a step of its own. `inner` has their plans."""
    tokens, (pages, _, page, _) = problem.slots.shape[0], next(iter(problem.targets.values())).shape

    def run(*given: Any) -> None:
        arguments, slots = list(given), given[problem.slots_slot].long()
        for slot, (_, heads, _, size) in ((slot, each.shape) for slot, each in problem.targets.items()):
            arguments[slot] = given[slot].new_empty(tokens, heads, size)
        for each in inner:
            each.run(*arguments)
        (real,) = torch.where((slots >= 0) & (slots < pages * page))
        for slot in problem.targets:
            as_bits(given[slot].detach())[slots[real] // page, :, slots[real] % page] = as_bits(arguments[slot])[real]

    scratch = sum(tokens * each.shape[1] * each.shape[3] * each.dtype.itemsize for each in problem.targets.values())
    return replace(inner[0], kernel="write_pages", run=run, workspace=scratch)
