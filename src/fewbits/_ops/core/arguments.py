"""Taking a public function's arguments apart into tensors, run-time numbers, and what the call says of them."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checks import check_floats, check_shape
from fewbits._formats import WHOLE, Format
from fewbits._fusion import Fused, check_operand
from fewbits._ops.core.explain import recorder
from fewbits._ops.core.operands import PARTS, Computed, OperandSpec, Stored, natural_dtype
from fewbits._ops.core.outputs import GivenNumber, Output, Resolved
from fewbits._qtensor import Calibrated, QTensor, check_overwritable, fit_parameter, part_names


class Arguments:
    """The tensors and numbers of one call. Each method adds some, and returns the field of the call that finds them.

    So nothing else knows their order.
    """

    def __init__(self, numbers: Sequence[float] = ()) -> None:
        self.inputs: list[Any] = []
        self.numbers = [*numbers]
        self.out: list[torch.Tensor] = []  # the outputs, where the caller gives them
        self._outputs = 0

    def number(self, value: float) -> int:
        self.numbers.append(value)
        return len(self.numbers) - 1

    def tensor(self, name: str, tensor: torch.Tensor) -> Stored:
        self.inputs.append(tensor)
        return Stored(name, len(self.inputs) - 1)

    def quantized(self, name: str, q: QTensor) -> Stored:
        slot = len(self.inputs)
        self.inputs += (q.data, q.scale, q.zero_point, q.global_scale)
        return Stored(name, slot, q.format, q._odd)

    def fused(self, name: str, fused: Fused) -> Computed:
        parts = [self.quantized("", t) if isinstance(t, QTensor) else self.tensor("", t) for t in fused.tensors]
        numbers = [self.number(each) for each in fused.numbers]
        return Computed(name, fused.text, tuple(parts), tuple(numbers), natural_dtype(fused))

    def operand(self, name: str, source: Any) -> OperandSpec:
        if isinstance(source, torch.Tensor):
            check_floats(name, source)
            return self.tensor(name, source)
        if isinstance(source, QTensor):
            return self.quantized(name, source)
        if not isinstance(source, Fused):
            raise TypeError(f"{name} is a {type(source).__name__}; it must be a tensor, a QTensor or a fuse")
        check_operand(name, source)
        return self.fused(name, source)

    def plain_output(self, name: str, dtype: torch.dtype, out: torch.Tensor | None = None) -> Output:
        if out is not None:
            self.out.append(out)
        self._outputs += 1
        return Output(name, self._outputs - 1, dtype)

    def output(self, name: str, to: Resolved, shape: Sequence[int], out: Any, noise: tuple[Stored, ...] = ()) -> Output:
        if isinstance(to, Format):
            format, calibrated = to, None
        elif isinstance(to, Calibrated):
            format, calibrated = to.format, to
        else:
            return self.plain_output(name, to, out)
        if out is not None:
            check_overwritable(out, calibrated)
        elif format.block is not None and len(format.block) > max(len(shape), 2) and format.block[-len(shape)] == WHOLE:
            # Dropping its leading 1 would turn a scale for each channel into one for the whole tensor.
            raise ValueError(f"the tensor has {len(shape)} axes, too few for the block {format.block}")
        given = () if calibrated is None else self._parameters(calibrated, shape, out)
        if out is not None:
            check_shape("out", out.shape, tuple(shape))
            self.out += [part for part in (out.data, out.scale, out.zero_point, out.global_scale) if part is not None]
        slot = self._outputs
        self._outputs += len(part_names(format))
        return Output(name, slot, format, given, noise)

    def _parameters(self, to: Calibrated, shape: Sequence[int], out: Any) -> tuple[Stored | GivenNumber, ...]:
        given: list[Stored | GivenNumber] = []
        for name in PARTS[1:]:
            value = getattr(to, name)
            if isinstance(value, torch.Tensor):
                # The one overlap that is allowed: quantizing again with the parameters that `out` already holds.
                own = out is not None and value is getattr(out, name)
                given.append(self.tensor(name, fit_parameter(name, value.clone() if own else value, to.format, shape)))
            elif value is not None:
                given.append(GivenNumber(name, self.number(float(value))))
                if name == "scale":
                    given.append(GivenNumber("reciprocal", self.number(1 / value)))
        return tuple(given)

    def noise(self, shape: Sequence[int], generator: torch.Generator | None) -> tuple[Stored, ...]:
        """For an output that rounds at random. Without a generator it comes from the device's own."""
        device = self.inputs[0].device
        if generator is not None:
            if not isinstance(generator, torch.Generator):
                raise TypeError(f"generator is a {type(generator).__name__}; it must be a torch.Generator")
            if generator.device.type != device.type or generator.device.index not in (None, device.index):
                raise ValueError(f"generator is on {generator.device}; it must be on {device}, like x")
        shapes = [(*shape[:-1], 1), (shape[-1],)] if shape else [(), ()]
        if not torch.compiler.is_compiling() and recorder.plans is not None:  # explaining leaves the generator as it is
            drawn = [torch.empty(each, dtype=torch.int32, device=device) for each in shapes]
        else:
            source: dict[str, Any] = {} if generator is None else {"generator": generator}  # Dynamo takes no generator
            drawn = [torch.randint(0, 1 << 31, each, dtype=torch.int32, device=device, **source) for each in shapes]
        return tuple([self.tensor("generator", each) for each in drawn])
