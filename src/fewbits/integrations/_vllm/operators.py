"""The operators that vLLM's graphs call. It traces once and drops every guard, so they choose their kernels inside.

An operator is given a layer's codes, and finds the rest by their address. So all layers share one compiled graph, and a
call outside a CUDA graph costs the host little.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

from fewbits._formats import axis_blocks, raw
from fewbits._ops.fused import gemv
from fewbits._ops.fused.experts import Choosing, added, experts, suits_gemv
from fewbits._ops.fused.kv_cache import Heads, write_cache
from fewbits._ops.fused.norms import Norm, normalize
from fewbits._ops.fused.products import products
from fewbits._ops.fused.rotary import Rotation
from fewbits._ops.glu import glu, swiglu_function
from fewbits._qtensor import QTensor, format_of
from fewbits.integrations._vllm.launching import launching, warmed

Tensor = torch.Tensor
_library = torch.library.Library("fewbits", "FRAGMENT")
_layers: WeakValueDictionary[int, Any] = WeakValueDictionary()
_SHARED = "Tensor x, Tensor codes, Tensor? bias, Tensor? norm, float eps, Tensor? residual, Tensor[] before"


class Matrix:
    """A quantized weight, and what its input is quantized to."""

    def __init__(self, weight: QTensor, to: Any) -> None:
        self.weight, self.to, self.codes, self.kind = weight, to, raw(weight.data), _kind(weight, to)
        _layers[self.codes.data_ptr()] = self

    @cached_property
    def halves(self) -> tuple[QTensor, QTensor] | None:
        """None if a block of scales spans the middle."""
        half = len(self.weight) // 2
        return None if half % axis_blocks(self.weight.format, 2)[0] else (self.weight[:half], self.weight[half:])

    def is_gemv(self, x: Tensor) -> bool:
        """Whether the fused GEMV takes as many rows."""
        return gemv.suits(len(x), x.dtype, [gemv.Matrix.of(self.weight)], self.to)


class Mixture:
    """A layer's experts, and what their inputs are quantized to. The router is there if we apply that too."""

    router: Tensor

    def __init__(self, gate_up: Sequence[QTensor], down: QTensor, formats: Sequence[Any], choosing: Choosing) -> None:
        self.gate_up, self.down, self.formats, self.choosing = gate_up, down, formats, choosing
        self.codes, self.kind = raw(down.data), (_kind(gate_up[0], formats[0]), _kind(down, formats[1]), choosing)
        _layers[self.codes.data_ptr()] = self


def _kind(weight: QTensor, to: Any) -> tuple[Any, ...]:
    """Layers that are alike in this take the same kernels."""
    return tuple(weight.shape), weight.format, type(to), format_of(to)


def routed(x: Tensor, index: Tensor | None, scores: Tensor, layer: Mixture, **fused: Any) -> Tensor:
    """Without an index, the scores are a router's logits."""
    rest = scores, (None, None, None), swiglu_function(), layer.formats, x.shape[:1], x.dtype
    return experts(
        x, layer.gate_up, layer.down, layer.choosing if index is None else index, *rest, steady=True, **fused
    )


def _operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`torch.library.custom_op` would add more to the host's time than a launch takes."""

    def register(function: Callable[..., Any]) -> Any:
        name = _library.define(f"served_{function.__name__}{schema}")
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fewbits::{name}", fake, lib=_library)
        return getattr(torch.ops.fewbits, name).default

    return register


def _rows(x: Any) -> Any:
    return x if x is None or x.ndim == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _norm(weight: Tensor | None, eps: float) -> Norm | None:
    return None if weight is None else Norm(weight, eps=eps)


def _product(
    x: Any, weights: Sequence[Any], biases: Any, to: Any, residual: Tensor | None, before: list[Matrix], **named: Any
) -> Any:
    """No kernel writes a weight once the model is loaded, so they are steady."""
    if residual is not None:
        named |= {"epilogue": added(), "tensors": [residual]}
    for each in before if isinstance(x, Tensor) and len(x) <= gemv.GEMV_ROWS else ():  # as `pace_products` has it
        pace = {"follows": each.weight.nbytes, "is_alone": not named.get("is_alone", True)}
        named |= pace if each.is_gemv(x) else {"follows": 0, "is_alone": True}
    return products(x, weights, biases, x.shape[:1], to, steady=True, **named)


def _run(function: Callable[..., Tensor], x: Tensor, residual: Any, layers: list[Any], *rest: Any) -> Tensor:
    """`function` takes matrices, and the layers that their codes stand for."""
    layers = [_layers[each.data_ptr()] for each in layers]
    y = warmed(function, (_rows(x), _rows(residual)), [each.kind for each in layers], layers, *rest)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[1])


def _linear(x: Tensor, residual: Any, layers: list[Matrix], bias: Any, norm: Any, eps: float) -> Tensor:
    *before, own = layers
    return _product(x, [own.weight], [bias], x.dtype, residual, before, input_format=own.to, norm=_norm(norm, eps))


@_operator(f"({_SHARED}) -> Tensor", lambda x, codes, *_: x.new_empty((*x.shape[:-1], len(codes))))
def linear(x: Tensor, codes: Tensor, bias: Any, norm: Any, eps: float, residual: Any, before: list[Tensor]) -> Tensor:
    """`residual + layer(rms_norm(x))`. `before` has the layers whose products come straight before, in order."""
    return _run(_linear, x, residual, [*before, codes], bias, norm, eps)


def _mlp(x: Tensor, residual: Any, layers: list[Matrix], bias: Any, norm: Any, eps: float, down_bias: Any) -> Tensor:
    *before, first, last = layers
    if first.halves is None:
        hidden = glu(*_linear(x, None, layers[:-1], bias, norm, eps).chunk(2, 1))
        return _linear(hidden, residual, [last], down_bias, None, 0.0)
    # As in a traced graph: with few rows the second quantizes its own input, and otherwise the first does that for it.
    is_many = len(x) > gemv.GEMV_ROWS or not (first.is_gemv(x) or last.is_gemv(x))
    inner, to = (last.to or x.dtype, None) if is_many else (x.dtype, last.to)
    named: Any = {"input_format": first.to, "norm": _norm(norm, eps), "epilogue": swiglu_function()}
    hidden = _product(x, first.halves, [None, None] if bias is None else bias.chunk(2), inner, None, before, **named)
    return _product(hidden, [last.weight], [down_bias], x.dtype, residual, layers[:-1], input_format=to)


@_operator(
    f"({_SHARED}, Tensor down, Tensor? down_bias) -> Tensor",
    lambda x, *rest: x.new_empty((*x.shape[:-1], len(rest[-2]))),
)
def mlp(
    x: Tensor, codes: Tensor, bias: Any, norm: Any, eps: float, residual: Any, before: list[Tensor], down: Tensor,
    down_bias: Any,
) -> Tensor:  # fmt: skip
    """`linear`, where the layer is `down(silu(gate(x)) * up(x))`."""
    return _run(_mlp, x, residual, [*before, codes, down], bias, norm, eps, down_bias)


def _mixture(x: Tensor, residual: Any, layers: list[Any], bias: Any, weight: Any, eps: float) -> Tensor:
    (*before, own), norm = layers, _norm(weight, eps)
    matrices = [*map(gemv.Matrix.of, own.gate_up)], gemv.Matrix.of(own.down)
    if norm is not None and not suits_gemv(len(x), own.choosing.choices, x.dtype, *matrices, own.formats):
        x, norm, before = normalize(x, norm, x.dtype), None, []
    logits = _product(x, [own.router], [bias], x.dtype, None, before, norm=norm)
    return routed(x, None, logits, own, norm=norm, residual=residual)


@_operator(f"({_SHARED}) -> Tensor", lambda x, *_: x.new_empty(x.shape))
def mixture(x: Tensor, codes: Tensor, bias: Any, norm: Any, eps: float, residual: Any, before: list[Tensor]) -> Tensor:
    """`linear`, where the layer is a router and its experts."""
    return _run(_mixture, x, residual, [*before, codes], bias, norm, eps)


@cache
def _start(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int64, device=device)


@_operator(
    "(Tensor q, Tensor k, Tensor angles, int size, Tensor[] norms, float eps) -> (Tensor, Tensor)",
    lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)),
)
def heads(q: Tensor, k: Tensor, angles: Tensor, size: int, norms: list[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """Each head normalised, if there are `norms`, and rotated. A row of `angles` has its cosines and then its sines.

    `write_cache` does that, for sequences of one token and caches that hold no more. vLLM then puts the keys in pages.
    """
    tokens, keys = len(q), k.view(len(k), 1, -1, size)
    cos, sin = angles[:tokens, None, None].chunk(2, 3)
    rotation = Rotation(cos, sin, angles.shape[1], False)
    new = Heads(q.view(tokens, 1, -1, size), keys, keys, tuple([Norm(each, eps=eps) for each in norms]), rotation)
    rotated, unused = [k.new_empty((tokens, keys.shape[2], 1, size)) for _ in range(2)]
    with launching():
        queries = write_cache(new, rotated, unused, _start(q.device))
    return queries.reshape(q.shape).contiguous(), rotated.view(k.shape)
