"""One rank's part of a layer's matrices, filled as a checkpoint's tensors arrive. Nothing here knows vLLM.

A matrix is decoded or quantized whole and then cut, so every rank holds exactly the values that one alone would. Where
a cut or a join falls inside a block, the block's scale is repeated over smaller blocks.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from fewbits._formats import HALF_SCALES, SCALES, WHOLE, Format, axis_blocks, has_global_scale, raw, with_scale
from fewbits._kernels.problems import cdiv
from fewbits._ops.gemm.pairing import K_BLOCK_UNIT
from fewbits._qtensor import Calibrated, QTensor, assemble, is_odd
from fewbits.integrations._vllm.sources import Given, Source, for_a_batch
from fewbits.nn._convert.joined import quantize_weight


class Run(NamedTuple):
    """Neighbouring rows of a checkpoint's matrix, and where they start in the shard."""

    rows: range
    at: int


class Shard:
    """[E, N, K]. A linear layer has one matrix.

    Args:
        name: The layer's, for messages.
        source: What reads its tensors.
        shape: Of this rank's part.
        width: The K of a whole matrix.
        first_column: Of this rank's part.
        edges: Numbers that divide every row at which a matrix is cut or joined.
        device: Where it is kept.
    """

    def __init__(
        self, name: str, source: Source, shape: tuple[int, int, int], width: int, first_column: int,
        edges: Sequence[int], device: torch.device,
    ) -> None:  # fmt: skip
        self._name, self._source, self._shape, self._width, self._device = name, source, shape, width, device
        self._columns, cut = range(first_column, first_column + shape[2]), shape[2] if shape[2] < width else 0
        if cut % K_BLOCK_UNIT:
            raise ValueError(
                f"each rank has {cut} columns of {name}, which must be a multiple of {K_BLOCK_UNIT}; use fewer ranks"
            )
        weight, activation, self._is_static = for_a_batch(source.meant)
        self._format, self._activation = _refined(weight, edges, cut), activation
        if activation is not None and activation.block is not None:
            self._activation = _refined(activation, (), cut)
        self._expected, self._needed = source.expected(), source.needed()
        self._pending: dict[Hashable, dict[str, torch.Tensor]] = defaultdict(dict)
        self._given: dict[int, list[Given]] = defaultdict(list)
        self._filled = torch.zeros(shape[:2], dtype=torch.bool, device="cpu")
        self._held: QTensor | None = QTensor.empty(shape, self._format, device=device)
        self._outer = (
            torch.ones(*shape[:2], 1, dtype=torch.float32, device=device) if has_global_scale(weight) else None
        )

    def take(self, piece: Hashable, name: str, tensor: torch.Tensor) -> tuple[QTensor, Given] | None:
        """A whole matrix, once the last tensor that it needs has come. A loader may reuse the tensor's memory."""
        self._unfinished()
        if self._expected[name].part == "shape":
            return None
        tensors = self._pending[piece]
        tensors[name] = tensor.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)
        if any(part not in self._parts(tensors) for part in self._needed):
            return None
        return self._source.read(self._name, self._pending.pop(piece), self._width)

    def _unfinished(self) -> QTensor:
        if self._held is None:
            raise RuntimeError(f"{self._name} is loaded already, and fewbits cannot reload it; start vLLM again")
        return self._held

    def _parts(self, names: Iterable[str]) -> set[str]:
        """One tensor may serve either scale of an input."""
        parts = {self._expected[name].part for name in names}
        return parts | {"input_scale"} if "input_global_scale" in parts else parts

    def put(self, q: QTensor, given: Given, runs: Iterable[Run], matrix: int = 0) -> None:
        if q.shape[1] != self._width:
            raise ValueError(f"{self._name} has rows of {q.shape[1]} in the checkpoint; it must have {self._width}")
        old, new, held = axis_blocks(q.format, 2), axis_blocks(self._format, 2), self._unfinished()
        per_byte = cdiv(self._width, q.data.shape[1])
        for rows, at in runs:
            places, columns = slice(at, at + len(rows)), self._columns
            codes = raw(q.data)[rows.start : rows.stop, columns.start // per_byte : cdiv(columns.stop, per_byte)]
            raw(held.data)[matrix, places] = codes
            for into, grid in ((held.scale, q.scale), (held.zero_point, q.zero_point)):
                if into is not None and grid is not None:
                    cells = _cells(_cells(raw(grid), 0, rows, old[0], new[0]), 1, columns, old[1], new[1])
                    raw(into)[matrix, at // new[0] : cdiv(places.stop, new[0])] = cells
            if self._outer is not None and q.global_scale is not None:
                self._outer[matrix, places] = q.global_scale.reshape(())
            self._filled[matrix, places] = True
        self._given[matrix].append(given)

    def fill_at_random(self) -> None:
        """For timing, without a checkpoint."""
        matrices, rows, _ = self._shape
        values = torch.randn(rows, self._width, dtype=torch.bfloat16, device=self._device).mul_(1e-3)
        q = quantize_weight(values, self._format, searching=False)
        parts = [part.removeprefix("input_") for part in self._needed if part.startswith("input_")]
        given = {part: torch.ones(1, dtype=torch.int32 if part == "zero_point" else torch.float32) for part in parts}
        for matrix in range(matrices):
            self.put(q, given, [Run(range(rows), 0)], matrix)

    def finish(self) -> QTensor:
        held, self._held = self._unfinished(), None
        if not self._filled.all():
            lacking = {part for each in self._pending.values() for part in self._needed - self._parts(each)}
            raise ValueError(
                f"the checkpoint has no {' or '.join(sorted(lacking)) or 'weight'} for some or all of {self._name}, "
                f"which its config says is {self._source.meant.weight}"
            )
        self._pending.clear()
        outer = self._outer
        if outer is not None and (outer == outer[:, :1]).all():
            outer = outer[:, :1].contiguous()
        return assemble(held.data, held.scale, self._format, held.zero_point, outer, is_odd(self._format, self._shape))

    def input_format(self, *others: "Shard") -> Format | Calibrated | None:
        """Of matrices that share an input and differ in its scale, the one that clips least counts."""
        format = self._activation
        if format is None or not self._is_static:
            return format

        def reach(given: Given) -> float:
            scale = float(given["global_scale" if has_global_scale(format) else "scale"])
            return 1 / scale if format.divide_global else scale

        shards = self, *others
        chosen = [max((each for s in shards for each in s._given[e]), key=reach) for e in range(self._shape[0])]
        stacked = {part: torch.cat([each[part] for each in chosen]).to(self._device) for part in chosen[0]}
        is_one = all((values == values[0]).all() for values in stacked.values())
        return Calibrated(format, **{part: v[0] if is_one else v.view(-1, 1, 1) for part, v in stacked.items()})


def with_narrow_scales(dtype: torch.dtype, *matrices: QTensor) -> Sequence[QTensor]:
    """Those of 4-bit integers in 16 bits, as `load` keeps them, if that changes none. The model's dtype comes first."""
    if all(q.format.element in ("int4", "uint4") and q.format.scale == "f32" for q in matrices):
        for name in sorted(HALF_SCALES, key=lambda each: SCALES[each] != dtype):
            if all(torch.equal(q.scale.to(SCALES[name]).float(), q.scale) for q in matrices):
                return [
                    assemble(q.data, q.scale.to(SCALES[name]), format, q.zero_point, None, is_odd(format, q.shape))
                    for q, format in zip(matrices, [with_scale(q.format, name) for q in matrices], strict=True)
                ]
    return matrices


def _refined(format: Format, edges: Sequence[int], cut: int) -> Format:
    """With the largest blocks that no edge falls inside. A scale for the tensor becomes one for each row."""
    rows, columns = axis_blocks(format, 2)
    rows = 1 if rows == WHOLE else math.gcd(rows, *edges)
    blocks = rows, columns if columns == WHOLE else math.gcd(columns, cut)
    return format if blocks == axis_blocks(format, 2) else replace(format, block=blocks)


def _cells(grid: torch.Tensor, axis: int, span: range, old: int, new: int) -> torch.Tensor:
    """The part of a grid that covers a span of elements, over blocks of `new` in place of `old`."""
    if old == WHOLE:
        return grid
    finer = grid if old == new else grid.repeat_interleave(old // new, axis)
    return finer.narrow(axis, span.start // new, cdiv(len(span), new))
