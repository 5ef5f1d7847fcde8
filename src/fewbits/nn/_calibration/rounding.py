"""Rounding with error feedback, as in GPTQ: each column's error is made up for by the columns after it.

Columns are taken a group at a time. The feedback runs for each of the group's trial scales, and the best is kept. A
second sweep then moves each code to where it is best with all the others as they are.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._formats import WHOLE, Format, axis_blocks, block_sizes, scale_shape
from fewbits._ops.cast.search import is_searched, trials
from fewbits._qtensor import Calibrated, QTensor
from fewbits.nn._calibration.coupling import Coupling, stages
from fewbits.nn._calibration.groups import GroupRounder
from fewbits.nn._convert.joined import quantize_weight, rounded_up

_ELEMENTS = {"cpu": 2**21, "cuda": 2**27}  # of a group's trials, for as many rows as are rounded at once
_TRIALS = 16


def takes_feedback(format: Format) -> bool:
    """Those that imitate another library's arithmetic are rounded by its rules, and NF4 by its table."""
    return format.arithmetic == "fewbits" and not format.divide_global and format.element != "nf4"


def factored(hessian: torch.Tensor, damping: torch.Tensor) -> torch.Tensor:
    """The Cholesky factors of [B, K, K], with [B, K] added to the diagonals, or more if need be."""
    for _ in range(8):
        damped = hessian.clone()
        damped.diagonal(dim1=1, dim2=2).add_(damping)
        root, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any():
            return root
        damping = damping.where(failed[:, None] == 0, 10 * damping)
    raise ValueError("its inputs are too large for their squares to be summed in float32")


def round_with_feedback(
    aim: torch.Tensor,
    hessian: torch.Tensor,
    damping: torch.Tensor,
    like: Sequence[QTensor],
    dtype: torch.dtype,
    couplings: Sequence[Coupling] = (),
) -> list[QTensor]:
    """Weights near `aim`, with a small trace of `error @ hessian @ error.mT`.

    Args:
        aim: [B, N, K] in float32: a matrix for each expert, or one.
        hessian: [B, K, K], the products of the inputs.
        damping: [B, K], as in `factored`.
        like: The pieces of those N rows as they are quantized with no data. They give the scales that are not searched.
        dtype: The model's.
        couplings: Those of the pieces of one matrix, whose rows may then make up for each other.
    """
    format, (count, _, columns) = like[0].format, aim.shape
    searched, block = is_searched(format, columns), axis_blocks(format, 3)[2]
    size = block_sizes(format, aim.shape)[2] if searched else math.gcd(0 if block == WHOLE else block, 128)
    spare = -columns % size
    order, ranking = _order(F.pad(hessian.diagonal(dim1=1, dim2=2), (0, spare)), size)
    damping = torch.cat([damping, damping[:, :1].expand(-1, spare)], 1)
    sweeps = _Sweeps(F.pad(hessian, (0, spare, 0, spare)) if spare else hessian, order, damping, size, format)
    if format.scale == "f32" and not searched:
        like = [_with_scale(q, rounded_up(q.scale, dtype)) for q in like]
    grids = [_in_order(_by_group(like, name, size), ranking) for name in ("scale", "zero_point", "global_scale")]
    aim = _in_order(F.pad(aim, (0, spare)) if spare else aim, order)  # a copy, which the stages change
    values = torch.empty_like(aim)
    step = max(_ELEMENTS[aim.device.type] // (count * size * (_TRIALS if searched else 1)), 1)
    for stage in stages(aim[0], values[0], couplings):
        for rows in stage.tensor_split(-(-len(stage) // step)):
            weight, own = aim[:, rows].mT.contiguous(), [None if grid is None else grid[:, rows] for grid in grids]
            sweeps.round(weight, own, dtype if searched else None)
            values[:, rows] = weight.mT
            for grid, part in zip(grids[: 2 * searched], own, strict=False):
                if grid is not None:
                    grid[:, rows] = part
    del aim, sweeps
    values, grids = _in_order(values, order.argsort(1)), [_in_order(each, ranking.argsort(1)) for each in grids[:2]]
    heights = [q.shape[-2] for q in like]
    pieces = [[None] * len(like) if each is None else each.split(heights, 1) for each in (values, *grids)]
    return [_encoded(q, searched, *each) for q, *each in zip(like, *pieces, strict=True)]


class _Sweeps:
    """What all rows share. With its columns in `order`, an error `e` costs `pivots @ (feed @ e) ** 2`."""

    def __init__(
        self, hessian: torch.Tensor, order: torch.Tensor, damping: torch.Tensor, size: int, format: Format
    ) -> None:
        backwards = order.flip(1)
        hessian = _in_order(hessian.gather(1, backwards[..., None].expand(hessian.shape)), backwards)
        root = factored(hessian, damping.take_along_dim(backwards, 1))
        damped = torch.linalg.vector_norm(root, dim=2).square()
        hessian.diagonal(dim1=1, dim2=2).copy_(damped)
        self._pulls = hessian = hessian.div_(damped[..., None]).flip(1, 2)  # of all errors on each column
        root = root.flip(1, 2).mT.contiguous()
        diagonal = root.diagonal(dim1=1, dim2=2).clone()
        self._feed = root.div_(diagonal[..., None])  # a unit lower triangle
        self._pivots = (diagonal / diagonal.amax(1, keepdim=True)).square()
        self._groups = [slice(start, start + size) for start in range(0, order.shape[1], size)]
        self._inverses = [_inverses(each, size) for each in (self._feed, self._pulls)]
        self._format, self._rounders = format, dict[tuple[int, ...], GroupRounder]()

    def round(self, weight: torch.Tensor, grids: Sequence[Any], searching_for: torch.dtype | None) -> None:
        """Rounds [B, K, N] in place. `grids` are its scales, zero points and global scales: [B, N, groups] or None.

        Given the model's dtype, it searches for the first two, and puts them there.
        """
        error = torch.empty_like(weight)
        for number, (group, inverse) in enumerate(zip(self._groups, self._inverses[0], strict=True)):
            own, earlier = weight[:, group], self._feed[:, group, : group.start] @ error[:, : group.start]
            moved = torch.baddbmm(own, inverse, earlier)
            scale, zero, outer = _of_group(grids, number)
            if searching_for:
                flat = moved.mT.flatten(0, 1).contiguous()
                found = trials(flat, self._format, searching_for, None if outer is None else outer.contiguous())[:2]
                scale, zero = (x if x is None else x.view(len(x), len(moved), -1).transpose(0, 1) for x in found)
            rounded, best = self._rounded(moved, inverse, group, scale, zero, outer)
            torch.sub(own, rounded, out=error[:, group])
            own.copy_(rounded)
            for grid, tried in zip(grids, (scale, zero), strict=False):
                if grid is not None and best is not None:
                    grid[..., number] = tried.gather(1, best)[:, 0]
        for number, (group, inverse) in enumerate(zip(self._groups, self._inverses[1], strict=True)):
            moved = torch.baddbmm(own := weight[:, group], inverse, self._pulls[:, group] @ error)
            rounded, _ = self._rounded(moved, inverse, group, *_of_group(grids, number))
            error[:, group].add_(own.sub_(rounded))
            own.copy_(rounded)

    def _rounded(
        self, moved: torch.Tensor, inverse: torch.Tensor, group: slice, scale: Any, zero: Any, outer: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if scale.shape not in self._rounders:
            self._rounders[scale.shape] = GroupRounder(self._format, moved, scale.shape[1])
        step = scale if outer is None else scale * outer
        return self._rounders[scale.shape](moved, inverse, self._pivots[:, group], step, zero)


def _order(diagonal: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the columns and of their groups, with the largest inputs first, while most columns can make up for them."""
    largest, within = diagonal.unflatten(1, (-1, size)).sort(dim=2, descending=True, stable=True)
    ranking = largest[..., 0].argsort(dim=1, descending=True, stable=True)
    return (within.take_along_dim(ranking[..., None], 1) + ranking[..., None] * size).flatten(1), ranking


def _in_order(x: Any, order: torch.Tensor) -> Any:
    """Of the last axis of [B, N, K], if it is not None."""
    return None if x is None else x.gather(2, order[:, None].expand(x.shape))


def _inverses(matrix: torch.Tensor, size: int) -> tuple[torch.Tensor, ...]:
    """Of the lower triangles of the blocks along its diagonal."""
    blocks = matrix.unflatten(2, (-1, size)).unflatten(1, (-1, size)).diagonal(dim1=1, dim2=3).movedim(3, 0)
    identity = torch.eye(size, dtype=torch.float32, device=matrix.device)
    return torch.linalg.solve_triangular(blocks, identity, upper=False).contiguous().unbind()


def _of_group(grids: Sequence[torch.Tensor | None], number: int) -> list[Any]:
    return [None if each is None else each[:, None, :, number] for each in grids]


def _with_scale(q: QTensor, scale: torch.Tensor) -> QTensor:
    return QTensor(q.data, scale, q.format, zero_point=q.zero_point, shape=q.shape)


def _by_group(like: Sequence[QTensor], name: str, size: int) -> torch.Tensor | None:
    """A parameter of all the pieces, as float32 [B, N, groups of `size`]."""
    if getattr(like[0], name) is None:
        return None
    pieces = []
    for q in like:
        shape = q.shape if q.ndim == 3 else (1, *q.shape)
        (_, tall, wide), device = block_sizes(q.format, shape), q.device
        grid = getattr(q, name).float().expand(scale_shape(q.format, shape) or (1, 1, 1))
        rows, columns = torch.arange(shape[1], device=device), torch.arange(0, shape[2], size, device=device)
        pieces.append(grid[:, rows // tall][:, :, columns // wide])
    return torch.cat(pieces, 1)


def _encoded(like: QTensor, searched: bool, values: Any, scale: Any, zero: Any) -> QTensor:
    """The values lie on the format's grid, so this changes none."""
    if searched:
        scale, zero = scale.reshape(like.scale.shape), None if zero is None else zero.reshape(like.scale.shape).int()
    else:
        scale, zero = like.scale, like.zero_point
    to = Calibrated(like.format, scale=scale, zero_point=zero, global_scale=like.global_scale)
    return quantize_weight(values[..., : like.shape[-1]].reshape(like.shape), to)
