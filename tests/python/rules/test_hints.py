"""Each hint is applied to its program, which must then pass strict mode."""

import pytest
import torch

import devguard
from hint_cases import CASES, NET
from renaming import renamed


def _source_of(case):
    source = CASES[case][0]
    for library in "sklearn", "scipy", "pandas":
        if library in source:
            pytest.importorskip(library)
    if "jit.trace" in source and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch cannot trace")
    return source


@pytest.mark.parametrize("case", CASES)
def test_hint_cures_the_cause(program, case):
    _, hint, message = CASES[case]
    broken = program(_source_of(case))
    devguard.configure(mode="observe")
    with pytest.raises((RuntimeError, TypeError)):
        broken.run()
    assert broken.finding.hint == hint
    assert message in broken.finding.message
    patches = [broken.finding.edits, *broken.finding.alternatives]
    marks = {edit.safe for patch in patches for edit in patch}
    assert marks == {case == "legacy constructor with a device"}

    is_whole = not broken.finding.further_fixes
    fixed = broken.with_hint(broken.finding) if is_whole else broken.with_edits([broken.finding])
    with devguard.strict():
        fixed.run()
    assert fixed.findings == []


@pytest.mark.parametrize("case", CASES)
def test_names_decide_nothing(program, case):
    def verdict(source, name):
        broken = program(source, name, prelude="")
        with pytest.raises((RuntimeError, TypeError)):
            broken.run()
        finding = broken.finding
        edits = [(edit.line, edit.safe) for edit in finding.edits]
        return finding.rule, finding.site.line, edits

    source = program(_source_of(case)).source
    devguard.configure(mode="observe")
    assert verdict(renamed(source), "renamed.py") == verdict(source, "original.py")


def test_warning_reads_as_documented(program, monkeypatch):
    broken = program(NET.format(member="self.pe = torch.ones(3)", result="x + self.pe"))
    monkeypatch.chdir(broken.path.parent)
    broken.run()
    assert broken.warnings == [
        "devguard: mixed-devices at train.py:9 in forward\n"
        "    return x + self.pe\n"
        "  x is on cuda:0, but Net.pe (float32[3]) is on cpu.\n"
        '  It was made at train.py:6 and is a plain attribute, so .to("cuda") left it behind.\n'
        '  Fix, train.py:6:  self.register_buffer("pe", torch.ones(3), persistent=False)\n'
        "  This edit is unsafe: it could change the result.\n"
        "  Migrated to cuda:0. Repeats are counted, not printed."
    ]
    assert (broken.finding.origin.line, broken.finding.origin.function) == (6, "__init__")


def test_there_is_no_hint_when_the_source_is_gone(program):
    broken = program("y = torch.ones(2).cuda() + torch.ones(2)")
    broken.path.unlink()
    assert broken.run()["y"].tolist() == [2, 2]
    assert broken.finding.hint == ""
    assert broken.finding.edit is None


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: ("# coding: latin-1\n" + text.split("\n", 1)[1]).encode("latin-1"),
    ],
    ids=["crlf", "bom", "latin-1"],
)
def test_hint_does_not_depend_on_how_the_file_was_saved(program, save):
    broken = program("if True:\n\ty = 'é', torch.ones(2).cuda().mul(2).numpy()\n")
    broken.path.write_bytes(save(broken.source))
    broken.run()
    assert broken.finding.hint == "y = 'é', torch.ones(2).cuda().mul(2).cpu().numpy()"


TABLE = """
class Model({base}):
    def __init__(self, *config):
        super().__init__(*config)
        self.head = nn.Linear(2, 2)
        self.table = torch.ones(2)
    def reset(self):
        self.table = {empty}
    def forward(self, x):
        return self.head(x) + self.table
model = {model}
model(torch.ones(2, device="cuda"))
"""


@pytest.mark.parametrize(("empty", "is_buffer"), [("None", True), ("0.0", False)])
def test_an_attribute_that_also_holds_a_number_does_not_become_a_buffer(program, empty, is_buffer):
    broken = program(TABLE.format(base="nn.Module", empty=empty, model="Model().cuda()"))
    broken.run()
    assert ("register_buffer" in broken.finding.hint) == is_buffer
    with devguard.strict():
        broken.with_hint(broken.finding).run()["model"].reset()


@pytest.mark.parametrize(
    ("start", "base", "model"),
    [
        ("import transformers as t", "t.PreTrainedModel", "Model(t.PretrainedConfig()).cuda()"),
        (
            "torch.distributed.init_process_group('gloo', 'file://' + __file__ + '.store', rank=0, world_size=1)",
            "nn.Module",
            "nn.parallel.DistributedDataParallel(Model().cuda())",
        ),
    ],
    ids=["transformers", "DDP"],
)
def test_no_buffer_is_offered_where_it_would_be_overwritten(program, start, base, model):
    if "transformers" in start:
        pytest.importorskip("transformers")
    run = program(start + TABLE.format(base=base, empty="None", model=model)).launch()
    assert "self.table = self.table.to(x.device)" in run.stderr
    assert "register_buffer" not in run.stderr


def test_in_a_forked_worker_the_cure_goes_towards_the_cpu(program):
    source = """
        class Rows(torch.utils.data.Dataset):
            def __init__(self, mean):
                self.rows = torch.ones(2, 2)
                self.mean = mean
            def __len__(self):
                return 2
            def __getitem__(self, i):
                return self.rows[i] - self.mean
        rows = Rows(torch.zeros(2, device="cuda"))
        list(torch.utils.data.DataLoader(rows, num_workers=1, multiprocessing_context="fork"))
        """
    said = program(source).launch().stderr
    assert "a forked worker cannot use CUDA" in said
    assert "self.mean = mean.cpu()" in said
    assert (
        program(source.replace("= mean", "= mean.cpu()")).launch(DEVGUARD_MODE="strict").returncode
        == 0
    )
