"""A digest of the package, for the caches on disk that outlive an upgrade.

Those of Triton and of torch.compile keep what our Python did while they compiled, and their keys leave most of it out.
"""

from hashlib import sha256
from pathlib import Path


def digest() -> str:
    """Of the files as they are now."""
    files = sorted(Path(__file__).parent.rglob("[!.]*.py"))
    return sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


IMPORTED = digest()
