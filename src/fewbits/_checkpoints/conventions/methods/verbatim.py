"""fewbits' own: the tensors are a `QTensor`'s parts, and the config's notes have the formats."""

from typing import Any

from fewbits._checkpoints.conventions import notes
from fewbits._checkpoints.conventions.decoders import Convention, Layer
from fewbits._checkpoints.conventions.restating import Scheme


def read(settings: dict[str, Any], activations: bool) -> Convention:
    meant = notes.meaning(settings, activations)

    def scheme(layer: Layer) -> Scheme:
        if (found := meant(layer.names[-1])) is None:
            raise ValueError("its tensors are quantized, but config.json has no scheme for it")
        return found

    suffixes = {name: (name,) for name in ("scale", "zero_point", "global_scale", "input_scale", "input_zero_point")}
    return Convention(scheme, suffixes | {"data": ("",), "input_global_scale": ("input_scale",)}, has_conv1d=True)
