"""Appending to a KV cache, with the work on the new heads before it and, for one token, the attention after it.

A cache is contiguous and [batch, heads, capacity, size]. `position` holds how many tokens it has had, and its owner
sees to it that the new ones fit.
"""

from typing import Any, NamedTuple

import torch

from fewbits._formats import ELEMENTS, Format, axis_blocks, has_global_scale
from fewbits._ir import accumulator
from fewbits._kernels.problems import Gemm, Operand, Plan
from fewbits._kernels.problems.fused import CacheWrite, DecodeAttention, NewTokens, Rope
from fewbits._ops.attention import attention
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.backends import has_planner
from fewbits._ops.core.binding import Binding, program_of
from fewbits._ops.core.operands import Inputs, Stored
from fewbits._ops.core.operation import Allocated, DirectOperation
from fewbits._ops.core.outputs import Output
from fewbits._ops.fused.gemv import NormSpec, is_packed
from fewbits._ops.fused.norms import Norm, normalize
from fewbits._ops.fused.rotary import Rotation, rotate
from fewbits._ops.gemm.lowering import BLOCKS_IN_KERNEL
from fewbits._qtensor import QTensor, assemble

Tensor = torch.Tensor
LARGEST_GROUP = 16  # of query heads, that the kernel for one token takes
LARGEST_HEAD = 256
_PRODUCT = accumulator(0)


class Heads(NamedTuple):
    """Those of new tokens, as [batch, tokens, heads, size]. Its tensors are nodes while it is in a graph."""

    q: Any
    k: Any
    v: Any
    norms: tuple[Norm, ...]  # of the queries and the keys, or none
    rotation: Rotation | None  # whose tables broadcast against [batch, 1, tokens, columns]


def append(cache: Tensor, new: Tensor, position: Tensor) -> Tensor:
    return cache.index_copy_(2, position + torch.arange(new.shape[2], device=cache.device), new)


def write_cache(heads: Heads, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    """Appends the keys and the values, and gives the queries as [batch, heads, tokens, size]."""
    if has_planner(CacheWrite, keys.device):
        arguments = Arguments()
        call = CacheWriteCall(
            _take(arguments, heads, keys, values, position), arguments.plain_output("out", keys.dtype)
        )
        return _cache_write(call, arguments)[0].view(heads.q.shape).transpose(1, 2)
    q, k = [normalize(x, norm, x.dtype) for x, norm in zip(heads[:2], heads.norms, strict=False)] or heads[:2]
    q, k = [rotate(x, heads.rotation) if heads.rotation else x for x in (q.transpose(1, 2), k.transpose(1, 2))]
    append(keys, k, position)
    append(values, heads.v.transpose(1, 2), position)
    return q


def decode_attention(
    heads: Heads,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    tickets: Tensor,
    *,
    mask: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    to: Any,
    steady: bool = False,
) -> Any:
    """`write_cache` and causal `attention` for one token, as [batch, 1, heads x size].

    `steady` speaks of the cache, the position, the mask and the norms' weights.
    """
    batch, _, count, size = heads.q.shape
    inner = to if isinstance(to, torch.dtype) or _has_blocks_in_heads(to, size) else torch.float32
    if not has_planner(DecodeAttention, keys.device) or count > LARGEST_GROUP * keys.shape[1]:
        named: Any = {"mask": mask, "window": window, "scale": scale, "softcap": softcap, "sinks": sinks}
        dtype = to if isinstance(to, torch.dtype) else torch.float32
        q, lengths = write_cache(heads, keys, values, position), (position + 1).expand(batch)
        result = attention(q, keys, values, causal=True, lengths=lengths, to=dtype, **named).reshape(batch, 1, -1)
    else:
        arguments, shape = Arguments((scale, softcap or 1.0)), (batch, count, size)
        if isinstance(inner, Format):
            result = QTensor.empty((batch, 1, count * size), inner, device=keys.device)
            out: Any = assemble(result.data.view(shape), result.scale[:, 0].unflatten(1, (count, -1)), inner)
        else:
            out = (result := keys.new_empty((batch, 1, count * size), dtype=inner)).view(shape)
        call = DecodeCall(
            _take(arguments, heads, keys, values, position),
            None if mask is None else arguments.tensor("mask", mask.contiguous()),
            None if sinks is None else arguments.tensor("sinks", sinks.contiguous()),
            arguments.tensor("tickets", tickets),
            window or 0,
            softcap is not None,
            steady and (mask is None or mask.is_contiguous()) and all(is_packed(each.weight) for each in heads.norms),
            arguments.output("out", inner, shape, out),
        )
        _decode(call, arguments)
    return result if isinstance(result, QTensor) or isinstance(to, torch.dtype) else quantize(result, to)


def _has_blocks_in_heads(to: Any, size: int) -> bool:
    if not isinstance(to, Format) or to.zero_point or has_global_scale(to) or ELEMENTS[to.element].packed:
        return False
    *others, block = axis_blocks(to, 3)
    return others == [1, 1] and block in BLOCKS_IN_KERNEL and size % block == 0


class RopeSpec(NamedTuple):
    cos: Stored
    sin: Stored
    width: int
    interleaved: bool


class NewTokensSpec(NamedTuple):
    tensors: tuple[Stored, ...]  # as `NewTokens` has them, from q to the position
    norms: tuple[NormSpec, ...]
    rope: RopeSpec | None

    def bound(self, binding: Binding) -> NewTokens:
        rope = self.rope and Rope(self.rope.cos.slot, self.rope.sin.slot, *self.rope[2:])
        slots: Any = [each.slot for each in self.tensors]
        return NewTokens(tuple(binding.layouts), *slots, tuple([each.bound() for each in self.norms]), rope)  # type: ignore[call-arg]


class CacheWriteCall(NamedTuple):
    new: NewTokensSpec
    result: Output


class DecodeCall(NamedTuple):
    new: NewTokensSpec
    mask: Stored | None
    sinks: Stored | None
    tickets: Stored
    window: int
    capped: bool
    steady: bool
    result: Output


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _take(arguments: Arguments, heads: Heads, *cache: Tensor) -> NewTokensSpec:
    (batch, tokens, _, _), rope = heads.q.shape, None
    tensors = [*(_with_dense_rows(each.reshape(batch * tokens, -1)) for each in heads[:3]), *cache]
    if heads.rotation is not None:
        cos, sin = [_with_dense_rows(each).expand(batch, 1, tokens, -1)[:, 0] for each in heads.rotation[:2]]
        cos, sin = (cos, sin) if cos.stride() == sin.stride() else (cos.contiguous(), sin.contiguous())
        rope = RopeSpec(arguments.tensor("cos", cos), arguments.tensor("sin", sin), *heads.rotation[2:])
    stored = tuple([arguments.tensor(name, each) for name, each in zip(NewTokens._fields[1:], tensors, strict=False)])
    return NewTokensSpec(stored, tuple([NormSpec.of(arguments, each) for each in heads.norms]), rope)


def _allocate_queries(call: CacheWriteCall, inputs: Inputs) -> Allocated:
    return {call.result: call.result.allocate(call.new.tensors[0].shape(inputs), inputs)}


def _plan_cache_write(call: CacheWriteCall, binding: Binding) -> Plan:
    return binding.plan(CacheWrite(call.new.bound(binding), binding.slot_of(call.result)))


def _by_head(call: DecodeCall, inputs: Inputs) -> tuple[int, int, int]:
    (batch, columns), size = call.new.tensors[0].shape(inputs), call.new.tensors[3].shape(inputs)[3]
    return batch, columns // size, size


def _plan_decode(call: DecodeCall, binding: Binding) -> Plan:
    shape, new = _by_head(call, binding.layouts), call.new.bound(binding)
    epilogue, block = program_of(*binding.over(shape).write(call.result, _PRODUCT)), call.result.block_in_row(shape)
    result = Gemm(shape, 1, Operand((), None), (), None, tuple(binding.accesses), binding.numbers, epilogue, block or 0)
    mask, sinks = [each and each.slot for each in (call.mask, call.sinks)]
    return binding.plan(
        DecodeAttention(new, mask, sinks, call.tickets.slot, call.window, call.capped, result, call.steady)
    )


_cache_write = DirectOperation(_allocate_queries, _plan_cache_write)
_decode = DirectOperation(
    lambda call, inputs: {call.result: call.result.allocate(_by_head(call, inputs), inputs)}, _plan_decode
)
