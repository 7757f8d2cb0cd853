"""What is out of place. Each fault is the set-up and the body of a function of x, a 4x4 GPU tensor.

`stray(value)` leaves a tensor or module on the CPU, and moves it in the hand-fixed program.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    setup: str
    body: str
    input_is_stray: bool = False
    may_refuse: bool = False  # Otherwise every checkpointed program with it has to be repaired.
    fix_may_differ: bool = False  # The repair keeps what the program meant, and the Fix may not.


LEAF = "c = stray(torch.randn(4, 4)).requires_grad_()"
DATA = "c = stray(torch.randn(4, 4))"
SCALAR = "c = stray(torch.tensor(0.25)).requires_grad_()"
INDEX = "c = stray(torch.tensor([2, 0, 3, 1]))"
TABLE = "c = stray(torch.randn(4, 4)); flat = c.view(16); rows = torch.tensor([3, 0, 1, 2]).cuda()"
TRAINED = "; optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)"
MODEL = "nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 4))"

OPERANDS = {
    "product": "return x * c",
    "reversed": "return c - x",
    "saves both": "return torch.atan2(x, c)",
    "matmul": "return x @ c",
    "linear": "return F.linear(x, c, c[0])",
    "twice": "return torch.addmm(c, x, c)",
    "keyword": "return torch.lerp(x, end=c, weight=0.3)",
    "list": "return torch.cat([x, c, x])[2:6]",
    "where": "return torch.where(x > 0, c, x)",
    "composite": "return torch.einsum('ij,jk,kl->il', x, x, c)",
    "loss": "return F.mse_loss(x, c, reduction='none')",
    "similarity": "return x * F.cosine_similarity(x, c)",
    "norm": "return F.layer_norm(x, [4], c[0], c[1])",
    "convolution": "return F.conv1d(x[None], c[..., None])[0]",
    "torch.ops": "return torch.ops.aten.mul.Tensor(x, c)",
    "attention": "return F.scaled_dot_product_attention(x[None], x[None], c[None], dropout_p=0.5)[0]",
    "into a GPU target": "return x.clone().mul_(c)",
    "assigned rows": "y = x.clone(); y[torch.tensor([1, 2]).cuda()] = c[:2]; return y",
    "foreach": "return sum(torch._foreach_mul([x, x], [x, c]))",
    "script": "return scripted(x, c)",
}
UPDATES = {
    "add": "c.add_(x.detach())",
    "operator": "view = c[:]; view *= x.detach()",
    "lerp": "c.lerp_(x.detach(), 0.5)",
    "index_add": "c.index_add_(0, rows[:2], x.detach()[:2])",
    "scatter": "c.scatter_(0, rows[None], x.detach())",
    "masked": "c.masked_fill_(x > 0, 1.5)",
    "assigned": "c[rows[:2]] = x.detach()[:2]",
    "addmm": "c.addmm_(x.detach(), x.detach(), beta=0.5)",
    "out": "torch.mul(x.detach(), 2, out=c)",
    "out is an input": "torch.index_add(c, 0, rows, x.detach(), out=c)",
    "foreach": "torch._foreach_add_([x.detach().clone(), c], [x.detach(), x.detach()])",
    "two threads": "d = x.detach(); in_threads(lambda: [c.index_add_(0, rows, d) for _ in range(9)])",
}
DOWNLOADS = {
    "cpu": "c.cpu()",
    "to a string": "c.to('cpu')",
    "to a device": "c.to(torch.device('cpu'))",
    "to a tensor": "c.to(torch.zeros(1))",
    "type": "c.type(torch.FloatTensor)",
    "type_as": "c.type_as(torch.zeros(1))",
    "as_tensor": "torch.as_tensor(c, device='cpu')",
    "asarray": "torch.asarray(c, device='cpu')",
    "forced numpy": "torch.from_numpy(c.numpy(force=True))",
}
ADD = "c.add_(x.detach())"
NORM = "model = stray(nn.BatchNorm1d(4))"
EMBEDDINGS = """\
vectors = torch.randn(4, 4)
model = stray(nn.ModuleList(nn.Embedding.from_pretrained(vectors, freeze) for freeze in (True, False)))"""

FAULTS = {
    **{f"operand: {name}": Fault(LEAF, body) for name, body in OPERANDS.items()},
    **{f"update: {name}": Fault(TABLE, f"{body}\nreturn x * x") for name, body in UPDATES.items()},
    **{
        f"snapshot: {name}": Fault(
            DATA + "; kept = []", f"{ADD}; kept[:] = [{copy}]; {ADD}; return x * x"
        )
        for name, copy in DOWNLOADS.items()
    },
    **{
        f"earlier snapshot: {name}": Fault(
            f"{DATA}; kept = {copy}", f"{ADD}; return x * x", may_refuse=True
        )
        for name, copy in DOWNLOADS.items()
    },
    "snapshot of a buffer": Fault(
        NORM + "; kept = model.running_mean.cpu()", "return model(x)", may_refuse=True
    ),
    "snapshot of a parameter": Fault(
        NORM + "; kept = model.weight.to('cpu')" + TRAINED, "return model(x)", may_refuse=True
    ),
    "two embeddings from one table": Fault(
        EMBEDDINGS + TRAINED, "ids = x.argmax(0); return x * model[0](ids) * model[1](ids)"
    ),
    "weights from numpy": Fault(
        "array = np.ones((4, 4), 'f'); start = torch.from_numpy(array); model = nn.Linear(4, 4)\n"
        "model.weight = nn.Parameter(torch.from_numpy(array)); stray(model)" + TRAINED,
        "return model(x)",
    ),
    "two buffers from one tensor": Fault(
        "model = nn.BatchNorm1d(4); model.running_mean = model.running_var; stray(model)",
        "return model(x)",
        may_refuse=True,
    ),
    "rows of a table": Fault(
        "table = stray(torch.randn(6, 4))", "table[1:5] *= x.detach(); return x * x"
    ),
    "batch of a data set": Fault(
        "data = torch.randn(6, 4)",
        "batch = stray(data[1:5]); batch -= x.detach(); return x * batch",
        may_refuse=True,
    ),
    "batch of an array": Fault(
        "array = np.ones((6, 4), 'f'); data = torch.from_numpy(array)",
        "batch = stray(torch.from_numpy(array[1:5])); batch -= x.detach(); return x * batch",
        may_refuse=True,
    ),
    "lazy layer": Fault("model = stray(nn.LazyLinear(4))", "return model(x)", may_refuse=True),
    "gradient through a write": Fault(LEAF, "t = c.clone(); t *= x; return t.to(x.device)"),
    "mask": Fault("c = stray(torch.randn(4, 4) > 0)", "return x.exp().masked_fill(c, 0)"),
    "gather": Fault(INDEX, "return (x * x).gather(0, c.expand(4, 4))"),
    "labels": Fault(INDEX, "return x * F.cross_entropy(x, c)"),
    "indexed table": Fault(LEAF, "return x * c[x.argmax(0)].to(x.device)"),
    "refused scalar": Fault(SCALAR, "return x * torch.stack([x.sum(), c]).prod()"),
    "bound": Fault(SCALAR, "return x.clamp(min=c)"),
    "legal scalar": Fault(SCALAR, "return torch.where(x > 0, x * c, c).mul_(c.detach())"),
    "legal index": Fault(INDEX, "return (x * x)[c]"),
    "random": Fault(DATA + ".abs()", "return x * torch.normal(x.detach(), c)"),
    "view of an operand": Fault(
        "c = stray(torch.randn(4)); grids = []",
        "grids[:] = torch.meshgrid(c, x[0].detach(), indexing='ij'); return x * grids[0].clone()",
    ),
    "generator": Fault(
        "g = torch.Generator().manual_seed(1)",
        "return x * (torch.randn(4, generator=g).cuda() if fixed else torch.randn(4, generator=g, device='cuda'))",
        fix_may_differ=True,  # Inside a mode, it moves the generator, which draws other numbers.
    ),
    "absent GPU": Fault(
        "",
        "return (x.clone() if fixed else x.to('cuda:63')).mul_(x)",
        fix_may_differ=True,  # A move to the tensor's own GPU makes no copy.
    ),
    "host read": Fault(
        "", "d = x.detach(); return x * float((d.cpu() if fixed else d).numpy().sum())"
    ),
    "array": Fault("a = np.arange(4.0)", "return x * (torch.from_numpy(a).cuda() if fixed else a)"),
    "race": Fault(
        "norm = nn.BatchNorm1d(4)",
        "return x * norm(x.detach().to('cpu', non_blocking=not fixed)).detach().cuda()",
    ),
    "shared gradient": Fault(
        "p = nn.Parameter(torch.randn(4, 4).cuda()); flat = stray(torch.zeros(20))",
        "p.grad = flat[4:].view(4, 4); return x * p",
    ),
    "statistics": Fault(
        "mean, var = stray(torch.randn(4)), stray(torch.ones(4))",
        "return F.batch_norm(x, mean, var, training=True)",
    ),
    "frozen statistics": Fault(
        "mean, var = stray(torch.randn(4)), stray(torch.ones(4))",
        "return F.batch_norm(x, mean, var)",
    ),
    "batch": Fault(f"model = {MODEL}.cuda()" + TRAINED, "return model(x)", input_is_stray=True),
    "model": Fault(f"model = stray({MODEL})" + TRAINED, "return model(x)"),
    "model with a kept state_dict": Fault(
        f"model = stray({MODEL}); best = model.state_dict()" + TRAINED, "return model(x)"
    ),
    "tied weights": Fault(
        f"model = {MODEL}; model[4].weight = model[0].weight; stray(model)" + TRAINED,
        "return model(x)",
    ),
    "one layer": Fault(
        f"model = {MODEL}.cuda(); model[4] = stray(nn.Linear(4, 4))" + TRAINED, "return model(x)"
    ),
    "batch norm": Fault("model = stray(nn.BatchNorm1d(4))" + TRAINED, "return model(x)"),
    "recurrent": Fault(
        "model = stray(nn.GRU(4, 4, num_layers=2))" + TRAINED, "return model(x[:, None])[0][:, 0]"
    ),
    "caller's buffer": Fault(
        "mine = torch.randn(4); model = nn.Linear(4, 4); model.register_buffer('mean', mine); stray(model)",
        "return model(x) - model.mean",
    ),
    "attribute": Fault(
        "model = nn.Linear(4, 4).cuda(); model.table = stray(torch.randn(4, 4))" + TRAINED,
        "return model(x) @ model.table",
    ),
    "pruned layer": Fault(
        "model = stray(prune.l1_unstructured(nn.Linear(4, 4), 'weight', 0.5))" + TRAINED,
        "return model(x)",
    ),
    "stale weight": Fault(
        "model = nn.utils.weight_norm(nn.Linear(4, 4)); model.weight_g.data *= 2; model.cuda()",
        "return model(x) if fixed else F.linear(x, model.weight, model.bias)",
        may_refuse=True,
    ),
    "optimizer state": Fault(
        "model = nn.Linear(4, 4).cuda(); optimizer = torch.optim.Adam(model.parameters(), eps=0.1)\n"
        "for p in model.parameters(): optimizer.state[p] = dict(step=torch.tensor(1.0), "
        "exp_avg=stray(torch.randn(p.shape)), exp_avg_sq=stray(torch.ones(p.shape)))",
        "return model(x)",
    ),
}
