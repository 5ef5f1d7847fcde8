"""One rank's share of a `Weight` under FSDP2, which cuts the first axis wherever the count of ranks says.

A part with an entry for each index of that axis is cut, and gathered as it is. Any other, such as the scales of blocks
of 128 rows, is small, and every rank keeps all of it. So no block need lie within a shard. The codes of a
transposed matrix lack that axis, and are not cut.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._compat import NO_TORCH_FUNCTION, make_wrapper_subclass, pytree
from fewbits._formats import Format
from fewbits._qtensor import Wrapper
from fewbits.nn._weight.ops import DTYPES, aten, decoded, written


@dataclass
class _Memory:
    """What a shard shares with its views."""

    like: Wrapper  # the whole weight, on the meta device
    packed: torch.Tensor  # [rows, bytes]: the cut parts side by side, since one rank alone gathers just one tensor
    whole: dict[str, torch.Tensor]  # the other parts
    start: int = 0  # its first row in the weight

    def columns(self) -> dict[str, slice]:
        found, end = {}, 0
        for name, part in self.like._bits().items():
            if name not in self.whole:
                found[name] = slice(end, end := end + part[0].nbytes)
        return found

    def unpacked(self, packed: torch.Tensor) -> dict[str, torch.Tensor]:
        """All parts, with these rows of the cut ones."""
        parts = dict(self.whole)
        for name, columns in self.columns().items():
            like = getattr(self.like, name)
            own = packed[:, columns].clone(memory_format=torch.contiguous_format).flatten()
            parts[name] = own.view(like.dtype).view(len(packed), *like.shape[1:])
        return parts

    def pack(self, parts: dict[str, torch.Tensor], count: int) -> None:
        """Takes all parts, with its own `count` rows of the cut ones."""
        for name, columns in self.columns().items() if count else ():
            own = parts[name].clone(memory_format=torch.contiguous_format).flatten()
            self.packed[:count, columns] = own.view(torch.uint8).view(count, -1)
        for name, part in self.whole.items():
            part.copy_(parts[name])

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "_Memory":
        return replace(self, packed=change(self.packed), whole={k: change(v) for k, v in self.whole.items()})


class Shard(torch.Tensor):
    """It reads as the values of its rows, and only `load` writes to it."""

    __torch_function__ = NO_TORCH_FUNCTION

    _memory: _Memory

    def __new__(cls, memory: _Memory, shape: Sequence[int], dtype: torch.dtype) -> "Shard":
        self = make_wrapper_subclass(cls, shape, dtype=dtype, device=memory.packed.device)
        self._memory = memory
        return self

    @classmethod
    def blank(cls, weight: Wrapper, shape: Sequence[int]) -> "Shard":
        """`copy_` gives it its rows."""
        if tuple(shape[1:]) != weight.shape[1:] or not weight._is_whole:
            raise ValueError("fully_shard can cut a quantized weight only along the first axis")
        cut = weight.shape[:1] if weight._has_rows_of_pieces else None
        whole = {name: part.clone() for name, part in weight._bits().items() if part.shape[:1] != cut}
        width = sum(part[0].nbytes for name, part in weight._bits().items() if name not in whole)
        packed = torch.zeros(shape[0], max(width, 1), dtype=torch.uint8, device=weight.device)
        return cls(_Memory(weight._mapped(lambda part: part.to("meta")), packed, whole), shape, weight.dtype)

    @property
    def like(self) -> Wrapper:
        """The whole weight, on the meta device."""
        return self._memory.like

    @property
    def format(self) -> Format:
        return self.like._pieces[0].format

    def parts(self) -> tuple[dict[str, torch.Tensor], list[str]]:
        """The integers of each, and the names of those that are only its own rows."""
        return self._memory.unpacked(self._memory.packed[: len(self)]), list(self._memory.columns())

    def load(self, weight: Wrapper) -> None:
        """Takes its rows of the whole weight."""
        memory, rows = self._memory, slice(self._memory.start, self._memory.start + len(self))
        for name, part in weight._bits().items():
            if part.ndim and part.shape != (shape := getattr(memory.like, name).shape):
                raise ValueError(f"its {name[1:-1]} has shape {tuple(part.shape)}; once sharded it must have {shape}")
        whole = {name: part.expand(getattr(memory.like, name).shape) for name, part in weight._bits().items()}
        memory.pack({name: part if name in memory.whole else part[rows] for name, part in whole.items()}, len(self))

    def fsdp_pre_all_gather(self, mesh: Any, size: Any, strides: Any, module: Any, policy: Any) -> tuple[Any, None]:
        packed = self._memory.packed
        if size[0] % mesh.size() == 0:
            return (packed,), None
        # Where the shards differ in size, FSDP2 insists on tensors in the shape of the largest.
        unit = math.prod(size[1:])
        runs = F.pad(packed, (0, -packed.shape[1] % unit)).split(unit, 1)
        return tuple(run.contiguous().view(len(packed), *size[1:]) for run in runs), None

    def fsdp_post_all_gather(self, runs: Any, metadata: None, dtype: torch.dtype, *, out: Any = None) -> Any:
        packed = (torch.cat([run.flatten(1) for run in runs], 1) if runs[1:] else runs[0].flatten(1))[: len(self.like)]
        empty = (
            self.like._mapped(lambda part: torch.empty_like(part, device=packed.device), dtype) if out is None else out
        )
        for name, part in self._memory.unpacked(packed).items():
            getattr(empty, name).data.copy_(part)  # unseen by the version that a backward pass has saved
        return (empty, tuple(empty._bits().values())) if out is None else None

    def new_zeros(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """FSDP2 pads a short shard again with this."""
        return Shard(self._memory.mapped(torch.clone), args[0], self.dtype)

    def _values(self) -> torch.Tensor:
        memory, parts = self._memory, self.parts()[0]
        weight = self.like._mapped(lambda part: torch.zeros_like(part, device=self.device), self.dtype)
        rows = slice(memory.start, memory.start + len(self))
        for name, part in weight._bits().items():
            (part if name in memory.whole else part[rows]).copy_(parts[name])
        return decoded(weight)[rows].view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, self = kwargs or {}, args[0]
        if isinstance(self, Shard) and (result := self._as_fsdp_asks(operator, args[1:], kwargs)) is not NotImplemented:
            return result
        if written(operator, args, kwargs, Shard) or operator.is_view:
            raise NotImplementedError(
                f"{operator} cannot view or change a shard of a quantized weight; do that before fully_shard, "
                "or use load_state_dict"
            )
        args, kwargs = pytree.tree_map_only(Shard, Shard._values, (args, kwargs))
        return operator(*args, **kwargs)

    def _as_fsdp_asks(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        memory, dtype, device = self._memory, kwargs.get("dtype") or self.dtype, kwargs.get("device")
        if operator in (aten.detach.default, aten.alias.default):
            return Shard(memory, self.shape, dtype)
        if operator is aten.slice.Tensor and tuple(args[:2]) == (0, 0) and len(args) == 3:
            return Shard(memory, (min(args[2], len(self)), *self.shape[1:]), dtype)
        if operator is aten.view.default and list(args[0]) in ([-1], list(self.shape)):  # it only holds on to the first
            return Shard(memory, (self.numel(),) if args[0] == [-1] else self.shape, dtype)
        if operator is aten.copy_.default and isinstance(source := args[0], Shard) and source.like is self.like:
            memory.start = source._memory.start
            memory.pack(source.parts()[0], len(self))
            return self
        if operator is aten.copy_.default and isinstance(source, Wrapper) and (rows := source._rows()) is not None:
            memory.start = rows.start
            self.load(source)
            return self
        if operator is aten._to_copy.default and dtype in DTYPES:
            later = kwargs.get("non_blocking", False)
            return Shard(memory.mapped(lambda part: part.to(device, non_blocking=later, copy=True)), self.shape, dtype)
        if operator is aten.empty_like.default and device is not None:
            return Shard(memory.mapped(lambda part: torch.empty_like(part, device=device)), self.shape, dtype)
        if operator is aten._pin_memory.default:
            return Shard(memory.mapped(torch.Tensor.pin_memory), self.shape, dtype)
        return memory.packed.is_pinned() if operator is aten.is_pinned.default else NotImplemented

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Shard(shape={tuple(self.shape)}, format={self.format}, dtype={self.dtype}, device={self.device})"
