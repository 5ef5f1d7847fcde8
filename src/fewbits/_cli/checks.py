"""The checks of `fewbits info --check`. Each costs a GPU a compilation, so one serves several purposes where it can.

Sizes end inside a tile and inside a scale block, and stay within what the fastest kernels take.
"""

import getpass
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import fewbits as fb
from fewbits import _reference
from fewbits._cli import environment
from fewbits._compat import pytree
from fewbits._formats import as_bits
from fewbits._kernels.problems import Plan
from fewbits._ops.core.explain import plan_of
from fewbits._options import options

M, N, K, E = 200, 336, 448, 4
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

# Each is relative to the sum of the sizes of a result's terms.
ELEMENTWISE = 32 * 2.0**-24  # 16 roundings to float32, in the kernel and again in the reference
F32_SUM = K * 2.0**-23  # K additions in float32, each of which a matrix instruction may truncate
NARROW_SUM = 2.0**-10  # FP8 instructions keep 13 bits of each term, over a run of at most 128 with mixed signs
# A weight and a value are rounded to bf16. Scores are off by a `NARROW_SUM` of at most 4, in a weight and in their sum.
ATTENTION = 2 * 2.0**-8 + 2 * 4 * NARROW_SUM


class Check(NamedTuple):
    """A call that is to give on the device what the reference backend gives on the CPU."""

    operands: Callable[[], tuple[Any, ...]]  # on the CPU, from PyTorch's generator
    call: Callable[..., partial[Any]]  # takes the operands
    tolerance: float = 0  # 0 asks for the same bits
    size: Callable[..., partial[Any]] | None = None  # the sizes of the terms. By default, `call` of magnitudes


def values(kind: torch.dtype | fb.Format | str, *shape: int) -> Any:
    """Their size changes from row to row and along it, so that a misplaced scale shows."""
    along = torch.rand(shape[-1] // 16 + 1).repeat_interleave(16)[: shape[-1]]
    return _as(kind, torch.randn(shape) * 2 ** (2 * (torch.rand(*shape[:-1], 1) + along - 1)))


def whole_numbers(kind: torch.dtype | fb.Format | str, *shape: int) -> Any:
    """Every block has a scale of exactly 2^-6, and every instruction sums their products without error."""
    numbers = torch.randint(-3, 4, shape).float()
    numbers[..., ::128] = 7
    return _as(kind, numbers)


def _as(kind: torch.dtype | fb.Format | str, tensor: torch.Tensor) -> Any:
    return tensor.to(kind) if isinstance(kind, torch.dtype) else _reference.quantize(tensor, kind)


def integers(*numbers: int) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int32)


def product(x: torch.dtype | str, w: str, tolerance: float, rows: int = M) -> Check:
    return Check(lambda: (values(x, rows, K), values(w, N, K)), partial(partial, fb.gemm, to=F32), tolerance)


def paged_attention(cache: str) -> Check:
    """A decode and a prefill, in one batch."""

    def call(q: torch.Tensor, k: Any, v: Any) -> partial[Any]:
        counts = ([[3, 0, 5], [1, 4, 2]], [0, 1, 41], [37, 45])
        table, starts, lengths = (torch.tensor(each, dtype=torch.int32, device=q.device) for each in counts)
        return partial(fb.paged_attention, q, k, v, table, starts, lengths, scale=2.0**-6, to=F32)

    return Check(
        lambda: (values(BF16, 41, 4, 80), values(cache, 6, 2, 16, 80), values(cache, 6, 2, 16, 80)),
        call,
        ATTENTION,
        lambda q, k, v: call(q.float(), _reference.exact(k).float(), magnitudes(v)),
    )


def attention(q: torch.dtype | str, cache: torch.dtype | str, queries: int) -> Check:
    call = partial(partial, fb.attention, causal=True, scale=2.0**-6, to=F32)
    return Check(
        lambda: (values(q, 2, 4, queries, 80), values(cache, 2, 2, K, 80), values(cache, 2, 2, K, 80)),
        call,
        ATTENTION,
        lambda q, k, v: call(_reference.exact(q).float(), _reference.exact(k).float(), magnitudes(v)),
    )


def _expert_operands() -> tuple[Any, ...]:
    """The first product is exact, so every backend must quantize the same hidden values."""
    gate_up, down = whole_numbers("fp8_128x128", E, 512, K), values("fp8_128x128", E, K, 256)
    return whole_numbers(BF16, 37, K), gate_up, down, torch.randint(-1, E, (37, 2)), torch.rand(37, 2)


def _experts(*operands: Any, activation: Any = "relu") -> partial[Any]:
    return partial(
        fb.moe, *operands, input_format="fp8_1x128", hidden_format="fp8_1x128", activation=activation, to=F32
    )


def _expert_sizes(x: Any, gate_up: Any, down: Any, *routing: Any) -> partial[Any]:
    sizes = fb.fuse(lambda gate, up: F.relu(gate) * up.abs())
    return _experts(x, gate_up, magnitudes(down), *routing, activation=sizes)


def _layer_norm_sizes(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> partial[Any]:
    terms = x.abs() + x.abs().mean(-1, keepdim=True)
    return partial(torch.addcmul, bias.abs(), terms / x.std(-1, keepdim=True), weight.abs())


def magnitudes(operand: Any) -> torch.Tensor:
    if isinstance(operand, torch.Tensor) and not operand.is_floating_point():
        return operand
    return _reference.exact(operand).abs().float()


CHECKS = {
    "quantize to fp8_1x128": Check(lambda: (values(BF16, M, K),), lambda x: partial(fb.quantize, x, "fp8_1x128")),
    "quantize to nvfp4": Check(lambda: (values(F32, M, K),), lambda x: partial(fb.quantize, x, "nvfp4")),
    "dequantize uint4 with zero points": Check(
        lambda: (values(fb.Format("uint4", (1, 32), zero_point=True), M, K - 1),),
        lambda q: partial(fb.dequantize, q, BF16),
    ),
    "glu": Check(
        lambda: (values(BF16, M, K), values(BF16, M, K)),
        partial(partial, fb.glu, limit=7.0, to=F32),
        ELEMENTWISE,
        lambda gate, up: partial(torch.mul, magnitudes(gate), magnitudes(up)),
    ),
    "rms_norm": Check(lambda: (values(F16, M, K), values(F16, K)), partial(partial, fb.rms_norm), ELEMENTWISE),
    "layer_norm": Check(
        lambda: (values(F32, M, K), values(F32, K), values(F32, K)),
        partial(partial, fb.layer_norm),
        ELEMENTWISE,
        _layer_norm_sizes,
    ),
    "rope": Check(lambda: (values(BF16, E, M, 80), values(F32, M, 40), values(F32, M, 40)), partial(partial, fb.rope)),
    "gemm, fp8 blocks": product("fp8_1x128", "fp8_128x128", NARROW_SUM),
    "gemm, mxfp8": product("mxfp8", "mxfp8", NARROW_SUM),
    "gemm, mxfp4": product("mxfp4", "mxfp4", NARROW_SUM),
    "gemm, fp8 by int4": product("fp8_row", "int4_1x128", NARROW_SUM),
    "gemm, nvfp4": product("nvfp4", "nvfp4", NARROW_SUM),
    "gemm, int8": product("int8_row", "int8_row", F32_SUM),
    "gemm, 5 rows of bf16 by int4": product(BF16, "int4_1x128", F32_SUM, rows=5),
    "gemm, a fused operand by fp8": Check(
        lambda: (values(F16, M, K), values(F16, K), values("fp8_128x128", N, K)),
        lambda a, b, w: partial(fb.gemm, fb.fuse(lambda a, b: a + b, a, b), w, to=F32),
        F32_SUM,
    ),
    "gemm, fp8 rows with an epilogue": Check(
        lambda: (values("fp8_row", M, K), values("fp8_row", N, K), values(F32, N), values(BF16, M, N)),
        lambda x, w, bias, residual: partial(
            fb.gemm, x, w, bias=bias, epilogue=fb.fuse(lambda sums, r: F.relu(sums) + r, residual), to=BF16
        ),
        NARROW_SUM,
    ),
    "grouped_gemm with offs, bf16": Check(
        lambda: (values(BF16, M, K), values(BF16, E, N, K), integers(3, 3, 140, M - 9)),
        partial(partial, fb.grouped_gemm),
        F32_SUM,
    ),
    "grouped_gemm with counts, fp8": Check(
        lambda: (values("fp8_1x128", E, 24, K), values("fp8_128x128", E, N, K), integers(24, 0, 1, 17)),
        lambda x, w, counts: partial(fb.grouped_gemm, x, w, counts=counts, to=F32),
        NARROW_SUM,
    ),
    "moe, fp8": Check(_expert_operands, _experts, NARROW_SUM, _expert_sizes),
    "reduce, f16 maxima of rows": Check(lambda: (values(F16, M, K),), lambda x: partial(fb.reduce, x, "max")),
    "reduce, sums of long columns": Check(
        lambda: (values(BF16, M * K, 8),), lambda x: partial(fb.reduce, x, "sum", 0, to=F32), F32_SUM
    ),
    "softmax": Check(
        lambda: (values(F16, M, K),),
        partial(partial, fb.softmax, to=F32),
        F32_SUM,
        partial(partial, fb.softmax, to=F32),
    ),
    "attention, bf16": attention(BF16, BF16, M),
    "attention, fp8": attention("fp8_row", "fp8_row", M),
    "attention, one query by fp8": attention(BF16, "fp8_row", 1),
    "attention over pages of fp8": paged_attention("fp8_row"),
}


# Running them on a device, for a report that says nothing about its owner.

_MATRIX_INSTRUCTION = re.compile(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_wmma_|v_mfma_)[\w.:]*")
_PATH = re.compile(r"""(?<![\w)\]])(?:[A-Za-z]:|~|\.{1,2})?[/\\][^\s'",:]+""")
_LONGEST_MESSAGE = 400


def run_checks(device: torch.device) -> dict[str, Any]:
    # This comes first, since a fault in a kernel can leave the GPU unable to answer.
    report = environment.describe(device) | {"limits": environment.describe_limits(device)}
    entries = []
    for number, (name, check) in enumerate(CHECKS.items(), 1):
        print(f"[{number}/{len(CHECKS)}] {name}", file=sys.stderr, flush=True)
        entry: dict[str, Any] = {"name": name, "passed": False, "kernel": None, "instructions": []}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            try:
                _run(check, device, entry)
            except Exception as error:
                entry |= {"passed": False, "outcome": _anonymous(f"{type(error).__name__}: {error}")}
        entries.append(entry | {"warnings": sorted({_anonymous(str(each.message)) for each in caught})})
    return report | {"checks": entries, "failed": sum(not entry["passed"] for entry in entries)}


@torch.no_grad()
def _run(check: Check, device: torch.device, entry: dict[str, Any]) -> None:
    """Fills in the entry as it goes, so that one that raises still names its kernel."""
    with torch.random.fork_rng(devices=()), options(backend="reference"):
        torch.default_generator.manual_seed(0)
        operands = check.operands()
        blank = pytree.tree_map(_poisoned, check.call(*operands)())
        expected = check.call(*operands)(out=pytree.tree_map(torch.clone, blank))
        bound = _bound(check, operands) if check.tolerance else None
    operands, out = pytree.tree_map(lambda tensor: tensor.to(device), (operands, blank))
    call = partial(check.call(*operands), out=out)
    plan = plan_of(call.func, *call.args, **call.keywords)
    entry["kernel"] = f"{plan.backend} {plan.kernel}({', '.join(f'{k}={v}' for k, v in plan.tiles.items())})"
    result = pytree.tree_map(torch.Tensor.cpu, call())
    verdict = _compare_bits(result, expected) if bound is None else _compare_values(result, expected, bound)
    entry["passed"], entry["outcome"] = verdict
    if device.type == "cuda":
        with torch.cuda.device(device):
            entry["instructions"] = matrix_instructions(plan)


def _bound(check: Check, operands: tuple[Any, ...]) -> torch.Tensor:
    sizes = check.size(*operands) if check.size else check.call(*map(magnitudes, operands))
    return check.tolerance * sizes().double()


def matrix_instructions(plan: Plan) -> list[str]:
    """Those in the code of the plan's kernels, which Triton has kept from their launch."""
    listings = [launch.compile().asm for launch in plan.launches]
    code = "\n".join(listing["ptx" if "ptx" in listing else "amdgcn"] for listing in listings)
    return sorted(set(_MATRIX_INSTRUCTION.findall(code)))


def _poisoned(tensor: torch.Tensor) -> torch.Tensor:
    """All bits set, which is NaN in every floating type."""
    return (~torch.zeros_like(as_bits(tensor))).view(tensor.dtype)


def _compare_bits(result: Any, expected: Any) -> tuple[bool, str]:
    parts = list(zip(pytree.tree_leaves(result), pytree.tree_leaves(expected), strict=True))
    wrong = sum(int((as_bits(ours) != as_bits(theirs)).sum()) for ours, theirs in parts)
    return not wrong, f"{wrong} of {sum(part.numel() for part, _ in parts)} elements differ" if wrong else "same bits"


def _compare_values(result: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor) -> tuple[bool, str]:
    """What the reference leaves unwritten must stay so."""
    if misplaced := int((result.isnan() != expected.isnan()).sum()):
        return False, f"{misplaced} of {result.numel()} elements are NaN where they should not be, or the reverse"
    info, written = torch.finfo(result.dtype), ~expected.isnan()
    error = (result.double() - expected.double()).abs()[written]
    # Both have been rounded to the dtype, which can part them by one unit more.
    share = error / (bound + (expected.double().abs() + bound + info.smallest_normal) * info.eps)[written]
    worst, wrong = share.argmax(), int((share > 1).sum())
    outcome = f"worst error {error[worst]:.2g}, {share[worst]:.2g} of its bound"
    return not wrong, outcome + (f"; {wrong} of {len(share)} elements are out of bounds" if wrong else "")


def _anonymous(message: str) -> str:
    """One short line, without paths or the user's name. A compiler's message has its cause at the end."""
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have neither
        message = re.sub(rf"(?<!\w){re.escape(str(Path.home()))}\b", "~", message)  # it may hold spaces
    message = " ".join(_PATH.sub("<path>", message).split())
    with suppress(KeyError, OSError):
        message = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "<user>", message)
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"
