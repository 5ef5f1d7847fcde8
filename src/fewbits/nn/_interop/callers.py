"""Who is calling, for the few libraries that take a layer or a weight and offer no hook."""

import inspect
from itertools import count

import torch


def called_from(*packages: str, function: str | None = None, depth: int | None = None) -> bool:
    """Whether code of one of these packages, or one function of it, is among the `depth` nearest callers of ours."""
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    for distance in count(-1):
        if frame is None or (depth is not None and distance > depth):
            break
        module = f"{frame.f_globals.get('__name__')}."
        if function in (None, frame.f_code.co_name) and any(module.startswith(f"{each}.") for each in packages):
            return True
        frame = frame.f_back
    return False
