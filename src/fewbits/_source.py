"""A digest of the package, for the caches on disk that outlive an upgrade: ours, Triton's and torch.compile's.

They keep what our Python did while they compiled, and their keys would otherwise leave most of it out.
"""

from hashlib import sha256
from pathlib import Path

# These reach kernels and operators through arguments alone, which the keys hold. `nn` does not: torch.compile traces
# through the `__torch_dispatch__` of its tensors after it has made its key.
_CALLERS = ("_checkpoints", "_cli", "integrations", "parallel")
_WITH_OPERATORS = "_vllm"  # which counts, although it lies in one of those


def digest() -> str:
    """Of the files as they are now. It is empty where they cannot be listed, as in an archive or a frozen program."""
    root = Path(__file__).parent
    names = sorted(path.relative_to(root) for path in root.rglob("[!.]*.py"))
    counted = [name for name in names if name.parts[0] not in _CALLERS or _WITH_OPERATORS in name.parts]
    files = [b"%b\0%b\0" % (bytes(name), (root / name).read_bytes()) for name in counted]
    return sha256(b"".join(files)).hexdigest()[:16] if files else ""


IMPORTED = digest()
