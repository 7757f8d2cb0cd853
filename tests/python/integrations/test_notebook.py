"""Runs notebooks on a real kernel."""

import pytest

from support import REAL_GPU, ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")


def execute(notebook, folder, monkeypatch):
    monkeypatch.setenv("DEVGUARD_SIMULATE", str(int(not REAL_GPU)))
    resources = {"metadata": {"path": str(folder)}}
    nbclient.NotebookClient(notebook, allow_errors=True, resources=resources).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def shown(outputs, kind="text/html"):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


def test_the_example_runs(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    cells = execute(notebook, tmp_path, monkeypatch)
    assert not [output for outputs in cells for output in outputs if output.output_type == "error"]
    html = "".join(page for outputs in cells for page in shown(outputs))
    assert all(rule in html for rule in ("mixed-devices", "host-read", "sync-in-loop"))


def test_a_kernels_life(tmp_path, monkeypatch):
    fault = "y = 1\nx.numpy(), '<b>'"
    sources = [
        "import torch\ndef mix(x):\n    return x + torch.ones(2)",
        "%load_ext devguard\nx = torch.ones(2).cuda()",
        fault,
        "import devguard, importlib\nimportlib.reload(devguard)\n%reload_ext devguard",
        fault,
        "for _ in range(3): mix(x)",
        "%%devguard\n\nx.cpu()\nmix(x).sum().item()",
        "%%devguard\n1 / 0",
        "with devguard.strict(): x.numpy()",
        "devguard.report()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    cells = execute(notebook, tmp_path, monkeypatch)
    for number in (3, 5):
        (html,) = shown(cells[number - 1])
        assert f"host-read at Cell In[{number}]:2" in html
        assert "&lt;b&gt;" in html
    (html,) = shown(cells[5])
    assert "mixed-devices at Cell In[1]:3" in html
    _, report, value = shown(cells[6], "text/plain")
    assert ("1 finding" in report, "Cell In[7]:3  1 d2h" in report, value) == (True, True, "4.0")
    assert cells[7][-1].ename == "ZeroDivisionError"
    assert "Fix, Cell In[9]:1" in "".join(cells[8][-1].traceback)
    assert "The costliest lines" in shown(cells[9])[0]
