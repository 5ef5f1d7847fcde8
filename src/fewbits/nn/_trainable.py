"""What layers with master weights have in common: their recipe, and how it quantizes each operand of their products."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from fewbits._formats import ELEMENTS, MIN_SCALE, Format
from fewbits._fusion import fuse
from fewbits._ops.copies import copies
from fewbits._ops.reduce import reduce
from fewbits._options import restored
from fewbits._qtensor import Calibrated, QTensor, assemble
from fewbits.nn._recipes import Recipe

INPUT, WEIGHT, GRADIENT = range(3)  # the roles of a product's operands
HISTORY = "amax_history"


class Operands(NamedTuple):
    """A tensor as the products take it. Where the recipe leaves it unquantized, these are views of it."""

    rows: Any
    columns: Any
    sums: Any
    amax: Any  # with delayed scaling


class Quantizer:
    """Quantizes the operands of one product for one forward and backward pass.

    With delayed scaling the scales come from the history as it stands at the forward pass, and only `record`, in the
    backward pass, changes it. So a forward pass that is recomputed, or that only evaluates, leaves no trace.
    """

    def __init__(
        self, recipe: Recipe, history: torch.Tensor | None, generator: torch.Generator | None, first: bool
    ) -> None:
        self.recipe, self.history, self.generator = recipe, history, generator
        self.first = first  # whether no gradient has been seen yet

    def scales(self) -> torch.Tensor | None:
        """[3], for each role."""
        return None if self.history is None else self._scale(self.history.view(torch.float32).amax(-1))

    def _scale(self, amax: torch.Tensor) -> torch.Tensor:
        largest = [ELEMENTS[format.element].max for format in formats_of(self.recipe) if format]
        scale = torch.stack([each * (2.0**self.recipe.margin / top) for each, top in zip(amax, largest, strict=True)])
        return torch.where(amax > 0, scale.clamp(MIN_SCALE, 2.0**127), 1.0)

    def __call__(
        self,
        x: torch.Tensor,
        role: int,
        scales: torch.Tensor | None,
        dtype: torch.dtype,
        *,
        rows: bool = True,
        columns: bool = True,
        sums: bool = False,
    ) -> Operands:
        """`x` is a matrix, or a stack of weights, whose `columns` are then those of each."""
        format = formats_of(self.recipe)[role]
        if format is None:
            plain = x.to(dtype)
            return Operands(plain, plain.mT, reduce(x, "sum", 0, to=torch.float32) if sums else None, None)
        to: Format | Calibrated = format
        source: Any = x
        if scales is not None:
            if role == GRADIENT and self.first:
                scales = self._scale(finite_amax(x).expand(3))
            # Under a given scale infinity would saturate, and so hide an overflow from the optimiser.
            to, source = Calibrated(format, scale=scales[role]), fuse(_nan_unless_finite, x)
        return Operands(
            *copies(
                source,
                to if rows else None,
                to if columns else None,
                stacked=x.ndim == 3,
                sums=sums,
                amax=scales is not None,
                hadamard=self.recipe.hadamard and role != WEIGHT,
                stochastic=self.recipe.stochastic and role == GRADIENT,
                generator=self.generator if role == GRADIENT else None,
            )
        )

    def record(self, *maxima: torch.Tensor) -> None:
        """Takes each role's largest finite magnitude. A step in which one is 0, or wholly NaN, repeats its last."""
        if self.history is not None:
            kept, newest = self.history.view(torch.float32), torch.stack(maxima)[:, None]
            newest = torch.where(newest > 0, newest, kept[:, -1:])
            self.history.copy_(torch.cat([kept[:, 1:], newest], 1).view(torch.int32))


class TrainableLayer(torch.nn.Module):
    """A module whose parameters stay as they were, and are quantized for each product.

    The history of delayed scaling is [products, 3, steps] in float32, oldest first. It is held as integers, because
    whatever changes a model's precision casts every floating-point tensor. It is no buffer, because
    `DistributedDataParallel` would overwrite each rank's with the first rank's.
    """

    recipe: Recipe
    generator: torch.Generator | None
    _history: torch.Tensor | None

    def _configure(
        self, recipe: Recipe, generator: torch.Generator | None, products: int, device: torch.device
    ) -> None:
        self.recipe, self.generator = recipe, generator
        history = torch.zeros(products, 3, recipe.history, dtype=torch.int32, device=device)
        self._history = history if recipe.history else None
        # For each product, whether the history has seen its operands, and its gradient.
        self._seen = [(False, False)] * products

    @property
    def amax_history(self) -> torch.Tensor | None:
        """The history of delayed scaling, as the state holds it, or None for other recipes."""
        if self._history is None:
            return None
        history = self._history.view(torch.float32)
        return history if self._seen[0][0] else torch.zeros_like(history)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        if self._history is not None:
            moved = fn(self._history)
            self._history = moved if moved.dtype == torch.int32 else self._history.to(moved.device)
        return super()._apply(fn, recurse)

    def _leave_training(self) -> None:
        del self.recipe, self.generator, self._history, self._seen

    def _quantizer(self, product: int, x: torch.Tensor, weight: torch.Tensor) -> Quantizer:
        """An empty history would give scales of 1, so the first pass measures its own operands."""
        if self._history is None:
            return Quantizer(self.recipe, None, self.generator, False)
        if self._history.device != weight.device:  # `fully_shard` moves parameters and buffers alone
            self._history = self._history.to(weight.device)
        history, (operands, gradient) = self._history[product], self._seen[product]
        if not operands:
            with torch.no_grad():
                history.zero_()  # `to_empty` leaves anything there
                history[:GRADIENT, -1] = torch.stack([finite_amax(x), finite_amax(weight)]).view(torch.int32)
        if not gradient:
            self._seen[product] = (True, torch.is_grad_enabled())
        return Quantizer(self.recipe, history, self.generator, not gradient)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._history is not None:
            destination[prefix + HISTORY] = self.amax_history

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A state without a history, such as the original model's, starts one afresh."""
        saved = None if self._history is None else state_dict.pop(prefix + HISTORY, None)
        super()._load_from_state_dict(state_dict, prefix, *args)
        if self._history is None or not (saved is not None or any(key.startswith(prefix) for key in state_dict)):
            return
        shape, device = self._history.shape, next(self.parameters()).device
        saved = torch.zeros(shape) if saved is None else saved
        if saved.shape != shape or not saved.is_floating_point() or not (saved.isfinite() & (saved >= 0)).all():
            args[-1].append(f"{prefix}{HISTORY} must be {tuple(shape)} finite magnitudes; it is {tuple(saved.shape)}")
            return
        bits = saved.float().view(torch.int32)
        self._history = self._history.copy_(bits) if self._history.device == device else bits.to(device, copy=True)
        self._seen = [(bool(each.any()), bool(each[GRADIENT].any())) for each in saved]


def formats_of(recipe: Recipe) -> tuple[Format | None, Format, Format | None]:
    return recipe.activation, recipe.weight, recipe.gradient


def finite_amax(x: torch.Tensor) -> torch.Tensor:
    return reduce(fuse(_zero_unless_finite, x.detach()), "absmax", None, init=0.0, to=torch.float32)


def _nan_unless_finite(x: torch.Tensor) -> torch.Tensor:
    return x * 0.0 + x


def _zero_unless_finite(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs() < torch.inf, x, 0.0)


def as_in_forward(settings: str) -> AbstractContextManager[Any]:
    """A compiler traces the backward pass inside the options of the forward one, and allows it no side effects."""
    return nullcontext() if torch.compiler.is_compiling() else restored(settings)


def save_operands(ctx: Any, *operands: torch.Tensor | QTensor | None) -> None:
    """Through `save_for_backward`, which checkpointing and offloading hook into."""
    tensors: list[Any] = []
    ctx.kinds = [(each.format, each._odd) if isinstance(each, QTensor) else None for each in operands]
    for each in operands:
        tensors += [each.data, each.scale, each.zero_point, each.global_scale] if isinstance(each, QTensor) else [each]
    ctx.save_for_backward(*tensors)


def saved_operands(ctx: Any) -> list[Any]:
    rest, operands = list(ctx.saved_tensors), []
    for kind in ctx.kinds:
        operands.append(rest[0] if kind is None else assemble(rest[0], rest[1], kind[0], rest[2], rest[3], kind[1]))
        rest = rest[1 if kind is None else 4 :]
    return operands
