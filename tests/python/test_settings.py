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
    ],
    ids=["bom", "foreign", "syntax", "utf-16", "name", "no table", "size"],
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
