"""Rounding one group of columns, one after another, under each of its trial scales at once."""

from typing import Any

import torch

from fewbits._formats import ELEMENTS, Format, integer_range

_RUN = 8  # columns whose feedback from earlier runs is one matrix product
_EXPONENT = 0x7F800000


class Grid:
    """The codes of a format, as floats, for tensors of one shape. It allocates nothing as it rounds."""

    def __init__(self, format: Format, like: torch.Tensor) -> None:
        self._element = element = ELEMENTS[format.element]
        self._range = integer_range(format) if element.is_integer else (element.min, element.max)
        self._codes, self._power = torch.empty_like(like), torch.empty_like(like)
        self._bits = self._codes.view(torch.int32), self._power.view(torch.int32)
        self._bounds: tuple[Any, Any] = self._range

    def shift(self, zero: torch.Tensor | None) -> "Grid":
        self._bounds = self._range if zero is None else (self._range[0] - zero, self._range[1] - zero)
        return self

    def nearest(self, x: torch.Tensor) -> torch.Tensor:
        """In memory that the next call reuses."""
        codes = torch.clamp(x, *self._bounds, out=self._codes)
        if self._element.is_integer:
            return codes.round_()
        # Adding so large a multiple of its power of two leaves the element's bits of mantissa.
        torch.bitwise_and(self._bits[0], _EXPONENT, out=self._bits[1])
        power = self._power.clamp_(min=2.0 ** (1 - self._element.bias))
        large = 1.5 * 2.0 ** (23 - self._element.mantissa_bits)
        return codes.add_(power, alpha=large).sub_(power, alpha=large)


class GroupRounder:
    """For groups [B, G, N] of one shape. Making a view costs as much as using it, so those of each column are kept."""

    def __init__(self, format: Format, like: torch.Tensor, trials: int) -> None:
        count, size, rows = like.shape
        # In steps of the scale: what to round, and then what rounding left.
        self._left = left = like.new_empty(count, size, trials * rows)
        self._inverse = inverse = like.new_empty(count, size, size)
        self._of_column, self._of_group = Grid(format, left[:, :1]), Grid(format, like)
        self._runs = []
        for start in range(0, size, _RUN):
            end = min(start + _RUN, size)
            columns = [
                (left[:, each, None], left[:, each + 1 : end], inverse[:, each + 1 : end, each, None])
                for each in range(start, end)
            ]
            self._runs.append((left[:, start:end], inverse[:, start:end, :start], left[:, :start], columns))

    def __call__(
        self,
        moved: torch.Tensor,
        inverse: torch.Tensor,
        pivots: torch.Tensor,
        step: torch.Tensor,
        zero: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The values under the best of the steps [B, trials, N], and of several that trial as [B, 1, N].

        A column's error moves the later ones by `inverse` [B, G, G], and its square costs `pivots` [B, G].
        """
        left, best = self._left.unflatten(2, step.shape[1:]), None
        torch.div(moved[:, :, None], step[:, None], out=left)
        self._inverse.copy_(inverse)
        nearest = self._of_column.shift(None if zero is None else zero.flatten(1)[:, None].float()).nearest
        for number, (run, from_earlier, earlier, columns) in enumerate(self._runs):
            if number:
                run.baddbmm_(from_earlier, earlier, alpha=-1)
            for own, later, shares in columns:
                later.addcmul_(shares, own.sub_(nearest(own)), value=-1)
        if step.shape[1] > 1:
            cost = (pivots[:, None] @ self._left.square()).view(step.shape) * (step / step[:, :1]).square()
            best = cost.min(1, keepdim=True).indices
            left = left.gather(2, best[:, None].expand(-1, left.shape[1], -1, -1))
            step, zero = step.gather(1, best), None if zero is None else zero.gather(1, best)
        codes = torch.baddbmm(moved / step, inverse, left[:, :, 0], alpha=-1)
        return self._of_group.shift(None if zero is None else zero.float()).nearest(codes) * step, best
