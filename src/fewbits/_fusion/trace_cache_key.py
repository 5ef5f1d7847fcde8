"""Everything that a function's trace depends on, as a key. Where that cannot be proved there is no key.

The bytecode says which globals, closure cells and attributes of them a function can read. Each must hold plain
data or a function known to be pure, or be called on the spot and have a key of its own.
"""

import builtins
import dis
import math
from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from operator import attrgetter
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from fewbits._fusion.calls import RULES

_DEEPEST = 8
_LONGEST = 32
_PLAIN = {int, bool, str, type(None), torch.dtype, torch.Size}
_PURE = {
    id(function): function
    for function in (
        *RULES,
        *filter(callable, (value for name, value in vars(math).items() if name[0] != "_")),
        *(abs, bool, enumerate, float, int, isinstance, len, max, min, pow, range, reversed, round, sum, tuple, zip),
        *(torch.finfo, torch.iinfo, torch.Tensor),
    )
}
_GLOBAL, _SELF = -1, -2  # where a name is found, if not in the closure cell of that number
_CALL = torch.nn.Module.__call__


class _Unproved(Exception):
    pass


def state(function: Any) -> Hashable | None:
    try:
        return _key(function, True, 0)
    except Exception:  # such as an attribute that is missing, on a path that the function may never take
        return None


def _key(value: Any, called: bool, depth: int) -> Hashable:
    kind: Any = type(value)
    if kind is float:
        return value.hex()  # -0.0 is not 0.0, and NaN is itself
    if kind in _PLAIN:
        return kind, value
    if id(value) in _PURE:
        return id(value)
    if depth == _DEEPEST:
        raise _Unproved
    depth += 1
    if kind is FunctionType and called:
        return _function_key(value, None, depth)
    if kind in (tuple, list, dict) and len(value) <= _LONGEST:
        return kind, *[_key(item, False, depth) for item in (value.items() if kind is dict else value)]
    if not called:  # it is handed on, to code that may read any of its attributes
        raise _Unproved
    if kind is partial:
        return kind, _key(value.func, True, depth), _key(value.args, False, depth), _key(value.keywords, False, depth)
    if kind is MethodType:
        return kind, _function_key(value.__func__, value.__self__, depth)
    if hasattr(kind, "__getitem__"):  # `a[0].b(x)` looks like a call of `a`
        raise _Unproved
    if kind.__call__ is not _CALL:
        return kind, _function_key(kind.__call__, value, depth)
    hooked = value._forward_hooks or value._forward_pre_hooks
    if hooked or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise _Unproved
    return kind, _key(value.forward, True, depth)


def _function_key(function: Any, owner: Any, depth: int) -> Hashable:
    if type(function) is not FunctionType:
        raise _Unproved
    reads = _reads(function.__code__, owner is not None)
    key: list[Hashable] = [reads]
    for place, name, attribute, called in reads.paths:
        if place == _GLOBAL:
            scope = function.__globals__
            value = scope[name] if name in scope else getattr(builtins, name)
        else:
            value = owner if place == _SELF else function.__closure__[place].cell_contents  # type: ignore[index]
        key.append(_key(attribute(value) if attribute else value, called, depth))
    if function.__defaults__ or function.__kwdefaults__:
        key += _key(function.__defaults__, False, depth), _key(function.__kwdefaults__, False, depth)
    return tuple(key)


class _Reads:
    """What a piece of code reads from outside. It stands for the code in a key, and is quicker to hash."""

    def __init__(self, code: CodeType, bound: bool) -> None:
        if bound and not code.co_argcount:
            raise _Unproved
        places = {name: place for place, name in enumerate(code.co_freevars)}
        places |= {code.co_varnames[0]: _SELF} if bound else {}
        self.paths = [
            (place, name, attrgetter(".".join(attributes)) if attributes else None, called)
            for place, (name, *attributes), called in dict.fromkeys(_paths(code, places))
        ]


_reads = lru_cache(maxsize=1024)(_Reads)


def _paths(code: CodeType, places: dict[str, int]) -> Iterator[tuple[int, tuple[str, ...], bool]]:
    """Each `name.a.b` in the code or nested in it: where the name is found, and whether the whole is called."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # A call starts in the source where its function does, whichever bytecode this version of Python uses for it.
    calls = {_start(step) for step in steps if step.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")} - {None}
    for at, step in enumerate(steps):
        op = step.opname
        if op in ("IMPORT_NAME", "LOAD_BUILD_CLASS", "LOAD_NAME", "STORE_GLOBAL", "STORE_ATTR"):
            raise _Unproved
        if op != "LOAD_GLOBAL" and op != "LOAD_DEREF" and "LOAD_FAST" not in op:
            continue
        *earlier, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        yield from ((places[other], (other,), False) for other in earlier if other in places)
        if op == "LOAD_GLOBAL" or name in places:
            path = [name]
            while steps[at + len(path)].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(steps[at + len(path)].argval)
            called = not earlier and _start(step) in calls
            yield _GLOBAL if op == "LOAD_GLOBAL" else places[name], tuple(path), called
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            yield from _paths(nested, {name: places[name] for name in nested.co_freevars if name in places})


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    where = step.positions
    return None if where is None or where.col_offset is None else (where.lineno, where.col_offset)
