"""What the installed package holds, and how it says to install it again."""

import json
import shutil
import sys
from importlib import metadata

import pytest

from _devguard import paths
from _devguard.config import install_source
from support import COMMAND, IS_PREBUILT, ROOT, launch

needs_prebuilt = pytest.mark.skipif(not IS_PREBUILT, reason="needs the wheel of `make wheel`")
FAULT = "import devguard, torch; print((torch.ones(2, device='cuda') + torch.ones(2)).tolist())"
NO_COMPILER = {"CXX": None, "PATH": "/nowhere", "DEVGUARD_CACHE": "/dev/null/cache"}


@needs_prebuilt
def test_it_repairs_with_no_compiler_and_no_cache(tmp_path):
    run = launch([sys.executable, "-c", FAULT], tmp_path, **NO_COMPILER)
    assert run.stdout == "[2.0, 2.0]\n", run.stderr
    assert "are prebuilt" in launch([*COMMAND, "doctor"], tmp_path, **NO_COMPILER).stdout


@needs_prebuilt
def test_another_commit_of_the_release_is_not_given_the_prebuilt_parts(tmp_path):
    code = "import torch; torch.version.git_version = 'Unknown'; import devguard; print('ran')"
    run = launch([sys.executable, "-c", code], tmp_path, **NO_COMPILER)
    assert run.stdout == "ran\n"
    assert "a C++ compiler is needed once for this build of torch" in run.stderr


@needs_prebuilt
def test_a_damaged_prebuilt_part_is_never_loaded(tmp_path):
    shutil.copytree(paths.PACKAGE, tmp_path / "_devguard")
    for library in tmp_path.glob("_devguard/prebuilt/*.so"):
        library.write_bytes(library.read_bytes()[:30_000])
    code = "import torch, devguard; print('ran')"
    run = launch([sys.executable, "-c", code], tmp_path, **NO_COMPILER)
    assert (run.returncode, run.stdout) == (0, "ran\n")
    assert ".so is damaged. Install devguard again." in run.stderr


def test_the_wheel_has_the_licences_of_what_it_links():
    files = metadata.files(install_source.DISTRIBUTION)
    texts = {f.parts[2]: f.read_text() for f in files if f.parts[1:2] == ("licenses",)}
    assert "Apache License" in texts["abseil"]
    assert "Niels Lohmann" in texts["nlohmann-json"]
    assert "Wenzel Jakob" in texts["pybind11"]
    assert texts["NOTICES.md"] == (ROOT / "NOTICES.md").read_text()
    if IS_PREBUILT:
        assert "Redistribution and use" in texts["pytorch"]
        assert "RUNTIME LIBRARY EXCEPTION" in texts["libstdc++"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"url": "file://HERE/my%20checkout", "dir_info": {}}, "'HERE/my checkout'"),
        ({"url": "https://example.org/a.whl", "archive_info": {}}, "https://example.org/a.whl"),
        (
            {"url": "https://example.org/a.git", "vcs_info": {"vcs": "git", "commit_id": "12ab"}},
            "git+https://example.org/a.git@12ab",
        ),
        ({"url": "file://HERE/gone.whl", "archive_info": {}}, ".  # In a checkout of devguard."),
        (None, ".  # In a checkout of devguard."),
    ],
    ids=["folder", "wheel", "repository", "deleted wheel", "no record"],
)
def test_the_install_command_names_where_it_came_from(tmp_path, monkeypatch, record, expected):
    info = tmp_path / "torch_devguard-1.dist-info"
    for folder in info, tmp_path / "my checkout":
        folder.mkdir()
    (info / "METADATA").write_text("Name: torch-devguard\nVersion: 1\n")
    if record:
        (info / "direct_url.json").write_text(json.dumps(record).replace("HERE", str(tmp_path)))
    monkeypatch.syspath_prepend(tmp_path)
    assert install_source.command() == f"pip install {expected}".replace("HERE", str(tmp_path))
