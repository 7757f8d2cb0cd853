"""CuPy and JAX on a real GPU, and the real cuDF as far as it works without one."""

import functools
import importlib.util
import pickle

import pytest
import torch

import devguard
from support import Program, notes, read_report, stack

START = """
import cupy as cp
host = np.arange(4.0)
gpu = cp.asarray(host)
"""
# The rule, a part of the hint, and a line whose result is 14.
FAULTS = {
    "numpy": ("host-read", "np.asarray(gpu.get())", "result = (np.asarray(gpu) ** 2).sum()"),
    "pandas": ("host-read", "gpu.get()", "import pandas\nresult = (pandas.DataFrame({'a': np.array(gpu)}).a ** 2).sum()"),
    "scikit-learn": ("host-read", "gpu.get()", "from sklearn.metrics import mean_squared_error as mse\nresult = 4 * mse(gpu, 0 * host)"),
    "torch": ("host-read", "torch.from_dlpack(gpu)", "result = torch.from_numpy(gpu).square().sum()"),
    "operator": ("mixed-devices", "gpu * cp.asarray(host)", "result = (gpu * host).sum()"),
    "reflected": ("mixed-devices", "cp.asarray(host) * gpu", "result = (host * gpu).sum()"),
    "in place": ("mixed-devices", "gpu *= cp.asarray(host)", "gpu *= host\nresult = gpu.sum()"),
    "function": ("mixed-devices", "cp.asarray(host)", "result = (cp.concatenate([gpu, host]) ** 2).sum() / 2"),
    "ndimage": ("mixed-devices", "correlate(gpu, cp.asarray(host)", "from cupyx.scipy import ndimage\nresult = ndimage.correlate(gpu, host, mode='constant').max()"),
}  # fmt: skip


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAULTS)
def test_cupy_is_repaired_and_the_hint_cures_it(program, name):
    pytest.importorskip("cupy")
    rule, hint, source = FAULTS[name]
    broken = program(START + source)
    assert float(broken.run()["result"]) == 14
    assert broken.finding.rule == rule
    assert hint in broken.finding.hint
    with devguard.strict():
        assert float(broken.with_hint(broken.finding).run()["result"]) == 14
    with pytest.raises(TypeError) as raised, devguard.strict():
        broken.run()
    assert rule in notes(raised.value)


@pytest.mark.gpu
def test_no_write_is_lost_between_cupy_and_the_host(program):
    pytest.importorskip("cupy")
    assert program(START + "torch.from_numpy(gpu)[0] = 7").run()["gpu"][0] == 7
    with pytest.raises(ValueError, match="read-only"):
        program(START + "np.asarray(gpu)[0] = 7", "alias.py").run()
    with pytest.raises(TypeError):
        program(START + "host += gpu", "out.py").run()


@pytest.mark.gpu
def test_a_cupy_array_that_reaches_compiled_code_is_explained(program):
    pytest.importorskip("cupy")
    run = program(START + "import zlib\nzlib.crc32(gpu)").launch()
    assert "zlib.crc32(gpu.get())" in run.stderr


def test_jaxs_own_device_check_gets_a_finding(tmp_path):
    source = """import jax
a, b = (jax.device_put(1.0, device) for device in jax.devices())
jax.jit(lambda x, y: x + y)(a, b)
"""
    site = {} if importlib.util.find_spec("jax") else {"PYTHONPATH": stack("jax", importable=True)}
    run = Program(tmp_path / "two.py", source, "").launch(
        JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2, **site
    )
    assert "devguard: mixed-devices at two.py:3" in run.stderr


@pytest.mark.gpu
def test_cupys_hooked_functions_still_pickle():
    cupy = pytest.importorskip("cupy")
    assert pickle.loads(pickle.dumps(cupy.concatenate)) is cupy.concatenate


@pytest.mark.gpu
def test_cupy_needs_no_torch(program, tmp_path):
    pytest.importorskip("cupy")
    written = program("")
    written.path.write_text(
        f"import sys, numpy as np{START}print(np.asarray(gpu * host), 'torch' in sys.modules)"
    )
    run = written.launch()
    assert run.stdout == "[0. 1. 4. 9.] False\n", run.stderr
    assert "devguard: 2 findings" in run.stderr


@pytest.mark.gpu
def test_jaxs_silent_copies_are_in_the_ledger_without_torch(program, tmp_path):
    pytest.importorskip("jax")
    written = program("")
    written.path.write_text("""import jax, numpy as np
double = jax.jit(lambda x: x * 2)
for _ in range(3):
    y = double(np.ones(25_000, "float32"))
    np.asarray(y)
""")
    run = written.launch(DEVGUARD_REPORT="report.json", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert "not fully guarded" not in run.stderr
    report = read_report(tmp_path / "report.json")
    rows = {(t["site"]["line"], t["kind"], t["bytes"]) for t in report["transfers"]}
    assert rows >= {(4, "h2d", 300_000), (5, "d2h", 300_000)}, (report, run.stderr)


# A range holds no GPU memory, so the real cuDF can do all this on a machine without a GPU.
CUDF = """import os, site
site.addsitedir(os.environ["PYTHONPATH"])  # numba-cuda installs itself with a .pth file.
import cudf, numpy as np, pyarrow
rows = cudf.RangeIndex(3)
array = np.asarray(rows)
column = pyarrow.array(rows)
items = list(rows)
print(array.tolist(), column.to_pylist(), items)
for kind in (cudf.Series, cudf.DataFrame, cudf.MultiIndex):
    assert (kind.__array__, kind.__arrow_array__) == (rows.__array__.__func__, rows.__arrow_array__.__func__)
assert cudf.Series.__iter__ is rows.__iter__.__func__
"""


@pytest.mark.skipif(
    (torch.version.cuda or "").startswith("12."), reason="this cuDF cannot load beside CUDA 12"
)
def test_cudf_is_repaired_and_the_hints_cure_it(tmp_path):
    site = {"PYTHONPATH": stack("cudf", importable=True), "DEVGUARD_SIMULATE": None}
    broken = Program(tmp_path / "frames.py", CUDF, prelude="")
    run = broken.launch(DEVGUARD_REPORT="report.json", **site)
    assert (run.returncode, run.stdout) == (0, "[0, 1, 2] [0, 1, 2] [0, 1, 2]\n"), run.stderr
    findings = read_report(tmp_path / "report.json")["findings"]
    assert [finding["hint"] for finding in findings] == [
        "array = np.asarray(rows.to_numpy())",
        "column = pyarrow.array(rows.to_arrow())",
        "items = list(rows.to_pandas())",
    ]
    assert not any(finding["edits"][0]["safe"] for finding in findings)
    refused = broken.launch(DEVGUARD_MODE="strict", **site)
    assert refused.returncode != 0 and findings[0]["hint"] in refused.stderr
    cured = functools.reduce(lambda text, f: text.replace(f["source"], f["hint"]), findings, CUDF)
    fixed = Program(tmp_path / "fixed.py", cured, prelude="").launch(DEVGUARD_MODE="strict", **site)
    assert (fixed.returncode, fixed.stdout) == (0, run.stdout), fixed.stderr


# Before 25.6 NotIterable is in cudf.utils.utils, and RangeIndex is no frame.
OLD_CUDF = """import cudf, numpy as np, pandas
class Column(cudf.Series):  # A real one needs a GPU.
    __init__ = lambda self: None
    to_pandas = lambda self: pandas.Series([4, 5])
print(np.asarray(cudf.RangeIndex(3)).tolist(), [item for item in Column()])
"""


def test_an_older_cudf_is_repaired(tmp_path):
    site = {"PYTHONPATH": stack("cudf24", importable=True), "DEVGUARD_SIMULATE": None}
    run = Program(tmp_path / "frames.py", OLD_CUDF, "").launch(RAPIDS_NO_INITIALIZE=1, **site)
    assert (run.returncode, run.stdout) == (0, "[0, 1, 2] [4, 5]\n"), run.stderr
    assert "not fully guarded" not in run.stderr


def test_a_missing_cudf_entry_point_costs_only_itself(tmp_path):
    (tmp_path / "cudf").mkdir()
    (tmp_path / "cudf/__init__.py").write_text("from cudf.core import *")
    (tmp_path / "cudf/core.py").write_text("""
class NotIterable:
    def __iter__(self): raise TypeError("not iterable")
class StringMethods(NotIterable): pass
class Series(NotIterable):
    def to_pandas(self): return [1, 2]
""")
    source = "import cudf\nprint(list(cudf.Series()))\nlist(cudf.StringMethods())"
    run = Program(tmp_path / "frames.py", source, "").launch()
    assert run.stdout == "[1, 2]\n", run.stderr
    assert "lacks __array__, __arrow_array__" in run.stderr.splitlines()[0]
    assert "TypeError: not iterable" in run.stderr and "AttributeError" not in run.stderr
