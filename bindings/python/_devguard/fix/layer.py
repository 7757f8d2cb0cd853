"""Lays out the private files of one run, and reads what it wrote.

guard/overlay/settings.h describes the folder, and guard/overlay/layer.h the placeholders.
"""

import contextlib
import glob
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from _devguard import paths
from _devguard.config import preload
from _devguard.fix.shared_places import SharedPlaces

_PLACEHOLDER = "devguard-original:"
_CACHE_NAMES = {"__pycache__", ".pytest_cache", ".cache"}
_BACKDATED_SECONDS = 1_000_000

Written = dict[Path, Path | None]


def _under(folder: Path, path: Path) -> Path:
    return folder / path.relative_to("/")


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.lstat()
    except OSError:
        return None


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _files_at(path: Path) -> Iterator[Path]:
    """The regular file itself, or those inside the folder."""
    if status := _status(path):
        if stat.S_ISREG(status.st_mode):
            yield path
        elif stat.S_ISDIR(status.st_mode) and path.name not in _CACHE_NAMES:
            for name in _names_in(path):
                yield from _files_at(path / name)


def _original_of(entry: os.DirEntry[str]) -> str | None:
    if not entry.is_symlink() or not (target := os.readlink(entry)).startswith(_PLACEHOLDER):
        return None
    return target.removeprefix(_PLACEHOLDER) + entry.name * target.endswith("/")


def _is_temporary(path: Path, mode: int) -> bool:
    """What mkstemp and mkdtemp make is for its owner alone."""
    folders = {Path("/tmp"), Path("/dev/shm"), Path(tempfile.gettempdir()).resolve()}
    return path.parent in folders and not mode & (stat.S_IRWXG | stat.S_IRWXO)


class Layer:
    def __init__(
        self, folder: Path, number: int, version: dict[Path, bytes], shared: SharedPlaces
    ) -> None:
        """`number` counts the runs, which all have their folders side by side."""
        self._folder, self._files = folder, folder / "files"
        (folder / "work").mkdir(parents=True)
        (folder / "lock").touch()
        self._files.symlink_to(_PLACEHOLDER)
        patched = {}
        for path, content in version.items():
            patched[path] = content
            # Some bytecode is never checked against its source. An empty file is compiled again.
            for bytecode in (path.parent / "__pycache__").glob(f"{glob.escape(path.stem)}.*.pyc"):
                patched[bytecode.resolve()] = b""
        for path, content in patched.items():
            copy, original = _under(folder / "patched", path), path.stat()
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(stat.S_IMODE(original.st_mode) | stat.S_IRUSR)
            # Caches go by this time, so no other version may ever have the same.
            os.utime(copy, (original.st_atime, original.st_mtime - _BACKDATED_SECONDS - number))
        loader: dict[str, str] = {}
        preload.add(paths.OVERLAY_LIBRARY, loader)
        records = [
            *(f"s{path}" for path in shared.paths),
            *(f"x{prefix}" for prefix in shared.prefixes),
            *(f"p{path}" for path in patched),
            *(f"l{name}={entry}" for name, entry in loader.items()),
        ]
        (folder / "settings").write_bytes(b"".join(os.fsencode(r) + b"\0" for r in records))
        self._start_ns = (folder / "settings").stat().st_ctime_ns
        self._shared, self._version = set(shared.paths), version

    def add_to(self, environment: dict[str, str]) -> None:
        environment["_DEVGUARD_OVERLAY"] = str(self._folder)
        preload.add(paths.OVERLAY_LIBRARY, environment)

    def collect(self) -> Written:
        """Call it once, when the run has ended. It also keeps new bytecode for the next runs."""
        written: Written = {}
        if not self._files.is_symlink():
            self._collect_folder(Path("/"), written, is_original=True)
        return written

    def _collect_folder(self, folder: Path, written: Written, is_original: bool) -> None:
        copy = _under(self._files, folder)
        is_complete = copy.stat().st_mode & stat.S_IRUSR
        copy.chmod(stat.S_IRWXU)
        entries = {entry.name: entry for entry in os.scandir(copy)}
        if is_original and is_complete:
            for name in set(_names_in(folder)) - entries.keys():
                self._note_deleted(folder / name, written)
        for name, entry in entries.items():
            original = _original_of(entry)
            if original == os.path.join(folder, name):
                continue
            path, mode = folder / name, entry.stat(follow_symlinks=False).st_mode
            before = _status(path) if is_original else None
            was_folder = before is not None and stat.S_ISDIR(before.st_mode)
            if name == "__pycache__" and stat.S_ISDIR(mode):
                self._keep_bytecode(path)
            is_scratch = name in _CACHE_NAMES or name.startswith("pytest-of-")
            if is_scratch and not Path.cwd().is_relative_to(path):
                continue
            if before is None and _is_temporary(path, mode):
                continue
            if before and not (was_folder and stat.S_ISDIR(mode)):
                self._note_deleted(path, written)
            if original is not None:
                moved = Path(original)
                written.update({path / f.relative_to(moved): f for f in _files_at(moved)})
            elif stat.S_ISDIR(mode):
                self._collect_folder(path, written, was_folder)
            elif stat.S_ISREG(mode):
                if not mode & stat.S_IRUSR:
                    os.chmod(entry, stat.S_IRUSR)
                written[path] = self._unpatched(Path(entry))

    def _unpatched(self, copy: Path) -> Path:
        """Many programs save their own source beside their results. The patch is no result."""
        size = copy.stat().st_size
        for source, content in self._version.items():
            if len(content) == size and copy.read_bytes() == content:
                return source
        return copy

    def _note_deleted(self, path: Path, written: Written) -> None:
        # What others have made since the run began is not in the layer either.
        status = _status(path)
        if status and status.st_ctime_ns <= self._start_ns and path not in self._shared:
            written.update(dict.fromkeys(_files_at(path)))

    def _keep_bytecode(self, cache: Path) -> None:
        kept = _under(self._folder.parent / "bytecode", cache)
        with contextlib.suppress(OSError):
            for file in _under(self._files, cache).glob("*.pyc"):
                source = cache.parent / f"{file.name.partition('.')[0]}.py"
                is_placeholder = _under(self._files, source).is_symlink()
                is_patched = _under(self._folder / "patched", source).exists()
                if is_placeholder and not is_patched and not file.is_symlink():
                    kept.mkdir(parents=True, exist_ok=True)
                    file.replace(kept / file.name)
