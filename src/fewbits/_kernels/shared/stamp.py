"""Keeps Triton's cache on disk from giving this version of fewbits a kernel that another compiled.

Triton's key has the text of `jit` functions and of constants. It lacks the plain Python that runs while a kernel is
compiled, such as a constant's properties. After an upgrade, an old kernel could then be launched by a new plan.
"""

from hashlib import sha256
from pathlib import Path
from typing import Any

# Read on import, since the files can be replaced while a program runs.
_FILES = sorted(Path(__file__).parents[2].rglob("[!.]*.py"))
_SOURCE = sha256(b"".join(map(Path.read_bytes, _FILES))).hexdigest()


def stamp(kernel: Any) -> None:
    """Adds a digest of the whole package to the key of a `jit` function."""
    kernel.hash = kernel.cache_key.removesuffix(_SOURCE) + _SOURCE
