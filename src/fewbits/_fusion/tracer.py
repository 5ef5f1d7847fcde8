"""Runs a function on tensors that have no values, and records what it computes.

Python's own arithmetic and branches simply run. Each number that then meets a tensor becomes a run-time number,
so the text depends on a number only where the function branched on it or it shapes the program.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fewbits._compat import is_forward_grad_enabled, make_wrapper_subclass
from fewbits._fusion.arithmetic import DTYPES, converted, value_type
from fewbits._fusion.calls import RULES, Call
from fewbits._fusion.text import UNKNOWN_SLOPE, as_text, sloped
from fewbits._ir import STORAGES, Node, constant, load, number

Kind = tuple[torch.dtype, bool]  # what promotion sees of a tensor: its dtype, and whether it is 0-d
ACCUMULATOR: Kind = (torch.float32, False)

_ASKS_FOR_TYPE = {"dtype", "is_floating_point", "is_complex", "element_size"}
_ASKS_FOR_VALUE = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "is_nonzero"}
_AUGMENTED = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")}


class Traced(NamedTuple):
    text: str
    numbers: tuple[float, ...]
    dtypes: tuple[torch.dtype, ...]  # of the results
    returns_tuple: bool
    accumulators: int
    captured: tuple[torch.Tensor, ...]


class Symbol(torch.Tensor):
    """A value in a trace. It has no memory, so code that gets round `__torch_function__` fails."""

    recording: "Recording"
    node: Node
    sample: torch.Tensor  # one real element, on which PyTorch checks each call and chooses its dtype
    aliases: list["Symbol"]  # those that would share its memory, itself included
    is_input: bool

    def __new__(cls, recording: "Recording", node: Node, sample: torch.Tensor, is_input: bool = False) -> "Symbol":
        self = make_wrapper_subclass(cls, sample.shape, dtype=sample.dtype, device=sample.device)
        self.recording, self.node, self.sample, self.is_input = recording, node, sample, is_input
        self.aliases = [self]
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a {self.sample.dtype} tensor that fuse is tracing>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(func), kwargs or {}
        if name in _ASKS_FOR_TYPE:
            return func(*map(_sample, args))
        # These are ValueErrors because Tensor's operators turn a TypeError into NotImplemented.
        if name in _ASKS_FOR_VALUE:
            raise ValueError(
                f"fuse cannot trace {name}: control flow and Python numbers must not depend on a tensor's values; "
                "use torch.where"
            )
        symbols = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Symbol)]
        if func not in RULES or not symbols:
            raise ValueError(f"fuse cannot trace {name}: it is not one of the elementwise calls that fuse supports")
        try:
            return symbols[0].recording.call(func, name, args, dict(kwargs))
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise ValueError(f"fuse cannot trace {name}: {error}") from error

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise ValueError(f"fuse cannot trace {func}, which was called from outside Python")


class Recording:
    def __init__(self, kinds: Sequence[Kind], sees_autograd: bool = False) -> None:
        """It `sees_autograd` where gradients are on unless the function itself turns them off."""
        self.sees_autograd = sees_autograd
        self.numbers: list[float] = []
        self.captured: list[torch.Tensor] = []
        self.inputs: list[Symbol] = []
        for kind in kinds:
            self._add_input(kind)

    def call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
        if kwargs.pop("out", None) is not None:
            raise ValueError("out is given; a fused function must return its result")
        in_place = kwargs.pop("inplace", False) or name in _AUGMENTED or (name[-1] == "_" and name[0] != "_")
        if not args and "input" in kwargs and name != "where":
            args = (kwargs.pop("input"),)
        if name in ("to", "type_as") and len(args) > 1 and isinstance(args[1], torch.Tensor):
            func, args = torch.Tensor.to, (args[0], args[1].dtype, *args[2:])  # its shape must not broadcast
        args, kwargs = tuple(map(self._own, args)), {key: self._own(value) for key, value in kwargs.items()}
        if in_place and any(alias.is_input for alias in args[0].aliases):
            raise ValueError("it writes in place to an input, which a fused function must leave as it is")
        if name == "to" and any(isinstance(arg, str | torch.device) for arg in (*args, *kwargs.values())):
            raise ValueError("it is given a device; only the dtype may change")

        samples, named = tuple(map(_sample, args)), {key: _sample(value) for key, value in kwargs.items()}
        sample = func(*samples, **named)
        if not isinstance(sample, torch.Tensor):
            raise ValueError("with these arguments it is not elementwise")
        node = RULES[func](Call(sample.dtype, (*samples, *named.values()), self.read), *args, **kwargs)
        node, is_hidden = converted(node, sample.dtype), self.sees_autograd and not torch.is_grad_enabled()
        if is_hidden and not is_forward_grad_enabled():  # as in the forward of an `autograd.Function`
            inputs = [each.node for each in (*args, *kwargs.values()) if isinstance(each, Symbol)]
            node, is_hidden = sloped(node, *[(each, UNKNOWN_SLOPE) for each in inputs]), False
        result = Symbol(self, sloped(node) if is_hidden else node, sample)
        if in_place:
            for alias in args[0].aliases:
                # One that a `detach` or `no_grad` keeps apart has its own derivative still.
                is_apart = is_hidden or alias.sample is not args[0].sample
                alias.node = sloped(result.node, (alias.node, constant(1, "f32"))) if is_apart else result.node
            return args[0]
        if name == "detach" or (samples and sample is samples[0]):
            result.aliases = args[0].aliases
            result.aliases.append(result)
        return result

    def read(self, value: Any, dtype: torch.dtype | None) -> Node:
        if isinstance(value, Symbol):
            return value.node if dtype in (None, value.sample.dtype) else converted(value.node, dtype)
        assert dtype is not None
        if dtype == torch.bool:
            return constant(bool(value), "bool")
        if not dtype.is_floating_point:
            if not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
                raise ValueError(f"{value} is outside the range of {dtype}")
            if abs(value) > 2**53:  # a run-time number is f64
                return constant(value, "i64")
        self.numbers.append(float(value))
        return number(len(self.numbers) - 1).to(value_type(dtype))

    def finish(self, returned: Any, accumulators: int) -> Traced:
        returns_tuple = isinstance(returned, tuple)
        results = [self._own(result) for result in (returned if returns_tuple else [returned])]
        if not results or not all(isinstance(result, Symbol) for result in results):
            raise TypeError(f"function returned {returned!r}; it must return a tensor or a tuple of tensors")
        text = as_text(len(self.inputs), [converted(result.node, torch.float32) for result in results])
        dtypes = tuple(result.sample.dtype for result in results)
        return Traced(text, tuple(self.numbers), dtypes, returns_tuple, accumulators, tuple(self.captured))

    def _add_input(self, kind: Kind) -> Symbol:
        dtype, scalar = kind
        node = load(len(self.inputs), STORAGES[dtype]).to(value_type(dtype))
        self.inputs.append(Symbol(self, node, torch.ones(() if scalar else (1,), dtype=dtype, device="cpu"), True))
        return self.inputs[-1]

    def _own(self, value: Any) -> Any:
        """Makes an input of a tensor that the function found for itself."""
        if isinstance(value, Symbol):
            if value.recording is not self:
                raise ValueError("a tensor was kept from the trace of another fuse")
        elif isinstance(value, torch.Tensor):
            for tensor, symbol in zip(reversed(self.captured), reversed(self.inputs), strict=False):
                if tensor is value:
                    return symbol
            check_dtype("a captured tensor", value.dtype)
            self.captured.append(value)
            return self._add_input((value.dtype, value.ndim == 0))
        return value


def trace(function: Callable[..., Any], kinds: Sequence[Kind], accumulators: int) -> Traced:
    with torch.inference_mode(False):  # which turns on gradients of both kinds
        recording = Recording([ACCUMULATOR] * accumulators + list(kinds), sees_autograd=True)
        return recording.finish(function(*recording.inputs), accumulators)


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} has dtype {dtype}; it must be one of {', '.join(map(str, DTYPES))}")


def _sample(value: Any) -> Any:
    return value.sample if isinstance(value, Symbol) else value


def _name(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name
