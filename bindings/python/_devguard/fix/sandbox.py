"""Runs a program on private files, which are thrown away."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from _devguard import paths
from _devguard.config import preload


@dataclass
class Execution:
    status: int | None  # None if it passed the time limit.
    stdout: Path
    stderr: Path
    # The user's path and the private copy, which is None if the run deleted the file.
    written: dict[Path, Path | None]

    def discard(self) -> None:
        shutil.rmtree(self.stdout.parent, ignore_errors=True)


class Sandbox:
    def __init__(self, command: list[str], timeout: float, writable: Sequence[Path]) -> None:
        self._command, self._timeout = command, timeout
        self._root = Path(tempfile.mkdtemp(prefix="devguard-fix-"))
        self.caveats: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._root))

    def run(self, version: dict[Path, bytes], environment: dict[str, str]) -> Execution:
        folder = self.new_folder()
        (folder / "stems").mkdir()
        for path, content in version.items():
            copy = folder / "files" / path.relative_to(path.anchor)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            (folder / "stems" / (path.name.partition(".")[0] or "_")).touch()
        environment = environment | {"_DEVGUARD_OVERLAY": str(folder)}
        preload.add(paths.OVERLAY_LIBRARY, environment)
        with open(folder / "stdout", "wb") as stdout, open(folder / "stderr", "wb") as stderr:
            process = subprocess.Popen(
                self._command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(self._timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return Execution(status, folder / "stdout", folder / "stderr", {})
