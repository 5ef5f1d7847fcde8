"""Object files, kept between processes. Whatever goes wrong with the disk costs a compilation, and nothing else."""

import json
import os
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import astuple
from enum import Enum
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import NamedTemporaryFile

import llvmlite.binding
import numpy

from fewbits import _source
from fewbits._kernels.cpu.jit import host

MOST_FILES = 4096  # beyond which the quarter that was used longest ago goes
_TOOLS = sys.version, numpy.__version__, llvmlite.__version__, llvmlite.binding.llvm_version_info  # NumPy fits series


@cache
def is_usable() -> bool:
    """The backend is imported late, and an upgrade may have replaced its files since the digest was taken."""
    return os.name == "posix" and _source.digest() == _source.IMPORTED != ""


def cached(build: Callable[..., bytes], emit: Callable[..., None], *constants: Hashable) -> bytes:
    """What `build(emit, *constants)` gives. The digest vouches for no `emit` but our own, and for no closure."""
    name, home = f"{emit.__module__}:{emit.__qualname__}", os.environ.get("XDG_CACHE_HOME", "")
    default = Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "fewbits")
    root = os.environ.get("FEWBITS_CACHE_DIR") or (default.is_absolute() and default)
    if not (is_usable() and root and name.startswith("fewbits.") and "<" not in name):
        return build(emit, *constants)
    parts = _source.IMPORTED, _TOOLS, host.TRIPLE, host.NAME, host.FEATURES, name, constants
    key = json.dumps(parts, default=lambda part: part.name if isinstance(part, Enum) else astuple(part)).encode()
    path = Path(root, f"cpu-{os.geteuid()}", sha256(key).hexdigest() + ".kernel")
    with suppress(OSError), path.open("rb") as file:
        checksum, code = file.read(32), file.read()
        if _is_private(os.fstat(file.fileno())) and checksum == sha256(key + code).digest():
            with suppress(OSError):
                os.utime(path)
            return code
    code = build(emit, *constants)
    with suppress(OSError):
        _write(path, sha256(key + code).digest() + code)
    return code


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_private(path.parent.stat()):
        return
    if len(names := [name for name in os.listdir(path.parent) if name.endswith(".kernel")]) >= MOST_FILES:
        for old in sorted(map(path.with_name, names), key=os.path.getmtime)[: -MOST_FILES * 3 // 4]:
            old.unlink(missing_ok=True)
    # Closing deletes a file that was not renamed, and else may raise OSError. One left by a crash is evicted in turn.
    with NamedTemporaryFile(dir=path.parent, suffix=".kernel") as file:
        file.write(content)
        file.flush()
        os.replace(file.name, path)
