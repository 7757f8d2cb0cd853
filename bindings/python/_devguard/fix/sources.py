"""The user's files as they were read, patched versions of them, and the diff between the two."""

import contextlib
import difflib
import functools
import io
import os
import shutil
import signal
import tempfile
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from _devguard import _native
from _devguard.reports.results import TextEdit

Version = dict[Path, bytes]  # The files that differ from what is on disk.


def real_path(file: str) -> Path:
    return Path(file).resolve()


def _encoding(content: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(content).readline)[0]


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    stopping = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stopping)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Sources:
    def __init__(self) -> None:
        self._originals: Version = {}

    def original(self, path: Path) -> bytes:
        if path not in self._originals:
            self._originals[path] = path.read_bytes()
        return self._originals[path]

    def patched(self, version: Version, edits: Sequence[TextEdit]) -> Version:
        """Raises ValueError, with the reason, if the edits do not fit or give no valid Python."""
        result = dict(version)
        for path in dict.fromkeys(real_path(edit.file) for edit in edits):
            own = [edit for edit in edits if real_path(edit.file) == path]
            try:
                content = version[path] if path in version else self.original(path)
                encoding = _encoding(content)
                result[path] = _native.apply_edits(content.decode(encoding), own).encode(encoding)
                with warnings.catch_warnings(action="ignore"):
                    compile(result[path], path, "exec", dont_inherit=True)
            except (OSError, SyntaxError, ValueError) as error:
                reason = getattr(error, "strerror", None) or error
                raise ValueError(f"{os.path.relpath(path)} cannot be edited: {reason}") from None
        return result

    def original_line(self, version: Version, file: str, line: int) -> int:
        """An inserted line counts as the one that it stands before."""
        if (path := real_path(file)) not in version:
            return line
        for _, start, end, new_start, new_end in _changes(self.original(path), version[path]):
            if new_start < line <= new_end:
                return max(end - (new_end - line), start + 1)
        return line

    def diff(self, version: Version) -> bytes:
        parts = []
        for path, content in sorted(version.items()):
            # git takes a tab as the end of a name with spaces.
            name = os.fsencode(os.path.relpath(path)) + b"\t" * (" " in os.path.relpath(path))
            before, after = (
                io.BytesIO(text).readlines() for text in (self.original(path), content)
            )
            for line in difflib.diff_bytes(
                difflib.unified_diff, before, after, b"a/" + name, b"b/" + name
            ):
                parts.append(
                    line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
                )
        return b"".join(parts)

    def write(self, version: Version) -> None:
        """Replaces all of the files or none. Raises OSError or ValueError with the reason."""
        with _uninterrupted(), contextlib.ExitStack() as clean_up:
            ready = {}
            for path, content in version.items():
                if not os.access(path, os.W_OK):
                    raise ValueError(f"{os.path.relpath(path)} is read-only")
                descriptor, ready[path] = tempfile.mkstemp(dir=path.parent, prefix=".devguard-")
                clean_up.callback(Path(ready[path]).unlink, missing_ok=True)
                with open(descriptor, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(descriptor)
                shutil.copymode(path, ready[path])
            for path in version:
                if path.read_bytes() != self.original(path):
                    raise ValueError(f"{os.path.relpath(path)} has changed since it was read")
            for path, temporary in ready.items():
                os.replace(temporary, path)


@functools.lru_cache(maxsize=16)
def _changes(before: bytes, after: bytes) -> list[tuple[Any, int, int, int, int]]:
    return list(
        difflib.SequenceMatcher(
            None, before.splitlines(), after.splitlines(), autojunk=False
        ).get_opcodes()
    )
