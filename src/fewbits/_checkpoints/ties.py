"""An output head that shares a quantized embedding.

Other readers tie by the name `weight`, which a packed layer lacks. So a portable checkpoint holds the table twice,
under a config that does not tie, and `load` shares it again.
"""

from copy import deepcopy
from typing import Any

import torch

from fewbits._checkpoints.folder.configs import build, nested
from fewbits._formats import raw
from fewbits.nn import Embedding, Linear

_KEY, _UNTIED = "tie_word_embeddings", "_fewbits_untied"


def untied(empty: Any) -> Any:
    """A model on the meta device with a head of its own. To T5 and its kin the setting also means a scaling."""
    head = empty.get_output_embeddings()
    if head is None or empty.config.is_encoder_decoder or head.weight is not empty.get_input_embeddings().weight:
        return empty
    for each in nested(config := deepcopy(empty.config)):
        if getattr(each, _KEY, False):
            setattr(each, _KEY, False)
    vars(twin := build(type(empty), config))[_UNTIED] = True
    return twin


def is_untied(empty: Any) -> bool:
    return _UNTIED in vars(empty)


def untied_settings(settings: dict[str, Any]) -> dict[str, Any]:
    text = settings.get("text_config")
    return settings | {_KEY: False} | ({"text_config": text | {_KEY: False}} if isinstance(text, dict) else {})


def tie_again(model: Any) -> None:
    """Unless the two have come to differ."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if not (isinstance(head, Linear) and isinstance(table, Embedding)):
        return
    ours, theirs = (each.weight.qtensor.state_dict() for each in (head, table))
    if ours.keys() == theirs.keys() and all(torch.equal(raw(ours[key]), raw(theirs[key])) for key in ours):
        head.weight = table.weight
        for each in (model.config, model.config.get_text_config()):
            setattr(each, _KEY, True)
