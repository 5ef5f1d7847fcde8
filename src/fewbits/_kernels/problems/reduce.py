"""What a backend is asked by `reduce` and `softmax`.

Each problem has a `Map` whose program stores nothing and has no reduction: its last instruction is the value at each
element. `finish` reads a result as `accumulator` 0 and stores it. Both programs number their tensors among the `Map`'s,
and the plan runs on those tensors and then the numbers. No size is 0.

The CPU backend is given problems that are `simplified`, and whose `finish` only stores the result, to `target`. That
tensor has any strides, and a storage whose `VALUE_TYPES` is the type of the values: f32, f16, bf16 or an integer.

Results are the same from run to run, whatever the number of threads. With `batch_invariant` the order of a sum or a
product depends on the sizes of the reduced axes alone.
"""

import math
from typing import NamedTuple

from fewbits._ir import Program, Scalar
from fewbits._kernels.problems import Map
from fewbits._kernels.problems.passes import grouped

# What each kind makes of no terms at all, in f32. The bitwise kinds take only integers.
_IDENTITIES = {"sum": 0.0, "prod": 1.0, "min": math.inf, "max": -math.inf, "nanmin": math.nan, "nanmax": math.nan}


def identity(kind: str, type: str) -> Scalar:
    if type == "f32":
        return _IDENTITIES[kind]
    most = (1 << int(type[1:]) - 1) - 1
    return {"prod": 1, "and": -1, "min": most, "max": ~most}.get(kind, 0)


def only_stores(finish: Program) -> bool:
    return [step.op for step in finish] == ["accumulator", "store"]


class Reduce(NamedTuple):
    """Combines the terms along some axes, in their own type and in any order. The kinds are:

    sum, prod       of f32 or i64, which wraps. The error of a long f32 sum must not grow like that of one running total
    min, max        of f32, i32 or i64. NaN if any term is. The sign of a zero from -0 and +0 is unspecified
    nanmin, nanmax  of f32. NaN only if every term is
    and, or, xor    of i32
    """

    terms: Map
    reduced: tuple[bool, ...]  # for each axis
    kind: str
    finish: Program  # elementwise. Its tensors are one block along each reduced axis
    # A storage of 8 or 16 bits that holds every term exactly, to which partial results may be rounded so that they
    # travel packed. That changes no result but a sum's. A backend may ignore it.
    narrow: str | None = None

    @property
    def type(self) -> str:
        return self.terms.program[-1].type

    @property
    def target(self) -> int:
        return self.finish[-1].constant

    def simplified(self, keep_order: bool) -> "Reduce":
        """The same work on the axes that `axes.grouped` gives."""
        terms, reduced = grouped(self.terms, self.reduced, keep_order)
        return self._replace(terms=terms, reduced=reduced)


class Softmax(NamedTuple):
    """`exp(x - m) / sum(exp(x - m))` along one axis of any length, in f32, where m is the largest x along it.

    So a row is all NaN if it holds NaN or +infinity, or nothing but -infinity. Any other -infinity gives exactly 0,
    wherever it is in the row. The exponential may be `exp2` of the rounded product of x - m and log2(e), the division
    may be a product with the reciprocal, and a result below 2^-126 may be 0.
    """

    logits: Map  # its `blocks` are those of `finish`
    axis: int  # not negative
    finish: Program  # at every element. On a GPU it is any program of a `Map`

    @property
    def reduced(self) -> tuple[bool, ...]:
        return tuple(axis == self.axis for axis in range(len(self.logits.shape)))

    @property
    def target(self) -> int:
        return self.finish[-1].constant

    def simplified(self, keep_order: bool) -> "Softmax":
        """The same work on the axes that `axes.grouped` gives. `finish` must be elementwise."""
        logits, reduced = grouped(self.logits, self.reduced, keep_order)
        return Softmax(logits, reduced.index(True), self.finish)
