"""What a backend is asked by the fused steps of a traced graph. Every integer that names a tensor is its slot.

A *steady* tensor is not written by any kernel that can still be running, so it may be read before the wait of a
dependent launch.
"""

from typing import NamedTuple

from fewbits._formats import Format
from fewbits._kernels.problems import Gemm, Strided, cdiv

GEMV_ROWS = 4  # the most that a fused GEMV takes
GEMV_CHOICES = 32  # of all of its tokens together
GEMV_EXPERTS = 512  # among which it can choose
GEMV_X = 24576  # the elements of x, which every CTA holds
GEMV_COLUMNS = 1 << 20  # of all of its rows together


def padded_row(k: int, bits: int) -> int:
    """The elements that a row of x counts for, beside weights of so many bits."""
    unit = 256 if bits == 4 else 128
    return cdiv(k, unit) * unit


class RmsNorm(NamedTuple):
    weight: int
    offset: float  # that is added to the weight
    eps: int  # the slot of the number


class Routing(NamedTuple):
    """Which experts each token takes: those that are `chosen`, or else the largest of its row of `scores`."""

    choices: int
    chosen: int | None  # [tokens, choices], contiguous
    scores: int  # the choices' weights, or the router's 16-bit logits, whose softmax gives them. Contiguous
    normalized: bool  # whether that softmax covers the chosen logits alone
    combines: bool  # whether x has a row for each choice and their products are summed, or each token has one


class FusedGemv(NamedTuple):
    """A GEMM of a few rows that normalises and quantizes its own input.

    x is a contiguous 16-bit matrix. With routing the weights are stacks, and the result is one row: the products of
    each choice, or of each token, one after another. Without it, weights that are not a pair have their rows joined.
    """

    gemm: Gemm
    is_pair: bool
    biases: tuple[int, ...]  # for every weight, or for none. Those of experts are [E, N], with dense rows
    norm: RmsNorm | None
    input_format: Format | None
    routing: Routing | None
    steady: bool  # whether the weights are, with the norm's, and the logits of experts that are combined
    is_alone: bool  # whether no two of its CTAs may share an SM
    follows: int  # the bytes of weights that the kernel before reads, if that is one of these


class Rope(NamedTuple):
    cos: int  # [batch, tokens, columns], where there may be one column for both elements of a pair
    sin: int
    width: int  # the first columns of a head, which are rotated
    interleaved: bool


class NewTokens(NamedTuple):
    """Their heads are normalised and rotated, and their keys and values join a KV cache.

    The projections are [batch x tokens, heads x size], with contiguous rows. The cache is contiguous, and
    [batch, heads, capacity, size]. No token is written outside it.
    """

    layouts: tuple[Strided | None, ...]
    q: int
    k: int
    v: int
    keys: int
    values: int
    position: int  # of the first token in the cache: one integer
    norms: tuple[RmsNorm, ...]  # of the queries and the keys, or none
    rope: Rope | None


class CacheWrite(NamedTuple):
    new: NewTokens
    result: int  # the queries, contiguous


class DecodeAttention(NamedTuple):
    """Attention of one new token in each sequence, over the cache up to and with its own key.

    The plan's first numbers are the factor of the scores and their cap.
    """

    new: NewTokens
    mask: int | None  # [batch, capacity], bool and contiguous
    sinks: int | None
    tickets: int  # int32, one for each KV head in the batch. They are 0 before and after
    window: int  # or 0
    capped: bool
    result: Gemm  # of the weights and the values, by batch and head. Only its epilogue is used
    steady: bool  # whether the cache, the position, the mask and the norms' weights are


class TopK(NamedTuple):
    """The plan runs on the logits, and the contiguous int32 index and float32 weights."""

    logits: Strided
    choices: int
    normalized: bool
