"""Which device each part of a loaded model goes to."""

import copy
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.contents import Contents

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


class Places(NamedTuple):
    """A `device_map` as accelerate takes it: GPUs by their numbers, "cpu" and "disk"."""

    device_map: dict[str, Any]
    offload_folder: Any = None

    def of(self, module: str) -> torch.device:
        """Where its weights are read to."""
        holders = [each for each in self.device_map if _holds(each, module)]
        place = self.device_map[max(holders, key=len)] if holders else "cpu"
        return torch.device("cuda", place) if isinstance(place, int) else torch.device("cpu")

    def apply(self, model: Any) -> None:
        if len(places := set(self.device_map.values())) == 1 and "disk" not in places:
            model.to(self.of(next(iter(self.device_map))))
            return
        from accelerate import dispatch_model

        skipped = list(model._skip_keys_device_placement or ())
        dispatch_model(model, self.device_map, offload_dir=self.offload_folder, skip_keys=skipped)


class Request(NamedTuple):
    """transformers' arguments of these names."""

    device_map: Any
    max_memory: Any = None
    offload_folder: Any = None

    def places(self, contents: Contents, dtype: torch.dtype) -> Places:
        wanted = self.device_map
        if isinstance(wanted, str) and wanted in STRATEGIES:
            wanted = self._fitted(contents, dtype)
        elif not isinstance(wanted, dict):
            wanted = {"": wanted}
        found = {name: as_place("device_map", each) for name, each in wanted.items()}
        for name, _ in contents.empty.named_parameters():
            if not any(_holds(each, name) for each in found):
                raise ValueError(f"device_map gives no device to {name}")
        if "disk" in found.values() and self.offload_folder is None:
            cause = "device_map names the disk" if wanted is self.device_map else "the model fits no device's memory"
            raise ValueError(f"{cause}; to offload it there, give from_pretrained an offload_folder")
        return Places(found, self.offload_folder)

    def _fitted(self, contents: Contents, dtype: torch.dtype) -> dict[str, Any]:
        """accelerate's choice, for a model whose parameters are as many bytes as ours will be."""
        from accelerate import infer_auto_device_map
        from accelerate.utils import get_balanced_memory

        twin, sizes = copy.deepcopy(contents.empty), contents.sizes(dtype)
        for name, parameter in twin.named_parameters():
            parameter.requires_grad_(False).data = torch.empty(sizes[name], dtype=torch.uint8, device="meta")
        whole = [
            *(twin._no_split_modules or ()),
            *{type(twin.get_submodule(n)).__name__ for n in contents.found.layers},
        ]
        options = {"max_memory": self.max_memory and dict(self.max_memory), "no_split_module_classes": whole}
        if self.device_map != "sequential":
            options["max_memory"] = get_balanced_memory(twin, low_zero=self.device_map == "balanced_low_0", **options)
        return dict(infer_auto_device_map(twin, **options))


def _holds(outer: str, name: str) -> bool:
    return f"{name}.".startswith(f"{outer}.".lstrip("."))


def as_place(argument: str, device: Any) -> int | str:
    if isinstance(device, str) and device == "disk" and argument == "device_map":
        return device
    try:
        place = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        place = None
    if place is None or place.type not in ("cpu", "cuda"):
        others = f", one of {', '.join(STRATEGIES)}, or a dict" if argument == "device_map" else ""
        raise ValueError(f"{argument} is {device!r}; it must be the CPU or one GPU, such as 'cuda:0'{others}")
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"{argument} is {device!r}, but PyTorch finds {torch.cuda.device_count()} GPUs")
    return "cpu" if place.type == "cpu" else torch.cuda.current_device() if place.index is None else place.index
