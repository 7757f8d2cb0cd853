"""`devguard fix`. Each of its runs imports torch, so one test covers several things where it can."""

import os
import subprocess
import sys

import pytest

import devguard
from _devguard.fix.sources import Sources
from support import fix

TRAINING = """
from model import Net
device = "cuda"
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in torch.utils.data.DataLoader([(torch.randn(3), 1)] * 4, batch_size=2):
    x = x.to(device)
    out = model(x)
    F.cross_entropy(out, y).backward()  # the labels stay behind
    optimizer.step()
    print((out.argmax(1) == y).sum().item())
"""
MODEL = """
class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.shift = torch.ones(2)  # not a buffer

    def forward(self, x):
        return super().forward(x) + self.shift
"""
MIX = "x = torch.ones(2)\ny = torch.ones(2).cuda() + x\n"


def test_prints_a_verified_diff_and_changes_nothing(program, tmp_path):
    train, model = program(TRAINING), program(MODEL, "model.py")
    subprocess.run([sys.executable, "-m", "py_compile", model.path], check=True)
    (bytecode,) = (tmp_path / "__pycache__").iterdir()
    before = [path.read_bytes() for path in (train.path, model.path, bytecode)]
    run = fix(tmp_path, "train.py", "--token", "hf_secret")
    assert run.returncode == 0, run.stderr
    assert "hf_secret" not in run.stderr
    assert [path.read_bytes() for path in (train.path, model.path, bytecode)] == before
    assert "2 causes, 3 findings" in run.stderr
    assert "verified on" in run.stderr
    assert "strict mode passes, and 2 losses, 2 host values and 2 printed lines equal" in run.stderr
    subprocess.run(["git", "apply"], input=run.stdout, text=True, cwd=tmp_path, check=True)
    assert train.path.read_text() == train.source.replace(
        "    x = x.to", "    y = y.to(device)\n    x = x.to"
    )
    assert '("shift", torch.ones(2), persistent=False)  # not a buffer' in model.path.read_text()


def test_steps_end_an_endless_test_without_its_clean_up(program, tmp_path):
    program(
        """
        def test_training():
            model = nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            try:
                while True:
                    model(torch.randn(2).cuda()).backward()
                    optimizer.step()
            finally:
                open("checkpoint", "w")
        """,
        "test_training.py",
    )
    (tmp_path / "pytest.ini").write_text(
        # On a real GPU, torch warns when autograd's thread first uses cuBLAS.
        "[pytest]\nfilterwarnings =\n  error\n  ignore:Attempting to run cuBLAS\naddopts = -p no:benchmark"
    )
    run = fix(tmp_path, "--steps", "3", "--", sys.executable, "-m", "pytest", "test_training.py")
    assert "+    model = nn.Linear(2, 1).cuda()" in run.stdout, run.stderr
    assert "up to step 3: strict mode passes, and 3 losses" in run.stderr
    assert not (tmp_path / "checkpoint").exists()


def test_declines_where_the_cure_would_lose_a_write(program, tmp_path):
    program("weights = torch.ones(2).cuda()\nview = weights.numpy()\nview[0] = 0")
    run = fix(tmp_path, "--write", "train.py")
    assert (run.returncode, run.stdout) == (1, "")
    assert "might change the result" in run.stderr


@pytest.mark.parametrize(
    ("source", "words", "said"),
    [
        ("raise KeyError('size')", [], "fails for another reason"),
        ("import time; time.sleep(99)", ["--timeout", "0.5"], "ran for more than 0.5 s"),
        ("print()", [], "loaded no GPU library"),
        ("", ["--steps", "1.5"], "--steps needs a whole number"),
        ("", ["--mode", "off"], "sets --mode itself"),
        ("", ["--from", "report.json"], "name one script"),
        ("", ["--unsafe"], "--unsafe goes with --from"),
    ],
)
def test_status_2_names_the_reason(tmp_path, source, words, said):
    (tmp_path / "train.py").write_text(source)
    run = fix(tmp_path, *words, "train.py")
    assert (run.returncode, run.stdout) == (2, "")
    assert said in run.stderr


def recorded(broken):
    with devguard.record() as report:
        broken.run()
    (broken.path.parent / "report.json").write_text(report.to_json())


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.rstrip().encode("utf-8-sig"),
        lambda text: ("# coding: latin-1\n" + text.split("\n", 1)[1]).encode("latin-1"),
    ],
    ids=["crlf", "bom and no last newline", "latin-1"],
)
def test_a_file_keeps_the_form_that_it_was_saved_in(program, tmp_path, save):
    loop = "for é in torch.utils.data.DataLoader([1.0]):\n"
    body = "\ty = 'é', (torch.ones(1).cuda() * é).{}numpy()  # é\n"
    broken = program(loop + body.format(""), "my train.py")
    broken.path.write_bytes(save(broken.source))
    broken.path.chmod(0o750)
    recorded(broken)
    fixed = save(
        broken.source.partition("\n")[0] + "\n" + loop + "\té = é.cuda()\n" + body.format("cpu().")
    )
    command = [sys.executable, "-m", "_devguard", "fix", "--unsafe", "--from", "report.json"]
    diff = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    run = subprocess.run([*command, "--write"], cwd=tmp_path, capture_output=True, check=True)
    assert b"untested" in run.stderr
    assert (broken.path.read_bytes(), broken.path.stat().st_mode & 0o777) == (fixed, 0o750)
    subprocess.run(["git", "apply", "--reverse"], input=diff, cwd=tmp_path, check=True)
    assert broken.path.read_bytes() == save(broken.source)


def test_a_report_gives_only_its_safe_edits_unasked(program, tmp_path):
    recorded(broken := program(MIX + "torch.FloatTensor([1], device='cuda')"))
    run = fix(tmp_path, "--from", "report.json", "--write")
    assert run.returncode == 1
    assert "--unsafe takes it anyway" in run.stderr.splitlines()[-1]
    assert broken.path.read_text() == broken.source.replace(", device='cuda')", ").to('cuda')")


def test_a_patch_for_a_file_above_the_folder_says_where_it_applies(program, tmp_path):
    recorded(broken := program(MIX, "src/model.py"))
    (scripts := tmp_path / "scripts").mkdir()
    run = fix(scripts, "--unsafe", "--from", "../src/report.json")
    assert "apply it with `git -C .. apply`" in run.stderr
    subprocess.run(
        ["git", "-C", "..", "apply"], input=run.stdout, text=True, cwd=scripts, check=True
    )
    assert broken.path.read_text() != broken.source


@pytest.mark.skipif(os.getuid() != 0, reason="only root can write to a file and give it away")
def test_write_keeps_the_owner(tmp_path):
    (path := tmp_path / "a.py").write_text("old")
    os.chown(path, 1234, 4321)
    Sources().write({path: b"new"})
    assert (path.read_text(), path.stat().st_uid, path.stat().st_gid) == ("new", 1234, 4321)


def test_a_report_does_not_fit_a_file_that_has_changed(program, tmp_path):
    recorded(broken := program(MIX))
    broken.path.write_text("# a new first line\n" + broken.source)
    run = fix(tmp_path, "--from", "report.json", "--write")
    assert (run.returncode, run.stdout) == (1, "")
    assert "has changed" in run.stderr


def test_write_leaves_all_files_alone_if_one_has_changed(tmp_path):
    sources, paths = Sources(), [tmp_path / "a.py", tmp_path / "b.py"]
    for path in paths:
        path.write_text("old")
        sources.content(path)
    paths[1].write_text("edited meanwhile")
    with pytest.raises(ValueError, match=r"b\.py has changed"):
        sources.write(dict.fromkeys(paths, b"new"))
    assert [path.read_text() for path in paths] == ["old", "edited meanwhile"]
    assert sorted(os.listdir(tmp_path)) == ["a.py", "b.py"]
