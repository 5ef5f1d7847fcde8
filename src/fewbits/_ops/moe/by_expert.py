"""A `Calibrated` whose parameters differ from expert to expert. They are [E, 1, 1], as in an epilogue."""

from typing import Any

import torch

from fewbits._checks import check_device
from fewbits._formats import WHOLE, as_format, axis_blocks, canonical, raw, with_blocks
from fewbits._ops.core.operands import PARTS
from fewbits._qtensor import Calibrated, fit_parameter


def differs_by_expert(to: Any) -> bool:
    return isinstance(to, Calibrated) and any([_is_by_expert(getattr(to, name)) for name in PARTS[1:]])  # noqa: C419


def check_for_sorted_rows(name: str, to: Any, experts: int, shape: tuple[int, int], device: torch.device) -> None:
    """A parameter for each row would meet another token's row, since they are sorted by expert."""
    if not isinstance(to, Calibrated):
        return
    for part in PARTS[1:]:
        called, given = f"{name}.{part}", getattr(to, part)
        if _is_by_expert(given):
            if given.shape != (experts, 1, 1):
                raise ValueError(
                    f"{called} has shape {tuple(given.shape)}; for a value in each expert it must be {(experts, 1, 1)}"
                )
            if to.scale is None and axis_blocks(to.format, 2)[0] != 1:
                raise ValueError(f"{called} differs by expert; the blocks of {to.format} must then lie within a row")
            check_device(called, given.device, "down", device)
        elif isinstance(given, torch.Tensor):
            fitted = fit_parameter(called, given, to.format, shape)
            if fitted.ndim and fitted.shape[0] > 1:
                raise ValueError(
                    f"{called} has shape {tuple(given.shape)}; it must be the same in every row, "
                    "since the rows are sorted by expert"
                )


def experts_of_rows(offs: torch.Tensor, rows: int) -> torch.Tensor:
    """Rows past the last offset, which nothing reads, count as the last expert's."""
    positions = torch.arange(rows, dtype=offs.dtype, device=offs.device)
    return torch.searchsorted(offs, positions, right=True).clamp(max=offs.shape[0] - 1)


def for_rows(to: Any, owners: torch.Tensor) -> Calibrated:
    """Each sorted row with the parameters of the expert that owns it."""
    given = {}
    for name in PARTS[1:]:
        part = getattr(to, name)
        given[name] = raw(part)[:, 0].index_select(0, owners).view(part.dtype) if _is_by_expert(part) else part
    if to.format.block is None:
        return Calibrated(as_format(canonical(to.format).replace("[tensor]", f"[1,{WHOLE}]")), **given)
    return Calibrated(with_blocks(to.format, (1, axis_blocks(to.format, 2)[1])), **given)


def _is_by_expert(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.ndim == 3 and part.shape[0] != 1
