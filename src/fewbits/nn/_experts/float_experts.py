"""Reading the expert modules that transformers marks with `use_experts_implementation`, without importing it.

That decorator promises what `forward` computes, apart from `_apply_gate`, which is traced. Llama 4's module has no such
mark, and is known by its class.
"""

from typing import Any, NamedTuple

import torch

from fewbits._formats import Format
from fewbits._fusion import Fused, fuse
from fewbits._fusion.activations import ACTIVATIONS
from fewbits._ops.glu import glu_epilogue
from fewbits._qtensor import Arrangement
from fewbits.nn._convert.joined import check_quantizable, check_scales
from fewbits.nn._interop.offloading import fetched, has_own_forward
from fewbits.nn._training.layer import TrainableLayer

_LLAMA4 = ("transformers.models.llama4.modeling_llama4", "Llama4TextExperts")


class Unsupported(ValueError):
    """Says why a module's experts cannot be converted."""


class FloatExperts(NamedTuple):
    """A module, and how to read it. This keeps none of its weights alive."""

    module: Any
    first: str  # the name of the weight before the activation
    halves: tuple[slice, ...]  # of its rows: those of the activation's arguments
    activation: str | Fused

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def is_dense(self) -> bool:
        """Whether it is called with every token for every expert, and not with their choices."""
        return is_llama4(self.module)

    @property
    def transposed(self) -> bool:
        """Whether its parameters are [E, K, N]."""
        return _traits(self.module)[2]

    @property
    def biased(self) -> bool:
        return _traits(self.module)[1]

    def arrangement(self, name: str) -> Arrangement:
        """How the QTensors of one of its two weights make that parameter."""
        return Arrangement(self.transposed, name == self.first and bool(self.halves[0].step))

    def check(self, called: str, format: Format) -> None:
        for name, count in ((self.first, len(self.halves)), ("down_proj", 1)):
            check_quantizable(f"{name} of {called}", weight := fetched(self.module, name))
            for stack in self.arrangement(name).split(weight.detach(), count):
                check_scales(f"{name} of {called}", stack, format)

    def weights(self) -> list[torch.Tensor]:
        """Views, as [E, N, K], of the gate if there is one, up and down."""
        first, down = (getattr(self.module, name).detach() for name in (self.first, "down_proj"))
        first, down = (first.mT, down.mT) if self.transposed else (first, down)
        return [*(first[:, half] for half in self.halves), down]

    def biases(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Copies, with all of the gate's before those of up."""
        if not self.biased:
            return None, None
        first, down = getattr(self.module, f"{self.first}_bias"), self.module.down_proj_bias
        joined = torch.cat([first.detach()[:, half] for half in self.halves], 1)
        return joined.requires_grad_(first.requires_grad), down.detach().clone().requires_grad_(down.requires_grad)


def holds_experts(module: torch.nn.Module) -> bool:
    if hasattr(module, "_apply_gate") and hasattr(module, "has_gate"):
        return True
    return "Expert" in type(module).__name__ and any(each.ndim == 3 for each in module.parameters(recurse=False))


def is_llama4(module: Any) -> bool:
    return (type(module).__module__, type(module).__name__) == _LLAMA4


def _traits(module: Any) -> tuple[bool, bool, bool]:
    """Whether it has a gate, has biases, and is transposed."""
    return (True, False, True) if is_llama4(module) else (module.has_gate, module.has_bias, bool(module.is_transposed))


def read_experts(module: Any, trainable: bool = False) -> FloatExperts:
    if trainable and is_llama4(module):
        raise Unsupported("Llama 4's experts are converted only for inference")
    kind, code = type(module).__name__, getattr(type(module).forward, "__code__", None)
    trained = isinstance(module, TrainableLayer) and hasattr(module, "_layout")
    is_marked = code is not None and code.co_qualname.startswith("use_experts_implementation.")
    if not (trained or is_marked or is_llama4(module)):
        raise Unsupported(f"{kind} has a forward of its own, not that of transformers' use_experts_implementation")
    if not has_own_forward(module):
        raise Unsupported("forward has been replaced")
    if getattr(module, "has_post_expert_norm", False):
        raise Unsupported(f"{kind} normalises each expert's result")
    gated, biased, transposed = _traits(module)
    first = "gate_up_proj" if gated else "up_proj"
    expected = [first, "down_proj", *([f"{first}_bias", "down_proj_bias"] if biased else [])]
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    if set(state) != set(expected):
        raise Unsupported(f"{kind} holds {', '.join(state)}, not just {', '.join(expected)}")
    for tensor in state.values():
        if type(tensor) is not torch.nn.Parameter:
            raise Unsupported(f"a weight is a {type(tensor).__name__}")
    shapes = [tuple((state[name].mT if transposed else state[name]).shape) for name in expected[:2]]
    if len(shapes[1]) != 3 or 0 in shapes[1] or shapes[0] != _before(shapes[1], 1 + gated):
        raise Unsupported(f"the weights of {kind}, {shapes[0]} and {shapes[1]}, are empty or do not fit each other")
    if trained:
        return FloatExperts(module, *module._layout)
    try:
        return FloatExperts(module, first, *_trace_gate(module, shapes[1][2]))
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise Unsupported(f"the activation of {kind} cannot be fused: {error}") from error


def _before(down: tuple[int, ...], products: int) -> tuple[int, int, int]:
    return down[0], products * down[2], down[1]


def _trace_gate(module: Any, inner: int) -> tuple[tuple[slice, ...], str | Fused]:
    layouts, gated = set[int](), _traits(module)[0]
    if is_llama4(module):
        traced, layouts = fuse(lambda gate, up: module.act_fn(gate) * up), {0}
    elif gated:
        traced = fuse(lambda gate, up: module._apply_gate(GateUp((gate, up), inner, layouts)))
    else:
        traced = fuse(lambda up: module.act_fn(up))
    if traced.tensors or traced.returns_tuple:
        raise ValueError("it must use no tensors of its own, and return one")
    if not gated:
        return (slice(None),), traced
    if len(layouts) != 1:
        raise ValueError("it must take its argument either in halves or interleaved")
    named = (name for name in ACTIVATIONS if glu_epilogue(name, None, 1.0, 0.0).text == traced.text)
    return halves_of(inner)[layouts.pop()], next(named, traced)


def halves_of(inner: int) -> list[tuple[slice, slice]]:
    """The rows of the gate and of up: one after the other, or interleaved."""
    return [(slice(None, inner), slice(inner, None)), (slice(0, None, 2), slice(1, None, 2))]


class GateUp:
    """Stands for the [rows, 2I] argument of `_apply_gate`, which may only be cut into its two parts."""

    dtype = torch.float32

    def __init__(self, parts: tuple[Any, Any], inner: int, layouts: set[int]) -> None:
        self._parts, self._inner, self._layouts = parts, inner, layouts

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, Any]:
        if chunks != 2 or dim not in (1, -1):
            raise ValueError("it must cut the last axis in two")
        return self[..., : self._inner], self[..., self._inner :]

    def __getitem__(self, index: Any) -> Any:
        columns = range(2 * self._inner)
        if isinstance(index, tuple) and len(index) == 2 and (index[0] is Ellipsis or index[0] == slice(None)):
            for layout, halves in enumerate(halves_of(self._inner)):
                for part, half in zip(self._parts, halves, strict=True):
                    if columns[index[1]] == columns[half]:
                        self._layouts.add(layout)
                        return part
        raise ValueError(f"it takes {index} of its argument, which is neither the gate nor up")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it uses {name} of its argument, before cutting it into the gate and up")
