"""Who may read what is written: those who could read what it replaces, and nobody who cannot read its source."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_GROUP, _OTHERS = 0o070, 0o007
_ACL = "system.posix_acl_access"


def inherit(path: Path, replaced: Path) -> None:
    """Gives a new file or folder the owner, the mode and the access list of an old one."""
    old = replaced.stat()
    mode = stat.S_IMODE(old.st_mode)
    with suppress(AttributeError, OSError):  # only root may give a file away
        os.chown(path, old.st_uid, -1)
    if not _joins_group(path, old.st_gid):
        mode &= ~_GROUP | (mode & _OTHERS) << 3
    with suppress(AttributeError, OSError):  # there is mostly none
        os.setxattr(path, _ACL, os.getxattr(replaced, _ACL))
    set_mode(path, mode)


def restrict(path: Path, sources: Iterable[Path]) -> None:
    """Takes all rights from the group, or from others, if one of the sources is closed to them."""
    mode = before = stat.S_IMODE(path.stat().st_mode)
    for source in sources:
        found, right = source.stat(), 0o1 if source.is_dir() else 0o4
        if not found.st_mode & right:
            mode &= ~_OTHERS
            # Where there is an access list, the group's bits are only the limit of its entries.
            if not found.st_mode & right << 3 or _has_list(source) or not _joins_group(path, found.st_gid):
                mode &= ~_GROUP
    if mode != before:
        set_mode(path, mode)


def set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # some file systems have no modes
        path.chmod(mode)


def _joins_group(path: Path, group: int) -> bool:
    if path.stat().st_gid != group:
        with suppress(AttributeError, OSError):
            os.chown(path, -1, group)
    return path.stat().st_gid == group


def _has_list(path: Path) -> bool:
    with suppress(AttributeError, OSError):
        return _ACL in os.listxattr(path)
    return False
