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
    device_map: Any = None,
    dtype: torch.dtype | None = None,
    activations: bool = True,
    attn_implementation: str | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
) -> Any:
    """A transformers model on `fewbits.nn` layers, from a quantized checkpoint. Its weights are never expanded.

    It reads the conventions that docs/checkpoints.md lists, from safetensors alone, and runs no code from the
    checkpoint. What is damaged, missing or cannot be honoured raises a ValueError that names it.

    Args:
        folder_or_hub_id: A folder, or a model's name on the Hugging Face hub. An adapter in it is applied.
        device: By default the current GPU if there is one, and otherwise the CPU.
        device_map: In place of `device`, as in transformers: "auto", or a dict from modules to GPUs and "cpu".
        dtype: That of the activations and of all that is not quantized. By default the checkpoint's.
        activations: Whether to quantize activations as the checkpoint asks. False loads the weights alone.
        attn_implementation: As in transformers, or "fewbits".
        revision: A branch, tag or commit on the hub.
        cache_dir: Where the hub's files are kept.
        token: For a private or gated model. By default that of `hf auth login`.
    """
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    check_flag("activations", activations)
    if device is not None and device_map is not None:
        raise ValueError("device and device_map are both given; there must be only one")
    if not isinstance(token, str | bool | None):
        raise TypeError(f"token is a {type(token).__name__}; it must be a string")
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise TypeError(f"cache_dir is a {type(cache_dir).__name__}; it must be a folder")
    try:
        importlib.import_module("fewbits.integrations.transformers")  # which registers the attention
    except ModuleNotFoundError as error:
        raise ImportError("load needs transformers: pip install 'fewbits[models]'") from error
    from fewbits._checkpoints.folder.hub import Hub
    from fewbits._checkpoints.folder.sources import locate
    from fewbits._checkpoints.loading import load_source
    from fewbits._checkpoints.placing import Request, as_place

    if device_map is None:
        device_map = as_place("device", ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    hub = Hub(cache_dir and os.path.abspath(os.path.expanduser(cache_dir)), token)
    options = {} if attn_implementation is None else {"attn_implementation": attn_implementation}
    source = locate(folder_or_hub_id, revision, weights=False, hub=hub)
    return load_source(source, Request(device_map), dtype, activations, **options)
