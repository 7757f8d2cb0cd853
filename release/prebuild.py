"""Compiles the parts that use libtorch for one release of torch, from its headers alone.

Usage: prebuild.py RELEASE TOOLCHAIN OUT. `make wheel` calls it.
"""

import runpy
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from _devguard import torch_versions
from _devguard.config import checksums, compiler, prebuilt

ROOT = Path(__file__).resolve().parents[1]


def fetch_headers(release: str, folder: Path) -> None:
    """Keeps only the headers, version.py and the licence of a wheel of nearly a gigabyte."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--dest", scratch]
        # The headers are the same for every Python, and each release has a wheel for this one.
        wanted = ["--only-binary=:all:", "--python-version=3.12", f"torch=={release}"]
        subprocess.run([*pip, *wanted], check=True)
        unpacked = Path(scratch, "unpacked")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            names = wheel.namelist()
            kept = [n for n in names if n.startswith(("torch/include/", "torch/version.py"))]
            wheel.extractall(unpacked, kept)
            licence = min(
                (n for n in names if n.endswith("/LICENSE") and "dist-info" in n), key=len
            )
            (unpacked / "torch/LICENSE").write_bytes(wheel.read(licence))
        (unpacked / "torch").rename(folder)


def make_empty_libraries(cxx: Path, folder: Path) -> None:
    """The linker needs only their names. The loader finds the real ones, which torch has loaded."""
    folder.mkdir(exist_ok=True)
    for name in "libc10.so", "libtorch_cpu.so":
        empty = [cxx, "-shared", "-xc", "/dev/null", f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run(empty, check=True)


def runtime_arguments(toolchain: Path) -> list[str | Path]:
    """These parts share torch's C++ runtime, which may be as old as manylinux_2_28 allows.

    So they link against one of that age, and carry only the few functions that it lacks.
    """
    newer = next(toolchain.glob("compiler/lib/gcc/*/*/libstdc++.a"))
    return [toolchain / "runtime/lib/libstdc++.so", newer, "-Wl,--exclude-libs,ALL,--gc-sections"]


def main(release: str, toolchain: Path, out: Path) -> None:
    cxx = toolchain / "compiler/bin/x86_64-conda-linux-gnu-g++"
    torch = out / "torch"
    out.mkdir(parents=True, exist_ok=True)
    if not torch.exists():
        fetch_headers(release, torch)
    make_empty_libraries(cxx, torch / "lib")
    commit = runpy.run_path(str(torch / "version.py"))["git_version"]
    abi = torch_versions.index_build_has_cxx11_abi(release)
    for part in compiler.PARTS:
        draft = out / f"{part}.tmp"
        arguments = [*compiler.arguments(part, ROOT, torch, abi), *runtime_arguments(toolchain)]
        # __FILE__ is in torch's error messages, and would name the folders of this build.
        relative = [f"-ffile-prefix-map={folder}/=" for folder in (ROOT, torch / "include")]
        subprocess.run(
            [cxx, "-Wl,--no-as-needed", *arguments, *relative, "-s", "-o", draft], check=True
        )
        checksums.publish(draft, out / prebuilt.path_of(part, release, commit, abi).name)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute(), Path(sys.argv[3]).absolute())
