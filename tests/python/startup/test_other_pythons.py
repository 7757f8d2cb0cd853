"""The preload in interpreters that devguard cannot guard.

They are looked for on PATH and among pyenv's versions.
"""

import functools
import os
import shutil
from pathlib import Path

import pytest

from support import launch

OLD = ["3.6", "3.7", "3.8", "3.9", "3.10"]
FREE_THREADED = "3.*t"
unsupported = pytest.mark.parametrize("version", [*OLD, FREE_THREADED])


@functools.cache
def find(version):
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    for folder in [*pyenv.glob("versions/*/bin"), *map(Path, os.get_exec_path())]:
        for python in filter(shutil.which, folder.glob(f"python{version}")):
            # pyenv's shims exist also for versions that are not selected.
            if launch([python, "-c", ""], folder).returncode == 0:
                return python
    return None


@pytest.fixture
def python(version, tmp_path):
    if find(version) is None:
        pytest.skip(f"needs python{version}")
    for library in ("torch", "cupy"):
        (tmp_path / f"{library}.py").touch()

    def run(code, *flags, preload=True, **variables):
        result = launch([find(version), *flags, "-c", code], tmp_path, preload, **variables)
        return result.returncode, result.stdout, result.stderr

    return run


@unsupported
@pytest.mark.parametrize("imports", ["torch, cupy", "cupy"])
def test_a_gpu_library_brings_one_line_and_fails_strict_mode(python, version, imports):
    code = f"import {imports}; print('ran')"
    reason = "free-threaded" if version == FREE_THREADED else f"Python {version} is too old"
    for mode, expected in [(None, (0, "ran\n")), ("strict", (1, ""))]:
        status, output, errors = python(code, DEVGUARD_MODE=mode)
        assert (status, output) == expected
        assert len(errors.splitlines()) == 1 and reason in errors
    assert python(code, DEVGUARD_MODE="off") == (0, "ran\n", "")


@pytest.mark.parametrize("version", ["2.7", *OLD, FREE_THREADED])
@pytest.mark.parametrize("flags", [[], ["-E"], ["-S"], ["-X", "dev"], ["-W", "error"]], ids=str)
def test_other_programs_notice_nothing(python, flags):
    code = """import sys
try: import sitecustomize; print(sitecustomize.__file__)
except ImportError as error: print(error)
print(getattr(sys, "_is_gil_enabled", bool)())
"""
    if flags == ["-S"]:
        code = code.splitlines()[0] + "\n" + code.splitlines()[-1]
    variables = {"DEVGUARD_MODE": "strict", "DEVGUARD_REPORT": "report.json"}
    assert python(code, *flags, **variables) == python(code, *flags, preload=False)


@unsupported
@pytest.mark.parametrize("body", ["print('customized')", "1 / 0", "import absent"])
def test_the_real_sitecustomize_runs_as_it_would(python, tmp_path, body):
    (tmp_path / "sitecustomize.py").write_text(body)
    code = "import sys; print(sys.modules.get('sitecustomize'))"
    assert python(code, PYTHONPATH=tmp_path) == python(code, preload=False, PYTHONPATH=tmp_path)
