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
from collections.abc import Sequence
from pathlib import Path

from _devguard import paths
from _devguard.errors import print_line

OLDEST_TORCH = (2, 11)

_SOURCES = Path(paths.SOURCES)
_FLAGS = ["-std=c++20", "-DNDEBUG", "-w", "-shared", "-fPIC", "-fvisibility=hidden"]
_OPTIMIZE = {"torch": "-O2", "simulator": "-O1"}  # Only the first is on the success path.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class BuildError(Exception):
    """Its text is one line that names the cause and the cure."""


def build(parts: Sequence[str], cache: str) -> dict[str, Path]:
    """Return the library for each folder of guard/ that is named, compiling what is missing."""
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        oldest = "{}.{}".format(*OLDEST_TORCH)
        raise BuildError(
            f"torch {torch.__version__} is not supported. Run: pip install 'torch>={oldest}'"
        )
    folder = cache_root(cache) / f"torch-{torch.__version__}"
    libraries = {part: folder / f"{part}-{_fingerprint(part)}.so" for part in parts}
    if all(map(is_intact, libraries.values())):
        return libraries
    compiler = find_compiler()
    damaged = any(os.path.exists(path) and not is_intact(path) for path in libraries.values())
    why = (
        "The cached library is damaged."
        if damaged
        else "This happens once and takes under a minute."
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock when its holder is killed.
        with (folder / "lock").open("w") as lock:
            print_line(f"devguard: compiling for torch {torch.__version__}. {why}")
            fcntl.flock(lock, fcntl.LOCK_EX)
            _compile(compiler, {p: path for p, path in libraries.items() if not is_intact(path)})
    except OSError as error:
        raise BuildError(
            f"cannot compile into {folder}: {error.strerror}. "
            "Set DEVGUARD_CACHE to a folder that you can write to."
        ) from None
    return libraries


def is_intact(library: Path) -> bool:
    """Whether it still ends in its checksum. Loading a damaged library kills the process."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _checksum(library, content[:-_CHECKSUM_BYTES])


def _checksum(library: Path, content: bytes) -> bytes:
    # With the name, so that one cached library cannot pass for another.
    return hashlib.sha256(os.fsencode(library.name) + content).digest()


def cache_root(cache: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(cache or os.path.join(home, "devguard"))).absolute()


def _torch_folder() -> Path:
    return Path(sys.modules["torch"].__path__[0])


def _fingerprint(part: str) -> str:
    # Builds of one release, such as pip's and conda's, differ in nothing but their binaries.
    sizes = [(_torch_folder() / f"lib/lib{n}.so").stat().st_size for n in ("c10", "torch_cpu")]
    identity = (sys.modules["torch"].version.git_version, sizes, platform.machine(), _FLAGS)
    digest = hashlib.sha256(repr(identity).encode())
    for folder in ("abi", part):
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
        f"a C++ compiler is needed once for each build of torch, and {missing}. "
        "Install g++ 12 or newer, or point CXX to it, and run `devguard build`."
    )


def _compile(compiler: list[str], libraries: dict[str, Path]) -> None:
    torch = _torch_folder()
    with contextlib.ExitStack() as cleanup:
        jobs = []
        for part, library in libraries.items():
            # A killed build's compiler may still be writing, so each build has a file of its own.
            for stale in library.parent.glob(f"{library.name}.*.tmp"):
                stale.unlink(missing_ok=True)
            draft = library.with_name(f"{library.name}.{os.getpid()}.tmp")
            cleanup.callback(draft.unlink, missing_ok=True)
            # One translation unit, because parsing torch's headers is most of the work.
            files = sorted((_SOURCES / "guard" / part).glob("*.cc"))
            command = [
                *compiler,
                *_FLAGS,
                _OPTIMIZE[part],
                f"-I{_SOURCES}",
                f"-I{torch / 'include'}",
                # conda keeps the libraries and their headers in the environment's own folders.
                f"-idirafter{(torch / 'lib/libc10.so').resolve().parents[1] / 'include'}",
            ]
            command += [word for file in files[1:] for word in ("-include", str(file))]
            command += [str(files[0]), f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", f"-o{draft}"]
            log = cleanup.enter_context(library.with_suffix(".log").open("w"))
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            jobs.append((process, draft, library))
        for process, draft, library in jobs:
            if process.wait() != 0:
                raise BuildError(
                    f"{compiler[0]} could not compile for this torch; see "
                    f"{library.with_suffix('.log')}. Use g++ 12 or newer, or upgrade devguard."
                )
            with draft.open("r+b") as file:
                # The loader ignores what follows the library, and one rename publishes both.
                file.write(_checksum(library, file.read()))
                file.flush()
                os.fsync(file)
            draft.replace(library)
