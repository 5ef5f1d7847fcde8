"""`fbgemm_fp8`: FP8 with a scale for each row of the weight, and for each token.

FBGEMM clips inputs at `activation_scale_ub`. Our dynamic scales clip nothing.
"""

from typing import Any

from fewbits._checkpoints.conventions.decoders import Convention
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._formats import PRESETS


def read(settings: dict[str, Any], activations: bool) -> Convention:
    scheme = Scheme(PRESETS["fp8_row"], PRESETS["fp8_row"] if activations else None)
    return Convention(lambda _: scheme, {"data": ("",), "scale": ("scale",), "cap": (".input_scale_ub",)})
