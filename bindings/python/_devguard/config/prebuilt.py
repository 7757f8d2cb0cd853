"""The parts that a wheel from `make wheel` holds ready for known builds of torch."""

from pathlib import Path

from _devguard import paths, torch_versions


def path_of(part: str, version: str, commit: str, has_cxx11_abi: bool) -> Path:
    """PyTorch's CPU and CUDA builds of one commit share their interface, and so a library.

    Other builders, such as conda-forge, record another commit or none.
    """
    abi = "cxx11" if has_cxx11_abi else "cxx98"
    release = torch_versions.release_of(version)
    return Path(paths.PREBUILT, f"{part}-{release}-{commit[:12]}-{abi}.so")
