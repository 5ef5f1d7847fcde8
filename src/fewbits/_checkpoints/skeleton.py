"""temporary"""

import torch
from fewbits._checkpoints.shards import read_json


def skeleton(folder):
    import transformers

    config = transformers.AutoConfig.for_model(**read_json(folder / "config.json"))
    with torch.device("meta"):
        m = getattr(transformers, config.architectures[0])(config)
    m.tie_weights()
    return m
