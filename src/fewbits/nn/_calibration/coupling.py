"""Error feedback between a weight's rows, whose errors the model may feel only in their sum.

The rows of one attention head's queries or keys are such. So neighbouring rows are rounded in stages, and each stage's
error moves the aim of the later ones, through the Hessian of the layer's results.
"""

from collections.abc import Iterator, Sequence

import torch

_ROWS, _STAGES = 64, 8  # of a block of that Hessian, outside which it is taken to be zero
_TOKENS = 2**13  # more add little
_DAMPING = 0.2, 4.0  # a constant, and a multiple of the rows for each token
_WORTHWHILE = 0.8  # the most of a block's cost that feedback may leave, or it is likely to fit only these tokens


class Coupling:
    """Sums over tokens of the products of a layer's gradients, on the CPU."""

    def __init__(self, rows: int) -> None:
        self.rows, self.tokens = rows, 0
        self.sums = torch.zeros(rows // _ROWS, _ROWS, _ROWS, dtype=torch.float32, device="cpu")

    def add(self, gradient: torch.Tensor) -> None:
        """Takes [tokens, N]. Only each token's direction counts, or a few would swamp the others."""
        if self.tokens < _TOKENS and gradient.shape[1] == self.rows:
            gradient = gradient[: _TOKENS - self.tokens].float()
            norms = gradient.norm(dim=1, keepdim=True)
            directions = (gradient / norms).nan_to_num_(0.0, 0.0, 0.0)
            blocks = directions[:, : len(self.sums) * _ROWS].unflatten(1, (len(self.sums), _ROWS)).transpose(0, 1)
            self.sums += (blocks.mT @ blocks).cpu()
            self.tokens += int(((norms > 0) & norms.isfinite()).sum())


def stages(aim: torch.Tensor, values: torch.Tensor, couplings: Sequence[Coupling]) -> Iterator[torch.Tensor]:
    """The rows of each stage in turn. Once the caller has put their values into `values`, it changes the later `aim`.

    Both are [N, K], and hold the rows of one coupling after another.
    """
    with torch.device("cpu"):
        rows, feed = _plan(aim, couplings)
    is_first = torch.ones(len(aim), dtype=torch.bool, device=aim.device)
    is_first[rows[:, (width := _ROWS // _STAGES) :]] = False
    yield is_first.nonzero()[:, 0]
    for start in range(width, _ROWS if len(rows) else 0, width):
        done, later = rows[:, start - width : start], rows[:, start:]
        aim[later] += feed[:, start:, start - width : start] @ (aim[done] - values[done])
        yield later[:, :width].flatten()


def _plan(aim: torch.Tensor, couplings: Sequence[Coupling]) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows [blocks, 64] of the blocks in which feedback pays, the costliest first, and what each feeds each."""
    rows, hessians, shares, start = [torch.empty(0, _ROWS, dtype=torch.int64)], [torch.empty(0, _ROWS, _ROWS)], [], 0
    for each in couplings:
        rows.append(start + torch.arange(len(each.sums) * _ROWS).view(-1, _ROWS))
        hessians.append(each.sums)
        shares += [_DAMPING[0] + _DAMPING[1] * _ROWS / max(each.tokens, 1)] * len(each.sums)
        start += each.rows
    # In units of each row's own size, to which its rounding error is proportional.
    places = torch.cat(rows)
    sizes = aim.norm(dim=1).cpu().double()[places]
    hessian = torch.cat(hessians).double() * sizes[:, :, None] * sizes[:, None]
    costs, order = hessian.diagonal(dim1=1, dim2=2).sort(dim=1, descending=True, stable=True)
    hessian = hessian.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    places, sizes = places.gather(1, order), sizes.gather(1, order)
    damping = torch.tensor(shares, dtype=torch.float64)[:, None] * (costs + costs[:, _ROWS // 2, None]) / 2
    damped, width = hessian + damping.diag_embed(), _ROWS // _STAGES
    feed = torch.zeros_like(hessian)
    for end in range(width, _ROWS, width):
        own = slice(end - width, end)
        feed[:, end:, own] = torch.linalg.solve_ex(damped[:, end:, end:], damped[:, end:, own]).result
    errors = torch.eye(_ROWS, dtype=torch.float64) - feed  # in all rows, from each one's rounding
    left = (errors * (hessian @ errors)).sum((1, 2))
    feed = feed * sizes[:, :, None] / sizes[:, None]
    pays = (left < _WORTHWHILE * costs.sum(1)) & feed.isfinite().all((1, 2))
    pays &= pays.sum() * _ROWS * _STAGES >= len(aim)  # a few rows are not worth further passes over all the columns
    return places[pays].to(aim.device), feed[pays].to(aim)
