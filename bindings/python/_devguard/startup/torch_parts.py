"""Finds the libraries that fit the installed torch: in the wheel, in the cache, or by compiling."""

from collections.abc import Sequence
from pathlib import Path

from _devguard import torch_versions
from _devguard.config import checksums, compiler, prebuilt, self_test


def find(parts: Sequence[str], cache: str, retry: bool = False) -> dict[str, Path]:
    """With `retry`, an untested torch that has failed its self-test gets another try."""
    import torch

    version = str(torch.__version__)
    if torch_versions.is_too_old(version):
        raise compiler.BuildError(
            f"torch {version} is not supported. Run: pip install 'torch>={torch_versions.OLDEST}'"
        )
    if not torch_versions.is_tested(version):
        return self_test.build_and_test(version, cache, retry)
    build = (version, torch.version.git_version, torch.compiled_with_cxx11_abi())
    ready = {part: prebuilt.path_of(part, *build) for part in parts}
    missing = [part for part in parts if not checksums.is_intact(ready[part])]
    try:
        return ready | compiler.build(missing, cache)
    except compiler.BuildError as error:
        if damaged := [ready[part] for part in missing if ready[part].exists()]:
            raise compiler.BuildError(
                f"{damaged[0]} is damaged. Install devguard again. To replace it, {error}"
            ) from None
        raise
