"""A node's parameters as a `Calibrated`, or the reason why none would give the node's bits."""

import math

import torch
from torch.fx import Node

from fewbits._checks import FLOATS
from fewbits._formats import WHOLE, Format, scale_shape
from fewbits._qtensor import Calibrated
from fewbits.integrations.executorch._operators import PYTHON, SUFFIXES, TOKEN, Arguments, Inexact, Operator

_ELEMENTS = {getattr(torch, name): name for name in ("int8", "uint8", "int16", "uint16", "bits16", "int32")}
_SCALES = {torch.float32: "f32", torch.float64: "f64"}
_ZERO_POINTS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_IN_PYTHON = (PYTHON, TOKEN)

# How a node's input is coded, and how its result is. None is a plain tensor.
Codings = tuple[Calibrated | None, Calibrated | None]


def result_dtype(operator: Operator, arguments: Arguments) -> torch.dtype:
    return arguments["dtype"] if operator.action == "quantize" else arguments.get("out_dtype") or torch.float32


def check_constants(operator: Operator, asked: str, arguments: Arguments) -> None:
    """The checks that can be made before the graph runs."""
    arithmetic, result = operator.arithmetic(asked), result_dtype(operator, arguments)
    dtype = arguments.get("dtype", result)
    _check_element(operator, arithmetic, dtype)
    if operator.suffix and dtype not in SUFFIXES[operator.suffix]:
        raise Inexact(f"its dtype is {dtype}, which is not the one in the operator's name")
    if operator.action == "dequantize" and result != torch.float32:
        if result not in FLOATS or arithmetic not in _IN_PYTHON:
            raise Inexact(f"its result is {result}")
        if operator.per == "tensor" and dtype.itemsize > 1:
            raise Inexact(f"it rounds {dtype} to {result} before it subtracts the zero point")
    varying = {name for name, value in arguments.items() if isinstance(value, Node)}
    if operator.per != "tensor" and (computed := varying - {"input", "scale", "zero_point"}):
        raise Inexact(f"its {min(computed)} is not a constant")
    if operator.per == "tensor" and varying == {"input"}:
        # Only the tensor tells what requantize reads. Any zero point fits the widest type.
        per_tensor(operator, asked, arguments, arguments.get("dtype", torch.int32))
    elif not varying & {"quant_min", "quant_max"}:
        _bounds(operator, arithmetic, arguments)


def check_input(operator: Operator, asked: str, arguments: Arguments) -> None:
    dtype, arithmetic = arguments["input"].dtype, operator.arithmetic(asked)
    if operator.action == "requantize":
        _check_element(operator, arithmetic, dtype)
    elif operator.action == "dequantize":
        if dtype != arguments["dtype"]:
            raise Inexact(f"its input is {dtype}, and not the {arguments['dtype']} that it names")
    elif dtype not in (FLOATS if arithmetic in _IN_PYTHON else (torch.float32,)):
        raise Inexact(f"its input is {dtype}")


def per_tensor(operator: Operator, asked: str, numbers: Arguments, dtype: torch.dtype) -> Codings:
    """For an input of `dtype`, from parameters that are all Python numbers."""
    arithmetic = operator.arithmetic(asked)

    def coding(dtype: torch.dtype, prefix: str) -> Calibrated:
        format = _format(dtype, None, "f32", arithmetic, _bounds(operator, arithmetic, numbers))
        try:
            return Calibrated(format, scale=numbers[f"{prefix}scale"], zero_point=numbers[f"{prefix}zero_point"])
        except (TypeError, ValueError) as error:
            raise Inexact(str(error)) from None

    if operator.action == "requantize":
        return coding(dtype, "in_"), coding(numbers["out_dtype"], "out_")
    return (None, coding(numbers["dtype"], "")) if operator.action == "quantize" else (coding(dtype, ""), None)


def block_format(operator: Operator, asked: str, arguments: Arguments) -> Format:
    """The format of a per-channel, per-token or per-group node, from the shapes and types of its tensors."""
    x, scale, zero_point, dtype = (arguments[name] for name in ("input", "scale", "zero_point", "dtype"))
    arithmetic = operator.arithmetic(asked)
    if scale.dtype not in _SCALES:
        raise Inexact(f"its scales are {scale.dtype}")
    if scale.dtype == torch.float64 and result_dtype(operator, arguments) in (torch.float16, torch.bfloat16):
        raise Inexact("it rounds from float64 straight to 16 bits")
    # PyTorch's own choose_qparams_per_token gives float32 zeros.
    allowed = _ZERO_POINTS if dtype == torch.int32 else (*_ZERO_POINTS, torch.float32)
    if zero_point is not None and zero_point.dtype not in allowed:
        raise Inexact(f"its zero points are {zero_point.dtype}")
    block = _block(operator, arguments)
    bounds = _bounds(operator, arithmetic, arguments)
    format = _format(dtype, block, _SCALES[scale.dtype], arithmetic, bounds, zero_point is not None)
    grid = scale_shape(format, x.shape)
    for name, tensor in (("scales", scale), ("zero points", zero_point)):
        if tensor is None:
            continue
        # Those of tokens are broadcast as they come, and the others are reshaped.
        if tensor.shape != grid if operator.per == "token" else tensor.numel() != math.prod(grid):
            raise Inexact(f"its {name} have shape {tuple(tensor.shape)}, where its blocks have {grid}")
        if tensor.device != x.device:
            raise Inexact(f"its {name} are on {tensor.device}, and its input on {x.device}")
    return format


def integer_zero_points(
    operator: Operator, format: Format, zero_point: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """As int32. Where only their values tell whether that changes the result, a GPU is waited for."""
    integers = zero_point.to(torch.int32)
    if zero_point.dtype == torch.float32:
        if not torch.equal(integers.float(), zero_point):
            raise Inexact("its zero points are not integers")
    elif operator.action == "dequantize" and format.arithmetic in _IN_PYTHON and _may_wrap(dtype, zero_point):
        raise Inexact(f"it subtracts {zero_point.dtype} zero points from {dtype}, which can wrap")
    return integers


def _may_wrap(dtype: torch.dtype, zero_point: torch.Tensor) -> bool:
    return zero_point.itemsize <= dtype.itemsize < 4 and bool(zero_point.any())


def _check_element(operator: Operator, arithmetic: str, dtype: torch.dtype) -> None:
    if dtype not in _ELEMENTS:
        raise Inexact(f"{dtype} is not one of ExecuTorch's integer types")
    if dtype == torch.int32 and operator.action == "requantize" and arithmetic != PYTHON:
        raise Inexact("the requantize kernel has no int32")


def _bounds(operator: Operator, arithmetic: str, arguments: Arguments) -> tuple[int, int] | None:
    """The range that a node clamps to, or None for that of the whole type."""
    if operator.action != "quantize" or arithmetic == "cadence":
        return None
    dtype, bounds = arguments["dtype"], (arguments["quant_min"], arguments["quant_max"])
    info = torch.iinfo(torch.uint16 if dtype == torch.bits16 else dtype)
    if bounds == (info.min, info.max):
        return None
    if arithmetic == "hifi":
        if operator.suffix:  # these kernels do not look
            return None
        raise Inexact(f"its bounds are {bounds}, and the HiFi kernel rejects any but those of {dtype}")
    if arithmetic in _IN_PYTHON and any(end != info.max and torch.tensor(end).float().item() != end for end in bounds):
        raise Inexact(f"it clamps in float32, which cannot hold its bounds {bounds}")
    return bounds


def _block(operator: Operator, arguments: Arguments) -> tuple[int, ...]:
    shape = arguments["input"].shape
    if operator.per == "channel" and -len(shape) <= arguments["axis"] < len(shape):
        return tuple(1 if axis == arguments["axis"] % len(shape) else WHOLE for axis in range(len(shape)))
    if operator.per == "token" and shape:
        return (1, WHOLE)
    if operator.per == "channel_group" and len(shape) == 2:
        size = min(arguments["group_size"], shape[1])
        if size > 0 and shape[1] % size == 0:
            return (1, size)
    raise Inexact(f"its input of shape {tuple(shape)} does not divide into its blocks")


def _format(
    dtype: torch.dtype,
    block: tuple[int, ...] | None,
    scale: str,
    arithmetic: str,
    bounds: tuple[int, int] | None,
    zero_point: bool = True,
) -> Format:
    try:
        return Format(_ELEMENTS[dtype], block, scale=scale, zero_point=zero_point, range=bounds, arithmetic=arithmetic)
    except (TypeError, ValueError) as error:
        raise Inexact(str(error)) from None
