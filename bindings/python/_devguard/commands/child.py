"""Runs a program as a child, with signals and exit status as if it had replaced this process."""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def _group_probe() -> Iterator[Callable[[int], bool]]:
    """Tells whether a signal went to the whole process group, as Ctrl-C does.

    The program then has it already, and a second one would interrupt its clean-up. A signal does
    not say whom else it was sent to, so an idle member of the group is asked if it got it too.
    """
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        try:
            ours.close()
            while number := theirs.recv(1):
                theirs.send(b"y" if signal.sigtimedwait([number[0]], 0.05) else b"n")
        finally:
            os._exit(0)
    theirs.close()

    def went_to_group(number: int) -> bool:
        try:
            ours.send(bytes([number]))
            return ours.recv(1) == b"y"
        except OSError:
            return False

    try:
        yield went_to_group
    finally:
        ours.close()
        os.waitpid(pid, 0)


def run(command: list[str], environment: Mapping[str, str]) -> int:
    """Returns the exit status, or minus the signal. Raises OSError if the program cannot start.

    The signals stay blocked afterwards, so that a second Ctrl-C does not cost the run's results.
    """
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the status would be lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        # SIGKILL cannot be passed on, and an orphan would keep the GPU.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    with _group_probe() as went_to_group:
        program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare)
        while program.poll() is None:
            number = signal.sigwait(awaited)
            if number == signal.SIGCHLD:
                continue
            if not (went_to_group(number) and os.getpgid(program.pid) == os.getpgrp()):
                program.send_signal(number)
    return program.returncode


def end_like(status: int) -> int:
    """Dies of the program's signal, if it had one. A shell stops its script only for that."""
    if status >= 0:
        return status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours could replace the program's dump.
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    signal.raise_signal(-status)
    return 128 - status
