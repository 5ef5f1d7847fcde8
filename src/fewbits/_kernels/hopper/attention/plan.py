"""From a problem to a launch of the Hopper attention kernel."""

from fewbits._kernels.common import evaluator
from fewbits._kernels.common.attention.arguments import FP8, common_arguments, dot_storages, tiles_of, width_of
from fewbits._kernels.gluon import TensorDescriptor, gl
from fewbits._kernels.hopper.attention.kernel import STAGES, prefill_attention_kernel
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.attention import SLOTS, Attention, Heads
from fewbits._kernels.runtime.launch import Launch, Pointer, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

ROWS = 128
SMALL_ITEMS = 1000  # bytes of barriers, and for moving the rows' factors between threads
CACHED_BYTES = 24 << 20  # of keys and values: half of the L2 cache


def unsupported_reason(problem: Attention, target: Target) -> str | None:
    """Why the Hopper kernel is not to take a problem, if it is not."""
    dots = dot_storages(problem, target)
    if target.batch_invariant:
        return "the Hopper kernel's tiles move with the number of keys"
    if problem.q.shape[2] * problem.gqa_group <= ROWS // 2:
        return "few queries need flash-decoding, which splits their keys"
    if "f32" in dots:
        return "wgmma has no float32"
    if dots[0] in FP8 and width_of(problem.k) > 128:
        return "FP8 sums of more than 128 must be joined in float32"
    if problem.mask and any(problem.mask.strides[1:3]):
        return "the mask differs between queries or heads"
    if not all(each.data.is_aligned(3) and not _is_expanded(each) for each in (problem.k, problem.v)):
        return "TMA needs each token of k and v dense, and on a 16-byte boundary of its own"
    return None if _step(problem, target) else "the dequantized tiles do not fit shared memory"


def _is_expanded(heads: Heads) -> bool:
    return any(size > 1 and not stride for size, stride in zip(heads.shape, heads.data.strides, strict=True))


def _step(problem: Attention, target: Target) -> int:
    """The most keys for which registers and shared memory suffice, or 0."""
    sizes = [1 if each in FP8 else 2 for each in dot_storages(problem, target)]
    key = sum(
        width_of(heads) * (size + (size != heads.data.layout.dtype.itemsize))
        for heads, size in zip((problem.k, problem.v), sizes[1:], strict=True)
    )
    key += 4 * sum([problem.k.has_token_scales, problem.v.has_token_scales, problem.mask is not None])
    room = target.shared_memory - SMALL_ITEMS - ROWS * width_of(problem.q) * sizes[0]
    fitting = [step for step in (128, 64) if STAGES.value * step * key <= room and step * width_of(problem.v) <= 16384]
    return max(fitting, default=0)


def _descriptor(slot: int, heads: Heads, dot: str, step: int) -> TensorDescriptor:
    data, width = heads.data, width_of(heads)
    size = data.layout.dtype.itemsize
    base = Pointer(slot, data.layout) if dot == data.storage else stored_pointer(slot, data)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=min(width * size, 128), element_bitwidth=8 * size, rank=4)
    strides = [stride or 16 for stride in data.strides]  # an axis of 1 may have any, so it gets one that TMA accepts
    return TensorDescriptor(base, list(heads.shape), strides, [1, 1, step, width], layout)


def plan_attention(problem: Attention, target: Target) -> Plan:
    step, (scores, keys, values) = _step(problem, target), dot_storages(problem, target)
    if problem.v.has_token_scales:  # they are folded into the values, which then need the range
        values = "bf16"
    head_bytes = sum(each.shape[2] * each.shape[3] * each.data.layout.dtype.itemsize for each in (problem.k, problem.v))
    given = common_arguments(problem, target, (scores, keys, values), ROWS, step) | {
        "k": _descriptor(SLOTS.k, problem.k, keys, step),
        "v": _descriptor(SLOTS.v, problem.v, values, step),
        "section": min(max(CACHED_BYTES // head_bytes, 1), problem.k.shape[0] * problem.k.shape[1]),
    }
    # Every warp starts with `maxnreg` registers. The producer then gives its own to the consumers.
    options = evaluator.options(target) | {"num_warps": 4, "maxnreg": 168}
    launch = Launch(prefill_attention_kernel, tiles_of(problem, ROWS), given, pdl_mode(target), **options)
    reason = f"many queries, with scores in {scores} and values in {values}"
    return Plan("hopper", "attention", {"rows": ROWS, "keys": step}, reason, launch, 0, (launch,))
