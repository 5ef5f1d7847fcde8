"""Where a producer's result goes: `to=` and `out=`, on their way through an operator.

A sink is flattened like an operand. Its word is a dtype's name, or `format|scale|zero point|global scale`, where
each of the three says whether that is computed, a tensor or a number. It ends in `|random` if the elements round at
random; a random integer for each row and one for each column then come before the given tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits import _quant as _rules
from fewbits._checks import FLOATS, check_shape, output_dtype
from fewbits._formats import ELEMENTS, WHOLE, Format, as_format, axis_blocks, block_sizes, canonical, has_global_scale
from fewbits._ir import Node
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.explain import recorder
from fewbits._ops.core.operands import PARTS
from fewbits._options import Settings
from fewbits._qtensor import Calibrated, QTensor, assemble, check_overwritable, fit_parameter, is_odd, part_names

To = torch.dtype | Format | str | Calibrated | None
COMPUTED, TENSOR, NUMBER = "c", "t", "n"
RANDOM = "|random"


def resolve(name: str, to: Any, out: Any, default: torch.dtype) -> torch.dtype | Format | Calibrated:
    """What the argument called `name` and `out` ask for together."""
    if not isinstance(out, QTensor) and (to is None or isinstance(to, torch.dtype)):
        return output_dtype(name, to, out, default)
    if to is None:
        return out.format
    if isinstance(to, torch.dtype):
        raise TypeError(f"out is a QTensor; it must be a tensor, since {name} is {to}")
    format = to.format if isinstance(to, Calibrated) else as_format(to, name)
    if out is not None:
        check_qtensor("out", out)
        if out.format != format:
            raise ValueError(f"out is {out.format}; it must be {format}, the format asked for")
    return to if isinstance(to, Calibrated) else format


def check_qtensor(name: str, value: Any) -> None:
    if not isinstance(value, QTensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a QTensor")


def flatten_sink(
    to: torch.dtype | Format | Calibrated, shape: Sequence[int], out: Any, tensors: list[Any], numbers: list[float]
) -> str:
    """Appends the given parameters, and returns the sink's word."""
    if isinstance(to, torch.dtype):
        return FLOATS[to]
    format = to if isinstance(to, Format) else to.format
    if out is not None:
        check_overwritable(out, to if to is not format else None)
    elif format.block is not None and len(format.block) > max(len(shape), 2) and format.block[-len(shape)] == WHOLE:
        # Dropping its leading 1 would turn a scale for each channel into one for the whole tensor.
        raise ValueError(f"the tensor has {len(shape)} axes, too few for the block {format.block}")
    if isinstance(to, Format):
        return canonical(to) + "|c|c|c"
    word = canonical(to.format)
    for name, given in (("scale", to.scale), ("zero_point", to.zero_point), ("global_scale", to.global_scale)):
        if isinstance(given, torch.Tensor):
            # The one overlap that is allowed: quantizing again with the parameters that `out` already holds.
            own = out is not None and given is getattr(out, name)
            tensors.append(fit_parameter(name, given.clone() if own else given, to.format, shape))
        elif given is not None:
            numbers.extend([float(given), 1 / given] if name == "scale" else [float(given)])
        word += "|" + (COMPUTED if given is None else TENSOR if isinstance(given, torch.Tensor) else NUMBER)
    return word


def draw_noise(shape: Sequence[int], device: torch.device, generator: torch.Generator | None) -> list[torch.Tensor]:
    """What a `RANDOM` sink takes. Without a generator it comes from the device's own."""
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator is a {type(generator).__name__}; it must be a torch.Generator")
        if generator.device.type != device.type or generator.device.index not in (None, device.index):
            raise ValueError(f"generator is on {generator.device}; it must be on {device}, like x")
    shapes = [(*shape[:-1], 1), (shape[-1],)] if shape else [(), ()]
    if not torch.compiler.is_compiling() and recorder.plans is not None:  # explaining leaves the generator as it is
        return [torch.empty(each, dtype=torch.int32, device=device) for each in shapes]
    source: dict[str, Any] = {} if generator is None else {"generator": generator}  # Dynamo takes no generator
    return [torch.randint(0, 1 << 31, each, dtype=torch.int32, device=device, **source) for each in shapes]


def own_parameters(to: Any, out: Any) -> list[torch.Tensor]:
    """The parameters that `to` gives by naming those that `out` already holds."""
    if out is None or not isinstance(to, Calibrated):
        return []
    parts = [(getattr(to, name), getattr(out, name)) for name in PARTS[1:]]
    return [held for given, held in parts if held is not None and given is held]


def written(out: torch.Tensor | QTensor | None, shape: Sequence[int]) -> list[torch.Tensor]:
    """The tensors of `out`."""
    if not isinstance(out, QTensor):
        return [] if out is None else [out]
    check_shape("out", out.shape, tuple(shape))
    return [part for part in (out.data, out.scale, out.zero_point, out.global_scale) if part is not None]


def result(to: torch.dtype | Format | Calibrated, shape: Sequence[int], tensors: Sequence[torch.Tensor]) -> Any:
    """The tensor or QTensor that an operator's first outputs make up."""
    if isinstance(to, torch.dtype):
        return tensors[0]
    format = to if isinstance(to, Format) else to.format
    zero_point, global_scale = (
        tensors[2] if format.zero_point else None,
        tensors[2] if has_global_scale(format) else None,
    )
    return assemble(tensors[0], tensors[1], format, zero_point, global_scale, is_odd(format, shape))


def sink_names(word: str) -> tuple[list[str], list[str]]:
    """What errors call the sink's given tensors, and its outputs."""
    text, *kinds = word.removesuffix(RANDOM).split("|")
    if not kinds:
        return [], ["out"]
    given = [name for name, kind in zip(PARTS[1:], kinds, strict=True) if kind == TENSOR]
    return ["generator"] * 2 * word.endswith(RANDOM) + given, [f"out.{name}" for name in part_names(as_format(text))]


def allocate_sink(word: str, shape: Sequence[int], given: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    text, *kinds = word.removesuffix(RANDOM).split("|")
    if not kinds:
        return [torch.empty(shape, dtype=getattr(torch, text), device=device)]
    outputs = written(QTensor.empty(shape, text, device=device), shape)
    if kinds[-1] == TENSOR and given[-1].numel() != 1:
        outputs[-1] = outputs[-1].new_empty(given[-1].shape)
    return outputs


def wire_sink(wiring: Wiring, word: str, shape: Sequence[int], value: Node) -> list[Node]:
    """The stores that write `value`. The sink's given tensors, numbers and outputs must be the next ones."""
    text, *kinds = word.removesuffix(RANDOM).split("|")
    if not kinds:
        return [wiring.store(value)]
    format, given = as_format(text), {}
    blocks = block_sizes(format, shape)
    seeds: list[Any] = [wiring.tensor(), wiring.tensor()] if word.endswith(RANDOM) else []
    for name, kind in zip(PARTS[1:], kinds, strict=True):
        if kind != COMPUTED:
            given[name] = wiring.tensor(blocks) if kind == TENSOR else wiring.number()
        if (name, kind) == ("scale", NUMBER):
            given["reciprocal"] = wiring.number()
    parts = _rules.quantized(value, format, _rules.Given(**given), _rules.uniform(*seeds) if seeds else None)
    data, *parameters = (part for part in parts if part is not None)
    wiring.blocks = blocks or (1,)
    stores = [wiring.store(data, storage=ELEMENTS[format.element].storage)]
    return stores + [wiring.store(parameter, blocks) for parameter in parameters]


def block_in_row(word: str, shape: Sequence[int]) -> int | None:
    """How many columns of one row a sink's maximum covers: 0 if it takes none, and None if it covers more rows."""
    text, *kinds = word.removesuffix(RANDOM).split("|")
    if not kinds:
        return 0
    format = as_format(text)
    if has_global_scale(format) and kinds[2] == COMPUTED:
        return None
    if kinds[0] != COMPUTED or not shape:
        return 0
    *leading, columns = axis_blocks(format, len(shape))
    return None if set(leading) - {1} else shape[-1] if columns == WHOLE else min(columns, shape[-1])


def check_invariant(word: str, shape: Sequence[int], settings: Settings) -> None:
    if settings.batch_invariant and block_in_row(word, shape) is None:
        raise ValueError(
            f"{as_format(word.split('|')[0])} computes a scale from several rows; with batch_invariant=True the format "
            "must have scales for each row, or a Calibrated must give those that span rows"
        )
