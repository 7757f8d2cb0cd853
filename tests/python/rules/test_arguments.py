"""`cpu-argument` and `missing-device`."""

import pytest
import torch

# The broken line, and the hand-fixed one whose result it must give.
CPU_ARGUMENTS = {
    "cpu generator": (
        "torch.randn(3, generator=on_cpu, device='cuda')",
        "torch.randn(3, generator=on_cpu).cuda()",
    ),
    "cpu generator, in place": (
        "torch.zeros(3).cuda().uniform_(generator=on_cpu)",
        "torch.zeros(3).uniform_(generator=on_cpu).cuda()",
    ),
    "cpu generator with gpu input": (
        "torch.multinomial(torch.ones(9).cuda(), 3, generator=on_cpu)",
        "torch.multinomial(torch.ones(9), 3, generator=on_cpu).cuda()",
    ),
    "gpu generator": (
        "torch.randperm(9, generator=on_gpu)",
        "torch.randperm(9, generator=on_gpu, device='cuda').cpu()",
    ),
    "lengths": (
        "nn.utils.rnn.pack_padded_sequence(x.expand(2, 2), x.long())[:2]",
        "nn.utils.rnn.pack_padded_sequence(x.expand(2, 2), x.long().cpu())[:2]",
    ),
    "split points": ("x.tensor_split(x.long())", "x.tensor_split([1, 1])"),
    "rng state": (
        "on_cpu.set_state(torch.get_rng_state().cuda()).get_state()",
        "on_cpu.set_state(torch.get_rng_state()).get_state()",
    ),
    "typed constructor": ("torch.LongTensor([1], device='cuda')", "torch.tensor([1]).cuda()"),
    "constructor": ("torch.Tensor([1], device=x.device)", "torch.ones(1).cuda()"),
    "pinning": ("x.pin_memory()", "x"),
}


@pytest.mark.parametrize("case", CPU_ARGUMENTS)
def test_the_repair_equals_the_hand_fix(program, case):
    results = []
    for name, line in zip(("broken.py", "fixed.py"), CPU_ARGUMENTS[case], strict=True):
        written = program(f"result = [{line} for _ in range(2)]", name)
        generators = {"on_cpu": torch.Generator(), "on_gpu": torch.Generator("cuda")}
        results.append(written.run(x=torch.ones(2).cuda(), **generators)["result"])
        expected = [("cpu-argument", "migrated", 2)] * (name == "broken.py")
        assert [(f.rule, f.action, f.count) for f in written.findings] == expected
    torch.testing.assert_close(*results, rtol=0, atol=0)


ABSENT = [
    "x = torch.ones(2).to('cuda:63')",
    "x = torch.ones(2).cuda(63)",
    "x = torch.ones(2, device='cuda:63')",
    "x = torch.tensor([1.0, 1.0], device=torch.device('cuda', 63))",
    "x = torch.load(file, map_location='cuda:63')",
    pytest.param("torch.cuda.set_device(63); x = torch.ones(2).cuda()", marks=pytest.mark.gpu),
]


@pytest.fixture
def file(tmp_path):
    torch.save(torch.ones(2), tmp_path / "x.pt")
    return tmp_path / "x.pt"


@pytest.mark.parametrize("source", ABSENT)
def test_the_current_gpu_stands_in_for_an_absent_one(program, file, source):
    broken = program(source)
    torch.testing.assert_close(broken.run(file=file)["x"], torch.ones(2).cuda())
    assert (broken.finding.rule, broken.finding.action) == ("missing-device", "migrated")


@pytest.mark.parametrize("source", ABSENT)
def test_several_ranks_are_not_put_on_one_gpu(program, file, source, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    broken = program(source)
    with pytest.raises(RuntimeError):
        broken.run(file=file)
    assert "several ranks" in broken.finding.outcome


def test_a_gpu_checkpoint_loads_on_a_machine_without_one(program, file):
    torch.save(torch.ones(2).cuda(), file)
    run = program("print(torch.load('x.pt'))").launch(DEVGUARD_SIMULATE=0, CUDA_VISIBLE_DEVICES="")
    assert run.stdout == "tensor([1., 1.])\n", run.stderr
    assert "print(torch.load('x.pt', map_location=\"cpu\"))" in run.stderr


def test_cuda_in_a_forked_worker_gets_the_hint(program):
    run = program("""
        def collate(rows):
            return rows[0].to("cuda")
        torch.ones(1).cuda()
        loader = torch.utils.data.DataLoader(
            torch.ones(2), collate_fn=collate, num_workers=1, multiprocessing_context="fork")
        list(loader)
        """).launch()
    assert run.returncode == 1
    assert "devguard: missing-device at train.py:3" in run.stderr
    assert "Fix, train.py:3:  return rows[0]\n" in run.stderr
