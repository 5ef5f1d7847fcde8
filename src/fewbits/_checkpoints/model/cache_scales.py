"""The calibrated scales of keys and values, which an `FP8Cache` takes from the model's config."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from fewbits._checkpoints.folder.shards import Shards, called

KEY = "fewbits_cache_scales"  # of the decoder's config: for the number of each layer, its keys' scale and its values'
OF_CACHE = re.compile(
    r".*\.((q|k|v|kv|prob|prob_output)_(scale|zero_point)|[qkv]_proj\.([kv]_bias|[qkv]_scale|output_(scale|zero_point)))"
)
_SCALE = re.compile(r".*\.(\d+)\.\w+\.(?:(?:[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)")


def read_scales(model: Any, shards: Shards, keys: Collection[str]) -> dict[str, list[float]]:
    """Nothing unless the tensors are one scale for the keys of each layer and one for its values, with no shift."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for key in keys:
        if key.endswith(("_zero_point", "_bias")) and shards.read(key).float().any():
            return {}
        if match := _SCALE.fullmatch(key):
            kinds = match[2] or match[3]
            if math.prod(shards[key].shape) != 1 or kinds[0] in found[match[1]]:  # by head, or in two stacks of layers
                return {}
            if not 0 < (scale := shards.read(key).float().item()) < math.inf:
                raise ValueError(f"{called(shards, key)} must be positive and finite, and is not")
            found[match[1]] |= dict.fromkeys(kinds, scale)
    if model.config.is_encoder_decoder or any(len(each) < 2 for each in found.values()):
        return {}
    return {layer: [each["k"], each["v"]] for layer, each in found.items()}
