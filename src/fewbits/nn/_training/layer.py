"""What layers with master weights have in common: their recipe, and how it quantizes each operand of their products."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from fewbits._formats import ELEMENTS, MIN_SCALE, WHOLE, Format
from fewbits._fusion import fuse
from fewbits._ops.cast.cast_transpose import cast_transpose
from fewbits._ops.reduce.api import reduce
from fewbits._options import options, restored
from fewbits._qtensor import Calibrated, QTensor, assemble
from fewbits.nn._interop.offloading import change_class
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
        self,
        recipe: Recipe | None,
        history: torch.Tensor | None,
        generator: torch.Generator | None,
        filled: bool,
        training: bool = True,
    ) -> None:
        """Without a recipe it quantizes nothing."""
        self.recipe: Any = recipe
        self.history, self.generator = history, generator
        self.filled = filled  # whether the history is known to hold a magnitude for every role
        self.training = training

    def known(self) -> torch.Tensor | None:
        """The largest magnitude in the history for each role, or 0."""
        return None if self.history is None else self.history.view(torch.float32).amax(-1)

    def __call__(
        self,
        x: torch.Tensor,
        role: int,
        known: torch.Tensor | None,
        dtype: torch.dtype,
        *,
        rows: bool = True,
        columns: bool = True,
        sums: bool = False,
        scale: torch.Tensor | None = None,
    ) -> Operands:
        """`x` is a matrix, or a stack of weights, whose `columns` are then those of each.

        `scale` is what `weight_scale` gave for an earlier copy of the same weight.
        """
        format = self.recipe and formats_of(self.recipe)[role]
        if format is None:
            plain = x.to(dtype)
            return Operands(plain, plain.mT, reduce(x, "sum", 0, to=torch.float32) if sums else None, None)
        measures = known is not None and scale is None
        if known is not None and scale is None:
            amax = known[role]
            if not self.training:  # no later step would make up for what saturates
                amax = torch.maximum(amax, finite_amax(x))
            elif not self.filled:
                amax = torch.where(amax > 0, amax, finite_amax(x))
            scale = (amax * (2.0**self.recipe.margin / ELEMENTS[format.element].max)).clamp(MIN_SCALE, 2.0**127)
        to = format if scale is None else Calibrated(format, scale=scale)
        # Under a delayed scale infinity would saturate, and so hide an overflow from the optimiser.
        source = x if known is None else fuse(_nan_unless_finite, x)
        # The rows of a weight are no batch, so a scale may span them.
        with options(batch_invariant=False) if role == WEIGHT and not torch.compiler.is_compiling() else nullcontext():
            made = cast_transpose(
                source,
                to if rows else None,
                to if columns else None,
                sums=sums,
                amax=measures,
                hadamard=self.recipe.hadamard and role != WEIGHT,
                stochastic=self.recipe.stochastic and role == GRADIENT,
                generator=self.generator if role == GRADIENT else None,
            )
        return Operands(*made)

    def weight_scale(self, weight: QTensor) -> torch.Tensor | None:
        """A scale for each whole matrix, if giving it brings the same codes as measuring the weight again."""
        if self.recipe is None:
            return None
        format = self.recipe.weight
        is_plain = format.element in ("e4m3", "e5m2") and (format.scale, format.arithmetic) == ("f32", "fewbits")
        return weight.scale if is_plain and format.block in (None, (WHOLE, WHOLE)) else None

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
    _float_class: type

    def _configure(
        self, recipe: Recipe, generator: torch.Generator | None, products: int, device: torch.device
    ) -> None:
        self.recipe, self.generator = recipe, generator
        history = torch.zeros(products, 3, recipe.history, dtype=torch.int32, device=device)
        self._history = history if recipe.history else None
        self._filled, self._calls = False, 0  # see `_quantizer`

    @property
    def amax_history(self) -> torch.Tensor | None:
        """The history of delayed scaling, as the state holds it, or None for other recipes."""
        return None if self._history is None else self._history.view(torch.float32)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        if self._history is not None:
            self._move_history(fn(self._history).device)
        return super()._apply(fn, recurse)

    def _describe_formats(self) -> str:
        return ", ".join(f"{name}={getattr(self.recipe, name)}" for name in ("weight", "activation", "gradient"))

    def _leave_training(self) -> None:
        """Becomes the layer that it was."""
        del self.recipe, self.generator, self._history, self._filled, self._calls
        change_class(self, vars(self).pop("_float_class"))

    def _move_history(self, device: torch.device) -> None:
        """Whatever else is done to the parameters, such as `to_empty`, the history keeps its values."""
        history: Any = self._history
        self._history = torch.zeros_like(history, device=device) if history.is_meta else history.to(device)
        self._filled &= not self._history.is_meta

    def _quantizer(self, product: int, device: torch.device) -> Quantizer:
        """Until the history is known to be filled, each operand is measured too, in case its part is empty.

        Looking waits for the device. So it is done at ever longer intervals, and never for a graph.
        """
        if self._history is None:
            return Quantizer(self.recipe, None, self.generator, False)
        if self._history.device != device:  # `fully_shard` moves parameters and buffers alone
            self._move_history(device)
        if not (self._filled or torch.compiler.is_compiling() or device.type == "meta") and torch.is_grad_enabled():
            self._calls += 1
            if self._calls.bit_count() == 1 and not (
                device.type == "cuda" and torch.cuda.is_current_stream_capturing()
            ):
                self._filled = _is_filled(self._history)
        return Quantizer(self.recipe, self._history[product], self.generator, self._filled, self.training)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._history is not None:
            destination[prefix + HISTORY] = self.amax_history

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A state without a history, such as the original model's, starts one afresh."""
        saved = None if self._history is None else state_dict.pop(prefix + HISTORY, None)
        super()._load_from_state_dict(state_dict, prefix, *args)
        has_weight = any(prefix + name in state_dict for name, each in self._parameters.items() if _is_weight(each))
        if self._history is None or (saved is None and not has_weight):
            return
        shape, device = self._history.shape, next(self.parameters()).device
        saved = torch.zeros(shape, device="cpu") if saved is None or saved.is_meta else saved
        if saved.shape != shape or not saved.is_floating_point() or not (saved.isfinite() & (saved >= 0)).all():
            args[-1].append(f"{prefix}{HISTORY} must be {tuple(shape)} finite magnitudes; it is {tuple(saved.shape)}")
            return
        bits = saved.float().view(torch.int32)
        self._history = self._history.copy_(bits) if self._history.device == device else bits.to(device, copy=True)
        self._filled, self._calls = device.type != "meta" and _is_filled(bits), 0


def enter_training(module: torch.nn.Module, kind: type[TrainableLayer]) -> None:
    """The module may train already, in another recipe."""
    vars(module).setdefault("_float_class", type(module))
    change_class(module, kind)


def _is_weight(parameter: torch.Tensor | None) -> bool:
    return parameter is not None and parameter.ndim > 1


def _is_filled(history: torch.Tensor) -> bool:
    return bool((history.amax(-1) > 0).all())


def formats_of(recipe: Recipe) -> tuple[Format | None, Format, Format | None]:
    return recipe.activation, recipe.weight, recipe.gradient


def finite_amax(x: torch.Tensor) -> torch.Tensor:
    return reduce(fuse(_zero_unless_finite, x.detach()), "absmax", None, init=0.0, to=torch.float32)


def _nan_unless_finite(x: torch.Tensor) -> torch.Tensor:
    return x * 0.0 + x


def _zero_unless_finite(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.abs() < torch.inf, x, 0.0)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a backward pass under the options that its forward pass put in `ctx.settings`, and only to first order.

    PyTorch's `once_differentiable` lets `autograd.grad` take a second derivative for 0.
    """

    def checked(ctx: Any, *gradients: torch.Tensor) -> Any:
        # A compiler traces the backward pass inside the options of the forward one, and allows it no side effects.
        if torch.compiler.is_compiling():
            return backward(ctx, *gradients)
        if torch.is_grad_enabled():
            raise NotImplementedError("fewbits' layers have no second derivative, so create_graph must be False")
        with restored(ctx.settings):
            return backward(ctx, *gradients)

    return checked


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
