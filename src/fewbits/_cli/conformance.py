"""Running the checks on a device, for a report that says nothing about its owner."""

import getpass
import re
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewbits._cli import environment
from fewbits._cli.checks import CHECKS, Check, magnitudes
from fewbits._compat import pytree
from fewbits._formats import as_bits
from fewbits._kernels.problems import Plan
from fewbits._ops.core.explain import plan_of
from fewbits._options import options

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
