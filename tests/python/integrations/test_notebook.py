"""Runs notebooks on a real kernel."""

import sys
from unittest.mock import Mock

import pytest

from support import REAL_GPU, ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

MAGICS = ["%%time", "%%timeit -n 1 -r 1", "%%capture --no-display", "%%prun -q"]


def execute(notebook, folder, monkeypatch):
    monkeypatch.setenv("DEVGUARD_SIMULATE", str(int(not REAL_GPU)))
    resources = {"metadata": {"path": str(folder)}}
    nbclient.NotebookClient(notebook, allow_errors=True, resources=resources).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def run_cells(sources, folder, monkeypatch):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    return execute(notebook, folder, monkeypatch)


def seen(outputs):
    """What a reader sees of a cell."""
    parts = []
    for output in outputs:
        data = output.get("data", {})
        parts += [data.get("text/html") or data.get("text/plain") or output.get("text", "")]
        parts += output.get("traceback", [])
    return "\n".join(parts)


def shown(outputs, kind="text/html"):
    return [output.data[kind] for output in outputs if kind in output.get("data", {})]


def test_the_example_runs(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    cells = execute(notebook, tmp_path, monkeypatch)
    assert not [output for outputs in cells for output in outputs if output.output_type == "error"]
    html = "".join(page for outputs in cells for page in shown(outputs))
    assert all(rule in html for rule in ("mixed-devices", "host-read", "sync-in-loop"))


def test_the_examples_first_cell_installs_what_is_uploaded_to_colab(tmp_path, monkeypatch):
    cells = nbformat.read(ROOT / "examples/tour.ipynb", 4).cells
    source = next(cell.source for cell in cells if cell.cell_type == "code")
    sdist, pip = tmp_path / "torch_devguard-0.1.0.tar.gz", Mock(return_value=Mock(returncode=0))
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as colab:
        colab.setitem(sys.modules, "google.colab", Mock())
        colab.setitem(sys.modules, "google.colab.files", Mock(upload=sdist.touch))
        colab.setattr("subprocess.run", pip)
        colab.setattr("importlib.util.find_spec", lambda name: None)
        exec(source, {})
    assert pip.call_args.args == ([sys.executable, "-m", "pip", "install", str(sdist)],)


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
    cells = run_cells(sources, tmp_path, monkeypatch)
    for number in (3, 5):
        (html,) = shown(cells[number - 1])
        assert f"host-read at Cell In[{number}]:2" in html
        assert "&lt;b&gt;" in html
    (html,) = shown(cells[5])
    assert "mixed-devices at Cell In[1]:3" in html
    report, value = shown(cells[6], "text/plain")
    assert ("1 finding" in report, "Cell In[7]:3  1 d2h" in report, value) == (True, True, "4.0")
    assert cells[7][-1].ename == "ZeroDivisionError"
    assert "Fix, Cell In[9]:1" in "".join(cells[8][-1].traceback)
    assert "The costliest lines" in shown(cells[9])[0]


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """The outputs of one kernel's cells, by name."""
    sources = {
        "imports": "import devguard, torch",
        # Forked workers can use the GPU only while their parent has not.
        "loader": "%%devguard\nread = lambda _: torch.ones(2).cuda().numpy().tolist()\n"
        "batches = list(torch.utils.data.DataLoader([1, 2], num_workers=2, collate_fn=read))",
        "plain loader": "batches = list(torch.utils.data.DataLoader([1, 2], num_workers=2, "
        "collate_fn=read))",
        "start": "x = torch.ones(2).cuda()",
        "repaired": "%%devguard\nx.numpy()",
        "strict": "%%devguard strict\nx.numpy()",
        "after strict": "x.numpy();",
        "clean": "%%devguard strict  # no faults\nx.sum().item()",
        "swallowed": "%%devguard strict\ndef read(): x.numpy()\ntry: read()\nexcept Exception: pass",
        "misspelt": "%%devguard strcit\nprint('ran')",
        "where": "print(devguard.where(x))\ndevguard.where(x)",
        **{
            magic: f"{magic}\ntotal = (x + torch.ones(2)).sum().item()\nassert total == 4"
            for magic in MAGICS
        },
        "%time": "%time (x + torch.ones(2)).sum().item()",
        "two strays": "a = torch.ones(2)\nb = torch.ones(2)\ny = x + a + b\ndevguard.report()",
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        outputs = run_cells(sources.values(), tmp_path_factory.mktemp("kernel"), monkeypatch)
    return dict(zip(sources, outputs, strict=True))


@pytest.mark.parametrize(
    "name", ["repaired", "strict", "swallowed", pytest.param("loader", marks=pytest.mark.simulated)]
)
def test_the_magic_shows_a_finding_once_and_counts_it(cells, name):
    text = seen(cells[name])
    assert (text.count("numpy can only read host memory"), "1 finding" in text) == (1, True), text
    assert "cell_magic.py" not in text


@pytest.mark.simulated
def test_a_cell_shows_the_finding_of_its_workers_once(cells):
    assert seen(cells["plain loader"]).count("numpy can only read host memory") == 1


def test_the_magic_can_be_strict_for_one_cell(cells):
    assert cells["strict"][-1].ename == "TypeError"
    assert cells["swallowed"][-1].ename == "DeviceError"
    assert "Copied to the host" in seen(cells["after strict"])
    assert shown(cells["clean"], "text/plain")[-1] == "2.0"


@pytest.mark.parametrize("magic", [*MAGICS, "%time"])
def test_code_under_ipythons_magics_is_repaired(cells, magic):
    assert "error" not in [output.output_type for output in cells[magic]]
    assert "mixed-devices at" in seen(cells[magic])


def test_the_magic_refuses_a_bad_argument(cells):
    assert seen(cells["misspelt"]).strip() == (
        "UsageError: %%devguard takes no argument, or 'strict', not 'strcit'. The cell was not run."
    )


def test_cells_go_by_their_names(cells):
    assert "on cuda:0, from Cell In[4]:1" in seen(cells["where"])
    assert "ipykernel_" not in seen(cells["where"]) + seen(cells["two strays"])
