"""Settings, baselines and cached libraries that another user could have written."""

import os
import shutil
import tempfile

import pytest

from _devguard import _native
from _devguard.config import compiler, settings, trust
from support import IS_PREBUILT

OTHER = 54321
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    """The folder where the run began."""
    (folder := tmp_path / "work").mkdir()
    for module in settings, trust:
        monkeypatch.setattr(module, "START_FOLDER", str(folder))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return folder


def give(path, owner, group, mode):
    os.chown(path, owner, group)
    path.chmod(mode)


@as_root
@pytest.mark.parametrize(
    ("folder", "file", "is_used"),
    [
        ((0, 0, 0o755), (OTHER, OTHER, 0o644), False),
        ((0, 0, 0o755), (0, 0, 0o666), False),
        ((0, 0, 0o755), (0, OTHER, 0o664), False),
        ((OTHER, OTHER, 0o777), (OTHER, OTHER, 0o644), False),
        ((OTHER, OTHER, 0o755), (OTHER + 1, OTHER, 0o644), False),
        ((0, 0, 0o775), (0, 0, 0o664), True),
        ((OTHER, OTHER, 0o775), (OTHER, OTHER, 0o664), True),
        ((OTHER, OTHER, 0o755), (0, 0, 0o444), True),
    ],
    ids=[
        "another user's",
        "writable by all",
        "shared group",
        "their open folder",
        "a third user's",
        "private group",
        "mounted project",
        "root's",
    ],
)
def test_whose_settings_count(work, capsys, folder, file, is_used):
    (path := work.parent / "pyproject.toml").write_text('[tool.devguard]\nmode = "off"')
    give(work, *folder)
    give(path, *file)
    for _ in range(2):
        assert any(name == "mode" for _, name, _ in settings.ambient()) == is_used
    assert capsys.readouterr().err.count(f"ignoring {path}") == (not is_used)


def test_my_own_open_file_still_makes_the_run_strict(work, capsys):
    (path := work / "pyproject.toml").write_text('[tool.devguard]\nmode = "strict"\nreport = "a"')
    path.chmod(0o666)
    assert settings.ambient()[0][1:] == ("mode", "strict")
    assert "report" not in [name for _, name, _ in settings.ambient()]
    assert "except for its strict mode" in capsys.readouterr().err


def test_an_untrusted_file_cannot_stop_the_program_either(work):
    (path := work / "pyproject.toml").write_text("[tool.devguard\nbroken")
    path.chmod(0o666)
    assert settings.resolve(settings.ambient()).mode == "migrate"


@as_root
def test_another_users_link_to_a_file_of_mine(work):
    (work / "mine").touch()
    (work / "link").symlink_to("mine")
    os.lchown(work / "link", OTHER, OTHER)
    assert (trust.accepts(work / "mine"), trust.accepts(work / "link")) == (True, False)


def test_an_untrusted_baseline_is_not_read(work, capsys):
    (path := work / "known.json").write_text("damaged")
    with pytest.raises(ValueError, match="damaged"):
        settings.load_baseline(str(path))
    path.chmod(0o666)
    settings.load_baseline(str(path))
    assert f"ignoring {path}, because other users can write" in capsys.readouterr().err


@pytest.mark.skipif(IS_PREBUILT, reason="this wheel needs no cache for this torch")
@pytest.mark.parametrize("depth", [0, 1, 2], ids=["library", "folder", "cache"])
def test_a_library_that_others_can_replace_is_compiled_anew(work, monkeypatch, capsys, depth):
    good = compiler.build(["torch"], _native.Options().cache)["torch"]
    planted = work / "shared" / good.parent.name / good.name
    planted.parent.mkdir(parents=True)
    shutil.copy(good, planted)
    [planted, *planted.parents][depth].chmod(0o777)
    # A copy saves the time of a real compile. The last argument is -oFILE.
    (work / "compile").write_text(f'for last; do :; done; cat "{good}" > "${{last#-o}}"')
    os.environ.update(CXX=f"sh {work}/compile", XDG_CACHE_HOME=str(work))
    umask = os.umask(0)
    try:
        built = compiler.build(["torch"], str(work / "shared"))["torch"]
    finally:
        os.umask(umask)
    said = capsys.readouterr().err
    assert "other users can write" in said and "compiling" in said
    assert built.parents[1].name == ("devguard" if depth else "shared")
    assert not any(map(trust.doubt_about, [built, built.parent, built.parents[1]]))


def test_a_shared_default_cache_gives_way_to_a_private_one(work, monkeypatch):
    (work / "devguard").mkdir()
    (work / "devguard").chmod(0o777)
    os.environ["XDG_CACHE_HOME"] = str(work)
    monkeypatch.setattr(tempfile, "tempdir", str(work))
    assert compiler.cache_root("") == work / f"devguard-cache-{os.geteuid()}"
