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
