"""Compiles the parts that use libtorch against the installed torch, once for each build of it."""

import contextlib
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from _devguard import paths
from _devguard.config import checksums, trust
from _devguard.errors import print_line

PARTS = ("torch", "simulator")  # Folders of guard/.

_SOURCES = Path(paths.SOURCES)
_FLAGS = [
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-w",
    "-shared",
    "-fPIC",
    "-fno-plt",
    "-fvisibility=hidden",
]


class BuildError(Exception):
    """Its text is one line that names the cause and the cure."""


class CompileError(BuildError):
    """The compiler has run, and refused the source."""


def _is_usable(library: Path) -> bool:
    return trust.accepts(library) and checksums.is_intact(library)


def build(parts: Sequence[str], cache: str) -> dict[str, Path]:
    """Return the cached library for each part, compiling what is missing."""
    libraries = {part: cached_path(part, cache) for part in parts}
    if all(map(_is_usable, libraries.values())):
        return libraries
    compiler = find_compiler()
    damaged = any(os.path.exists(p) and not checksums.is_intact(p) for p in libraries.values())
    why = (
        "The cached library is damaged."
        if damaged
        else "This happens once and takes under a minute."
    )
    print_line(f"devguard: compiling for torch {sys.modules['torch'].__version__}. {why}")
    with locked(libraries[parts[0]].parent):
        _compile(compiler, {p: path for p, path in libraries.items() if not _is_usable(path)})
    return libraries


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lets one process at a time write to a folder of the cache."""
    try:
        for each in (folder.parent, folder):
            each.mkdir(0o755, parents=True, exist_ok=True)  # Whatever the umask, as trust requires.
            if doubt := trust.doubt_about(each):  # Someone else has made it in the meantime.
                raise BuildError(f"cannot compile into {each}, because {doubt}.")
        # The kernel drops this lock when its holder is killed.
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise BuildError(
            f"cannot compile into {folder}: {error.strerror}. "
            "Set DEVGUARD_CACHE to a folder that you can write to."
        ) from None


def cache_root(cache: str) -> Path:
    """The first of the possible folders that no other user can put a library in."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "devguard")
    for name in (cache or default, default, None):
        folder = name or os.path.join(tempfile.gettempdir(), f"devguard-cache-{os.geteuid()}")
        root = Path(os.path.expanduser(folder)).absolute()
        if trust.accepts(root) and all(map(trust.accepts, root.glob("torch-*"))):
            return root
    raise BuildError("other users can write to the cache. Set DEVGUARD_CACHE to a private folder.")


def cached_path(part: str, cache: str) -> Path:
    folder = cache_root(cache) / f"torch-{sys.modules['torch'].__version__}"
    return folder / f"{part}-{_fingerprint(part)}.so"


def _torch_folder() -> Path:
    return Path(sys.modules["torch"].__path__[0])


def _fingerprint(part: str) -> str:
    # Builds of one release, such as pip's and conda's, differ in nothing but their binaries.
    sizes = [(_torch_folder() / f"lib/lib{n}.so").stat().st_size for n in ("c10", "torch_cpu")]
    identity = (sys.modules["torch"].version.git_version, sizes, platform.machine(), _FLAGS)
    digest = hashlib.sha256(repr(identity).encode())
    for folder in ("abi", "compat", part):
        for file in sorted((_SOURCES / "guard" / folder).iterdir()):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none was found"
    raise BuildError(
        f"a C++ compiler is needed once for this build of torch, and {missing}. "
        "Install g++ 11 or newer, or point CXX to it, and run `devguard build`."
    )


def arguments(part: str, sources: Path, torch: Path, has_cxx11_abi: bool) -> list[str]:
    """All that a compiler needs but the output's name. `make wheel` uses them too."""
    # One translation unit, because parsing torch's headers is most of the work.
    first, *others = sorted((sources / "guard" / part).glob("*.cc"))
    return [
        *_FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(has_cxx11_abi)}",
        f"-I{sources}",
        f"-I{torch / 'include'}",
        # conda keeps the libraries and their headers in the environment's own folders.
        f"-idirafter{(torch / 'lib/libc10.so').resolve().parents[1] / 'include'}",
        *(word for file in others for word in ("-include", str(file))),
        str(first),
        f"-L{torch / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
    ]


def _compile(compiler: list[str], libraries: dict[str, Path]) -> None:
    abi = sys.modules["torch"].compiled_with_cxx11_abi()
    with contextlib.ExitStack() as cleanup:
        jobs = []
        for part, library in libraries.items():
            # A killed build's compiler may still be writing, so each build has a file of its own.
            for stale in library.parent.glob(f"{library.name}.*.tmp"):
                stale.unlink(missing_ok=True)
            draft = library.with_name(f"{library.name}.{os.getpid()}.tmp")
            cleanup.callback(draft.unlink, missing_ok=True)
            command = [*compiler, *arguments(part, _SOURCES, _torch_folder(), abi), f"-o{draft}"]
            log = cleanup.enter_context(library.with_suffix(".log").open("w"))
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            jobs.append((process, draft, library))
        for process, draft, library in jobs:
            if process.wait() != 0:
                raise CompileError(
                    f"{compiler[0]} could not compile for this torch; see "
                    f"{library.with_suffix('.log')}. Use g++ 11 or newer, or upgrade devguard."
                )
            checksums.publish(draft, library)
