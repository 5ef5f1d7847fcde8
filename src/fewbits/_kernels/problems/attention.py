"""What a backend is asked for attention."""

from typing import Any, NamedTuple

from fewbits._kernels.problems import Access

LARGEST_HEAD = 256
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


SLOTS = AttentionInputs(*range(len(AttentionInputs._fields)))
# What follows the inputs: the result, the factor of the scores and their cap. A plan may put its own memory last.
RESULT_SLOT, FACTOR_SLOT, CAP_SLOT, SCRATCH_SLOT = range(len(SLOTS), len(SLOTS) + 4)


class Heads(NamedTuple):
    """Queries, keys or values: [batch, heads, length, size]. An element is its data times its scale."""

    data: Access  # f32, f16 or bf16 without a scale, and e4m3, e5m2 or int8 with one
    scale: Access | None  # f32 or e8m0 ("uint8"). It is the same all along the last axis

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.layout.shape)

    @property
    def has_token_scales(self) -> bool:
        return self.scale is not None and self.scale.strides[2] != 0


class Attention(NamedTuple):
    """Softmax of the scores along the keys, times the values. No size is 0.

    The plan runs on the `AttentionInputs`, with None for what is absent, then the result and the two numbers. It may
    take only addresses from tensors.

    k and v may be a KV cache. With GQA, query head h reads KV head `h // gqa_group`. With n keys in use, query i is at
    position `n - queries + i`.

    A score is `factor * q . k`, then `cap * tanh(score / cap)` if `capped`, and then an additive mask joins it. A key
    that is not allowed has weight 0 whatever its score. A row in which every weight is 0 gives zeros.
    """

    q: Heads
    k: Heads
    v: Heads  # those of the three that have no scale have one storage
    mask: Access | None  # over [batch, heads, queries, keys]: "bool", true where allowed, or floats that are added
    lengths: Access | None  # over [batch], int32 or int64, clamped: the keys in use. No other may reach a result
    sinks: Access | None  # over [heads], floats: one more score in each row, whose value is 0
    result: Access  # [batch, heads, queries, v's size], f32, f16 or bf16
    causal: bool  # whether keys after the query's position are not allowed
    window: int  # unless it is 0, keys that are this far before the query's position, or further, are not allowed
    capped: bool

    @property
    def gqa_group(self) -> int:
        """The query heads that share a KV head."""
        return self.q.shape[1] // self.k.shape[1]
