"""The adapter that transformers would put on a model."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.folder.shards import Shards, Unread, one_line, read_plain
from fewbits._checkpoints.folder.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS


def check_adapter(folder: Path) -> None:
    if importlib.util.find_spec("peft") is None:
        raise ValueError(f"{folder / ADAPTER_CONFIG} is part of the model, and needs: pip install peft")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise Unread(f"{folder / ADAPTER_WEIGHTS} is missing; pickles are never read")
    tensors = Shards(folder, ADAPTER_WEIGHTS)
    for key in tensors:
        read_plain(tensors, key)


def add_adapter(model: Any, folder: Path) -> None:
    import peft

    # transformers would pass over DoRA's magnitudes, which peft saves without their last name.
    tensors = Shards(folder, ADAPTER_WEIGHTS)
    state = {key + ".weight" * key.endswith(".lora_magnitude_vector"): tensors.read(key) for key in tensors}
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        if getattr(config, "megatron_config", None):
            raise ValueError("its megatron_core names code to import, which is never run")
        report = model.load_adapter(peft_config=config, adapter_state_dict=state)
    except Exception as error:  # peft and the libraries under it have no common base for their errors
        raise ValueError(f"the adapter in {folder} cannot be applied: {one_line(error)}") from error
    # transformers fills those that are missing with random numbers.
    if wrong := sorted([*report.missing_keys, *report.unexpected_keys]):
        raise ValueError(f"the adapter in {folder} does not fit the model: {wrong[0]!r} is missing or has no place")


def merge_adapter(model: Any, folder: Path) -> None:
    """Makes it part of an unquantized model's weights, leaving none of peft's modules."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    add_adapter(model, folder)
    if any(getattr(each, "alora_invocation_tokens", None) for each in model.peft_config.values()):
        raise ValueError(f"the adapter in {folder} acts on some tokens only, so it cannot be merged")
    head = model.get_output_embeddings()
    tied = head is not None and getattr(model.config, "tie_word_embeddings", False)
    if tied and any(isinstance(each, BaseTunerLayer) for each in (model.get_input_embeddings(), head)):
        # An adapter on the head or on the embedding does not act on the other.
        base = getattr(head, "base_layer", head)
        base.weight = torch.nn.Parameter(base.weight.detach().clone())

    def unwrap(parent: Any) -> None:
        child: Any
        for name, child in list(parent.named_children()):
            while isinstance(child, AuxiliaryTrainingWrapper | BaseTunerLayer):
                if unload := getattr(child, "unload_and_optionally_merge_module", None):
                    child = unload(merge=True, safe_merge=False, adapter_names=None)
                else:
                    child.merge()
                    child = child.get_base_layer()
            setattr(parent, name, child)
            unwrap(child)

    try:
        unwrap(model)
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the adapter in {folder} cannot be merged: {one_line(error)}") from error
    model._hf_peft_config_loaded = False
    del model.peft_config
    if tied and not torch.equal(model.get_output_embeddings().weight, model.get_input_embeddings().weight):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
