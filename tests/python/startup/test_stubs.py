"""Test suites and documentation builds put stubs in the place of GPU libraries."""

import sys

import pytest

from support import launch

NAMES = ["torch", "cupy", "jax", "tensorflow", "dgl", "cudf", "dask", "dask.dataframe", "dask_cudf"]
START = """
import importlib, importlib.machinery, os, pathlib, sys, types, warnings
from unittest.mock import MagicMock, Mock
class Anything(types.ModuleType):
    __path__ = []
    def __getattr__(self, name): return Mock()
class Finder:  # As in Sphinx's autodoc.
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name in names else None
    def create_module(self, spec): return Anything(spec.name)
    def exec_module(self, module): pass
class OldFinder:
    def find_module(self, name, path=None): return self if name in names else None
    def load_module(self, name): return sys.modules.setdefault(name, Anything(name))
def put(make): sys.modules.update({name: make(name) for name in names})
def write():
    for name in names:
        os.makedirs(folder := "stubs/" + name.replace(".", "/"), exist_ok=True)
        pathlib.Path(folder, "__init__.py").touch()
    sys.path.insert(0, "stubs")
def import_all():
    for name in names:
        if sys.modules.get(name, True) is not None:
            module = importlib.import_module(name)
            assert "site-packages" not in str(vars(module).get("__file__")), name
"""
STUBS = {
    "MagicMock": "put(lambda name: MagicMock())",
    "mock of a module": "put(lambda name: Mock(spec=os))",
    "bare module": "put(types.ModuleType)",
    "module of mocks": "put(Anything)",
    "another module": "put(lambda name: types)",
    "None": "put(lambda name: None)",
    "first finder": "sys.meta_path.insert(0, Finder())",
    "later finder": "sys.meta_path.insert(-1, Finder())",
    "empty files": "write()",
}
if sys.version_info < (3, 12):
    STUBS["old finder"] = "warnings.simplefilter('ignore'); sys.meta_path.insert(-1, OldFinder())"


def run(tmp_path, names, *lines, **variables):
    code = "\n".join([START, f"names = {names}", *lines])
    return launch([sys.executable, "-c", code], tmp_path, **variables)


@pytest.mark.parametrize("stub", STUBS)
@pytest.mark.parametrize("armed", ["before", "between", "after"])
def test_stubs_are_left_alone(tmp_path, stub, armed):
    lines = [STUBS[stub], "import_all()"]
    lines.insert(["before", "between", "after"].index(armed), "import devguard")
    use = "with devguard.strict(): print(devguard.report().findings)"
    result = run(tmp_path, NAMES, *lines, use, preload=armed == "before")
    assert (result.returncode, result.stdout, result.stderr) == (0, "[]\n", "")


@pytest.mark.parametrize("stub", ["MagicMock", "bare module", "empty files"])
def test_the_real_torch_is_guarded_beside_stubs_and_after_its_own(tmp_path, stub):
    result = run(
        tmp_path,
        NAMES,
        STUBS[stub],
        "import devguard; import_all()",
        "del sys.modules['torch']; sys.path = [p for p in sys.path if p != 'stubs']",
        "import torch; print(torch.ones(2).cuda().numpy())",
    )
    assert (result.returncode, result.stdout) == (0, "[1. 1.]\n"), result.stderr
    assert result.stderr.startswith("devguard: host-read")
