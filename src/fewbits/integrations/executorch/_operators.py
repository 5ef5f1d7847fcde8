"""The operators that are swapped, known by their schemas alone, and whose kernel stands for each."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from fewbits._compat import OpOverload, OpOverloadPacket, schema_of

PYTHON, TOKEN, PORTABLE = "executorch", "executorch_token", "executorch_portable"
ARITHMETICS = (PYTHON, PORTABLE, "cadence", "hifi")

SUFFIXES = {
    "asym8s": (torch.int8,),
    "asym8u": (torch.uint8,),
    "asym16s": (torch.int16,),
    "asym16u": (torch.uint16, torch.bits16),
    "asym32s": (torch.int32,),
}
_NAME = re.compile(r"(?:quantized_decomposed|cadence)::((?:de|re)?quantize)(?:_per_(\w+?))?(?:_(asym\w+))?")
_KNOWN = re.compile(
    r"quantized_decomposed\.(de)?quantize_per_(tensor\.tensor2?|(tensor|channel|token|channel_group)\.default)"
    rf"|cadence\.(de)?quantize_per_tensor(_({'|'.join(SUFFIXES)}))?\.default"
    r"|cadence\.requantize\.(default|per_tensor)"
)
_SYNONYMS = {"scales": "scale", "zero_points": "zero_point", "output_dtype": "out_dtype"}

Arguments = dict[str, Any]


class Inexact(Exception):
    """Says why we cannot give a node's bits."""


@dataclass(frozen=True)
class Operator:
    target: Any  # an overload of ATen's, also where the node has the Edge dialect's wrapper
    action: str  # quantize, dequantize or requantize
    per: str  # tensor, channel, token or channel_group
    suffix: str | None

    def arguments(self, node: torch.fx.Node) -> Arguments:
        """All of a node's arguments in the schema's order, under the names that the per-tensor operators use."""
        if not _KNOWN.fullmatch(str(self.target)):
            raise Inexact(f"{self.target} is not among the overloads that can be swapped")
        return {
            _SYNONYMS.get(spec.name, spec.name): (
                node.args[i] if i < len(node.args) else node.kwargs.get(spec.name, spec.default_value)
            )
            for i, spec in enumerate(schema_of(self.target).arguments)
        }

    def keywords(self, arguments: Arguments) -> Arguments:
        """The arguments under the schema's own names."""
        return dict(zip((spec.name for spec in schema_of(self.target).arguments), arguments.values(), strict=True))

    def run(self, arguments: Arguments) -> torch.Tensor:
        """What the graph itself would give."""
        return self.target(**self.keywords(arguments))

    def arithmetic(self, asked: str) -> str:
        """The arithmetic of the kernel that runs this operator in the build of ExecuTorch that was asked for."""
        if self.per == "channel_group" or (asked == PYTHON and self.per == "token"):
            return TOKEN  # groups have no kernel in C++
        if asked in (PYTHON, PORTABLE):
            return asked
        if self.action == "requantize":
            return "cadence"  # HiFi has none of its own
        # Cadence's compiler takes over only the per-tensor operators whose parameters are numbers.
        return asked if self.per == "tensor" and self.target._overloadname == "default" else PORTABLE


def find_operator(target: Any) -> Operator | None:
    """Any operator that quantizes, dequantizes or requantizes, so that one we do not know is reported too."""
    if not isinstance(target, OpOverload | OpOverloadPacket):
        target = getattr(target, "_op", None)
    if isinstance(target, OpOverload):
        name = schema_of(target).name
    elif isinstance(target, OpOverloadPacket):
        name = target._qualified_op_name
    else:
        return None
    match = _NAME.fullmatch(name)
    return match and Operator(target, match[1], match[2] or "tensor", match[3])
