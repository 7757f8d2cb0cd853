"""Which source the page shows, and what it says in place of the rest."""

import html
import os
import re

import pytest

import devguard
from _devguard.reports import source_files
from sample_report import SCRIPT, loaded, sample


def text_of(report):
    return html.unescape(re.sub("<[^>]*>", "", report.to_html().partition("</style>")[2]))


def link_to_other_file(path):
    path.rename(path.with_suffix(".txt"))
    path.symlink_to(path.with_suffix(".txt"))


def rewritten(text, encoding="utf-8"):
    return lambda path: path.write_bytes(text.encode(encoding))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (os.remove, "it is not on this machine"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "it is not a regular file"),
        (link_to_other_file, "it is not a .py file"),
        (rewritten(SCRIPT + "#" * 1_000_000), "it is over the limit of 1.0 MB"),
        (rewritten(SCRIPT, "latin-1"), "it cannot be read as Python"),
        (rewritten("# coding: hex\n" + SCRIPT), "it cannot be read as Python"),
        (rewritten(SCRIPT + "not ( Python"), "it cannot be read as Python"),
        (rewritten("import os\n" + SCRIPT), "it has changed since the run"),
        (
            rewritten(SCRIPT.replace("+ labels", "- labels")),
            "it has changed since the run (line 10",
        ),
        (rewritten(SCRIPT.replace("print(", "log(")), "it has changed since the run (line 14"),
    ],
)
def test_a_file_that_cannot_be_shown_is_named_and_the_diff_remains(tmp_path, change, reason):
    content = sample(tmp_path)
    assert "import torch" in text_of(loaded(content))
    change(tmp_path / "train.py")
    text = text_of(loaded(content))
    assert f"train.py is not shown, because {reason}" in text
    assert ("import torch" in text, "print(float(total))" in text) == (False, True)


@pytest.mark.parametrize(
    "text",
    [
        SCRIPT[:100].rpartition("def")[0],
        SCRIPT.replace("optimizer", "# optimizer"),
        "x = 1\n" * 20 + SCRIPT,
    ],
    ids=["shorter", "comment", "other function"],
)
def test_a_change_is_noticed_without_findings_too(tmp_path, text):
    content = sample(tmp_path) | {"findings": []}
    (tmp_path / "train.py").write_text(text)
    assert "it has changed since the run" in text_of(loaded(content))


def test_another_encoding_and_other_line_ends(tmp_path):
    content = sample(tmp_path)
    text = SCRIPT.replace('"""Trains a classifier."""', "# coding: latin-1 \f").replace(
        "\n", "\r\n"
    )
    (tmp_path / "train.py").write_bytes(text.encode("latin-1"))
    assert '4model = Net().to("cuda")  # café' in text_of(loaded(content))


def test_a_long_file_is_cut_to_the_lines_that_matter(tmp_path):
    content = sample(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT + f"a = '{'a' * 9000}'\n" + "other = 1\n" * 999)
    text = text_of(loaded(content))
    assert (text.count("other = 1"), "996 lines left out" in text) == (3, True)
    assert ("a" * 300 in text, "a" * 500 in text) == (True, False)


def test_the_number_of_files_is_limited(tmp_path):
    content = sample(tmp_path)
    for number in range(source_files.MAX_FILES):
        (file := tmp_path / f"{number}.py").write_text("pass")
        content["transfers"].append({"site": {"file": str(file), "line": 1}, "kind": "sync"})
    text = text_of(loaded(content))
    assert (text.count("a page shows at most 50 files"), "import torch" in text) == (1, True)


@pytest.mark.parametrize("field", ["line", "column", "end_line", "end_column"])
@pytest.mark.parametrize("value", [-(2**31), 2**31 - 1])
def test_an_edit_that_does_not_fit_gives_way_to_the_hint(tmp_path, field, value):
    content = sample(tmp_path)
    content["findings"][2]["edits"][0][field] = value
    content["findings"][2]["hint"] = "the hint"
    assert "the hint" in text_of(loaded(content))


def test_the_source_of_a_real_run_is_recognised(program):
    written = program("""
        def scale(x):
            return torch.add(
                x,
                torch.ones(2),
            )
        x = scale(torch.ones(2).cuda()); x.numpy()
        host = torch.empty(2, pin_memory=True)
        host.copy_(x, non_blocking=True)
        host.sum()
        w = torch.ones(2, requires_grad=True).cuda()
        try: torch.optim.SGD([w], lr=1)
        except ValueError: pass
        for _ in range(200):
            if x.sum() > 0:
                [x.cpu() for _ in range(2)]
        """)
    with devguard.record() as report:
        written.run()
    assert {"mixed-devices", "host-read", "async-race"} <= {f.rule for f in report.findings}
    text = text_of(report)
    assert ("is not shown" in text, "2def scale(x):" in text) == (False, True)
