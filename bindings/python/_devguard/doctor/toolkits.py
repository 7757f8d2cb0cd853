"""The CUDA toolkits, nvcc and CUDA_HOME. Only building an extension depends on them."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from _devguard.doctor.checks import Check, Version, dotted

_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
_VERSION_FILES = {
    "include/cuda.h": r"#define CUDA_VERSION (\d+)0(\d)0\b",
    "version.json": r'"version"\s*:\s*"(\d+)\.(\d+)',
    "version.txt": r"Version (\d+)\.(\d+)",
}


def _version(root: Path) -> Version:
    for name, pattern in _VERSION_FILES.items():
        try:
            found = re.search(pattern, (root / name).read_text("latin-1"))
        except OSError:
            continue
        if found:
            return tuple(map(int, found.groups()))
    return ()


def named_roots() -> list[Path]:
    return [Path(os.environ[name]) for name in _VARIABLES if os.environ.get(name)]


def _nvcc_root() -> Path | None:
    nvcc = shutil.which("nvcc")
    return Path(nvcc).resolve().parent.parent if nvcc else None


def roots() -> list[Path]:
    usual = [*Path("/usr/local").glob("cuda*"), *Path("/opt").glob("cuda*")]
    found = filter(None, [*named_roots(), _nvcc_root(), *sorted(usual)])
    return list(dict.fromkeys(Path(os.path.realpath(root)) for root in found))


def library_folders(root: Path) -> list[Path]:
    return [root / "lib64", root / "lib", root / "extras/CUPTI/lib64"]


def check(torch_cuda: Version) -> Iterator[Check]:
    toolkits = {root: version for root in roots() if (version := _version(root))}
    for root, version in toolkits.items():
        yield Check("toolkit", "ok", f"CUDA {dotted(version)} is in {root}.")
    if not toolkits:
        yield Check("toolkit", "note", "No CUDA toolkit is installed. Wheels bring their own.")

    nvcc = _nvcc_root()
    if nvcc:
        release = f" is from CUDA {dotted(toolkits[nvcc])}" if nvcc in toolkits else " is on PATH"
        yield Check("nvcc", "ok", f"{shutil.which('nvcc')}{release}.")
    else:
        yield Check("nvcc", "note", "nvcc is not on PATH. Only building CUDA code needs it.")

    fitting = [root for root, version in toolkits.items() if version[:1] == torch_cuda[:1]]
    for name in filter(os.environ.get, _VARIABLES):
        root = Path(os.path.realpath(os.environ[name]))
        if root not in toolkits:
            better = next(iter(fitting or toolkits), None)
            hint = f"export {name}={shlex.quote(str(better))}" if better else f"unset {name}"
            yield Check(name, "warning", f"{os.environ[name]} holds no CUDA toolkit.", hint)
        elif nvcc in toolkits and toolkits[nvcc] != toolkits[root]:
            message = f"It names CUDA {dotted(toolkits[root])}, and nvcc is from another release."
            yield Check(name, "warning", message, f'export PATH="${name}/bin:$PATH"')
        else:
            yield Check(name, "ok", f"It names CUDA {dotted(toolkits[root])}.")

    # The order in which torch.utils.cpp_extension looks.
    chosen = Path(os.path.realpath(next(iter(named_roots()), nvcc or "/usr/local/cuda")))
    if torch_cuda and chosen in toolkits and chosen not in fitting:
        yield Check(
            "nvcc",
            "warning",
            f"torch was built for CUDA {dotted(torch_cuda)}, so it cannot build extensions "
            f"with CUDA {dotted(toolkits[chosen])} in {chosen}.",
            f"export CUDA_HOME={shlex.quote(str(fitting[0]))}" if fitting else "",
        )
