"""Feed-forward blocks that compute `down(f(gate(x), up(x)))`, as two products with `f` in the first one's epilogue.

A block is recognised by running its own `forward` on stand-ins, so its class and its names do not matter.
"""

import copy
from typing import Any

import torch
from torch.nn.modules import module as modules

from fewbits._checks import check_floats
from fewbits._fusion import Fused, fuse
from fewbits._ops.gemm import gemm
from fewbits.nn._attributes import Attributes
from fewbits.nn._float_experts import GateUp
from fewbits.nn._layer import result_dtype
from fewbits.nn._linear import Linear, as_operand, needs_gradient
from fewbits.nn._siblings import Peers, biased_alike, biases, can_pair


class GatedForward:
    """Its `forward` replaces a block's, and hands back to that for a gradient, or if the block has changed."""

    def __init__(self, block: torch.nn.Module, first: list[Linear], down: Linear, gate: Fused) -> None:
        self._block, self._first, self._down, self._gate = block, Peers(first), down, gate
        self._children = tuple(block._modules.items())
        self._attributes = [Attributes(module) for module in block.modules() if not isinstance(module, Linear)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Not `__call__`, for which Dynamo would compile each block of a model anew."""
        if len(args) != 1 or kwargs or not self._is_as_traced():
            return type(self._block).forward(self._block, *args, **kwargs)
        check_floats("input", args[0])
        layers, down, dtype = self._first.layers, self._down, result_dtype(args[0])
        if needs_gradient(args[0], (*layers, down)):
            return type(self._block).forward(self._block, *args)
        if len(layers) == 2:
            weights, bias = (layers[0].weight, layers[1].weight), biases(*layers)
        else:
            weights, bias = _halves(layers[0]), None if layers[0].bias is None else layers[0].bias.chunk(2)
        to = dtype if down._activation is None else down._activation
        hidden = gemm(as_operand(args[0], layers[0]._activation, dtype), weights, bias=bias, epilogue=self._gate, to=to)
        return gemm(hidden, down.weight, bias=down.bias, to=dtype)

    def _is_as_traced(self) -> bool:
        """The children are not called, so none may have been replaced, or have a hook, or drop anything out."""
        now = self._block._modules
        if not (self._first.still_agree() and biased_alike(self._first.layers)) or len(now) != len(self._children):
            return False
        if not all(each.are_kept() for each in self._attributes):
            return False
        if modules._global_forward_hooks or modules._global_forward_pre_hooks or self._block.training:
            return False
        return all(now.get(name) is child and _is_plain(child) for name, child in self._children)


def _is_plain(child: Any) -> bool:
    return not (child.training or child._forward_hooks or child._forward_pre_hooks or "forward" in child.__dict__)


def _halves(layer: Linear) -> tuple[Any, Any]:
    weight, half = layer.weight, layer.out_features // 2
    return weight[:half], weight[half:]


def fuse_gate(block: torch.nn.Module) -> None:
    """Gives the module a `GatedForward`, if it is such a block."""
    linear = [child for child in block._modules.values() if isinstance(child, Linear)]
    others = [child for child in block._modules.values() if not isinstance(child, Linear)]
    if len(linear) not in (2, 3) or "forward" in vars(block) or block._parameters or block._buffers:
        return
    if any(child is None or child.state_dict() or child._modules for child in others):
        return
    first: list[Linear] = []
    last: list[Linear] = []
    try:
        gate = fuse(lambda gate, up: _hidden(block, (gate, up), first, last))
        fits = can_pair(*first) if len(first) == 2 else _halves(first[0])
    except Exception:  # the user's code may refuse a stand-in in any way, and then stays as it is
        return
    if fits and not gate.tensors and not gate.returns_tuple:
        block.forward = GatedForward(block, first, last[0], gate).forward  # type: ignore[method-assign]


def _hidden(block: torch.nn.Module, parts: tuple[Any, Any], first: list[Linear], last: list[Linear]) -> Any:
    """What the block hands to its last layer, where the first give `parts`. Those layers join the two lists."""
    x, result, hidden, layouts = object(), object(), [], set[int]()
    count = sum(isinstance(child, Linear) for child in block._modules.values())

    def stand_in(child: Any) -> Any:
        def call(value: Any) -> Any:
            if value is not x:
                last.append(child)
                hidden.append(value)
                return result
            first.append(child)
            return parts[len(first) - 1] if count == 3 else GateUp(parts, child.out_features // 2, layouts)

        if isinstance(child, Linear):
            return call
        return (lambda value: value) if type(child) is torch.nn.Dropout else _at_rest(child).forward

    twin = _at_rest(block)
    vars(twin)["_modules"] = {name: stand_in(child) for name, child in block._modules.items()}
    before = dict(vars(twin))
    returned = twin.forward(x)
    unchanged = vars(twin).keys() == before.keys() and all(vars(twin)[name] is before[name] for name in before)
    if returned is not result or not unchanged or (len(first), len(last)) != (count - 1, 1) or layouts - {0}:
        raise ValueError("it is no gated block")
    return hidden[0]


def _at_rest(module: torch.nn.Module) -> torch.nn.Module:
    twin = copy.copy(module)
    twin.training = False
    return twin
