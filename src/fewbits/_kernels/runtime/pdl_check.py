"""Whether a kernel's PTX is safe to launch while the kernel before it still runs.

Once a thread has waited it stays so. The instructions that some path reaches without a wait are therefore those
reachable from the entry when every unguarded wait is a dead end, and only they are judged. Both sides of a
branch count as possible, so the check can refuse a correct kernel but cannot pass a faulty one.

A launch may name *steady* tensors, which no running kernel writes. An early read passes if its address comes from their
parameters, and from no other pointer.
"""

import operator
import re
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from fewbits._kernels.runtime import ptx_origins
from fewbits._kernels.runtime.ptx_parser import Instruction, Module, Table

RULES = {
    "load": "a load from global memory can come before the wait",
    "store": "a store to global memory can come before the wait",
    "atomic": "an atomic or reduction on global memory can come before the wait",
    "copy": "an asynchronous or TMA copy can come before the wait",
    "tensormap": "a tensor map can be written or acquired before the wait",
    "release": "dependents can be released before the wait",
    "exit": "the kernel can exit without a wait",
    "non-coherent": "a non-coherent load may be moved above the wait",
    "unknown": "the check cannot tell what this does",
}

# By the start of an opcode; the longest that matches decides. These break their rule unless every state space
# that they name is private to the kernel. One that names none takes a generic address, which may be global.
_ACCESSES = {
    **dict.fromkeys(["ld", "prefetch", "prefetchu", "wmma.load", "multimem.ld_reduce"], "load"),
    **dict.fromkeys(["st", "discard", "wmma.store", "multimem.st"], "store"),
    **dict.fromkeys(["atom", "red", "multimem.red"], "atomic"),
    **dict.fromkeys(["tensormap", "fence.proxy.tensormap"], "tensormap"),
    "cp": "copy",
}
_PRIVATE_SPACES = {"shared", "local", "param", "const"}
# These cannot address global memory.
_HARMLESS = frozenset(
    re.findall(
        r"\S+",
        """
        abs activemask add addc alloca and bar barrier bfe bfi bfind bmsk brev clz cnot copysign cos createpolicy
        cvt cvta div dp2a dp4a elect ex2 fence fma fns getctarank isspacep ldmatrix lg2 lop3 mad mad24 madc mapa
        match max mbarrier membar min mma mov movmatrix mul mul24 nanosleep neg not or popc prmt rcp redux rem rsqrt
        sad selp set setmaxnreg setp shf shfl shl shr sin slct sqrt stackrestore stacksave stmatrix sub subc szext
        tanh tcgen05 testp vote wgmma wmma.mma xor
        cp.async.commit_group cp.async.wait_group cp.async.wait_all cp.async.mbarrier
        cp.async.bulk.commit_group cp.async.bulk.wait_group
        """,
    )
)
_NON_COHERENT = re.compile(r"(?:ldu|tex|tld4)\b|ld\..*\bnc\b")
_ONLY_READS = re.compile(r"ld\.|cp\.async\.c[ag]\.shared(?:::cta)?\.global")
_CALLEE = re.compile(r"\s*(?:\([^)]*\)\s*,\s*)?([\w$%]*)")
# The driver's own functions, with the rule that each breaks if it is called early.
_SYSTEM_CALLS = {"__assertfail": None, "vprintf": "store"}
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_COMPARISONS |= {"eq": operator.eq, "ne": operator.ne}


class Fault(NamedTuple):
    """A broken rule, and where."""

    rule: str  # a key of RULES
    file: str
    line: int
    instruction: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {RULES[self.rule]} ({self.instruction})"


def pdl_faults(ptx: str, steady: frozenset[int] = frozenset(), others: frozenset[int] = frozenset()) -> list[Fault]:
    """Why the kernels in `ptx` must not be launched early: one fault for each rule and source line.

    `steady` has the numbers of the parameters that point to steady tensors, and `others` those of all other pointers.
    """
    module = Module(ptx)
    if not module.kernels:
        return [Fault("unknown", "<ptx>", 1, "no kernel is defined")]
    search = _Search(module)
    for name in module.kernels if steady else ():
        code = module.functions[name]
        found = ptx_origins.origins(code, name, steady | others)
        reads = [(each, ptx_origins.of_address(each, found)) for each in code if _ONLY_READS.match(each.opcode)]
        search.steady_reads.update(each.offset for each, sources in reads if sources and sources <= steady)
    for name in module.kernels:
        for way_out in search.returns(name, _Role.UNDECIDED):
            search.report("exit", way_out)
    for code in module.functions.values():
        for instruction in code:
            if _NON_COHERENT.match(instruction.opcode):
                search.report("non-coherent", instruction)
            elif not instruction.opcode or _calls_unseen_code(instruction, module):
                search.report("unknown", instruction)
    return sorted(search.faults.values(), key=lambda fault: (fault.file, fault.line))


class _Role(Enum):
    """Which warps take a path. A CTA ends with its last warp, so it is enough that the default ones wait."""

    UNDECIDED = 0  # before the kernel's first branch
    DEFAULT = 1
    WORKER = 2


class _Search:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.faults: dict[tuple[str, str, int], Fault] = {}
        self.steady_reads: set[int] = set()  # by their offsets in the text
        self._returns: dict[tuple[str, _Role], list[Instruction]] = {}

    def report(self, rule: str, instruction: Instruction) -> None:
        file, line = self.module.place(instruction)
        text = " ".join(f"{instruction.opcode} {instruction.operands if rule == 'unknown' else ''}".split())
        self.faults.setdefault((rule, file, line), Fault(rule, file, line, text))

    def returns(self, name: str, role: _Role) -> list[Instruction]:
        """Reports a function's faults when it is entered without a wait, and gives its ways to return without one."""
        if (name, role) not in self._returns:
            self._returns[name, role] = self.module.functions[name][-1:]  # what a recursive call must assume
            self._returns[name, role] = list(self._walk(self.module.functions[name], role))
        return self._returns[name, role]

    def _walk(self, code: list[Instruction], entered_as: _Role) -> Iterator[Instruction]:
        # The compiler merges all returns into one, so an exit is blamed on the last choice that led to it.
        pending: list[tuple[int, _Role, Instruction | None]] = [(0, entered_as, None)]
        seen = set()
        while pending:
            index, role, choice = pending.pop()
            if (index, role) in seen:
                continue
            seen.add((index, role))
            instruction = code[index]
            stem, falls_through = instruction.opcode.partition(".")[0], instruction.guard is not None
            if stem in ("bra", "brx"):
                taken = passed = _Role.WORKER if role is _Role.WORKER else _Role.DEFAULT
                if role is _Role.UNDECIDED:
                    taken, passed = _partitions(code[:index], instruction)
                if stem == "brx" or (falls_through and taken is passed):
                    choice = instruction
                targets = _targets(instruction)
                if targets is None:
                    self.report("unknown", instruction)
                pending += [(target, taken, choice) for target in targets or ()]
                role = passed
            elif stem in ("ret", "exit"):
                way_out = instruction if falls_through else choice or instruction
                if role is not _Role.WORKER and stem == "exit":
                    self.report("exit", way_out)
                elif stem == "ret" and (role is not _Role.WORKER or entered_as is _Role.WORKER):
                    yield way_out
            elif stem == "call":
                falls_through |= self._call(instruction, _Role.WORKER if role is _Role.WORKER else _Role.DEFAULT)
            elif instruction.opcode not in ("griddepcontrol.wait", "trap"):  # nothing runs after a trap
                falls_through = True
                if (rule := _broken_rule(instruction.opcode)) and instruction.offset not in self.steady_reads:
                    self.report(rule, instruction)
            if falls_through:
                pending.append((index + 1, role, choice))

    def _call(self, instruction: Instruction, role: _Role) -> bool:
        """Whether the callee can return without having waited."""
        callee = _callee(instruction)
        if callee in self.module.functions:
            return bool(self.returns(callee, role))
        if rule := _SYSTEM_CALLS.get(callee):
            self.report(rule, instruction)
        return True


def _broken_rule(opcode: str) -> str | None:
    """The rule that an instruction breaks by coming before the wait."""
    if opcode == "griddepcontrol.launch_dependents":
        return "release"
    if _NON_COHERENT.match(opcode):
        return None  # reported wherever it is
    words = [word.partition("::")[0] for word in opcode.split(".")]
    for length in range(len(words), 0, -1):
        start = ".".join(words[:length])
        if start in _HARMLESS:
            return None
        if start in _ACCESSES:
            return _ACCESSES[start] if "global" in words or _PRIVATE_SPACES.isdisjoint(words) else None
    return "unknown"


def _callee(call: Instruction) -> str:
    match = _CALLEE.match(call.operands)
    return match[1] if match else ""


def _calls_unseen_code(instruction: Instruction, module: Module) -> bool:
    """Such code could hold a non-coherent load, so it is a fault after the wait too."""
    if instruction.opcode not in ("call", "call.uni"):
        return False
    callee = _callee(instruction)
    return callee not in module.functions and callee not in _SYSTEM_CALLS


def _targets(branch: Instruction) -> list[int] | None:
    """Where a branch can go, or None if that is not known."""
    place = branch.scope.get(branch.arguments()[-1])
    places = [place.scope.get(label) for label in place.labels] if isinstance(place, Table) else [place]
    targets = [place for place in places if isinstance(place, int)]
    return targets if len(targets) == len(places) else None


def _partitions(prologue: list[Instruction], branch: Instruction) -> tuple[_Role, _Role]:
    """Who takes a kernel's first branch, and who passes it.

    A warp-specialised kernel begins by comparing `shfl(tid.x >> 5)` with a number. The side that the first warp
    takes is the default partition. Anything else leaves both sides bound by the exit rule.
    """
    known: dict[str, str | bool] = {"%tid.x": "thread"}
    for instruction in prologue:
        (result, *inputs), value = instruction.arguments(), None
        if instruction.guard is None and len(instruction.scope.maps) == 1 and inputs:
            value = _warp_test(instruction.opcode.split("."), known.get(inputs[0]), inputs[1:])
        if written := re.match(r"\s*(\{[^}]*|\([^)]*|[^,\[]*)", instruction.operands):
            for register in re.findall(r"[\w$%]+", written[0]):
                known.pop(register, None)
        if value is not None:
            known[result] = value
    guard = branch.guard or ""
    holds = known.get(guard.lstrip("!"))
    if not isinstance(holds, bool) or len(branch.scope.maps) > 1:
        return _Role.DEFAULT, _Role.DEFAULT
    return (_Role.DEFAULT, _Role.WORKER) if holds != guard.startswith("!") else (_Role.WORKER, _Role.DEFAULT)


def _warp_test(opcode: list[str], first: str | bool | None, rest: list[str]) -> str | bool | None:
    """One step from the thread's number to a predicate's value in thread 0, where all the steps give 0."""
    match opcode, first, rest:
        case ["mov", "u32" | "b32"], "thread", []:
            return "thread"
        case ["shr", "u32"], "thread", ["5"]:
            return "warp"
        case ["shfl", "sync", "idx", "b32"], "warp", ["0", "31", "-1"]:
            return "uniform warp"
        case ["setp", test, _], "uniform warp", [bound] if test in _COMPARISONS and bound.isdigit():
            return _COMPARISONS[test](0, int(bound))
    return None
