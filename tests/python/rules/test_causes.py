"""Findings are told by their cause, and a hint is the user's own code or nothing."""

import re
import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import devguard
from _devguard import torch_versions
from support import launch, notes

TWO_SITES = """
device = "cuda"
for y in torch.utils.data.DataLoader([1.0, 2.0], batch_size=2):
    a = torch.ones(2, device=device) + y
    b = torch.ones(2, device=device) * y
"""


def test_findings_with_one_cause_are_shown_as_one(program):
    broken = program(TWO_SITES)
    with devguard.record() as report:
        broken.run()
    first, second = broken.findings
    assert first.cause == second.cause
    assert len(broken.warnings) == 1
    assert "1 cause, 2 findings" in str(report)
    for text in str(report), report.to_html():
        assert text.count("y = y.to(device)") == 1
        assert f"It also fails at {broken.path}:5." in text


@pytest.mark.parametrize("line", ["x + a + b", "torch.addcmul(x, a, b)"])
def test_two_strays_on_one_line_are_both_named(program, line):
    broken = program(f"a = torch.ones(2)\nb = torch.zeros(2)\nx = torch.ones(2).cuda()\n{line}")
    broken.run()
    assert all(re.search(rf"\b{name} (\(|comes)", broken.finding.message) for name in "ab")
    assert [edit.line for edit in broken.finding.edits] == [2, 3]
    assert "\n".join(broken.warnings).count("Fix, ") == 2


def test_a_view_that_is_written_to_is_never_rebound(program):
    broken = program("""
        table = torch.from_numpy(np.zeros((2, 2), "f"))
        row = table[0]
        row += torch.ones(2).cuda()
        """)
    with pytest.raises(RuntimeError, match="Not migrated"):
        broken.run()
    patches = [broken.finding.edits, *broken.finding.alternatives]
    fixed = {broken.with_edits([replace(broken.finding, edits=p)]).source for p in patches}
    assert all("row = table[0]\n" in text and "row = row" not in text for text in fixed)


def test_a_librarys_own_tensor_gets_no_name_of_the_users(program, tmp_path):
    library = program("def shift(x, unused): return x + torch.ones(2)", "site-packages/shifts.py")
    shift = library.run()["shift"]
    broken = program("shift(torch.ones(2).cuda(), None)")
    broken.run(shift=shift)
    assert (broken.finding.hint, broken.finding.edits) == ("", [])
    assert (broken.finding.inside.file, broken.finding.inside.function) == (
        str(library.path),
        "shift",
    )


def test_no_host_copy_is_offered_in_the_middle_of_a_gradient(program):
    broken = program("""
        out = torch.ones(2, device="cuda", requires_grad=True) * 2
        penalty = np.cosh(out.numpy())
        loss = torch.as_tensor(penalty).sum()
        """)
    with pytest.raises(TypeError) as raised:
        broken.run()
    assert "would cut its gradient" in notes(raised.value)
    assert broken.finding.hint == ""


UNHOOKED = {
    "DataParallel": (
        """
        model = nn.DataParallel(nn.Sequential(nn.Linear(2, 2)).cuda(), device_ids=[0])
        model.module[0] = nn.Linear(2, 2)
        model(torch.ones(2, 2).cuda())
        """,
        "model.module[0] = nn.Linear(2, 2).cuda()",
    ),
    "capturable optimizer": (
        """
        weight = nn.Parameter(torch.ones(2).cuda())
        optimizer = torch.optim.Adam([weight], foreach=False)
        weight.sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["capturable"] = True
        optimizer.step()
        """,
        "optimizer.load_state_dict(optimizer.state_dict())",
    ),
    "transform": (
        """
        from torchvision.transforms import LinearTransformation
        whiten = LinearTransformation(torch.eye(4), torch.zeros(4))
        whiten(torch.ones(1, 2, 2).cuda())
        """,
        'LinearTransformation(torch.eye(4, device="cuda"), torch.zeros(4, device="cuda"))',
    ),
    "legacy constructor": (
        "y = torch.FloatTensor(torch.ones(2).cuda() * 2)",
        "y = (torch.ones(2).cuda() * 2).float()",
    ),
    "exported graph": (
        """
        class Cast(nn.Module):
            def forward(self, x): return x.to(torch.float64)
        torch.export.export(Cast(), (torch.ones(2),)).module()(torch.ones(2).cuda())
        """,
        "move_to_device_pass",
    ),
}


@pytest.mark.parametrize("case", UNHOOKED)
def test_an_error_that_passes_no_hook_is_explained_at_the_top(program, capsys, case):
    source, said = UNHOOKED[case]
    if "torchvision" in source:
        pytest.importorskip("torchvision")
    if case == "exported graph" and torch_versions.is_before(torch.__version__, "2.8"):
        pytest.skip("this torch's graphs do not check devices")
    broken = program(source)
    try:
        broken.run()
    except Exception as error:
        sys.__excepthook__(type(error), error, error.__traceback__)
    assert said in capsys.readouterr().err.rpartition("devguard: ")[2]
    assert broken.finding.action == "raised"


@pytest.mark.gpu
def test_a_quantized_model_on_the_gpu_is_explained(program):
    run = program("""
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
        model.cuda()(torch.ones(1, 2).cuda())
        """).launch()
    assert "Keep the model and its inputs on the CPU" in run.stderr


def test_a_frame_of_cython_is_not_the_users(program):
    text = "raise ValueError('Received incompatible devices for jitted computation')"
    broken = program("exec(compiled)")
    with pytest.raises(ValueError, match="incompatible") as raised:
        broken.run(compiled=compile(text, "library/core.pyx", "exec"))
    sys.__excepthook__(ValueError, raised.value, raised.tb)
    assert broken.finding.inside.file == "library/core.pyx"


def test_another_error_that_speaks_of_devices_is_left_alone(program):
    broken = program("x = torch.ones(2).cuda()\nraise ValueError('no microphone on device 3')")
    with pytest.raises(ValueError, match="microphone") as raised:
        broken.run()
    sys.__excepthook__(ValueError, raised.value, raised.tb)
    assert (notes(raised.value), broken.findings) == ("", [])


def test_pytest_explains_an_error_that_passes_no_hook(program, tmp_path):
    program("def test_cast(): torch.FloatTensor(torch.ones(2).cuda())", "test_cast.py")
    run = launch([sys.executable, "-m", "pytest", "--devguard"], tmp_path, preload=False)
    assert "torch.ones(2).cuda().float()" in run.stdout


LIBRARY = """
def shift(x):
    return x + torch.ones(2)
class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2)
        self.register_buffer("places", torch.arange(4))
    def forward(self):
        return self.table(self.places.clone())
class Average:
    def __init__(self, model):
        self.copy = __import__("copy").deepcopy(model)
    def update(self, model):
        for old, new in zip(self.copy.parameters(), model.parameters()):
            old.data.lerp_(new.data, 0.1)
"""


@pytest.mark.parametrize(
    ("source", "words", "is_to_blame"),
    [
        ("lib.shift(torch.ones(2).cuda())", "others.py:3", True),
        ("net = lib.Lookup()\nnet.table.cuda()\nnet()", "made from net.places", False),
        (
            "net = nn.Linear(2, 2)\nema = lib.Average(net)\nnet.cuda()\nema.update(net)",
            "ema.copy.weight",
            False,
        ),
    ],
    ids=["its own", "a buffer", "a copy from before the move"],
)
def test_a_fault_in_a_library_has_the_users_name_and_the_librarys_line(
    program, tmp_path, source, words, is_to_blame
):
    library = program(LIBRARY, "site-packages/others.py")
    broken = program(source)
    broken.run(lib=SimpleNamespace(**runpy.run_path(str(library.path), run_name="others")))
    assert words in broken.finding.message
    assert "others.py:" in broken.finding.message
    assert ("the library's fault" in broken.finding.message) == is_to_blame
    assert bool(broken.finding.hint) != is_to_blame
