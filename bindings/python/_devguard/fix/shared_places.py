"""The places that a run of `devguard fix` really writes to."""

import contextlib
import getpass
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from _devguard.config import compiler, settings
from _devguard.errors import OptionError

# The overlay lets devices through wherever they are. The rest of /dev stays private, because
# people keep data in /dev/shm.
_SYSTEM = ["/proc", "/sys", "/dev/pts", "/dev/mqueue", "/dev/hugepages", "/dev/infiniband"]
# Devices that appear on first use, and the shared memory that libraries open by its path.
_SYSTEM_PREFIXES = [
    "/dev/nvidia",
    *(f"/dev/shm/{name}" for name in ("nccl-", "cuda.shm.", "torch_", "sem.", "psm_", "pym-")),
    *(f"/dev/shm/{name}" for name in ("ucx_", "sm_segment.", "vader_segment.")),
]


def _folder(variable: str, default: str | Path) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable) or default))


def _caches() -> Iterator[Path]:
    """Only those of downloads and compiled code.

    Not all of ~/.cache: programs keep checkpoints there too, and results such as those of
    `datasets.map()`, with which a later run would skip the code that is being tested.
    """
    home = _folder("XDG_CACHE_HOME", "~/.cache")
    hugging_face = _folder("HF_HOME", home / "huggingface")
    with contextlib.suppress(OptionError):  # The program will report it.
        yield compiler.cache_root(settings.resolve(settings.ambient()).cache)
    yield _folder("HF_HUB_CACHE", _folder("HUGGINGFACE_HUB_CACHE", hugging_face / "hub"))
    yield _folder("HF_XET_CACHE", hugging_face / "xet")
    yield _folder("TORCH_HOME", home / "torch") / "hub"
    yield _folder("PYTORCH_KERNEL_CACHE_PATH", home / "torch/kernels")
    yield _folder("TORCH_EXTENSIONS_DIR", home / "torch_extensions")
    yield _folder("TRITON_CACHE_DIR", _folder("TRITON_HOME", "~") / ".triton/cache")
    yield _folder("CUDA_CACHE_PATH", "~/.nv/ComputeCache")
    yield _folder("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")
    yield _folder("UV_CACHE_DIR", home / "uv")
    yield from (home / name for name in ("pip", "matplotlib", "fontconfig", "clip", "whisper"))
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    yield _folder("TORCHINDUCTOR_CACHE_DIR", Path(tempfile.gettempdir(), f"torchinductor_{user}"))


class SharedPlaces:
    def __init__(self, root: Path, command: Sequence[str], writable: Sequence[Path]) -> None:
        """`root` is the sandbox's own folder."""
        named = [Path(os.path.realpath(word)) for word in command[1:] if os.path.isfile(word)]
        users = [Path.cwd(), _folder("HOME", "~").resolve(), root, *named]
        # A variable like TRITON_CACHE_DIR=. does not turn the project into a cache.
        caches = [
            cache
            for cache in (Path(os.path.realpath(cache)) for cache in _caches())
            if not any(path.is_relative_to(cache) for path in users)
        ]
        writable = [Path(os.path.realpath(path)) for path in writable]
        self.paths = [root, *map(Path, _SYSTEM), *caches, *writable]
        self.prefixes = _SYSTEM_PREFIXES + ["/"] * (Path("/") in writable)
        # Landlock allows whole folders. Making or replacing a file takes a right to its folder.
        self.folders = [root, *caches, *(p if p.is_dir() else p.parent for p in writable)]
        self.folders += map(Path, ("/dev", "/proc", "/sys"))
        self.caches = caches
