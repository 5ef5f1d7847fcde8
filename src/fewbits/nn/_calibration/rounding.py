"""Rounding with error feedback, as in GPTQ: each column's error is made up for by the columns after it.

Columns are taken a group at a time. The feedback runs for each of the group's trial scales, and the best is kept. A
second sweep then moves each code to where it is best with all the others as they are.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._formats import ELEMENTS, WHOLE, Format, axis_blocks, block_sizes, integer_range, scale_shape
from fewbits._ops.cast.search import is_searched, trials
from fewbits._qtensor import Calibrated, QTensor
from fewbits.nn._calibration.coupling import Coupling, stages
from fewbits.nn._convert.joined import quantize_weight, rounded_up

_RUN = 16  # columns whose feedback from earlier ones is one matrix product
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
    feed, pivots = _feedback(F.pad(hessian, (0, spare, 0, spare)) if spare else hessian, order, damping)
    if format.scale == "f32" and not searched:
        like = [_with_scale(q, rounded_up(q.scale, dtype)) for q in like]
    grids = [_by_group(like, name, size) for name in ("scale", "zero_point", "global_scale")]
    aim = F.pad(aim, (0, spare))  # a copy, which the stages change
    values = torch.empty_like(aim)
    step = max(_ELEMENTS[aim.device.type] // (count * size * (_TRIALS if searched else 1)), 1)
    for stage in stages(aim[0], values[0], couplings):
        for rows in stage.tensor_split(-(-len(stage) // step)):
            weight = aim[:, rows].take_along_dim(order[:, None], 2).mT.contiguous()
            own = [None if grid is None else grid[:, rows].take_along_dim(ranking[:, None], 2) for grid in grids]
            _sweep_twice(weight, own, feed, pivots, format, dtype if searched else None)
            for whole, part, places in zip((values, *grids), (weight.mT, *own), (order, ranking, ranking)):  # noqa: B905
                if whole is not None and part is not None:
                    whole[:, rows] = part.take_along_dim(places.argsort(1)[:, None], 2)
    heights = [q.shape[-2] for q in like]
    pieces = [[None] * len(like) if each is None else each.split(heights, 1) for each in (values, *grids[:2])]
    return [_encoded(q, searched, *each) for q, *each in zip(like, *pieces, strict=True)]


def _sweep_twice(
    weight: torch.Tensor,
    grids: Sequence[Any],
    feed: torch.Tensor,
    pivots: torch.Tensor,
    format: Format,
    searching_for: torch.dtype | None,
) -> None:
    """Rounds [B, K, N] in place. `grids` are its scales, zero points and global scales, each [B, N, groups] or None.

    Given the model's dtype, it searches for the first two, and puts them there.
    """
    (count, columns, _), error = weight.shape, torch.empty_like(weight)
    size = columns // grids[0].shape[2]
    groups = [slice(start, start + size) for start in range(0, columns, size)]
    for number, group in enumerate(groups):
        inverse = _inverse(feed[:, group, group])
        moved = torch.baddbmm(weight[:, group], inverse, feed[:, group, : group.start] @ error[:, : group.start])
        scale, zero, factor = _of_group(grids, number)
        if searching_for:
            flat = moved.mT.reshape(-1, size).contiguous()
            found = trials(flat, format, searching_for, None if factor is None else factor.contiguous())[:2]
            scale, zero = (each if each is None else each.view(len(each), count, -1).transpose(0, 1) for each in found)
        rounded, best = _round_group(moved, inverse, pivots[:, group], format, scale, zero, factor)
        error[:, group] = weight[:, group] - rounded
        weight[:, group] = rounded
        for grid, tried in zip(grids, (scale, zero), strict=False):
            if grid is not None:
                grid[..., number] = tried.gather(1, best)[:, 0]
    for number, group in enumerate(groups):
        rest = slice(group.start, None)
        products = (feed[:, rest, group] * pivots[:, rest, None]).mT @ feed[:, rest]  # the Hessian's rows
        products /= products[..., group].diagonal(dim1=1, dim2=2)[..., None].clone()
        inverse = _inverse(products[..., group])
        moved = torch.baddbmm(weight[:, group], inverse, products @ error)
        rounded, _ = _round_group(moved, inverse, pivots[:, group], format, *_of_group(grids, number))
        error[:, group] += weight[:, group] - rounded
        weight[:, group] = rounded


def _order(diagonal: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the columns and of their groups, with the largest inputs first, while most columns can make up for them."""
    largest, within = diagonal.unflatten(1, (-1, size)).sort(dim=2, descending=True, stable=True)
    ranking = largest[..., 0].argsort(dim=1, descending=True, stable=True)
    return (within.take_along_dim(ranking[..., None], 1) + ranking[..., None] * size).flatten(1), ranking


def _feedback(hessian: torch.Tensor, order: torch.Tensor, damping: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A unit lower triangle, and pivots, such that an error `e` costs `pivots @ (feed @ e) ** 2`."""
    backwards = order.flip(1)
    damping = damping.take_along_dim(backwards, 1)
    root = factored(hessian.take_along_dim(backwards[..., None], 1).take_along_dim(backwards[:, None], 2), damping)
    root = root.flip(1, 2).mT.contiguous()
    diagonal = root.diagonal(dim1=1, dim2=2).clone()
    return root.div_(diagonal[..., None]), (diagonal / diagonal.amax(1, keepdim=True)).square()


def _inverse(block: torch.Tensor) -> torch.Tensor:
    """Of its lower triangle."""
    identity = torch.eye(block.shape[-1], dtype=torch.float32, device=block.device)
    return torch.linalg.solve_triangular(block, identity, upper=False)


def _of_group(grids: Sequence[torch.Tensor | None], number: int) -> list[Any]:
    return [None if each is None else each[:, None, :, number] for each in grids]


def _round_group(
    moved: torch.Tensor,
    inverse: torch.Tensor,
    pivots: torch.Tensor,
    format: Format,
    scale: torch.Tensor,
    zero: torch.Tensor | None,
    outer: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values [B, G, N] of a group under the best of the scales [B, trials, N], and that trial as [B, 1, N]."""
    step, size = scale if outer is None else scale * outer, moved.shape[1]
    left = (moved[:, :, None] / step[:, None]).flatten(2)  # in steps: what to round, and then what rounding left
    bounds = _bounds(format, None if zero is None else zero.flatten(1)[:, None])
    for start in range(0, size, _RUN):
        run = slice(start, start + _RUN)
        if start:
            left[:, run].baddbmm_(inverse[:, run, :start], left[:, :start], alpha=-1)
        for column in range(start, min(start + _RUN, size)):
            own = left[:, column, None]
            if column > start:
                own.baddbmm_(inverse[:, column, None, start:column], left[:, start:column], alpha=-1)
            own.sub_(_nearest(own, format, bounds))
    cost = (pivots[:, None] @ left.square()).view(step.shape) * (step / step[:, :1]).square()
    best = cost.min(1, keepdim=True).indices
    left = left.unflatten(2, step.shape[1:]).take_along_dim(best[:, None], 2)[:, :, 0]
    step, bounds = step.gather(1, best), _bounds(format, None if zero is None else zero.gather(1, best))
    return _nearest(torch.baddbmm(moved / step, inverse, left, alpha=-1), format, bounds).mul_(step), best


def _bounds(format: Format, zero: torch.Tensor | None) -> tuple[Any, Any]:
    element = ELEMENTS[format.element]
    low, high = integer_range(format) if element.is_integer else (element.min, element.max)
    return (low, high) if zero is None else (low - zero.float(), high - zero.float())


def _nearest(x: torch.Tensor, format: Format, bounds: tuple[Any, Any]) -> torch.Tensor:
    element, x = ELEMENTS[format.element], x.clamp(*bounds)
    if element.is_integer:
        return x.round_()
    # Adding so large a multiple of its power of two leaves the element's bits of mantissa.
    power = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0 ** (1 - element.bias))
    large = 1.5 * 2.0 ** (23 - element.mantissa_bits)
    return x.add_(power, alpha=large).sub_(power, alpha=large)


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
