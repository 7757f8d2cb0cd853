"""Gives each run the standard input of `devguard fix` from its start."""

import contextlib
import os
import select
import stat
from pathlib import Path

_STDIN = 0
_CHUNK_BYTES = 1 << 16


class PipedInput:
    """It reads a pipe only as fast as a run does, so the pipe may be endless or never close."""

    def __init__(self, record: Path) -> None:
        mode = os.fstat(_STDIN).st_mode
        self._file_start = os.lseek(_STDIN, 0, os.SEEK_CUR) if stat.S_ISREG(mode) else None
        self._is_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._record = os.open(record, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._recorded = self._sent = 0
        self._has_ended = False
        self._to_run: int | None = None

    def open(self) -> int:
        """A new descriptor for the next run to read. A terminal gives it no input."""
        if self._file_start is not None:
            os.lseek(_STDIN, self._file_start, os.SEEK_SET)
            return os.dup(_STDIN)
        if not self._is_pipe:
            return os.open(os.devnull, os.O_RDONLY)
        reader, self._to_run = os.pipe()
        os.set_blocking(self._to_run, False)
        self._sent = 0
        return reader

    def close(self) -> None:
        if self._to_run is not None:
            os.close(self._to_run)
            self._to_run = None

    def feed_until(self, descriptors: list[int], seconds: float) -> list[int]:
        """Takes one step, or waits for one. Returns which of the descriptors can be read."""
        if self._has_ended and self._sent == self._recorded:
            self.close()
        is_behind = self._sent < self._recorded
        readers = descriptors + [_STDIN] * (self._to_run is not None and not is_behind)
        writers = [self._to_run] if self._to_run is not None and is_behind else []
        readable, writable, _ = select.select(readers, writers, [], seconds)
        with contextlib.suppress(BlockingIOError):
            if _STDIN in readable:
                self._read()
            elif writable:
                self._write(writable[0])
        return [descriptor for descriptor in readable if descriptor != _STDIN]

    def _read(self) -> None:
        try:
            chunk = os.read(_STDIN, _CHUNK_BYTES)
        except ConnectionError:
            chunk = b""
        self._has_ended = not chunk
        while chunk:
            count = os.write(self._record, chunk)
            self._recorded, chunk = self._recorded + count, chunk[count:]

    def _write(self, to_run: int) -> None:
        try:
            self._sent += os.write(to_run, os.pread(self._record, _CHUNK_BYTES, self._sent))
        except BrokenPipeError:
            self.close()
