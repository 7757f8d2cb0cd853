"""The real CPU build of DGL, with features and models on the GPU."""

import sys

import pytest
import torch

import devguard
from _devguard import torch_versions
from _devguard.doctor import dgl_install
from support import ROOT, launch, notes

dgl = pytest.importorskip("dgl")

START = """
import dgl, dgl.nn, dgl.function as fn
dgl.seed(0)
u, v = torch.tensor([0, 1, 2, 3, 4, 0, 2]), torch.tensor([1, 2, 3, 4, 0, 2, 4])
x = torch.randn(5, 4).to(device)
g = dgl.graph((u, v)).to(device)
def train(layer, forward):
    layer.to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        forward(layer).square().mean().backward()
        optimizer.step()
    return list(layer.parameters())
"""
PROGRAMS = {
    "GraphConv": "result = train(dgl.nn.GraphConv(4, 2), lambda f: f(g, x))",
    "SAGEConv": "result = train(dgl.nn.SAGEConv(4, 2, 'pool'), lambda f: f(g, x))",
    "GATConv": "result = train(dgl.nn.GATConv(4, 2, 2), lambda f: f(g, x))",
    "GINConv": "result = train(dgl.nn.GINConv(nn.Linear(4, 2), learn_eps=True), lambda f: f(g, x))",
    "RelGraphConv": """
types = (u % 2).to(device)
result = train(dgl.nn.RelGraphConv(4, 2, 2, 'basis', 2), lambda f: f(g, x, types))
""",
    "CUDA ids": """
built = dgl.add_self_loop(dgl.graph((u.to(device), v.to(device))))
result = [*built.edges(), built.in_degrees(), dgl.ops.copy_u_sum(built, x)]
""",
    "batch and readout": """
def forward(layer):
    both = dgl.batch([g, g])
    both.ndata['h'] = layer(torch.cat([x, -x]))
    assert dgl.unbatch(both)[1].device == x.device
    return dgl.mean_nodes(both, 'h') + dgl.max_nodes(both, 'h') + dgl.softmax_nodes(both, 'h')[0]
result = train(nn.Linear(4, 2), forward)
""",
    "subgraphs": """
g.ndata['x'] = x
parts = [g.subgraph([0, 1, 2]), g.edge_subgraph(u[:3].to(device)), dgl.khop_in_subgraph(g, 0, 2)[0],
         __import__('copy').deepcopy(g), g.reverse(), g.to('cpu').to(device)]
result = [dgl.ops.copy_u_sum(part, part.ndata['x']) for part in parts]
""",
    "sampling loader": """
whole = g.cpu()
whole.ndata['x'] = x.cpu()
sampler = dgl.dataloading.MultiLayerFullNeighborSampler(1)
loader = dgl.dataloading.DataLoader(whole, torch.arange(5), sampler, batch_size=3, device=device)
result = train(dgl.nn.SAGEConv(4, 2, 'mean'),
               lambda f: torch.cat([f(b, b.srcdata['x']) for _, _, (b,) in loader]))
""",
    "sampling on the GPU": """
block = dgl.to_block(g.sample_neighbors(v[:2].to(device), -1), v[:2].to(device))
result = [dgl.ops.copy_u_sum(block, x[block.srcdata[dgl.NID]])]
""",
    "Python messages": """
def forward(layer):
    with g.local_scope():
        g.ndata['h'] = layer(x)
        g.apply_edges(lambda edges: {'w': (edges.src['h'] * edges.dst['h']).tanh()})
        g.update_all(lambda edges: {'m': edges.src['h'] * edges.data['w']},
                     lambda nodes: {'h': nodes.mailbox['m'].sum(1)})
        return g.ndata['h']
result = train(nn.Linear(4, 2), forward)
""",
    "heterograph": """
h = dgl.heterograph({('a', 'r', 'b'): (u, v), ('b', 's', 'a'): (v, u), ('a', 't', 'a'): (u, u)}).to(device)
def forward(layer):
    out = layer(h, {'a': x, 'b': -x})
    h.ndata['h'] = out
    h.update_all(fn.copy_u('h', 'm'), fn.sum('m', 'y'))
    return h.ndata['y']['a'] + h.ndata['y']['b'] + dgl.to_homogeneous(h, ndata=['h']).ndata['h'][:5]
result = train(dgl.nn.HeteroGraphConv({r: dgl.nn.GraphConv(4, 2) for r in 'rst'}), forward)
""",
    "GPU features on a CPU graph": """
plain = dgl.graph((u, v))
result = train(dgl.nn.SAGEConv(4, 2, 'mean'), lambda f: f(plain, x))
""",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_equals_the_all_cpu_run(program, name):
    written = program(START + PROGRAMS[name])
    expected = written.run(device="cpu")["result"]
    assert written.findings == []
    result = written.run(device="cuda")["result"]
    assert all(tensor.is_cuda for tensor in result)
    torch.testing.assert_close(result, expected, check_device=False, rtol=1e-4, atol=1e-4)
    assert written.findings[0].rule == "missing-backend"
    assert written.findings[0].site.line == written.line("g = dgl.graph")
    assert "mixed-devices" not in [finding.rule for finding in written.findings]


def test_the_ledger_shows_the_crossing(program):
    written = program(START + "dgl.ops.copy_u_sum(g, x)  # kernel")
    written.run(device="cuda")
    assert {"h2d", "d2h"} <= written.transfers("# kernel").keys()


@pytest.mark.parametrize("line", ["dgl.graph(([0], [1])).to('cuda')", "dgl.graph((ids, ids))"])
def test_strict_mode_raises_dgls_error_with_the_command(program, line):
    with pytest.raises(dgl.DGLError) as raised, devguard.strict():
        program(line).run(dgl=dgl, ids=torch.arange(2).cuda())
    assert "missing-backend at" in notes(raised.value)
    has_build = torch.__version__ == "2.6.0+cu124"
    assert ("No official CUDA build exists for torch" in notes(raised.value)) != has_build
    assert "pip install torch==2.6.0 dgl==2.5.0+cu124 -f https://" in notes(raised.value)


def test_the_command_fits_the_installer():
    assert dgl_install.install_command("2.4", "124", "conda").endswith("label/th24_cu124 dgl")
    assert "torch-2.3/cu118/" in dgl_install.install_command("2.3", "118", "pip")
    assert dgl_install.install_command("2.6", "124", "uv").startswith("uv pip install torch==2.6.0")
    assert dgl_install.install_command("2.8", "128", "pip") is None


def test_the_command_leads_to_a_torch_that_is_guarded():
    assert torch_versions.is_tested(f"{dgl_install.NEWEST_TORCH}.0")


def test_the_example_runs(tmp_path):
    run = launch([sys.executable, ROOT / "examples/broken_graph_network.py"], tmp_path, True)
    assert float(run.stdout.split()[-1]) > 0.9, run.stderr
    assert "devguard: 2 findings" in run.stderr
