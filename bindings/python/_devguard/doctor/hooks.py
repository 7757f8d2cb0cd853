"""Whether devguard itself can guard this interpreter, short of importing torch."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from _devguard import paths, torch_versions
from _devguard.config import checksums, compiler, install_source, prebuilt, self_test, settings
from _devguard.doctor.checks import Check
from _devguard.doctor.packages import Environment, Package, constants
from _devguard.errors import OptionError


def _preload() -> Check:
    library = Path(paths.PRELOAD_LIBRARY)
    # LD_PRELOAD splits at spaces, and a relative path has none.
    child = subprocess.run(
        [sys.executable, "-P", "-c", "import sys; sys.exit('_devguard' not in sys.modules)"],
        cwd=library.parent,
        env=os.environ
        | {"LD_PRELOAD": f"./{library.name}", "DEVGUARD_REPORT": "", "DEVGUARD_TIMELINE": ""},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode == 0:
        return Check("devguard", "ok", f"{library.name} arms a new Python process.")
    message = f"{library} does not arm a new Python process.\n{child.stderr}".strip()
    return Check(
        "devguard", "fault", message, install_source.command("--force-reinstall", "--no-deps")
    )


def _is_prebuilt(torch: Package) -> bool:
    try:
        commit = constants(torch.site / "torch/version.py")["git_version"]
    except (OSError, SyntaxError, KeyError):
        return False  # The check of torch itself reports this.
    abi = torch_versions.index_build_has_cxx11_abi(torch.version)
    return checksums.is_intact(prebuilt.path_of("torch", torch.version, commit, abi))


def _torch_hooks(environment: Environment) -> Check:
    try:
        cache = settings.resolve(settings.ambient()).cache
    except OptionError as error:
        return Check("devguard", "fault", str(error).removeprefix("devguard: "))
    torch = environment.find("torch")
    if torch is None:
        return Check("devguard", "note", "torch is not installed, so there is nothing to compile.")
    if torch_versions.is_too_old(torch.version):
        hint = f"{torch.pip} install 'torch>={torch_versions.OLDEST}'"
        return Check("devguard", "fault", f"torch {torch.version} is too old to be guarded.", hint)
    if _is_prebuilt(torch):
        return Check("devguard", "ok", f"The hooks for torch {torch.version} are prebuilt.")
    release = torch_versions.release_of(torch.version)
    record = None if torch_versions.is_tested(release) else self_test.latest_record(release, cache)
    if record and (failure := self_test.failure_in(record, torch.version)):
        return Check("devguard", "fault", f"The guard stays off: {failure}", "devguard build")
    try:
        found = compiler.find_compiler()[0]
    except compiler.BuildError as error:
        # The exact file's name depends on the imported torch, so any build for this release counts.
        cached = compiler.cache_root(cache).glob(f"torch-{release}*/torch-*.so")
        if any(map(checksums.is_intact, cached)):
            return Check("devguard", "ok", f"The hooks for torch {release} are compiled already.")
        reason = str(error)
        return Check("devguard", "fault", reason[0].upper() + reason[1:], "apt-get install g++")
    return Check(
        "devguard", "ok", f"{found} is there to compile the hooks for torch {torch.version}."
    )


def check(environment: Environment) -> Iterator[Check]:
    yield _preload()
    yield _torch_hooks(environment)
