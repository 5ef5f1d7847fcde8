"""`torchao`'s FP8. The metadata of a safetensors file describes each weight, so the config is not needed."""

from typing import Any

from fewbits._checkpoints.conventions.decoders import WEIGHTS_ALONE, Convention, Layer, one_of
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.folder.shards import parse_json
from fewbits._formats import ELEMENTS, WHOLE, Format

_FP8 = {str(ELEMENTS[name].dtype).removeprefix("torch."): name for name in ("e4m3", "e5m2")}
_SUFFIXES = {"data": ("._weight_qdata",), "scale": ("._weight_scale",)}


def read(settings: dict[str, Any], activations: bool) -> Convention:
    named = settings.get("quant_type")
    kind = named.get("default", named).get("_type") if isinstance(named, dict) else named
    if not any(each in str(kind).lower() for each in ("float8", "fqn")) or "int4" in str(kind).lower():
        raise ValueError(f"quant_type is {kind!r}; of torchao's types only FP8 weights are read")

    def scheme(layer: Layer) -> Scheme:
        try:
            return _scheme(layer, activations)
        except (AttributeError, IndexError, KeyError, TypeError) as error:
            raise ValueError(f"its file's metadata is malformed: {type(error).__name__}: {error}") from error

    return Convention(scheme, _SUFFIXES)


def _scheme(layer: Layer, activations: bool) -> Scheme:
    name = f"{layer.names[0]}.weight"
    if "._weight_qdata" not in layer.keys:
        raise ValueError(f"the tensor {layer.names[0] + '._weight_qdata'!r} is missing")
    entry = layer.shards[layer.keys["._weight_qdata"]]
    if (text := layer.shards.metadata(entry.path).get(name)) is None:
        raise ValueError(f"the metadata of {entry.path} does not describe {name!r}")
    described = parse_json(text.encode(), f"the metadata of {name!r} in {entry.path}")
    one_of("its type", described["_type"], ("Float8Tensor",))
    element, fields = _element(str(entry.dtype)), described["_data"]
    block = tuple(
        WHOLE if size == whole else size for size, whole in zip(fields["block_size"], entry.shape, strict=False)
    )
    weight = Format(element, None if set(block) == {WHOLE} else block)
    if not activations or not (inputs := fields.get("act_quant_kwargs")):
        return Scheme(weight, None)
    inputs, kind = inputs["_data"], inputs["_data"]["granularity"]
    blocks = {"PerRow": (1, WHOLE), "PerTensor": None, "PerBlock": (kind.get("_data") or {}).get("block_size")}
    shared = blocks[one_of("the granularity of its input", kind["_type"], blocks, WEIGHTS_ALONE)]
    return Scheme(
        weight, Format(_element(inputs["float8_dtype"]["_data"]), shared, amax_floor=inputs.get("hp_value_lb"))
    )


def _element(dtype: str) -> str:
    return _FP8[one_of("its dtype", dtype.removeprefix("torch."), _FP8)]
