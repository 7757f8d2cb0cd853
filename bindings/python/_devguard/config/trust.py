"""Whether another user could have written a file that decides what devguard loads or writes."""

import contextlib
import grp
import os
import pwd
import re
import stat
from pathlib import Path

from _devguard import START_FOLDER
from _devguard.errors import print_line

# Holds the files that a process of this run has already spoken of.
_SAID = "_DEVGUARD_DISTRUSTED"
# On these, as on a Windows drive under WSL, every file seems to be writable by everybody.
_WITHOUT_PERMISSIONS = re.compile(r"\b(drvfs|vfat|exfat|vboxsf)\b")


def _trusted_users() -> set[int]:
    """Whoever owns the working folder can change the program anyway. In a container that runs as
    root over a mounted project, that is the actual user."""
    users = {0, os.geteuid()}
    with contextlib.suppress(OSError):
        if not (folder := os.stat(START_FOLDER)).st_mode & stat.S_IWOTH:
            users.add(folder.st_uid)
    return users


def _name_of(user: int) -> str | None:
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return None


def _has_private_group(file: os.stat_result, users: set[int]) -> bool:
    """As the group that many systems make for each user, along with a umask of 002."""
    try:
        group = grp.getgrgid(file.st_gid)
    except KeyError:
        return _name_of(file.st_uid) is None  # A container does not know its host's users.
    return {group.gr_name, *group.gr_mem} <= set(map(_name_of, users))


def _has_access_list(path: Path) -> bool:
    """The group's bits then stand for everybody on the list."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


def _lacks_permissions(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == number:
                return _WITHOUT_PERMISSIONS.search(mount.partition(" - ")[2]) is not None
    return False


def doubt_about(path: Path) -> str:
    """Why the file or folder is not trusted, and the cure. Empty if it is, or does not exist."""
    try:
        name, file = path.lstat(), path.stat()
    except OSError:
        return ""
    if not (stat.S_ISREG(file.st_mode) or stat.S_ISDIR(file.st_mode)):
        return ""
    users = _trusted_users()
    if strangers := {name.st_uid, file.st_uid} - users:
        return f"it belongs to another user (uid {min(strangers)}). Use one of your own"
    is_shared = file.st_mode & stat.S_IWOTH or (
        file.st_mode & stat.S_IWGRP
        and (_has_access_list(path) or not _has_private_group(file, users))
    )
    if is_shared and not _lacks_permissions(file.st_dev):
        return "other users can write to it. If only you have done so, `chmod go-w` cures that"
    return ""


def has_trusted_owner(path: Path) -> bool:
    return {path.lstat().st_uid, path.stat().st_uid} <= _trusted_users()


def accepts(path: Path, exception: str = "") -> bool:
    """If it does not, it says why, once in a run."""
    if not (doubt := doubt_about(path)):
        return True
    said = os.environ.get(_SAID, "")
    if f"{path}\n" not in said:
        os.environ[_SAID] = f"{said}{path}\n"
        print_line(f"devguard: ignoring {path}{exception}, because {doubt}.")
    return False
