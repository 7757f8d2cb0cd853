"""DataParallel on several simulated GPUs, against the CPU's results."""

import pytest

pytestmark = pytest.mark.simulated


def test_it_trains_as_one_cpu_does(program):
    run = program("""
        import copy
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 2)
                self.register_buffer("scale", torch.tensor([1.0, 2.0]))
            def forward(self, x, shift):
                seen.add(str(x.device))
                return {"y": self.layer(x) * self.scale + shift}
        seen, plain = set(), Model()
        parallel = nn.DataParallel(copy.deepcopy(plain)).cuda()
        for size in 7, 2:  # The second batch is too small for three GPUs.
            x = torch.randn(size, 4)
            results = [model(x, shift=x[:, :2])["y"] for model in (parallel, plain)]
            for y in results:
                y.sin().sum().backward()
            torch.testing.assert_close(*results, check_device=False)
        gradients = ([p.grad for p in model.parameters()] for model in (parallel, plain))
        torch.testing.assert_close(*gradients, check_device=False)
        print(*sorted(seen), results[0].device)
        """).launch(DEVGUARD_SIMULATE=3, DEVGUARD_MODE="strict")
    assert run.stdout == "cpu cuda:0 cuda:1 cuda:2 cuda:0\n", run.stderr


def test_each_way_to_copy(program):
    run = program("""
        from torch.nn.parallel import comm
        x = torch.arange(5.0)
        def show(*tensors):
            print([(str(t.device), t.tolist()) for t in tensors])
        parts = comm.scatter(x, [1, 0], chunk_sizes=[1, 4])
        show(*parts)
        show(*comm.scatter(x + 1, out=parts))
        show(comm.gather(parts, destination="cpu"), comm.gather(parts, out=x.to("cuda:1")))
        show(*comm.broadcast(x[:1], [0, 1]), comm.reduce_add(comm.broadcast(x[1:2], [0, 1])))
        try:
            comm.gather([torch.ones(2, 3).cuda(), torch.ones(2, 1).cuda()])
        except RuntimeError as error:
            print(error)
        """).launch(DEVGUARD_SIMULATE=2, DEVGUARD_MODE="strict")
    assert run.stdout.splitlines() == [
        "[('cuda:1', [0.0]), ('cuda:0', [1.0, 2.0, 3.0, 4.0])]",
        "[('cuda:1', [1.0]), ('cuda:0', [2.0, 3.0, 4.0, 5.0])]",
        "[('cpu', [1.0, 2.0, 3.0, 4.0, 5.0]), ('cuda:1', [1.0, 2.0, 3.0, 4.0, 5.0])]",
        "[('cuda:0', [0.0]), ('cuda:1', [0.0]), ('cuda:0', [2.0])]",
        "Input tensor at index 1 has invalid shape [2, 1], but expected [2, 3]",
    ], run.stderr


def test_gather_keeps_channels_last(program):
    run = program("""
        images = torch.ones(4, 3, 2, 2).to(memory_format=torch.channels_last)
        print(nn.DataParallel(nn.Identity())(images).stride() == images.stride())
        """).launch(DEVGUARD_SIMULATE=2)
    assert run.stdout == "True\n", run.stderr


def test_layers_that_the_replicas_share_are_not_moved(program):
    run = program("""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Linear(3, 3)
                self.heads = [nn.Linear(3, 3)]
            def forward(self, x):
                return self.heads[0](self.body(x))
        model = nn.DataParallel(Model().cuda())
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4, 3))
        print("They would never train.")
        """).launch(DEVGUARD_SIMULATE=2)
    assert (run.returncode, run.stdout) == (1, "")
    assert "nn.ModuleList([nn.Linear(3, 3)])" in run.stderr
    assert "Not migrated: DDP, FSDP or DataParallel" in run.stderr


def test_a_full_gpu_is_explained_once_while_the_worker_holds_the_memory(program):
    run = program("""
        class Model(nn.Module):
            def forward(self, x):
                copies = [x + 1 for _ in range(100 if x.device.index == 0 else 1)]
                return copies[0]
        nn.DataParallel(Model())(torch.ones(2, 250_000))
        """).launch(DEVGUARD_SIMULATE=2, DEVGUARD_SIMULATE_MEMORY="20MB")
    assert run.stderr.count("devguard: out-of-memory at") == 1, run.stderr
    assert "train.py:4  out-of-memory" in run.stderr
