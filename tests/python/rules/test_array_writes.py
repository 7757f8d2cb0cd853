"""A write to a tensor that shares a numpy array must reach the array after the Fix too."""

import contextlib

import pytest

import devguard

START = """
scores = np.ones(3, "f")
total = {wrap}(scores)
gpu, index, rows = torch.arange(3.0).cuda(), torch.tensor([2, 0]).cuda(), torch.tensor([2, 0])
"""
FIXES = {
    "total += gpu": "total += gpu.cpu()",
    "total[1] *= gpu[2] + 1": "total[1] *= (gpu[2] + 1).cpu()",
    "total[rows] += gpu[1:]": "total[rows] += gpu[1:].cpu()",
    "total[index] = gpu[1:]": "total[index.cpu()] = gpu[1:].cpu()",
    "total[index] += gpu[1:]": "total[index.cpu()] += gpu[1:].cpu()",
    "total.addcmul_(gpu, tensor2=-gpu)": "total.addcmul_(gpu.cpu(), tensor2=(-gpu).cpu())",
    "torch.add(gpu, gpu, out=total)": "torch.add(gpu.cpu(), gpu.cpu(), out=total)",
}


@pytest.mark.parametrize("wrap", ["torch.from_numpy", "torch.as_tensor"])
@pytest.mark.parametrize("write", FIXES)
def test_the_fix_brings_the_operands_to_the_array(program, wrap, write):
    broken = program(START.format(wrap=wrap) + write)
    repaired = broken.run()["scores"].tolist()
    assert repaired != [1, 1, 1]
    patches = [patch for f in broken.findings for patch in (f.edits, *f.alternatives)]
    assert {edit.line for patch in patches for edit in patch} == {broken.line(write)}
    fixed = broken.with_edits(broken.findings)
    assert fixed.source.splitlines()[-1] == FIXES[write]
    with devguard.strict():
        assert fixed.run()["scores"].tolist() == repaired


@pytest.mark.parametrize(
    "write",
    [
        "torch.cat([gpu[:1], gpu[1:]], out=total)",
        "list(map(total.add_, [gpu]))",
        "total.add_(*[gpu])",
        "batch = torch.from_numpy(scores[:2]); batch -= gpu[:2]",
    ],
)
def test_no_fix_is_better_than_one_that_loses_the_write(program, write):
    broken = program(START.format(wrap="torch.from_numpy") + write)
    devguard.configure(mode="observe")
    with contextlib.suppress(RuntimeError):
        broken.run()
    finding = broken.finding
    assert "shares its memory with an array" in finding.message
    assert (finding.hint, finding.edits, finding.alternatives) == ("", [], [])


def test_a_tensor_may_leave_an_array_that_nothing_else_holds(program):
    broken = program("""
        total = torch.from_numpy(np.ones(4, "f").reshape(2, 2))
        total += torch.ones(2).cuda()
        """)
    broken.run()
    assert broken.finding.hint.endswith(".reshape(2, 2)).cuda()")
