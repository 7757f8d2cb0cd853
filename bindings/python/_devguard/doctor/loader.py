"""Which copy of a CUDA library glibc's loader picks, worked out without loading any."""

import contextlib
import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from _devguard.doctor import elf, releases, toolkits
from _devguard.doctor.checks import Version, dotted, parse_version
from _devguard.doctor.packages import Environment, names_in, packages_in

LIBRARY_PATH = "LD_LIBRARY_PATH"
_SYSTEM_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
_DRIVER_FOLDERS = ("/usr/local/nvidia/lib64", "/usr/lib/wsl/lib")


@dataclass(frozen=True)
class Copy:
    path: Path
    route: str = ""  # How the loader comes to it.

    @cached_property
    def version(self) -> Version:
        folder = self.path.parent
        if folder.match("nvidia/*/lib"):
            family = releases.wheel_family(self.path.name)
            owners = [
                p
                for p in packages_in(folder.parents[2])
                if re.fullmatch(rf"{family}(-cu\d+)?", p.name)
            ]
            # Wheels for CUDA 13 share one folder, and have no suffix.
            shared = bool(re.fullmatch(r"cu\d+", folder.parent.name))
            owners = [p for p in owners if (p.name == family) == shared]
            if len(owners) == 1:
                return parse_version(owners[0].version)
        return parse_version(os.path.basename(os.path.realpath(self.path)).partition(".so")[2])

    def __str__(self) -> str:
        plain = self.path.name.endswith(f".so.{dotted(self.version)}") or not self.version
        return str(self.path) if plain else f"{self.path} ({dotted(self.version)})"


@dataclass
class Loading:
    """The outcome of loading a framework's libraries."""

    picked: dict[str, Copy] = field(default_factory=dict)
    missing: dict[str, bool] = field(default_factory=dict)  # True if the import itself needs it.
    users: dict[str, list[Path]] = field(default_factory=dict)


def library_path() -> list[str]:
    value = os.environ.get(LIBRARY_PATH, "")
    return re.split("[:;]", value) if value else []


def _first(name: str, folders: Iterable[Path], route: str) -> Copy | None:
    return next((Copy(f / name, route) for f in folders if os.path.isfile(f / name)), None)


def mapped_libraries() -> list[Path]:
    """The CUDA libraries in this process."""
    with contextlib.suppress(OSError):
        paths = re.findall(r" (/.*)", os.fsdecode(Path("/proc/self/maps").read_bytes()))
        return [path for path in map(Path, dict.fromkeys(paths)) if releases.is_cuda(path.name)]
    return []


class Loader:
    def __init__(self, environment: Environment, loaded: Sequence[Path] = ()) -> None:
        self._environment = environment
        preloaded = map(Path, re.findall(r"[^: ]*/[^: ]+", os.environ.get("LD_PRELOAD", "")))
        self._loaded = [Copy(path, "LD_PRELOAD") for path in preloaded if os.path.isfile(path)]
        self._loaded += [Copy(path, "an earlier load") for path in loaded]

    @cached_property
    def _cache(self) -> dict[str, Path]:
        ldconfig = shutil.which("ldconfig", path=f"/sbin:/usr/sbin:{os.environ.get('PATH', '')}")
        if not ldconfig:
            return {}
        listing = os.fsdecode(subprocess.run([ldconfig, "-p"], capture_output=True).stdout)
        rows = re.findall(r"^\t(\S+) \(.*64.*\) => (.+)$", listing, re.MULTILINE)
        return {name: Path(path) for name, path in reversed(rows) if releases.is_cuda(name)}

    def loaded(self, name: str) -> Copy | None:
        return next((c for c in self._loaded if f"{c.path.name}.".startswith(f"{name}.")), None)

    def find(
        self, name: str, rpath: Sequence[Path] = (), runpath: Sequence[Path] = ()
    ) -> Copy | None:
        """In the order of ld.so(8)."""
        cached = [self._cache[name].parent] if name in self._cache else []
        # conda's Python has an RPATH of its own, which everything that it loads inherits.
        inherited = [] if runpath else [*rpath, *self._environment.conda_folders]
        return (
            self.loaded(name)
            or _first(name, inherited, "RPATH")
            or _first(name, (Path(entry).absolute() for entry in library_path()), LIBRARY_PATH)
            or _first(name, runpath, "RUNPATH")
            or _first(name, [*cached, *map(Path, _SYSTEM_FOLDERS)], "the system's folders")
        )

    @cached_property
    def installed(self) -> list[Copy]:
        """Every CUDA library in the usual places, whether the loader looks there or not."""
        folders = [Path(entry).absolute() for entry in library_path()]
        folders += self._environment.wheel_folders + self._environment.conda_folders
        folders += [f for root in toolkits.roots() for f in toolkits.library_folders(root)]
        folders += [*map(Path, _DRIVER_FOLDERS), *(path.parent for path in self._cache.values())]
        real = {os.path.realpath(folder): folder for folder in reversed(folders)}
        paths = [f / n for f in reversed(real.values()) for n in names_in(f) if releases.is_cuda(n)]
        return [Copy(path) for path in paths if os.path.isfile(path)]

    def copies(self, name: str) -> list[Copy]:
        """Of any version of the library, one name for each file."""
        alike = [c for c in self.installed if releases.stem(c.path.name) == releases.stem(name)]
        alike.sort(key=lambda copy: len(copy.path.name))  # The longest name tells the version.
        return list({os.path.realpath(copy.path): copy for copy in alike}.values())

    def load(
        self,
        linked: Sequence[Path],
        opened: Sequence[str] = (),
        preloaded: Sequence[Path] = (),
        fallback: Sequence[Path] = (),
    ) -> Loading:
        """Follow the `linked` files' dependencies, and then the names that the first one opens.

        The framework's own code looks in `preloaded` before the loader does, and in `fallback`
        after it.
        """
        loading = Loading()
        seen = {path.name for path in linked}
        queue: deque[tuple[Path, list[Path], bool]] = deque((path, [], True) for path in linked)

        def want(name: str, rpath: list[Path], runpath: list[Path], at_import: bool) -> None:
            if name in seen:
                return
            if not releases.is_cuda(name):
                # The framework's other parts matter, and libc and its like do not.
                copy = _first(name, [*rpath, *runpath], "")
            elif copy := (
                self.loaded(name)
                or _first(name, preloaded, "the framework's own search")
                or self.find(name, rpath, runpath)
                or _first(name, fallback, "the framework's own search")
            ):
                loading.picked[name] = copy
            else:
                loading.missing[name] = at_import
            seen.add(name)
            if copy:
                queue.append((copy.path, rpath, at_import))

        def drain() -> None:
            while queue:
                path, inherited, at_import = queue.popleft()
                library = elf.read(path)
                for name in library.needed:
                    loading.users.setdefault(name, []).append(path)
                    want(name, library.rpath + inherited, library.runpath, at_import)

        drain()
        opener = elf.read(linked[0]) if linked else elf.Library([], [], [])
        for name in opened:
            want(name, opener.rpath, opener.runpath, False)
            drain()
        return loading
