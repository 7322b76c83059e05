"""Keep who may read a file or a folder when a new version takes its place."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, group and access lists of `old`. If it cannot have that group, its own gets no rights."""
    found = old.stat()
    mode = stat.S_IMODE(found.st_mode)
    if new.stat().st_gid != found.st_gid:
        try:
            os.chown(new, -1, found.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
    for name in _ACCESS_LISTS:
        with suppress(OSError):  # one that it inherited from its folder
            os.removexattr(new, name)
        with suppress(OSError):  # most files have none
            os.setxattr(new, name, os.getxattr(old, name))
    if stat.S_IMODE(new.stat().st_mode) != mode:  # a file system with one fixed mode may refuse any chmod
        new.chmod(mode)


def copy_folder_permissions(old: Path, new: Path) -> None:
    """Copy the permissions of a folder and of its files. A file with a new name gets those of the most private one."""
    files = [path for path in new.iterdir() if path.is_file()]
    if namesakes := [old / path.name for path in files if (old / path.name).is_file()]:
        most_private = min(namesakes, key=_readers)
        for path in files:
            copy_permissions(old / path.name if old / path.name in namesakes else most_private, path)
    copy_permissions(old, new)


def protect_draft(target: Path, draft: Path) -> None:
    """Close the folder `draft` to anyone who cannot read all of `target`, which it will replace."""
    if not target.is_dir():
        return
    if any(_readers(path) < _readers(target) for path in target.iterdir() if path.is_file()):
        draft.chmod(stat.S_IRWXU | (draft.stat().st_mode & stat.S_ISGID))
    else:
        copy_permissions(target, draft)
        if not os.access(draft, os.W_OK):
            draft.chmod(draft.stat().st_mode | stat.S_IRWXU)


def _readers(path: Path) -> int:
    """How many of the two classes beside the owner, the group and the others, may read it."""
    return (path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)).bit_count()
