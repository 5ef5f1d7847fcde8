"""`auto-round`, whose integers are laid out as GPTQ's or as AWQ's. Its symmetric scales may be negative."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

from fewbits._checkpoints.conventions.decoders import Convention, Layer, one_of
from fewbits._checkpoints.conventions.methods import gptq
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.conventions.words import AlongOutputs, check_bits

_LAYOUTS: dict[str, Any] = {
    "auto_round:auto_gptq": gptq.AlongInputs,
    "auto_round": partial(gptq.AlongInputs, less_one=False),
    "auto_round:gptqmodel": partial(gptq.AlongInputs, less_one=False),
    "auto_round:auto_awq": AlongOutputs,
}
_EARLIER = {"auto_round:gptq": "auto_round:auto_gptq", "auto_round:awq": "auto_round:auto_awq"}


def read(settings: dict[str, Any], activations: bool) -> Convention:
    if settings.get("rotation_config") or settings.get("rotation_configs") or settings.get("hadamard_config"):
        raise ValueError("it has a rotation_config: inputs are rotated as the model runs, which fewbits does not do")
    usual, overrides = _scheme(settings), {}
    for name, own in (settings.get("extra_config") or {}).items():
        overrides[name] = None if own.get("bits", settings["bits"]) >= 16 else _scheme(settings | own)
    packing = settings.get("packing_format") or str(settings.get("backend")).removesuffix(":exllamav2")
    stored = _LAYOUTS[one_of("packing_format", _EARLIER.get(packing, packing), _LAYOUTS)]
    for each in filter(None, (usual, *overrides.values()) if stored is AlongOutputs else ()):
        check_bits("bits", int(each.weight.element.removeprefix("int")), (4,))
    patterns: dict[str, re.Pattern[str]] = {}
    for name in overrides:
        with suppress(re.error):
            patterns |= {name: re.compile(name)} if re.search(r"[*+?\\^$\[|]", name) else {}

    def scheme(layer: Layer) -> Scheme:
        matching = [name for name, pattern in patterns.items() if pattern.search(layer.names[0])]
        found = next((overrides[name] for name in (*layer.names, *matching) if name in overrides), usual)
        if found is None:
            raise ValueError("its tensors are quantized, but the config's extra_config gives it 16 bits")
        return found

    return Convention(scheme, gptq.SUFFIXES, layout=lambda _: stored, has_conv1d=True)


def _scheme(settings: dict[str, Any]) -> Scheme:
    one_of("data_type", settings.get("data_type") or "int", ("int", "int_sym", "int_asym"))
    if (bits := settings.get("act_bits") or 16) < 16:
        raise ValueError(f"act_bits is {bits}; only AutoRound's unquantized activations are read")
    return gptq.scheme_of(settings)
