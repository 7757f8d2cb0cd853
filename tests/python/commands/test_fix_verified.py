"""What `devguard fix` has to see before it keeps an edit, and before it says "verified"."""

import pytest

from support import fix

# The fault only reads `total`, so its first edit moves it, and the later write misses the array.
THROUGH_NUMPY = """
scores = np.zeros(3000, np.float32)
total = torch.from_numpy(scores)
total + torch.zeros(3000).cuda()
total[5] += 3
"""


def verdict(run):
    return run.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (
            "np.save('scores.npy', scores)",
            "element 5 of scores.npy is 0.0, and 3.0 in the repaired",
        ),
        (
            "torch.save({'a': torch.ones(10**6), 'b': torch.from_numpy(scores)}, 'a.pt')",
            "element 5 of saved value number 2 at train.py:6 is 0.0, and 3.0",
        ),
        ("print(torch.ones(1).cuda().item())", "no result that could be compared depends on it"),
        (
            "import os; total.sum().item(); open('a', 'wb').write(bytes(scores) + os.urandom(4))",
            "writes no longer reach the array at train.py:3",
        ),
    ],
    ids=["file", "checkpoint", "unrelated value", "file that does not repeat"],
)
def test_an_edit_that_loses_a_write_is_not_kept(program, tmp_path, use, reason):
    program(THROUGH_NUMPY + use)
    run = fix(tmp_path, "train.py")
    assert reason in run.stderr
    assert "-total = " not in run.stdout


def test_draws_that_follow_the_stray_do_not_count_against_its_cure(program, tmp_path):
    broken = program("""
        model = nn.Linear(2, 1).cuda()
        for batch in torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2, shuffle=True):
            noise = F.dropout(torch.randn_like(batch)) + torch.rand(2, device=batch.device)
            print(noise.sum().item(), torch.rand(1).item(), torch.rand(1, device="cuda").item())
            model(batch).sum().backward()
        """)
    run = fix(tmp_path, "--write", "-m", "train")
    assert "batch = batch.to(" in broken.path.read_text()
    assert "the GPU draws the numbers at train.py:4" in run.stderr
    assert "wrote train.py" in run.stderr
    assert verdict(run).startswith("devguard: verified")


def test_values_may_be_read_again_or_on_other_threads(program, tmp_path):
    program("""
        from concurrent.futures import ThreadPoolExecutor
        values = list(torch.arange(9.0).cuda())
        list(ThreadPoolExecutor(4).map(lambda v: v.item(), values))
        np.mean(values)
        """)
    assert "strict mode passes, and 18 host values equal" in fix(tmp_path, "train.py").stderr


def test_what_does_not_repeat_is_named_and_costs_the_word(program, tmp_path):
    program("""
        import os, time
        start = time.perf_counter()
        print((torch.ones(2).cuda() + torch.ones(2)).sum().item(), time.perf_counter() - start)
        open("id.bin", "wb").write(b"\\0" + os.urandom(8))
        if os.fork() == 0:
            torch.save(1, os.devnull)
            os._exit(0)
        os.wait()
        """)
    run = fix(tmp_path, "train.py")
    assert run.returncode == 0, run.stderr
    assert "verified" not in run.stderr
    assert "Not compared: part of the printed output and id.bin, since two runs" in verdict(run)
    assert "the values of a process that was forked" in verdict(run)


def test_a_line_that_no_longer_runs_is_not_cured(program, tmp_path):
    program("""
        x = torch.ones(2)
        if not x.is_cuda:
            torch.ones(2).cuda() + x
        print(x.sum().item())
        """)
    run = fix(tmp_path, "train.py")
    assert "train.py:4 no longer runs" in run.stderr
    assert "-x = " not in run.stdout


def test_a_program_that_ran_without_a_gpu_still_does(program, tmp_path):
    broken = program("""
        def shifted(x):
            offset = torch.ones(2)
            return x + offset
        x = torch.ones(2)
        if torch.cuda.is_available():
            x = x.cuda()
        print(shifted(x).sum().item())
        """)
    run = fix(tmp_path, "--write", "train.py")
    assert "patched, for a few steps without a GPU" in run.stderr
    assert broken.launch(False, CUDA_VISIBLE_DEVICES="", DEVGUARD_SIMULATE=0).stdout == "4.0\n"


def test_a_run_that_leaves_a_fault_ends_on_that_fault(program, tmp_path):
    program("""
        print((torch.ones(2).cuda() + torch.ones(2)).sum().item())
        unused = torch.ones(3).cuda() + torch.ones(3)
        """)
    run = fix(tmp_path, "train.py")
    assert run.returncode == 1
    assert "verified" not in run.stderr
    assert run.stdout.count("\n+") == 2  # The header, and one line.
    assert "left mixed-devices at train.py:3" in run.stderr
