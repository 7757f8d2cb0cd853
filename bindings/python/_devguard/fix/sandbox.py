"""Runs a program on private files, which are thrown away."""

import errno
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Self

from _devguard import paths
from _devguard.fix import landlock, trackers
from _devguard.fix.layer import Layer, Written
from _devguard.fix.shared_places import SharedPlaces
from _devguard.fix.supervisor import Job, Plan, remove_tree

# How long processes get to end by themselves. With --writable, one may be saving a real file.
GRACE_SECONDS, GRACE_SECONDS_IF_WRITABLE = 3, 10

_START_SUPERVISOR = """
import sys, pathlib
sys.path.append(sys.argv[1])
from _devguard.fix import supervisor
supervisor.main(int(sys.argv[2]), pathlib.Path(sys.argv[3]))
"""


@dataclass
class Execution:
    status: int | None  # None if it passed the time limit.
    stdout: Path
    stderr: Path
    # The user's path and the private copy, which is None if the run deleted the file. Only read
    # them: for a file that was only renamed, the copy is the user's original.
    written: Written

    def discard(self) -> None:
        remove_tree(self.stdout.parent)


class Sandbox:
    """One for the whole command. It takes over the standard input."""

    def __init__(self, command: list[str], timeout: float, writable: Sequence[Path]) -> None:
        self.caveats = [
            "what the program does over the network or through a running service cannot be held "
            "back, and happens in each run. The common experiment trackers are switched off, "
            "unless the code itself chooses their mode or server."
        ]
        if not landlock.is_available():
            self.caveats.append(
                "this kernel has no Landlock (Linux 5.19), so a tool that bypasses libc, such as "
                "a statically linked one, could still change your files."
            )
        self._runs = 0
        self._root = Path(tempfile.mkdtemp(prefix="devguard-fix-")).resolve()
        self._connection, theirs = Pipe()
        with theirs:
            arguments = os.path.dirname(paths.PACKAGE), str(theirs.fileno()), self._root
            self._supervisor = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _START_SUPERVISOR, *arguments],
                # If the input was closed, its number may be another file's by now.
                stdin=None if sys.__stdin__ else subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._shared = SharedPlaces(self._root, command, writable)
        grace = GRACE_SECONDS_IF_WRITABLE if writable else GRACE_SECONDS
        self._ask(Plan(command, timeout, grace, self._shared.folders, self._shared.caches))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        if self._supervisor.wait() != 0:
            remove_tree(self._root)

    def new_folder(self) -> Path:
        """One that the program can really write to. It goes with the sandbox."""
        return Path(tempfile.mkdtemp(dir=self._root))

    def run(self, version: dict[Path, bytes], environment: dict[str, str]) -> Execution:
        """Raises OSError if the command cannot start."""
        self._runs += 1
        folder = self._root / str(self._runs)
        layer = Layer(folder, self._runs, version, self._shared)
        job = Job(trackers.switched_off(environment), folder / "stdout", folder / "stderr")
        layer.add_to(job.environment)
        return Execution(self._ask(job), job.stdout, job.stderr, layer.collect())

    def _ask(self, message: Plan | Job) -> int | None:
        try:
            self._connection.send(message)
            answer: int | OSError | None = self._connection.recv()
        except (EOFError, ConnectionError):
            raise OSError(errno.ESRCH, "the process that supervises it was stopped") from None
        if isinstance(answer, OSError):
            raise answer
        return answer
