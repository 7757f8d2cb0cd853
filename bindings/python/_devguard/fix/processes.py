"""Ends all processes of a run, also those that have left its session or lost their parent."""

import contextlib
import ctypes
import os
import signal
import time
from collections import defaultdict

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.02
# A process that is stuck in a driver cannot be killed.
_KILL_SECONDS = 30


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(*map(ctypes.c_long, (option, value, 0, 0, 0)))


def adopt_orphans() -> None:
    """From now on, no descendant of this process can leave its tree."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def reap() -> dict[int, int]:
    """The exit status of each child that has ended."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _has_children() -> bool:
    reap()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _signal_descendants(*signals: int) -> None:
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children[int(file.read().rpartition(b")")[2].split()[1])].append(int(name))
    pending = children[os.getpid()]
    for process in pending:
        pending += children.pop(process, [])
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for number in signals:
                os.kill(process, number)


def end_descendants(grace_seconds: float) -> None:
    """Asks them to end, and kills those that are left after the time."""
    if not _has_children():
        return
    _signal_descendants(signal.SIGTERM, signal.SIGCONT)
    deadline = time.monotonic() + grace_seconds
    while _has_children() and time.monotonic() < deadline + _KILL_SECONDS:
        if time.monotonic() > deadline:
            _signal_descendants(signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
