"""`awq`, in the layout that AutoAWQ calls gemm."""

from typing import Any

from fewbits._checkpoints.conventions.decoders import Convention
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.conventions.words import AlongOutputs, check_bits, grouped_integers

SUFFIXES = {"data": (".qweight",), "scale": (".scales",), "zero_point": (".qzeros",)}


def read(settings: dict[str, Any], activations: bool) -> Convention:
    for key in ("version", "format", "checkpoint_format"):  # the other layouts have the same names
        if (layout := (settings.get(key) or "gemm").lower()) != "gemm":
            raise ValueError(f"{key} is {layout!r}: the codes are laid out for that kernel, and only gemm's are read")
    if settings.get("backend") == "llm-awq":
        raise ValueError("backend is 'llm-awq': the codes are laid out for its kernels, and only gemm's are read")
    bits = check_bits("bits", settings.get("bits", settings.get("w_bit", 4)), (4,))
    size = settings.get("group_size", settings.get("q_group_size", 128))
    scheme = Scheme(grouped_integers(bits, size, settings.get("zero_point") is not False), None)
    return Convention(lambda _: scheme, SUFFIXES, layout=lambda _: AlongOutputs, has_conv1d=True)
