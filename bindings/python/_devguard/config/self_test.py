"""Tries an untested torch in a process of its own, where a crash harms nobody.

Source that compiles can still rest on something that torch has changed. The verdict is cached, so
that only the first process waits for it.
"""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from _devguard import _native, paths, torch_versions
from _devguard.config import compiler, trust
from _devguard.errors import print_line

_PROGRAM = Path(paths.PACKAGE, "startup/self_test_program.py")
_TIME_LIMIT_SECONDS = 300
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)

# A record holds one of these words. With any other content, it counts as missing.
_PASSED = "passed"
_FAILURES = {
    "uncompiled": "devguard could not be compiled for it, which also needs g++ 11 or newer",
    "crashed": "devguard's self-test crashed on it",
    "failed": "devguard's self-test failed on it",
}


def build_and_test(version: str, cache: str, retry: bool) -> dict[str, Path]:
    record = _record_path(cache)
    if retry or not _verdict_in(record):
        _test_once(version, cache, record, retry)
    if failure := failure_in(record, version):
        raise compiler.BuildError(failure)
    return compiler.build(compiler.PARTS, cache)


def failure_in(record: Path, version: str) -> str:
    if reason := _FAILURES.get(_verdict_in(record)):
        return (
            f"torch {version} is not one of the tested releases, and {reason}; see the logs in "
            f"{record.parent}. The newest tested torch is {torch_versions.RELEASES[-1]}. "
            "`devguard build` tries this one again."
        )
    return ""


def latest_record(release: str, cache: str) -> Path | None:
    """For the doctor. It does not import torch, and so cannot know the exact name."""
    records = compiler.cache_root(cache).glob(f"torch-{release}*/self-test-*.txt")
    return max(records, key=os.path.getmtime, default=None)


def _verdict_in(record: Path) -> str:
    with contextlib.suppress(OSError):
        verdict = record.read_text(errors="replace")
        if verdict in (_PASSED, *_FAILURES) and trust.accepts(record):
            return verdict
    return ""


def _record_path(cache: str) -> Path:
    """The verdict holds for one build of the parts and of the native module."""
    libraries = [compiler.cached_path(part, cache) for part in compiler.PARTS]
    digest = hashlib.sha256(Path(_native.__file__).read_bytes())
    digest.update("".join(library.name for library in libraries).encode())
    return libraries[0].with_name(f"self-test-{digest.hexdigest()[:16]}.txt")


def _test_once(version: str, cache: str, record: Path, retry: bool) -> None:
    try:
        libraries = compiler.build(compiler.PARTS, cache)
    except compiler.CompileError:
        libraries = {}
    with compiler.locked(record.parent):
        if retry or not _verdict_in(record):  # Another process may have been quicker.
            log, draft = record.with_suffix(".log"), record.with_suffix(".tmp")
            draft.write_text(_run(version, libraries, log) if libraries else "uncompiled")
            draft.chmod(0o644)
            draft.replace(record)


def _run(version: str, libraries: dict[str, Path], log: Path) -> str:
    print_line(f"devguard: testing itself on torch {version}. This happens once.")
    # The same torch and devguard as here, but none of this program's modules, settings or GPUs.
    environment = {k: v for k, v in os.environ.items() if "DEVGUARD_" not in k}
    homes = (Path(folder).parent for folder in (sys.modules["torch"].__path__[0], paths.PACKAGE))
    environment |= {
        "PYTHONPATH": os.pathsep.join([*map(str, homes), os.environ.get("PYTHONPATH", "")]),
        "PYTHONWARNINGS": "",
        "DEVGUARD_MODE": "off",
        "DEVGUARD_SIMULATE": "0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    # As text, because devguard would not take a file of its own for a user's program.
    command = [sys.executable, "-c", _PROGRAM.read_text(), *map(str, libraries.values())]
    with log.open("w") as errors:
        try:
            child = subprocess.run(
                command,
                cwd=log.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                timeout=_TIME_LIMIT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return "failed"
    if -child.returncode in _CRASHES:
        return "crashed"
    if child.returncode < 0:
        raise compiler.BuildError(f"the self-test on torch {version} was killed. Run this again.")
    # The status alone would not do: it reads 0 in a program that ignores SIGCHLD.
    has_passed = child.returncode == 0 and child.stdout.endswith(f"{_PASSED}\n".encode())
    return _PASSED if has_passed else "failed"
