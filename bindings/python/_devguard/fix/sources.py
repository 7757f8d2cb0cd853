"""The user's files as they were read, patched versions of them, and the diff between the two."""

import contextlib
import dataclasses
import difflib
import functools
import io
import os
import re
import signal
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from _devguard import _native, parsing
from _devguard.fix import notebook
from _devguard.fix.protocol import Place
from _devguard.reports.results import TextEdit

# The Python source of the files that differ from what is on disk. Of a notebook, its script.
Version = dict[Path, bytes]


def real_path(file: str) -> Path:
    return Path(file).resolve()


def root_of(version: Version) -> Path:
    """The folder that a diff names its files from. Neither git nor patch follows `..`."""
    return Path(os.path.commonpath([Path.cwd(), *(path.parent for path in version)]))


def _encoding(content: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(content).readline)[0]


def _joined(edits: list[TextEdit]) -> list[TextEdit]:
    """New statements at one place share their `if`."""
    joined: dict[object, TextEdit] = {}
    for edit in dict.fromkeys(edits):
        head, _, body = edit.text.partition("\n")
        key = (edit.line, head) if head.lstrip().startswith("if ") and body else edit
        joined[key] = (
            dataclasses.replace(edit, text=joined[key].text + body) if key in joined else edit
        )
    return list(joined.values())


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
        self._originals: dict[Path, bytes] = {}
        self._notebooks: dict[Path, notebook.Notebook] = {}

    def _file(self, path: Path) -> bytes:
        if path not in self._originals:
            self._originals[path] = path.read_bytes()
        return self._originals[path]

    def content(self, path: Path) -> bytes:
        if path.suffix != notebook.SUFFIX:
            return self._file(path)
        if path not in self._notebooks:
            self._notebooks[path] = notebook.Notebook(self._file(path))
        return self._notebooks[path].script

    def files(self, version: Version) -> dict[Path, bytes]:
        """As they would be on disk."""
        return {
            path: self._notebooks[path].with_script(source) if path in self._notebooks else source
            for path, source in version.items()
        }

    def with_cells(self, text: str) -> str:
        """Turns the lines of a notebook's script into those of its cells."""
        for path, book in self._notebooks.items():
            parts = re.split(rf"(?<={re.escape(path.name)}):(\d+)", text)
            parts[1::2] = (f" {book.name_of(int(line))}" for line in parts[1::2])
            text = "".join(parts)
        return text

    def patched(self, version: Version, edits: Sequence[TextEdit]) -> Version:
        """Raises ValueError, with the reason, if the edits do not fit or give no valid Python."""
        result = dict(version)
        for path in dict.fromkeys(real_path(edit.file) for edit in edits):
            own = _joined([edit for edit in edits if real_path(edit.file) == path])
            try:
                content = version[path] if path in version else self.content(path)
                encoding = _encoding(content)
                result[path] = _native.apply_edits(content.decode(encoding), own).encode(encoding)
                if path in self._notebooks:
                    parsing.parse(result[path].decode())  # A cell may await outside a function.
                    self.files({path: result[path]})
                    continue
                with warnings.catch_warnings(action="ignore"):
                    compile(result[path], path, "exec", dont_inherit=True)
            except (OSError, SyntaxError, ValueError) as error:
                reason = getattr(error, "strerror", None) or error
                raise ValueError(f"{os.path.relpath(path)} cannot be edited: {reason}") from None
        return result

    def original(self, version: Version, place: Place) -> Place:
        """The line before any patch. An inserted line counts as the one that it stands before."""
        file, line = place
        if (path := Path(file)) not in version:
            return place
        for _, start, end, new_start, new_end in _changes(self.content(path), version[path]):
            if new_start < line <= new_end:
                return file, max(end - (new_end - line), start + 1)
        return place

    def current(self, version: Version, originals: set[Place]) -> frozenset[Place]:
        """The lines that these have become."""
        places = {place for place in originals if Path(place[0]) not in version}
        for path, content in version.items():
            lines = ((str(path), line) for line in range(1, len(content.splitlines()) + 1))
            places |= {place for place in lines if self.original(version, place) in originals}
        return frozenset(places)

    def changed(self, before: Version, after: Version) -> frozenset[Place]:
        """The lines of `after` that are new."""
        return frozenset(
            (str(path), line + 1)
            for path, content in after.items()
            for kind, _, _, start, end in _changes(before.get(path, self.content(path)), content)
            if kind != "equal"
            for line in range(start, end)
        )

    def diff(self, version: Version) -> bytes:
        parts, root = [], root_of(version)
        for path, content in sorted(self.files(version).items()):
            name = os.fsencode(path.relative_to(root))
            name += b"\t" * (b" " in name)  # git takes a tab as the end of a name with spaces.
            before, after = (io.BytesIO(text).readlines() for text in (self._file(path), content))
            for line in difflib.diff_bytes(
                difflib.unified_diff, before, after, b"a/" + name, b"b/" + name
            ):
                parts.append(
                    line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
                )
        return b"".join(parts)

    def write(self, version: Version) -> None:
        """Replaces all of the files or none. Raises OSError or ValueError with the reason."""
        for path in version:
            if not os.access(path, os.W_OK):
                raise ValueError(f"{os.path.relpath(path)} is read-only")
            if path.read_bytes() != self._file(path):
                raise ValueError(f"{os.path.relpath(path)} has changed since it was read")
        with _uninterrupted(), contextlib.ExitStack() as undo:
            for path, content in self.files(version).items():
                _native.replace_file(os.fsencode(path), content)
                undo.callback(_native.replace_file, os.fsencode(path), self._file(path))
            undo.pop_all()


@functools.lru_cache(maxsize=16)
def _changes(before: bytes, after: bytes) -> list[tuple[Any, int, int, int, int]]:
    return list(
        difflib.SequenceMatcher(
            None, before.splitlines(), after.splitlines(), autojunk=False
        ).get_opcodes()
    )
