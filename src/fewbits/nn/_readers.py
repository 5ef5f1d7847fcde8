"""Finding modules that use a child's `weight` themselves, and so need it to stay a tensor."""

import dis
import inspect
import itertools
from types import CodeType

import torch

# Their fused inference paths read every weight. Clearing the attribute selects the ordinary path, which
# calls the feed-forward layers.
_FUSED_PATHS = {
    torch.nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    torch.nn.TransformerEncoder: "use_nested_tensor",
}


def weights_read_by(kind: type[torch.nn.Module]) -> set[str]:
    """Every `name` for which `name.weight` occurs in `forward`, or in a method that it reaches.

    A read that this misses meets a QTensor, which PyTorch's functions refuse.
    """
    read: set[str] = set()
    seen, pending = {"forward"}, _definitions(kind, "forward")
    while pending:
        code = pending.pop()
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        read.update(
            first.argval
            for first, second in itertools.pairwise(steps)
            if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight"
        )
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in set(code.co_names) - seen:
            seen.add(name)
            pending += _definitions(kind, name)
    return read


def leave_fused_paths(module: torch.nn.Module) -> None:
    for kind, switch in _FUSED_PATHS.items():
        if isinstance(module, kind):
            setattr(module, switch, False)


def _definitions(kind: type, name: str) -> list[CodeType]:
    """The code of a method or property in a class and in its bases, which `super()` may reach."""
    members = [vars(base).get(name) for base in kind.__mro__ if base not in (torch.nn.Module, *_FUSED_PATHS)]
    functions = [member.fget if isinstance(member, property) else member for member in members]
    unwrapped = [inspect.unwrap(function) for function in functions if inspect.isfunction(function)]
    return [function.__code__ for function in unwrapped if inspect.isfunction(function)]
