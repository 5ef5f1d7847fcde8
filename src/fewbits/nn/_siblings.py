"""Linear layers that take the same input, such as attention's projections."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch

from fewbits._fusion import fuse
from fewbits._ops.gemm import gemm
from fewbits._qtensor import Calibrated
from fewbits.nn._layer import is_sharded, result_dtype
from fewbits.nn._linear import Linear, as_operand


class Peers:
    """Layers that may multiply one operand, for as long as they would quantize it alike."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layers = tuple(layers)
        self.compare()
        for layer in layers:
            layer.register_load_state_dict_post_hook(self.compare)  # it may bring other calibrated scales

    def compare(self, *_: Any) -> None:
        self.agree = all(_is_same(self.layers[0]._activation, layer._activation) for layer in self.layers[1:])
        self._given: list[tuple[Any, str]] = [
            (each, name) for each in self.layers for name in each._buffers if name.startswith("_activation")
        ]
        self._compared = self._marks()

    def still_agree(self) -> bool:
        """Calibrated scales may have been written in place. A compiled graph cannot tell."""
        if not torch.compiler.is_compiling() and self._compared and self._compared != self._marks():
            if self.layers[0].weight.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return False  # comparing would wait for the device
            self.compare()
        return self.agree

    def _marks(self) -> list[tuple[int, int | None, int]]:
        """What changes when the scales may have. Their values are on the device, and too slow to read at each call."""
        return [
            (id(each := layer._buffers[name]), None if each.is_inference() else each._version, layer._loans)
            for layer, name in self._given
        ]


class Siblings(Peers):
    """While their parent's `forward` runs, the first to be called quantizes the input for all.

    Two neighbours of one shape are also multiplied in one kernel. Each layer is still called, so its hooks run, and one
    that is handed any other tensor works alone. So do all, where any needs a gradient.
    """

    # The last layer's number, input, its state and operand, and any result for the next. Threads swap it whole.
    _last: tuple[Any, ...] | None

    def __init__(self, parent: torch.nn.Module, layers: Sequence[Linear]) -> None:
        super().__init__(layers)
        self._both = fuse(lambda first, second: (first, second))
        self.close()
        # Registered hooks are numbered throughout the process, for which Dynamo would compile each parent anew.
        number = next(each for each in count(-1, -1) if each not in parent._forward_hooks)
        parent._forward_pre_hooks[number], parent._forward_hooks[number] = self.open, self.close
        parent._forward_hooks_always_called[number] = True
        for layer in layers:
            layer._siblings = self

    def compare(self, *_: Any) -> None:
        super().compare()
        self._last = None
        layers = self.layers
        self._paired = [False] * len(layers)  # whether each is multiplied together with the next
        for i in reversed(range(len(layers) - 1)):
            self._paired[i] = not self._paired[i + 1] and can_pair(layers[i], layers[i + 1])

    def open(self, *_: Any) -> None:
        self.still_agree()  # this hook runs eagerly even where the parent's `forward` is compiled
        self.is_open = True

    def may_share(self) -> bool:
        """Each layer asks, since its own hook may have changed its scales."""
        return self.is_open and self.still_agree()

    def close(self, *_: Any) -> None:
        self.is_open = False
        self._last = None

    def product(self, layer: Linear, input: torch.Tensor) -> torch.Tensor:
        # A replica, as `DataParallel` makes, is none of the layers.
        place = next((i for i, each in enumerate(self.layers) if each is layer), -1)
        last, dtype, result, following = self._last, result_dtype(input), None, None
        state = dtype, _version(input)
        if last is not None and last[0] < place and last[1] is input and last[2] == state:
            x, result = last[3], last[4] if last[0] + 1 == place else None
        else:
            x = as_operand(input, layer._activation, dtype)
        pair = self.layers[place : place + 2]
        if (
            result is None
            and place >= 0
            and self._paired[place]
            and biased_alike(pair)
            and not is_sharded(pair[1].bias)
        ):
            result, following = gemm(
                x, (pair[0].weight, pair[1].weight), bias=biases(*pair), epilogue=self._both, to=dtype
            )
        elif result is None:
            result = gemm(x, layer.weight, bias=layer.bias, to=dtype)
        self._last = (place, input, state, x, following) if 0 <= place < len(self.layers) - 1 else None
        return result


def _version(input: torch.Tensor) -> int | None:
    """A hook, or code that holds a view, may write to the input between two layers. Only eager tensors tell."""
    return None if torch.compiler.is_compiling() or input.is_inference() else input._version


def can_pair(first: Linear, second: Linear) -> bool:
    return (first.weight.format, first.weight.shape) == (second.weight.format, second.weight.shape)


def biased_alike(layers: Sequence[Linear]) -> bool:
    return (layers[0].bias is None) == (layers[-1].bias is None)


def biases(first: Linear, second: Linear) -> Any:
    return None if first.bias is None else (first.bias, second.bias)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Calibrated) and isinstance(second, Calibrated):
        names = ("format", "scale", "zero_point", "global_scale")
        return all(_is_same(getattr(first, name), getattr(second, name)) for name in names)
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return not (first.is_meta or second.is_meta) and first.flatten().tolist() == second.flatten().tolist()
    return type(first) is type(second) and first == second
