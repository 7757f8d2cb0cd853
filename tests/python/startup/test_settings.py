import re
import sys

import pytest

import devguard
from _devguard import _native
from support import ROOT, launch

SHOW = "import json; print(json.loads(devguard.report().to_json())['mode'])"


def mode(tmp_path, code="", **variables):
    return launch([sys.executable, "-c", f"import devguard\n{code}\n{SHOW}"], tmp_path, **variables)


def test_configure_wins_over_the_environment_and_that_over_the_file(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.devguard]\nMode = " Off"\nuser-code = ["a", "b"]'
    )
    below = tmp_path / "src"
    below.mkdir()
    assert mode(below).stdout == "off\n"
    assert mode(below, DEVGUARD_MODE=" OBSERVE ").stdout == "observe\n"
    assert (
        mode(below, "devguard.configure(mode='strict')", DEVGUARD_MODE="off").stdout == "strict\n"
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'\xef\xbb\xbf[tool.devguard]\r\nmode = "off"\r\n', "off"),
        (b"[tool.other\nbroken", "migrate"),
        (b"[tool.devguard]\nmode = off", "pyproject.toml is not valid TOML"),
        ('[tool.devguard]\nmode = "off"'.encode("utf-16"), "not valid TOML in UTF-8"),
        (b"[tool.devguard]\nmdoe = 'off'", "pyproject.toml: unknown option 'mdoe'"),
        (b"[tool]\ndevguard = 1", "write the options under [tool.devguard]"),
        (b"# devguard" + b" " * 1_000_000, "over the limit"),
        (b"#" * 999_996 + b"devguard", "over the limit"),
        (b"# other" + b" " * 3_000_000, "migrate"),
    ],
    ids=[
        "bom",
        "foreign",
        "syntax",
        "utf-16",
        "name",
        "no table",
        "size",
        "late mention",
        "foreign size",
    ],
)
def test_project_files(tmp_path, content, expected):
    (tmp_path / "pyproject.toml").write_bytes(content)
    run = mode(tmp_path)
    assert expected in (run.stdout or run.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (
            {"DEVGUARD_MODE": "strcit"},
            "DEVGUARD_MODE: unknown mode 'strcit'. Did you mean 'strict'?",
        ),
        ({"DEVGUARD_REPROT": "r.json"}, "Did you mean 'report'?"),
        ({"DEVGUARD_REPORT": "absent/r.json"}, "absent/r.json: No such file or directory. Set"),
        ({"DEVGUARD_REPORT": "."}, "Is a directory"),
    ],
)
def test_a_bad_option_stops_a_preloaded_program_before_it_runs(program, variables, message):
    run = program("print('ran')").launch(**variables)
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1)
    assert message in run.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report = false", "report takes one path as a string, not False"),
        ("timeline = true", "timeline takes one path"),
        ("baseline = 0", "baseline takes one path"),
        ("cache = 2024-01-01", "cache takes one path"),
        ("report = { path = 'r.json' }", "report takes one path"),
        ("report = ['a.json', 'b.json']", "report takes one path"),
        ("user_code = ['lib', true]", "user_code takes a string or a list of strings"),
        ("simulate = true", "simulate takes a number"),
        ('mode = "strict\\noff"', "unknown mode"),
        ('report = "a\\u0000b"', "null character"),
        pytest.param("x = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep array"),
        pytest.param("mode" + ".a" * 3000 + " = 1", "devguard: ", id="deep table"),
    ],
)
def test_a_bad_value_in_the_file_gives_one_line(program, tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.devguard]\n{line}")
    run = program("print('ran')").launch()
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "", 1), run.stderr
    assert message in run.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pyproject.toml", "train.py"]


def test_configure_refuses_a_value_of_the_wrong_type():
    with pytest.raises(devguard.OptionError, match="report takes one path"):
        devguard.configure(report=False)


@pytest.mark.parametrize("bad", [{"DEVGUARD_MODE": "strcit"}, {"DEVGUARD_REPORT": "r" * 70_000}])
def test_bad_settings_wait_for_a_gpu_library(tmp_path, bad):
    probe = "import ctypes\ntry: ctypes.CDLL('libcudart.so.1')\nexcept OSError: print('absent')\n"
    run = launch([sys.executable, "-c", probe], tmp_path, preload=True, **bad)
    assert (run.returncode, run.stdout, run.stderr) == (0, "absent\n", "")
    run = launch([sys.executable, "-c", probe + "import torch"], tmp_path, preload=True, **bad)
    assert (run.returncode, run.stdout, len(run.stderr.splitlines())) == (2, "absent\n", 1)


def test_configure_applies_all_or_nothing():
    with pytest.raises(devguard.OptionError, match="Did you mean 'suppress'"):
        devguard.configure(mode="off", supress="host-read")
    assert _native.Options().mode == "migrate"


def test_the_docs_list_the_option_table():
    rows = re.findall(
        r"^\| `(\w+)` \| (.*?) \| (.*) \|$", (ROOT / "docs/options.md").read_text(), re.M
    )
    table = _native.option_table()
    assert rows == [
        (name, f"`{default}`" if default else "none", text) for name, default, text in table
    ]
