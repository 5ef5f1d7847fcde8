"""Finding the children that a module's `forward` calls on one and the same tensor."""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterator

import torch

_METADATA = ("shape", "size", "ndim", "dim", "dtype", "device")


def called_alike(kind: type[torch.nn.Module]) -> list[list[str]]:
    """Each run of calls `self.name(x)` between which `x` is not otherwise used, and nothing is written in place.

    A `forward` that has a loop, or whose source cannot be found, has none.
    """
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(kind.forward))).body[0]
    except (OSError, TypeError, SyntaxError):
        return []
    if not isinstance(function, ast.FunctionDef) or not function.args.args:
        return []
    if any(isinstance(node, ast.For | ast.While) for node in ast.walk(function)):
        return []
    runs: list[list[str]] = []
    current: dict[str, list[str]] = defaultdict(list)
    for variable, child in _uses(function, function.args.args[0].arg):
        if child is not None:
            current[variable].append(child)
        else:
            runs += [current.pop(each) for each in list(current) if variable in ("", each)]
    return [run for run in (*runs, *current.values()) if len(run) == len(set(run)) > 1]


def _uses(node: ast.AST, own: str) -> Iterator[tuple[str, str | None]]:
    """In order, each use of a variable with the child that it is handed to. A write in place uses "", which is all."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), child), [ast.Name(variable)], []) if owner == own:
            yield variable, child
        case ast.Attribute(ast.Name(), name) if name in _METADATA:
            pass
        case ast.Name(variable):
            yield variable, None
        case _:
            for inner in (node.value, *node.targets) if isinstance(node, ast.Assign) else ast.iter_child_nodes(node):
                yield from _uses(inner, own)
            if _writes_in_place(node):
                yield "", None


def _writes_in_place(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.keyword("out" | "inplace"):
            return True
        case ast.Call(ast.Attribute(attr=name)):
            return name.endswith("_")
    return False
