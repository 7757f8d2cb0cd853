"""`devguard fix` on notebooks, with a real kernel."""

import json
import subprocess

import pytest

from _devguard.fix.notebook import Notebook
from support import fix

pytestmark = pytest.mark.cold


def notebook(*sources, **metadata):
    def cell(source):
        if source.startswith("# Text"):
            return {"source": source.splitlines(True), "cell_type": "markdown", "metadata": {}}
        rest = {"metadata": {"source": "é"}, "execution_count": None, "outputs": []}
        return dict(source=source.splitlines(True), cell_type="code", **rest)

    return {
        "nbformat": 4,
        "nbformat_minor": 4,
        "metadata": metadata,
        "cells": [*map(cell, sources)],
    }


def test_it_follows_a_stray_across_cells_and_changes_nothing_else(tmp_path):
    cells = [
        "# Text",
        "%env A=1\nimport torch\ndevice = 'cuda'\nmodel = torch.nn.Linear(2, 1).to(device)",
        "\n!echo hello\nx = torch.ones(4, 2)",
        "pwd",
        "%%time\nimport asyncio\nopen('log.txt', 'w').close()\nmodel(x).sum().item()",
        "await asyncio.sleep(0)\nobject()",
    ]
    path = tmp_path / "books/work.ipynb"
    path.parent.mkdir()
    path.write_text(json.dumps(notebook(*cells), indent=2))
    run = fix(tmp_path, "books/work.ipynb")
    assert run.returncode == 0, run.stderr
    assert "Fix, books/work.ipynb cell 3, line 3:" in run.stderr
    assert "mixed-devices at books/work.ipynb cell 5, line 4" in run.stderr
    assert "devguard: verified" in run.stderr
    subprocess.run(["git", "apply"], input=run.stdout, text=True, cwd=tmp_path, check=True)
    cells[2] = cells[2].replace("2)", "2, device=device)")
    assert path.read_text() == json.dumps(notebook(*cells), indent=2)
    assert [*path.parent.iterdir()] == [path]


def test_steps_end_an_endless_cell(tmp_path):
    training = """import torch
model = torch.nn.Linear(2, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.ones(2)).backward()
    optimizer.step()"""
    (tmp_path / "work.ipynb").write_text(json.dumps(notebook(training)))
    run = fix(tmp_path, "--write", "--steps", "2", "work.ipynb")
    assert "up to step 2: strict mode passes, and 2 losses" in run.stderr
    assert "torch.ones(2, device=" in (tmp_path / "work.ipynb").read_text()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("print(1)", "cannot read work.ipynb: Expecting value"),
        ('{"nbformat": 3}', "no notebook of format 4"),
        ('{"nbformat": 4, "cells": 1}', "no valid notebook"),
        (json.dumps(notebook("1", kernelspec={"language": "R"})), "its language is R"),
        (json.dumps(notebook("a = 0", "1 / a")), "work.ipynb cell 2, line 1"),
        (json.dumps(notebook("import os; os._exit(3)")), "fails for another reason"),
    ],
    ids=["script", "old", "broken", "R", "raises", "dies"],
)
def test_what_cannot_be_fixed_says_why(tmp_path, content, reason):
    (tmp_path / "work.ipynb").write_text(content)
    run = fix(tmp_path, "work.ipynb")
    assert (run.returncode, run.stdout) == (2, "")
    assert reason in run.stderr


@pytest.mark.parametrize("layout", [{}, {"indent": 1, "ensure_ascii": False}, {"indent": "\t"}])
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_file_keeps_its_layout(layout, mark, newline):
    def saved(*sources):
        sources = [source.replace("\n", newline) for source in sources]
        return (mark + json.dumps(notebook(*sources), **layout).replace("\n", newline)).encode()

    book = Notebook(saved("a = 1\n", "%pwd\na = 'é\u2028'\nb = a"))
    script = book.script.replace(b"b = a", b"a = +a\nb = a.x")
    assert book.with_script(script) == saved("a = 1\n", "%pwd\na = 'é\u2028'\na = +a\nb = a.x")


def test_a_timed_line_is_edited_and_stays_timed():
    book = Notebook(json.dumps(notebook("if a:\n    %time b = a @ w")).encode())
    after = book.with_script(
        book.script.replace(b"    b = a @ w", b"    f()\n    b = a @ w.cuda()")
    )
    assert json.loads(after) == notebook("if a:\n    f()\n    %time b = a @ w.cuda()")


def test_an_edit_to_a_magic_is_refused():
    book = Notebook(json.dumps(notebook("a = 1\nb = %time a")).encode())
    with pytest.raises(ValueError, match="IPython's own syntax"):
        book.with_script(book.script.replace(b"'a')", b"'a').cuda()"))
