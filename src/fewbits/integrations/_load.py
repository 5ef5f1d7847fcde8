"""`load`. transformers is imported when it is called."""

import importlib
import os
from typing import Any

import torch

from fewbits._checks import check_flag, check_float_dtype


def load(
    folder_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    activations: bool = True,
    attn_implementation: str | None = None,
    revision: str | None = None,
) -> Any:
    """A transformers model on `fewbits.nn` layers, from a quantized checkpoint. Its weights are never expanded.

    It reads Hugging Face's fp8, compressed-tensors, ModelOpt and gpt-oss's MXFP4, from safetensors alone, and runs no
    code from the checkpoint. What is damaged, missing or cannot be honoured raises a ValueError that names it.

    Args:
        folder_or_hub_id: A folder, or a model's name on the Hugging Face hub. An adapter in it is applied.
        device: By default the current GPU if there is one, and otherwise the CPU.
        dtype: That of the activations and of all that is not quantized. By default the checkpoint's.
        activations: Whether to quantize activations as the checkpoint asks. False loads the weights alone.
        attn_implementation: As in transformers, or "fewbits".
        revision: A branch, tag or commit on the hub.
    """
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    check_flag("activations", activations)
    place = _checked_device(device)
    try:
        importlib.import_module("fewbits.integrations.transformers")  # which registers the attention
    except ModuleNotFoundError as error:
        raise ImportError("load needs transformers: pip install 'fewbits[models]'") from error
    from fewbits._checkpoints.folder.sources import locate
    from fewbits._checkpoints.loading import load_source

    return load_source(locate(folder_or_hub_id, revision), place, dtype, activations, attn_implementation)


def _checked_device(device: Any) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; it must be the CPU or one GPU, such as 'cuda:0'")
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device!r}, but PyTorch finds {torch.cuda.device_count()} GPUs")
    return torch.empty(0, device=place).device  # which has an index, as the device of a tensor on a GPU does
