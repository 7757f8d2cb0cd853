"""Tries an untested torch in a process of its own, where a crash harms nobody.

Source that compiles can still rest on something that torch has changed. The verdict is cached, so
that only the first process waits for it.
"""

import hashlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from _devguard import _native, torch_versions
from _devguard.config import compiler
from _devguard.errors import print_line

_PROGRAM = Path(__file__).with_name("self_test_program.py")
_PASSED = "passed"
_TIME_LIMIT_SECONDS = 300


def build_and_test(version: str, cache: str, retry: bool) -> dict[str, Path]:
    record = _record_path(cache)
    if retry or not record.exists():
        _test_once(version, cache, record, retry)
    verdict = record.read_text()
    if verdict != _PASSED:
        raise compiler.BuildError(
            f"torch {version} is not one of the tested releases, and {verdict} "
            f"The newest tested torch is {torch_versions.RELEASES[-1]}. "
            "`devguard build` tries this one again."
        )
    return compiler.build(compiler.PARTS, cache)


def _record_path(cache: str) -> Path:
    """The verdict holds for one build of the parts and of the native module."""
    libraries = [compiler.cached_path(part, cache) for part in compiler.PARTS]
    digest = hashlib.sha256(Path(_native.__file__).read_bytes())
    digest.update("".join(library.name for library in libraries).encode())
    return libraries[0].with_name(f"self-test-{digest.hexdigest()[:16]}.txt")


def _test_once(version: str, cache: str, record: Path, retry: bool) -> None:
    try:
        libraries, verdict = compiler.build(compiler.PARTS, cache), ""
    except compiler.CompileError as error:
        libraries, verdict = {}, str(error)
    with compiler.locked(record.parent):
        if record.exists() and not retry:
            return  # Another process was quicker.
        if not verdict:
            print_line(f"devguard: testing itself on torch {version}. This happens once.")
            verdict = _run(libraries, record.with_suffix(".log"))
        draft = record.with_suffix(".tmp")
        draft.write_text(verdict)
        draft.replace(record)


def _run(libraries: dict[str, Path], log: Path) -> str:
    # The same torch as here, but none of this program's settings, reports or GPUs.
    environment = {k: v for k, v in os.environ.items() if "DEVGUARD_" not in k}
    environment |= {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "DEVGUARD_MODE": "off",
        "DEVGUARD_SIMULATE": "0",
        "CUDA_VISIBLE_DEVICES": "",
    }
    # As text, because devguard would not take a file of its own for a user's program.
    command = [sys.executable, "-c", _PROGRAM.read_text(), *map(str, libraries.values())]
    with log.open("w") as output:
        try:
            status = subprocess.run(
                command,
                cwd="/",
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_TIME_LIMIT_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            return f"devguard's self-test hung on it; see {log}."
    if status < 0:
        return f"devguard's self-test crashed on it ({signal.strsignal(-status)}); see {log}."
    return f"devguard's self-test failed on it; see {log}." if status else _PASSED
