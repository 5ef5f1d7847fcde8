"""Layers under accelerate's hooks, which keep a module's parameters elsewhere and fetch them by name for each call."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch


class ByParameter(Mapping[str, torch.Tensor]):
    """accelerate offloads the `state_dict`, which has a quantized weight in parts, and then asks for the parameter."""

    def __init__(self, state: Mapping[str, torch.Tensor], layer: Any) -> None:
        self.state, self._layer = state, layer

    def __getitem__(self, name: str) -> torch.Tensor:
        try:
            return self.state[name]
        except KeyError:
            return self._layer._from_state(name, self.state)

    def __iter__(self) -> Iterator[str]:
        return iter(self.state)

    def __len__(self) -> int:
        return len(self.state)


def offloaders(hook: Any) -> list[Any]:
    """Those among a module's hook, and any inside that, which offload."""
    inner = [each for outer in getattr(hook, "hooks", ()) for each in offloaders(outer)]
    return [hook] if getattr(hook, "offload", False) else inner


def has_own_forward(module: torch.nn.Module) -> bool:
    """Whether a call runs the `forward` of its class, with nothing but accelerate's hook round it."""
    forward = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    return forward is None or getattr(forward, "__func__", None) is type(module).forward


def change_class(module: Any, kind: type) -> None:
    """accelerate has wrapped the `forward` of the old class, or has left it behind."""
    module.__class__ = kind
    if "_hf_hook" in vars(module):
        module._old_forward = MethodType(kind.forward, module)  # type: ignore[attr-defined]
    else:
        vars(module).pop("forward", None)


def fetched(module: Any, name: str) -> torch.Tensor:
    """A parameter, wherever it is kept."""
    hooks = offloaders(vars(module).get("_hf_hook"))
    return hooks[0].weights_map[name] if hooks else module.get_parameter(name)


@contextmanager
def onloaded(modules: Iterable[Any]) -> Iterator[None]:
    """Gives offloaded modules their parameters, on the CPU, and then offloads those that they have by then."""
    hooked = [(module, hook) for module in modules for hook in offloaders(vars(module).get("_hf_hook"))[:1]]
    if not hooked:
        yield
        return
    from accelerate.utils import OffloadedWeightsLoader, offload_state_dict, set_module_tensor_to_device

    for module, hook in hooked:
        for name, _ in module.named_parameters(recurse=False):
            set_module_tensor_to_device(module, name, "cpu", hook.weights_map[name])
    try:
        yield
    finally:
        for module, hook in hooked:
            folder, hook.weights_map = _disk_folder(hook.weights_map), None  # which stands for the CPU
            if folder is not None:  # accelerate would take files in its own folder for the original model's next time
                offload_state_dict(own := tempfile.mkdtemp(dir=folder), module.state_dict())
                hook.weights_map = OffloadedWeightsLoader(save_folder=own)
            hook.init_hook(module)
            module._hf_hook = module._hf_hook


def _disk_folder(weights: Any) -> str | None:
    weights = weights.state if isinstance(weights, ByParameter) else weights
    loader, prefix = getattr(weights, "dataset", weights), getattr(weights, "prefix", "")
    on_cpu = any(name.startswith(prefix) for name in getattr(loader, "state_dict", ()))
    return None if on_cpu else getattr(loader, "save_folder", None)
