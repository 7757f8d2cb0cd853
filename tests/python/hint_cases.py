"""Broken programs, each with the hint that it must get."""

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        {member}

    def forward(self, x):
        return {result}

y = Net().to("cuda")(torch.ones(2, 3, device="cuda"))
"""

# The program, the hint that it must get, and what its message must say.
CASES = {
    "plain attribute": (
        NET.format(member="self.pe = torch.arange(3.0)", result="self.fc(x) + self.pe[:3]"),
        'self.register_buffer("pe", torch.arange(3.0), persistent=False)',
        "Net.pe (float32[3]) is on cpu",
    ),
    "attribute of a submodule": (
        """
        class Encoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.pe = torch.ones(
                    3,
                )
            def forward(self, x):
                return x + self.pe
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder = Encoder()
            def forward(self, x):
                return self.encoder(x)
        Model().cuda()(torch.ones(3, device="cuda"))
        """,
        'self.register_buffer("pe", torch.ones(\n    3,\n), persistent=False)',
        "Model.encoder.pe",
    ),
    "layers in a list": (
        NET.format(member="self.heads = [nn.Linear(3, 1)]", result="self.heads[0](self.fc(x))"),
        "self.heads = nn.ModuleList([nn.Linear(3, 1)])",
        "Net.heads[0].weight",
    ),
    "layers in a dict": (
        NET.format(member='self.by = {"a": nn.Linear(3, 1)}', result='self.by["a"](x)'),
        'self.by = nn.ModuleDict({"a": nn.Linear(3, 1)})',
        "plain dict",
    ),
    "parameters in a list": (
        NET.format(member="self.w = [nn.Parameter(torch.ones(3))]", result="x * self.w[0]"),
        "self.w = nn.ParameterList([nn.Parameter(torch.ones(3))])",
        "Net.w[0]",
    ),
    "layers in eval mode": (
        NET.format(member="self.judge = [nn.Linear(3, 1).eval()]", result="self.judge[0](x)"),
        "self.judge = [m.to(x.device) for m in self.judge]",
        "If it is meant to be trained and saved, use an nn.ModuleList",
    ),
    "frozen layers in a dict": (
        NET.format(
            member='self.by = {"a": nn.Linear(3, 1).requires_grad_(False)}',
            result='self.by["a"](x)',
        ),
        "self.by = {k: m.to(x.device) for k, m in self.by.items()}",
        "plain dict",
    ),
    "nested layers without gradients": (
        NET.format(
            member="self.rows = [[nn.Linear(3, 1)]]", result="torch.no_grad()(self.rows[0][0])(x)"
        ),
        "self.rows = [[m.to(x.device) for m in row] for row in self.rows]",
        "nested plain containers",
    ),
    "hidden layers of a model that its caller moves": (
        """
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(3, 3)
                self.judge = [nn.Linear(3, 1).eval()]
            def forward(self, x):
                return self.judge[0](x)
        def fit(net):
            net.cuda()
            net(torch.ones(3).cuda())
        def main():
            model = Net()
            fit(model)
        main()
        """,
        "net.judge = [m.cuda() for m in net.judge]",
        "plain list",
    ),
    "layers without weights": (
        NET.format(
            member="self.norms = [nn.BatchNorm1d(3, affine=False)]", result="self.norms[0](x)"
        ),
        "self.norms = nn.ModuleList([nn.BatchNorm1d(3, affine=False)])",
        "plain list",
    ),
    "frozen parameters in a list": (
        NET.format(member="self.w = [nn.Parameter(torch.ones(3), False)]", result="x * self.w[0]"),
        "return x * self.w[0].to(x.device)",
        "Net.w[0]",
    ),
    "factory in forward": (
        NET.format(member="pass", result="x + torch.arange(3)"),
        "return x + torch.arange(3, device=x.device)",
        "x is on cuda:0, but torch.arange(3) (int64[3]) is on cpu",
    ),
    "factory behind other calls": (
        """
        def attend(scores):
            future = torch.ones(4, 4, dtype=torch.bool).triu(1)
            return scores.masked_fill(future, 0.0)
        attend(torch.ones(4, 4, device="cuda"))
        """,
        "future = torch.ones(4, 4, dtype=torch.bool, device=scores.device).triu(1)",
        "future (bool[4, 4])",
    ),
    "factory above the anchor": (
        """
        mask = torch.ones(3)
        x = torch.ones(3).cuda()
        y = x * mask
        """,
        'mask = torch.ones(3, device="cuda")',
        "mask (float32[3])",
    ),
    "factory in a generator": (
        """
        lstm = nn.LSTM(3, 2).cuda()
        x = torch.ones(4, 1, 3, device="cuda")
        start = tuple(torch.zeros(1, 1, 2) for _ in range(2))
        lstm(x, start)
        """,
        "start = tuple(torch.zeros(1, 1, 2, device=x.device) for _ in range(2))",
        "start[0]",
    ),
    "accumulator": (
        """
        device = torch.device("cuda")
        total = torch.tensor(0.0)
        for _ in range(2):
            total += torch.ones(3, device=device).sum()
        """,
        "total = torch.tensor(0.0, device=device)",
        "total (float32[])",
    ),
    "two factories": (
        """
        x = torch.ones(4, 4, device="cuda")
        difference = torch.eye(4) - torch.eye(4).roll(1, 1)
        y = difference @ x
        """,
        "difference = (torch.eye(4) - torch.eye(4).roll(1, 1)).to(x.device)",
        "difference",
    ),
    "batch from a loader": (
        """
        device = "cuda"
        model = nn.Linear(3, 1).to(device)
        for (x,) in torch.utils.data.DataLoader([(torch.ones(3),)] * 2):
            model(x)
        """,
        "x = x.to(device)",
        "x (float32[1, 3])",
    ),
    "batch in a dict": (
        """
        model = nn.Linear(3, 1).cuda()
        batch = {"input": torch.from_numpy(np.ones(3, "float32"))}
        model(**batch)
        """,
        "batch = {k: t.cuda() for k, t in batch.items()}",
        "batch['input']",
    ),
    "list with a stray": (
        """
        parts = [torch.ones(2).cuda(), torch.from_numpy(np.ones(2, "float32"))]
        torch.stack(parts)
        """,
        'parts = [torch.ones(2).cuda(), torch.from_numpy(np.ones(2, "float32")).cuda()]',
        "parts[1]",
    ),
    "global read in a function": (
        """
        scale = torch.from_numpy(np.ones(2))
        def apply(x):
            return x * scale
        apply(torch.ones(2).cuda())
        """,
        "scale = torch.from_numpy(np.ones(2)).cuda()",
        "scale",
    ),
    "move thrown away": (
        """
        images = torch.ones(3)
        images.to("cuda")
        nn.Linear(3, 1).cuda()(images)
        """,
        'images = images.to("cuda")',
        "returns a copy, which was thrown away",
    ),
    "legacy cast": (
        """
        labels = torch.zeros(2, dtype=torch.int32, device="cuda")
        labels = labels.type(torch.LongTensor)
        F.cross_entropy(torch.ones(2, 3, device="cuda"), labels)
        """,
        "labels = labels.long()",
        "torch.LongTensor is a CPU type",
    ),
    "legacy constructor": (
        """
        x = torch.ones(2, device="cuda")
        y = x + torch.FloatTensor([1, 2])
        """,
        "y = x + torch.FloatTensor([1, 2]).to(x.device)",
        "It was made at",
    ),
    "loss with weights": (
        """
        criterion = nn.CrossEntropyLoss(weight=torch.ones(3))
        criterion(torch.ones(2, 3).cuda(), torch.zeros(2).long().cuda())
        """,
        "criterion = nn.CrossEntropyLoss(weight=torch.ones(3)).cuda()",
        "criterion.weight",
    ),
    "model never moved": (
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(3, 1)
            def forward(self, x):
                return self.fc(x)
        device = torch.device("cuda")
        model = Net()
        model(torch.ones(3, device=device))
        """,
        "model = Net().to(device)",
        "model.fc.weight",
    ),
    "head replaced after the move": (
        """
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 5)).cuda()
        model[1] = nn.Linear(3, 2)
        model(torch.ones(3).cuda())
        """,
        "model[1] = nn.Linear(3, 2).cuda()",
        "model[1].weight",
    ),
    "index of a CPU table": (
        """
        ids = torch.arange(4)
        keep = torch.ones(4, device="cuda") > 0
        kept = ids[keep]
        """,
        'ids = torch.arange(4, device="cuda")',
        "ids is on cpu, but keep (bool[4]) is on cuda:0",
    ),
    "optimizer state after a resume": (
        """
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).backward()
        optimizer.step()
        model.cuda()
        optimizer.step()  # resumed
        """,
        "optimizer.load_state_dict(optimizer.state_dict())",
        "exp_avg in optimizer.state",
    ),
    "assigned gradient": (
        """
        weight, grad = nn.Parameter(torch.ones(2)), torch.ones(2).cuda() * 2
        weight.grad = grad
        """,
        "weight.grad = grad.cpu()",
        "weight is on cpu",
    ),
    "gradient argument": (
        """
        y = torch.ones(2, device="cuda", requires_grad=True) * 2
        y.backward(torch.ones(2))
        """,
        "y.backward(torch.ones(2, device=y.device))",
        "backward() runs on cuda:0",
    ),
    "gradient from a custom function": (
        """
        class Host(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x.clone()
            @staticmethod
            def backward(ctx, grad):
                return torch.from_numpy(grad.cpu().numpy() * 2)
        Host.apply(torch.ones(2, device="cuda", requires_grad=True)).sum().backward()
        """,
        'return torch.from_numpy(grad.cpu().numpy() * 2).to("cuda")',
        "It was made at",
    ),
    "batch that fails inside the model": (
        """
        class Net(nn.Linear):
            def forward(self, x):
                x = x.view(-1, 3)
                return super().forward(x / x.norm())
        device = "cuda"
        model = Net(3, 1).to(device)
        for data, _ in torch.utils.data.DataLoader([(torch.ones(3), 0)], pin_memory=True):
            model(data)
        """,
        "data = data.to(device)",
        "is never moved",
    ),
    "labels under a gpu mask": (
        """
        device = "cuda"
        for labels in torch.utils.data.DataLoader([0, 1], batch_size=2):
            labels[torch.ones(2, device=device) > 0]
        """,
        "labels = labels.to(device)",
        "The indexed tensor",
    ),
    "helper that all the data comes from": (
        """
        device = "cuda"
        def prepare(rows):
            return torch.from_numpy(rows).float()
        def batch(source, i):
            return source[i : i + 1], i
        train = prepare(np.ones((2, 3)))
        x, _ = batch(train, 0)
        nn.Linear(3, 1).to(device)(x)
        """,
        "x = x.to(device)",
        "x (float32[1, 3])",
    ),
    "value from the loop's last lap": (
        """
        device, layer = "cuda", nn.Linear(2, 2).cuda()
        state = torch.Tensor([1, 2]).to(device)
        for _ in range(2):
            state = layer(state).tolist()
            state = torch.Tensor(state)
        """,
        "state = torch.Tensor(state).to(device)",
        "state (float32[2])",
    ),
    "variable that host code needs": (
        """
        labels = torch.zeros(2).long()
        logits = torch.ones(2, 3, device="cuda")
        F.cross_entropy(logits, labels)
        labels.numpy()
        """,
        "F.cross_entropy(logits, labels.to(logits.device))",
        "labels (int64[2])",
    ),
    "wrapper on a line that never ran": (
        """
        device, parallel = "cuda", False
        model = nn.Linear(3, 1)
        if parallel:
            model = nn.DataParallel(model)
        model(torch.ones(3, device=device))
        """,
        "model = nn.Linear(3, 1).to(device)",
        "model.weight",
    ),
    "model of a trainer": (
        """
        class Trainer:
            def __init__(self, device):
                self.device = device
                self.model = nn.Linear(3, 1)
            def step(self):
                self.model(torch.ones(3, device=self.device))
        Trainer("cuda").step()
        """,
        "self.model = nn.Linear(3, 1).to(self.device)",
        "weight",
    ),
    "random factory keeps its numbers": (
        """
        device = "cuda"
        weight = torch.randn(3, requires_grad=True)
        weight * torch.ones(3, device=device)
        """,
        "weight = torch.randn(3).to(device).requires_grad_()",
        "randn() with no device",
    ),
    "call keeps its layout": (
        """
        device = "cuda"
        mask = torch.ones(
            (3),  # one for each head
        )
        mask * torch.ones(3, device=device)
        """,
        "mask = torch.ones(\n    (3), device=device,  # one for each head\n)",
        "mask",
    ),
    "device that an import would not have": (
        """
        if __name__ == "__main__":
            device = "cuda"
        def scale(x):
            return x * torch.ones(3)
        scale(torch.ones(3).cuda())
        """,
        "return x * torch.ones(3, device=x.device)",
        "torch.ones(3)",
    ),
    "move to the wrong device": (
        """
        device = "cuda"
        x = torch.ones(3).to("cpu")
        x * torch.ones(3, device=device)
        """,
        "x = torch.ones(3).to(device)",
        "x (float32[3])",
    ),
    "whole distribution": (
        """
        device, mean = "cuda", torch.zeros(3)
        normal = torch.distributions.Normal(mean, torch.ones(3))
        normal.log_prob(torch.ones(3, device=device))
        """,
        "mean = mean.to(device)",
        "normal.loc",
    ),
    "written entry of a container": (
        """
        device, shadow = "cuda", {}
        for name, value in nn.Linear(2, 2, bias=False).named_parameters():
            shadow[name] = value.detach().clone()
        average = shadow["weight"]
        average.sub_(torch.ones(2, 2, device=device))
        """,
        "shadow[name] = value.detach().clone().to(device)",
        "average (float32[2, 2])",
    ),
    "attribute that trains": (
        NET.format(member="self.gate = torch.ones(3, requires_grad=True)", result="x * self.gate"),
        'self.gate = torch.ones(3, requires_grad=True, device="cuda")',
        "Net.gate",
    ),
    "value computed from an attribute": (
        NET.format(member="self.mask = torch.ones(5)", result="x * (self.mask[:3] == 0)"),
        'self.register_buffer("mask", torch.ones(5), persistent=False)',
        "goes back to Net.mask",
    ),
    "cache from before the move": (
        """
        class Table(nn.Module):
            cache = None
            def forward(self, x):
                if self.cache is None:
                    self.cache = torch.arange(2, device=x.device)
                return x * self.cache
        table = Table()
        table(torch.ones(2))
        table.cuda()(torch.ones(2).cuda())
        """,
        "self.cache = self.cache.to(x.device)",
        "table.cache",
    ),
    "layer that is built on first use": (
        """
        class Late(nn.Module):
            def forward(self, x):
                self.norm = nn.LayerNorm(2)
                return self.norm(x)
        model = nn.Sequential(nn.Linear(2, 2), Late()).cuda()
        model(torch.ones(2).cuda())
        """,
        "self.norm = nn.LayerNorm(2).to(x.device)",
        "norm.weight",
    ),
    "function that was traced on the cpu": (
        """
        traced = torch.jit.trace(lambda x: x + torch.ones(2, device=x.device), (torch.zeros(2),))
        traced(torch.ones(2).cuda())
        """,
        "traced = torch.jit.trace(lambda x: x + torch.ones(2, device=x.device), (torch.zeros(2).cuda(),))",
        "traced on the CPU",
    ),
    "draw in place": (
        "noise = torch.empty(2).normal_()\ntorch.ones(2).cuda() + noise",
        "noise = torch.empty(2).normal_().cuda()",
        "noise",
    ),
    "draw on a later line": (
        "noise = torch.empty(2)\nnn.init.normal_(noise)\ntorch.ones(2).cuda() + noise",
        "torch.ones(2).cuda() + noise.cuda()",
        "noise",
    ),
    "model that is initialized after it is built": (
        """
        device = "cuda"
        model = nn.Linear(2, 2)
        nn.init.xavier_uniform_(model.weight)
        for _ in range(2):
            model(torch.ones(2, device=device))
        """,
        "model.to(device)",
        "belongs to model, which was not moved to cuda:0",
    ),
    "alias of an array that changes": (
        """
        state = np.zeros(2, "f")
        view = torch.from_numpy(state)
        state[:] = 1
        torch.ones(2).cuda() + view
        """,
        "torch.ones(2).cuda() + view.cuda()",
        "view",
    ),
    "move to the cpu at the site": (
        """
        def predict(model, x, device="cpu"):
            return model(x.to(device))
        predict(nn.Linear(2, 2).cuda(), torch.ones(2))
        """,
        'predict(nn.Linear(2, 2).cuda(), torch.ones(2), device="cuda")',
        "is not given the GPU as its device",
    ),
    "batch with names": (
        """
        from types import SimpleNamespace
        class Trainer:
            def step(self, batch):
                return self.model(batch["x"])
            def fit(self, loader):
                self.model, self.config = nn.Linear(2, 2).cuda(), SimpleNamespace(device="cuda")
                for batch in loader:
                    self.step(batch)
        Trainer().fit(torch.utils.data.DataLoader([{"x": torch.ones(2), "name": "a"}]))
        """,
        'batch = {k: v.to(self.config.device) if hasattr(v, "to") else v for k, v in batch.items()}',
        "never moved",
    ),
    "named tuple": (
        """
        from collections import namedtuple
        for batch in torch.utils.data.DataLoader([namedtuple("Batch", "x y")(1.0, 2.0)]):
            torch.ones(1).cuda() + batch.y
        """,
        "batch = batch._make(t.cuda() for t in batch)",
        "batch.y (",
    ),
    "batch through a helper": (
        """
        def augment(x):
            return x + x.flip(1)
        device, model = "cuda", nn.Linear(2, 2).cuda()
        for x in torch.utils.data.DataLoader([torch.ones(2)]):
            model(augment(x))
        """,
        "x = x.to(device)",
        "augment(x)",
    ),
    "network of a plain object": (
        """
        class Agent:
            def __init__(self, device):
                self.online = nn.Linear(2, 2).to(device)
                self.target = nn.Linear(2, 2)
            def update(self):
                for old, new in zip(self.target.parameters(), self.online.parameters()):
                    old.data.copy_(0.1 * new.data + 0.9 * old.data)
        Agent("cuda").update()
        """,
        "self.target = nn.Linear(2, 2).to(device)",
        "self.target.weight",
    ),
    "library's device argument": (
        """
        device = "cuda"
        model = nn.BatchNorm1d(2).to(device)
        batches = torch.utils.data.DataLoader([torch.ones(2)] * 4, batch_size=4)
        torch.optim.swa_utils.update_bn(batches, model)
        """,
        "torch.optim.swa_utils.update_bn(batches, model, device=device)",
        "update_bn()",
    ),
    "callback of a library": (
        """
        from scipy.optimize import minimize
        def objective(point):
            if point[0] > 9:
                return 99.0, torch.ones(2).numpy()
            error = torch.tensor(point, device="cuda") - 1
            return error.square().sum().item(), 2 * error
        minimize(objective, np.zeros(2), jac=True)
        """,
        "return error.square().sum().item(), (2 * error).cpu().numpy()",
        "scipy",
    ),
    "lengths": (
        """
        lengths = torch.tensor([2, 1]).cuda()
        nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, 1).cuda(), lengths)
        """,
        "nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, 1).cuda(), lengths.cpu())",
        "reads 'lengths' on the cpu",
    ),
    "cpu generator": (
        'noise = torch.randn(2, generator=torch.Generator(), device="cuda")',
        'noise = torch.randn(2, generator=torch.Generator()).to("cuda")',
        "The generator is on cpu",
    ),
    "gpu generator": (
        """
        generator = torch.Generator("cuda").manual_seed(1)
        list(torch.utils.data.DataLoader(range(4), generator=generator))
        """,
        'generator = torch.Generator(device="cpu").manual_seed(1)',
        "The generator is on cuda",
    ),
    "rng state": (
        "state = torch.get_rng_state().cuda()\ntorch.set_rng_state(state)",
        "torch.set_rng_state(state.cpu())",
        "state (uint8[",
    ),
    "legacy constructor with a device": (
        'x = torch.FloatTensor([1, 2], device="cuda")',
        'x = torch.FloatTensor([1, 2]).to("cuda")',
        "only make CPU tensors",
    ),
    "pinning gpu data": (
        """
        loader = torch.utils.data.DataLoader(torch.ones(2).cuda(), pin_memory=True)
        list(loader)
        """,
        "loader = torch.utils.data.DataLoader(torch.ones(2).cuda(), pin_memory=False)",
        "already on cuda:0",
    ),
    "absent gpu": (
        'device = torch.device("cuda:63")\nnn.Linear(2, 2).to(device)',
        'device = torch.device("cuda")',
        "no cuda:63",
    ),
    "checkpoint for an absent gpu": (
        """
        import io
        file = io.BytesIO(); torch.save(torch.ones(2), file); file.seek(0)
        x = torch.load(file, "cuda:63")
        """,
        'x = torch.load(file, map_location="cuda")',
        "asks for cuda:63",
    ),
    "meta weights": (
        """
        model = nn.Linear(2, 2, device="meta")
        model.load_state_dict(nn.Linear(2, 2).state_dict())
        model.cuda()
        """,
        "model.load_state_dict(nn.Linear(2, 2).state_dict(), assign=True)",
        "still on meta",
    ),
    "numpy operand": (
        """
        field, density = torch.ones(2).cuda(), np.ones(2)
        scaled = field / density
        """,
        "scaled = field / torch.as_tensor(density, device=field.device)",
        "density is a numpy array",
    ),
    "two reads on a line": (
        """
        device = "cuda"
        a, b = torch.ones(2, requires_grad=True).cuda(), torch.ones(2).cuda()
        pair = a.detach().to(device).numpy(), b.numpy()
        """,
        "pair = a.detach().cpu().numpy(), b.cpu().numpy()",
        "a (float32[2]) is on cuda:0, but numpy can only read host memory",
    ),
    "bfloat16 with a graph": (
        """
        logits = torch.ones(2, dtype=torch.bfloat16, device="cuda", requires_grad=True) * 2
        scores = logits.numpy()
        """,
        "scores = logits.detach().float().cpu().numpy()",
        "logits (bfloat16[2])",
    ),
    "list of losses": (
        """
        losses = [torch.ones(2).cuda().sum() for _ in range(2)]
        mean = np.mean(losses)
        """,
        "mean = np.mean([t.cpu().numpy() for t in losses])",
        "losses",
    ),
    "comprehension of model outputs": (
        """
        model = nn.Identity()
        mean = np.mean([model(torch.ones(2).cuda()).sum() for _ in range(2)])
        """,
        "mean = np.mean([model(torch.ones(2).cuda()).sum().cpu().numpy() for _ in range(2)])",
        "numpy can only read",
    ),
    "column of a frame": (
        """
        import pandas
        scores = torch.ones(2).cuda()
        pandas.DataFrame({"score": scores})
        """,
        'pandas.DataFrame({"score": scores.cpu().numpy()})',
        "scores",
    ),
    "expression into numpy": (
        """
        é = torch.ones(2).cuda()
        y = ("ü", np.abs(é - 1))
        """,
        'y = ("ü", np.abs((é - 1).cpu().numpy()))',
        "é - 1",
    ),
    "assignment into an array": (
        """
        log, errors = np.zeros((2, 2)), torch.ones(2).cuda()
        log[0, :] = errors
        """,
        "log[0, :] = errors.cpu().numpy()",
        "errors",
    ),
    "two arguments of a metric": (
        """
        from sklearn.metrics import accuracy_score
        truth, guess = torch.ones(2).cuda(), torch.ones(2).cuda()
        accuracy_score(truth, y_pred=guess)
        """,
        "accuracy_score(truth.cpu().numpy(), y_pred=guess.cpu().numpy())",
        "sklearn can only read host memory",
    ),
}
