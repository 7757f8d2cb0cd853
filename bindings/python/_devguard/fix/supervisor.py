"""The process that starts the runs of `devguard fix`, and cleans up even if that is killed.

It has a session of its own, and takes the end of its connection as the sign to clean up.
"""

import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import stat
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from _devguard import paths
from _devguard.fix import landlock, processes
from _devguard.fix.piped_input import PipedInput

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_LONGEST_WAIT_SECONDS = 3600


@dataclass(frozen=True)
class Plan:
    """The first message. A Job follows for each run, and is answered by a status or an OSError."""

    command: list[str]
    timeout: float
    grace_seconds: float
    writable_folders: list[Path]
    caches: list[Path]


@dataclass(frozen=True)
class Job:
    environment: dict[str, str]
    stdout: Path
    stderr: Path


def remove_tree(root: Path) -> None:
    """Also the folders that a run has made read-only."""
    for folder, names, _ in os.walk(root):
        for inner in (os.path.join(folder, name) for name in names):
            if not os.path.islink(inner):
                with contextlib.suppress(OSError):
                    os.chmod(inner, stat.S_IRWXU)
    shutil.rmtree(root, ignore_errors=True)


class _Supervisor:
    def __init__(self, connection: Connection, root: Path, plan: Plan) -> None:
        self._connection, self._plan = connection, plan
        self._input = PipedInput(root / "input")
        self._signals, notify = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
        for number in *_STOP_SIGNALS, signal.SIGCHLD:
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        while True:
            if self._wait(_LONGEST_WAIT_SECONDS):
                job = self._connection.recv()
                try:
                    answer: int | OSError | None = self._run(job)
                except OSError as error:
                    answer = error
                self._connection.send(answer)

    def _wait(self, seconds: float) -> bool:
        """Whether the connection has news. Raises EOFError if a signal says to stop."""
        ready = self._input.feed_until([self._connection.fileno(), self._signals], seconds)
        if self._signals in ready and _STOP_SIGNALS.intersection(os.read(self._signals, 4096)):
            raise EOFError
        return self._connection.fileno() in ready

    def _confine(self) -> None:
        processes.die_with_parent()
        if landlock.is_available():
            landlock.allow_writes_only_in(self._plan.writable_folders)

    def _start(self, job: Job) -> subprocess.Popen[bytes]:
        try:
            # The loader would only warn, and let the program loose on the user's files.
            ctypes.CDLL(paths.OVERLAY_LIBRARY)
            with (
                open(self._input.open(), "rb") as stdin,
                open(job.stdout, "ab") as stdout,
                open(job.stderr, "ab") as stderr,
            ):
                return subprocess.Popen(
                    self._plan.command,
                    env=job.environment,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                    preexec_fn=self._confine,
                )
        except subprocess.SubprocessError:
            raise OSError(0, "Landlock refused to confine it") from None
        except OSError as error:
            raise OSError(error.errno or 0, error.strerror or str(error)) from None

    def _run(self, job: Job) -> int | None:
        try:
            program = self._start(job)
            deadline = time.monotonic() + self._plan.timeout
            while (status := processes.reap().get(program.pid)) is None:
                if (left := deadline - time.monotonic()) <= 0:
                    break
                if self._wait(min(left, _LONGEST_WAIT_SECONDS)):
                    raise EOFError
            program.returncode = status or 0  # Popen must not wait for this number again.
            return status
        finally:
            processes.end_descendants(self._plan.grace_seconds)
            self._input.close()


@contextlib.contextmanager
def _folders_in_place(plan: Plan) -> Iterator[None]:
    """Landlock can only allow folders that exist. Those made for it go again if they stay empty."""
    made, locks = [], []
    for folder in sorted({path for f in plan.writable_folders for path in (f, *f.parents)}):
        with contextlib.suppress(OSError):
            folder.mkdir(0o755)
            made.append(folder)
    # Another `devguard fix` must not remove a cache that this one counts on.
    for cache in plan.caches:
        with contextlib.suppress(OSError):
            locks.append(os.open(cache, os.O_DIRECTORY))
            fcntl.flock(locks[-1], fcntl.LOCK_SH | fcntl.LOCK_NB)
    try:
        yield
    finally:
        for lock in locks:
            os.close(lock)
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                if not _is_locked(folder):
                    folder.rmdir()


def _is_locked(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return False


def main(descriptor: int, root: Path) -> None:
    processes.adopt_orphans()
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            connection = Connection(descriptor)
            plan: Plan = connection.recv()
            supervisor = _Supervisor(connection, root, plan)
            with _folders_in_place(plan):
                connection.send(None)
                supervisor.serve()
    finally:
        remove_tree(root)
