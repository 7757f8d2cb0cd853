"""Sparse tensors on the GPU, against the CPU's results."""

import copy
import io

import pytest
import torch
from torch import nn

import devguard

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = {
    "coo": lambda dense: dense.to_sparse(),
    "csr": lambda dense: dense.to_sparse_csr(),
    "csc": lambda dense: dense.to_sparse_csc(),
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
}
FUNCTIONS = {
    "mm": lambda a, x: torch.sparse.mm(a, x),
    "csr mm": lambda a, x: a.to_sparse_csr() @ x,
    "transposed": lambda a, x: a.t() @ x,
    "sparse product": lambda a, x: torch.sparse.mm(a, a),
    "sums": lambda a, x: torch.sparse.sum((a + a * 2).coalesce(), 1),
    "mixed with dense": lambda a, x: x + a * x,
    "softmax": lambda a, x: torch.sparse.softmax(a, 1),
    "mask": lambda a, x: x.sparse_mask(a),
    "selection": lambda a, x: a.index_select(0, x[0].argsort()),
    "join": lambda a, x: torch.cat([a, a]),
    "from parts": lambda a, x: torch.sparse_coo_tensor(a.indices(), a.values() * x[0, 0], a.shape),
}


def matrix():
    return torch.randn(4, 4).relu()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_equal_the_cpus(name):
    dense, given, results = matrix(), torch.randn(4, 4), []
    for device in "cuda", "cpu":
        x = given.to(device, copy=True).requires_grad_()
        with devguard.strict():
            y = FUNCTIONS[name](dense.to(device).to_sparse(), x)
            if y.requires_grad:
                y.to_dense().sin().sum().backward()
        assert y.device.type == device
        results.append((y.to_dense(), x.grad))
    torch.testing.assert_close(*results, check_device=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_moves_copies_and_saves(layout):
    dense, file = matrix(), io.BytesIO()
    sparse = LAYOUTS[layout](dense).cuda()
    torch.save(sparse, file)
    file.seek(0)
    for same in sparse, sparse.clone(), torch.load(file), LAYOUTS[layout](dense.cuda()):
        assert (same.is_cuda, same.values().is_cuda, same.layout) == (True, True, sparse.layout)
        assert torch.equal(same.cpu().to_dense(), dense)


# On a real GPU, torch 2.11 itself gets add_ of CSR tensors wrong.
@pytest.mark.parametrize("layout", ["coo", pytest.param("csr", marks=pytest.mark.simulated)])
def test_writes_reach_the_tensor(layout):
    first, second = matrix(), matrix()
    sparse = LAYOUTS[layout](first.cuda())
    sparse.values().mul_(2)
    sparse.add_(LAYOUTS[layout](second.cuda()))
    torch.testing.assert_close(sparse.to_dense().cpu(), first * 2 + second)
    assert sparse.zero_()._nnz() == 0


def test_sparse_gradients_train_as_on_the_cpu():
    start, weights = nn.Embedding(9, 2, sparse=True), []
    for device in "cuda", "cpu":
        table = copy.deepcopy(start).to(device)
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        for _ in range(2):
            table(torch.tensor([1, 4, 1], device=device)).square().sum().backward()
            optimizer.step()
        weights.append(table.weight)
    torch.testing.assert_close(*weights, check_device=False)


def test_a_product_that_only_the_cpu_has_is_refused():
    with pytest.raises(NotImplementedError, match="SparseCsrCUDA"):
        torch.sparse.mm(matrix().to_sparse_csr().cuda(), matrix().cuda(), "amax")


def test_an_adjacency_matrix_on_the_cpu_is_repaired(program):
    written = program("""
        adjacency = torch.eye(3).to_sparse()
        y = torch.sparse.mm(adjacency, torch.ones(3, 2, device="cuda"))
        """)
    y = written.run()["y"]
    assert (y.is_cuda, y.tolist()) == (True, [[1, 1]] * 3)
    assert written.finding.rule == "mixed-devices"


def test_the_ledger_counts_indices_and_values(program):
    written = program("torch.eye(3).to_sparse().cuda()  # upload")
    written.run()
    assert written.transfers("# upload")["h2d"] == (2, 2 * 3 * 8 + 3 * 4)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_its_memory_has_a_holder(program, layout):
    written = program("kept = [convert(torch.ones(64, 64)).cuda()]\nlive = devguard.memory()")
    live = written.run(convert=LAYOUTS[layout])["live"]
    held = sum(row.bytes for row in live.rows if row.holder == "kept")
    assert held == 4096 * 4 + (2 * 4096 * 8 if layout == "coo" else (4096 + 65) * 8)
