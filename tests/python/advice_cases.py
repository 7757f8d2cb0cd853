"""Wasteful loops with the advice that they must get, and deliberate ones that get none."""

START = """
device = "cuda"
data = torch.randn(40, 8).cuda()
"""
# The rule, the hint, and a program whose `result` the hint must not change.
CURED = {
    "running total": ("sync-in-loop", "total += (x * 2).sum().detach().double() * 3", """
total = 0
for x in data:
    total += (x * 2).sum().item() * 3  # slow
total /= len(data)
result = total
"""),
    "count": ("sync-in-loop", "hits += x.gt(0).sum().detach()", """
def count():
    hits, seen = 0, 0
    with torch.no_grad():
        for x in data:
            hits += x.gt(0).sum().cpu().item()  # slow
            seen += len(x)
    return hits
result = count()
"""),
    "total that is logged now and then": ("sync-in-loop", "running += x.mean().detach().double()", """
running, result = 0.0, []
for step, x in enumerate(data):
    running += x.mean().item()  # slow
    if step % 20 == 19:
        result.append(running / 20)
        running = 0.0
"""),
    "collected": ("sync-in-loop", "losses.append(x.sum().detach().clone())", """
losses = []
for x in data:
    losses.append(float(x.sum()))  # slow
result = [np.mean(losses).item(), *losses]
"""),
    "collected in lists": ("sync-in-loop", "shares += [x[:1].detach().clone()]", """
shares = []
for x in data:
    shares += [x[:1].item()]  # slow
result = shares
"""),
    "mask": ("sync-in-loop", "total += torch.where(x > 0, x, 0).sum()", """
total = 0
for x in data:
    total += x[x > 0].sum()  # slow
result = total.item()
"""),
    "elements": ("sync-in-loop", "ids = ids.cpu()", """
ids, words, result = data[:, 0].gt(0).long(), ["no", "yes"], []
for i in range(len(ids)):
    result.append(words[ids[i]] == "no")  # slow
"""),
    "loop variable": ("sync-in-loop", "for value in values.cpu():", """
values, result = data[:, 0], []
for value in values:
    result.append(value.item())  # slow
"""),
    "synchronize": ("sync-in-loop", "pass  # was: torch.cuda.synchronize()", """
for x in data:
    x.mul_(2)
    torch.cuda.synchronize()  # slow
result = data.sum().item()
"""),
    "attribute": ("repeated-upload", 'self.register_buffer("table", torch.randn(300, 8), persistent=False)', """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.randn(300, 8)
    def forward(self, x):
        return x + self.table.to(x.device)  # slow
layer = Layer().cuda()
result = sum(layer(x).sum() for x in data).item()
"""),
    "literal": ("repeated-upload", "mean_on_gpu = torch.tensor([1., 2.], device=device)", """
total = 0
for x in data:
    mean = torch.tensor([1., 2.], device=device)  # slow
    total += x[:2] - mean
result = total.tolist()
"""),
    "variable and a device of the loop's": ("repeated-upload", "weights = weights.to(x.device)", """
weights, total = torch.randn(8), 0
for x in data:
    total += x @ weights.to(x.device)  # slow
result = total.item()
"""),
    "index used twice": ("repeated-upload", "rows = torch.as_tensor(rows, device=data.device)", """
total, rng = 0, np.random.default_rng(0)
for _ in range(20):
    for _ in range(2):
        rows = rng.permutation(40)[:4]
        total += data[rows].sum() + data[rows, 0].sum()  # slow
result = total.item()
"""),
    "rows of an index": ("repeated-upload", "pairs = torch.as_tensor(pairs, device=data.device)", """
total, pairs = 0, torch.triu_indices(8, 8)
for step in range(40):
    total += data[pairs[0], pairs[1]].sum() * step  # slow
result = total.item()
"""),
    "GPU scalar as alpha": ("sync-in-loop", "total.add_((x + 1) * rate)", """
total, rate = torch.zeros(8).cuda(), torch.tensor(0.5).cuda()
for x in data:
    total.add_(x + 1, alpha=rate)  # slow
result = total.sum().item()
"""),
    "slices of an index": ("repeated-upload", "order = torch.as_tensor(order, device=data.device)", """
total, order = 0, torch.randperm(40)
for start in range(len(order)):
    total += data[order[start : start + 2]].sum() * start  # slow
result = total.item()
"""),
    "named slices of an index": ("repeated-upload", "order = torch.as_tensor(order, device=data.device)", """
total, order = 0, np.random.default_rng(0).permutation(40)
for start in range(40):
    rows = order[start : start + 2]
    total += data[rows].sum() * start  # slow
result = total.item()
"""),
    "range as an index": ("built-on-host", "total += data[torch.arange(n, device=data.device), picks[:n]].sum()", """
total, picks = 0, data.argmax(1)
for n in range(1, 41):
    total += data[torch.arange(n), picks[:n]].sum()  # slow
result = total.item()
"""),
    "numpy's range in an assignment": ("built-on-host", "rows = torch.arange(n, device=data.device)", """
for n in range(1, 41):
    rows = np.arange(n)
    data[rows] = data[:n] * 0.9  # slow
result = data.sum().item()
"""),
    "variable": ("repeated-upload", "weights_on_gpu = weights.to(device)", """
weights, total = torch.randn(8), 0
for x in data:
    total += x @ weights.to(device)  # slow
result = total.item()
"""),
    "factory": ("built-on-host", "total += x + torch.arange(8, device=x.device)", """
total = 0
for x in data:
    total += x + torch.arange(8).to(x.device)  # slow
result = total.sum().item()
"""),
    "device that is passed in": ("built-on-host", "return x + torch.ones(8, device=where)", """
def shift(x, where):
    return x + torch.ones(8).to(where)  # slow
result = sum(shift(x, device) for x in data).sum().item()
"""),
    "attribute in parentheses": ("repeated-upload", 'this.register_buffer("table", (  # fixed\n    torch.randn(300, 8)\n), persistent=False)', """
class Base(nn.Linear):
    "Not a PreTrainedModel."
class Layer(Base):
    def __init__(this):
        super().__init__(1, 1)
        this.table = (  # fixed
            torch.randn(300, 8)
        )
    def forward(this, x):
        return x + this.table.to(x.device)  # slow
layer = Layer().cuda()
result = sum(layer(x).sum() for x in data).item()
"""),
    "derived": ("built-on-host", "mask = torch.ones(8, 8, device=device).tril()", """
total = 0
for x in data:
    mask = torch.ones(8, 8).tril()
    total += x @ mask.to(device)  # slow
result = total.sum().item()
"""),
    "cast": ("widened-upload", "x = frame.to(device).float() / 255", """
total = 0
for frame in torch.randint(256, (40, 64, 64), dtype=torch.uint8):
    x = frame.float() / 255
    total += x.to(device).mean()  # slow
result = total.item()
"""),
    "cast in the move": ("widened-upload", "total += frame.to(device).to(device, torch.float32).mean()", """
total = 0
for frame in torch.randint(256, (40, 64, 64), dtype=torch.uint8):
    total += frame.to(device, torch.float32).mean()  # slow
result = total.item()
"""),
    "round trip": ("round-trip", "total += (x * 2).argmax().to(device)", """
total = 0
for x in data:
    total += (x * 2).cpu().argmax().to(device)  # slow
result = total.item()
"""),
    "pageable": ("pageable-copy", "total += batch.pin_memory().to(device, non_blocking=True).mean()", """
total = 0
for batch in torch.randn(40, 250_000):
    total += batch.to(device).mean()  # slow
result = total.item()
"""),
    "loader": ("pageable-copy", "loader = torch.utils.data.DataLoader(torch.randn(40, 250_000), pin_memory=True)", """
loader = torch.utils.data.DataLoader(torch.randn(40, 250_000))
total = 0
for batch in loader:
    total += batch.to(device).mean()  # slow
result = total.item()
"""),
}  # fmt: skip
# These have no mechanical cure.
NAMED = {
    "through numpy": ("round-trip", """
for x in data:
    host = (x * 2).cpu().numpy()
    y = torch.from_numpy(np.sort(host)).to(device)  # slow
"""),
    "through a number": ("round-trip", "for x in data: torch.tensor([x.sum().item()], device=device)  # slow"),
    "index list": ("repeated-upload", "for x in data: x[[0, 2]]  # slow"),
    "tuple of indices": ("repeated-upload", """
hits = torch.eye(8).nonzero(as_tuple=True)
for _ in data:
    data[hits[0], hits[1]]  # slow
"""),
    "GPU scalar as value": ("sync-in-loop", "for x in data: x.addcmul(x, x, value=x[0])  # slow"),
    "index that numpy needs too": ("repeated-upload", """
for _ in data:
    rows = np.random.permutation(40)
    data[rows] + data[rows]  # slow
    np.ones(40)[rows]
"""),
    "nonzero": ("sync-in-loop", "for x in data: x.gt(0).nonzero()  # slow"),
    "row mask": ("sync-in-loop", "for x in data: data[data[:, 0] > x[0]].sum()  # slow"),
    "formatting": ("sync-in-loop", "for x in data: print(f'{x.sum():.3f}')  # slow"),
    "total that each step shows": ("sync-in-loop", """
total = 0
for x in data:
    total += x.sum().item()  # slow
    print(total)
"""),
    "total that a closure reads": ("sync-in-loop", """
total, show = 0, lambda: print(total)
for x in data:
    total += x.sum().item()  # slow
"""),
    "synchronize with a timer elsewhere": ("sync-in-loop", """
import time
def step(x):
    x.mul_(2)
    torch.cuda.synchronize()  # slow
def timed(x):
    start = time.time()
    step(x)
for x in data: timed(x)
"""),
    "constant that the host uses too": ("built-on-host", """
for x in data:
    ones = torch.ones(8)
    x + ones.to(device)  # slow
    ones.numpy()
"""),
    "constant moved like a tensor": ("built-on-host", "for x in data: torch.ones(8).to(x)  # slow"),
    "round trip that draws numbers": ("round-trip", "for x in data: x.abs().cpu().multinomial(1).to(device)  # slow"),
    "formatted item": ("sync-in-loop", "for x in data: print(f'sum {x.sum().item():.3f}')  # slow"),
    "total by assignment": ("sync-in-loop", "total = 0\nfor x in data: total = total + x.sum().item()  # slow"),
    "sum of a generator": ("sync-in-loop", "sum(x.sum().item() for x in data)  # slow"),
    "meter": ("sync-in-loop", """
class AverageMeter:
    def update(self, value): self.latest = value
losses = AverageMeter()
for x in data: losses.update(x.sum().item())  # slow
"""),
    "meter that is passed in": ("sync-in-loop", """
class Mean:
    total = count = 0
    def take(self, value, n=1):
        self.latest = value
        self.total += value * n
        self.count += n
        self.mean = self.total / self.count
def train(losses):
    for x in data:
        losses.take(x.sum().item(), len(x))  # slow
        print(losses.latest)
train(Mean())
"""),
    "helper that logs": ("sync-in-loop", """
def show(value): print(f"{value:.3f}")
for x in data: show(x.sum().item())  # slow
"""),
    "constant moved like a parameter": ("built-on-host", """
def shift(x): return x + torch.ones(8).to(x)  # slow
for x in data: shift(x)
"""),
    "total that a flag shows on each step": ("sync-in-loop", """
total, verbose = 0, True
for x in data:
    total += x.sum().item()  # slow
    if verbose:
        print(total)
"""),
    "index that is shuffled under another name": ("repeated-upload", """
order = np.arange(40)
head = order[:8]
for x in data:
    np.random.shuffle(order)
    data[head]  # slow
"""),
    "causal mask that was changed": ("sync-in-loop", """
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 1, 8), 1, enable_nested_tensor=False).cuda()
mask = nn.Transformer.generate_square_subsequent_mask(40, device=device)
mask[:, :3] = 0
for x in data: encoder(data, mask=mask)  # slow
"""),
    "cast that also chooses the cpu": ("widened-upload", """
for frame in torch.randint(256, (40, 64, 64), dtype=torch.uint8):
    frame.type(torch.FloatTensor).to(device)  # slow
"""),
    "round trip that closes the gaps for a view": ("round-trip", "for x in data: data[:, :3].cpu().view(-1).to(device)  # slow"),
    "constant moved like a tensor with a device's name": ("built-on-host", """
gpu_batch = torch.ones(8, device=device)
for x in data: torch.ones(8).to(gpu_batch)  # slow
"""),
    "weights that a later step changes": ("repeated-upload", """
weights = [1.0, 1.0]
for step, x in enumerate(data):
    if step == 60:
        weights[1] = 5.0
    x[:2] * torch.tensor(weights).to(device)  # slow
"""),
    "elements that the loop changes": ("sync-in-loop", """
values = data[:, 0].float()
for value in values:
    print(value.item())  # slow
    values.mul_(0.9)
"""),
    "download": ("pageable-copy", "for x in data: x.repeat(32_000).cpu()  # slow"),
}  # fmt: skip
QUIET = {
    "31 repeats": "for x in data[:31]: x.sum().item()",
    "condition": "for x in data:\n    if x.isnan().any(): break",
    "action for an environment": """
def environment(action):
    return np.random.rand(8).astype("float32"), np.ones(8)
state = data[0]
for _ in range(50):
    action = (state * 2).cpu().numpy()
    seen, reward = environment(action)
    state = torch.tensor(seen).to(device)
    state += torch.tensor(reward).to(device)
""",
    "number for an environment": """
for x in data:
    action = x.argmax().item()
    print(action)
    np.random.default_rng(0).choice([1, 2]) if divmod(action, 2) else None
""",
    "function that is only named like a logger": """
def log(value):
    if value > 1e9: raise ValueError
for x in data: log(x.sum().item())
""",
    "tokens that an object keeps for the next step": """
class Text:
    def __init__(self): self.tokens = [0]
    def push(self, token): self.tokens.append(token)
    def last(self): return self.tokens[-1]
text = Text()
for x in data: text.push(data[text.last()].argmax().item())
""",
    "action that an environment keeps": """
class Environment:
    def step(self, action):
        self.position = action
        return self.look()
    def look(self): return np.ones(8)[self.position]
def act(environment, x): environment.step(x.argmax().item())
for x in data: act(Environment(), x)
""",
    "returned value": "def act(x): return x.argmax().item()\nfor x in data: act(x)",
    "tokens that the next step needs": """
tokens = [0]
for x in data:
    tokens.append(data[tokens[-1]].argmax().item())
""",
    "tokens that a helper needs": """
tokens = [0]
def predict(): return data[tokens[-1]]
for x in data:
    tokens.append(predict().argmax().item())
""",
    "total that ends the loop": """
total = 0
for step, x in enumerate(data):
    total += x.abs().sum().item()
    if step > 2:
        if total > 1e9: break
""",
    "elements that a view changes": """
values = data[:, 0].clone()
square = values.view(5, 8)
for i in range(40):
    divmod(values[i].item(), 2)
    square.mul_(2)
""",
    "timer": """
import time
for x in data:
    start = time.perf_counter()
    x.mul_(2)
    torch.cuda.synchronize()
""",
    "backward pass that uploads an index": """
weight = torch.randn(40, 8, device=device, requires_grad=True)
for _ in data:
    loss = weight[np.random.permutation(40)].sum()
    loss.backward()
""",
    "copy into a buffer": "host = torch.zeros(8)\nfor x in data: host.copy_(x * 2)",
    "index of a type that no tensor index has": "rows = np.arange(9, dtype=np.int16)\nfor _ in data: data[rows]",
    "fresh index": "for _ in data: data[np.random.permutation(40)].sum()",
    "moving a large model": "for _ in data: nn.Linear(600, 600, bias=False).to(device)",
    "fresh batch": "for _ in range(50): torch.randn(8, 4).to(device).sum()",
    "padded batch": """
for i in range(50):
    batch = torch.zeros(4, 2000)
    batch[1, 7] = i
    batch.to(device).sum()
""",
    "changed through numpy": """
batch = torch.zeros(4, 2000)
for i in range(50):
    batch.numpy()[1, 7] = i
    batch.to(device).sum()
""",
    "occasional logging": """
model = nn.Linear(8, 1).cuda()
for step in range(1000):
    loss = model(data).mean()
    if step % 20 == 0:
        best = loss.abs()
        loss.item(), best.item()
""",
    "staging buffer": """
staging = torch.zeros(8).pin_memory()
for i in range(50):
    staging.fill_(i)
    staging.to(device, non_blocking=True).sum()
    torch.cuda.synchronize()
""",
    "prefetch": """
side, done = torch.cuda.Stream(), torch.cuda.Event()
for batch in torch.randn(40, 250_000).pin_memory():
    with torch.cuda.stream(side):
        x = batch.to(device, non_blocking=True)
        done.record()
    done.synchronize()
    x.record_stream(torch.cuda.current_stream())
    x.sum()
""",
    "moving and saving a model": """
model = nn.Sequential(*[nn.LayerNorm(8) for _ in range(40)]).cuda()
torch.save(model.state_dict(), __import__("io").BytesIO())
[p.detach().cpu() for p in model.parameters()]
model.cpu()
""",
    "inference": "for x in torch.randn(20, 8): x.to(device).sin().cpu()",
    "allowed": """
with devguard.allow("sync-in-loop", "built-on-host", "repeated-upload"):
    for x in data: (x + torch.ones(8).cuda()).sum().item()
""",
}
