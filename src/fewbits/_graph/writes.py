"""Noticing that a graph's inputs are changed in place while it runs."""

from typing import Any

import torch

from fewbits._compat import TorchDispatchMode, pytree, schema_of
from fewbits._qtensor import Wrapper


class Writes(TorchDispatchMode):
    """Notes whether an operator may have changed one of some tensors in place, also through `.data` or a view."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._storages, self.has_seen_any = {each.untyped_storage().data_ptr() for each in tensors}, False

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if schema_of(operator).is_mutable:
            self.has_seen_any |= any(map(self._holds, pytree.tree_leaves((args, kwargs))))
        return operator(*args, **kwargs or {})

    def _holds(self, value: Any) -> bool:
        if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            return value.untyped_storage().data_ptr() in self._storages
        return isinstance(value, Wrapper)
