"""Has the kernel deny the writes that get past the overlay, such as those of static programs."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _PATH_BENEATH = 1
_SET_NO_NEW_PRIVS = 38

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
_REFER = 1 << 13  # From version 2.
_TRUNCATE = 1 << 14  # From version 3.

_libc = ctypes.CDLL(None, use_errno=True)


def _call(*arguments: int | bytes) -> int:
    result: int = _libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _version() -> int:
    try:
        return _call(_CREATE_RULESET, 0, 0, _ASK_FOR_VERSION)
    except OSError:
        return 0


def is_available() -> bool:
    # The first version forbids every rename from one folder to another.
    return _version() >= 2


def allow_writes_only_in(folders: Iterable[Path]) -> None:
    """For this process and all that it starts, for good."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER | _TRUNCATE * (_version() >= 3)
    rules = _call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        _call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    _libc.prctl(*map(ctypes.c_long, (_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    _call(_RESTRICT_SELF, rules, 0)
    os.close(rules)
