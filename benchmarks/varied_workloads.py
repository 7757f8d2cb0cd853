"""Steps and single calls of many kinds. Each function sets up, and returns what to repeat."""

import copy
import itertools
import threading

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def _on_gpu(*shape):
    return torch.randn(shape, device="cuda")


def _perceptron(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), nn.Tanh())][:-1]).cuda()


def _descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def graph_network(nodes=2_000, edges=10_000):
    features, weight = _on_gpu(nodes, 64), _on_gpu(64, 64).requires_grad_()
    ends = torch.randint(nodes, (2, edges), device="cuda")

    def step():
        senders, receivers = ends[:, torch.randperm(edges, device="cuda")]
        x = features
        for _ in range(3):
            x = torch.zeros_like(x).index_add_(0, receivers, (x @ weight)[senders]).relu()
        x.mean().backward()

    return step


def large_graph_network():
    return graph_network(200_000, 2_000_000)


def experts():
    layers, tokens = [nn.Linear(256, 256).cuda() for _ in range(8)], _on_gpu(512, 256)

    def step():
        routes, mixed = tokens[:, :8].argmax(1), torch.zeros_like(tokens)
        for route, layer in enumerate(layers):
            rows = torch.where(routes == route)[0]
            mixed.index_add_(0, rows, layer(tokens[rows]))
        mixed.mean().backward()

    return step


def checkpointed():
    layers = [nn.TransformerEncoderLayer(64, 4, 128).cuda() for _ in range(4)]
    sequence = _on_gpu(16, 4, 64)

    def step():
        x = sequence
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False)
        x.mean().backward()

    return step


def per_sample_gradients():
    layer, batch = nn.Linear(16, 1).cuda(), _on_gpu(16, 16)
    gradient = torch.func.grad(lambda state, x: torch.func.functional_call(layer, state, x).sum())
    gradients = torch.vmap(gradient, in_dims=(None, 0))
    return lambda: gradients(dict(layer.named_parameters()), batch)


def four_threads():
    x = _on_gpu(16, 16)

    def step():
        team = [threading.Thread(target=lambda: [x + x for _ in range(200)]) for _ in range(4)]
        for thread in team:
            thread.start()
        for thread in team:
            thread.join()

    return step


def copies_in_flight():
    x, host, copier = _on_gpu(16, 16), torch.randn(16, 16).pin_memory(), torch.cuda.Stream()

    def step():
        with torch.cuda.stream(copier):
            copies = [host.to("cuda", non_blocking=True) for _ in range(16)]
        for _ in range(40):
            x + x
        torch.cuda.current_stream().wait_stream(copier)
        return sum(copies).sum().item()

    return step


def uploaded_ids():
    table, ids = nn.Embedding(50_000, 16).cuda(), torch.randint(50_000, (64, 4096)).pin_memory()
    return lambda: table(ids.to("cuda", non_blocking=True))


def uploaded_masks():
    scores, masks = _on_gpu(8, 21, 160, 160), torch.randint(21, (8, 160, 160))
    return lambda: functional.cross_entropy(scores, masks.cuda())


def numpy_index():
    buffer = _on_gpu(100_000, 32)
    return lambda: buffer[np.random.randint(100_000, size=256)]


def large_gather():
    values = _on_gpu(64_000_000)
    index = torch.randint(len(values), (32_000_000,), device="cuda")
    return lambda: values[index.roll(1)]


def small_gather():
    x = _on_gpu(16, 16)
    return lambda: x.gather(1, x.argmax(1, keepdim=True))


def sampling():
    x = _on_gpu(16, 16)
    return lambda: torch.multinomial(x.softmax(1), 1)


def views():
    x = _on_gpu(16, 16)
    return lambda: x[1:3].t().unsqueeze(0).size(1)


def cpu_transforms():
    image = torch.rand(3, 32, 32)
    return lambda: image.flip(2).mul(2).sub(0.5).float()


def from_list():
    numbers = list(range(64))
    return lambda: torch.tensor(numbers, device="cuda")


def to_numpy():
    x = _on_gpu(16, 16)
    return lambda: x.cpu().numpy()


def language_model(width=128, length=64, batch=8):
    """As in nanoGPT: windows of a text on the host, bfloat16, clipping and a fused AdamW."""
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True)
    blocks = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(512, width), blocks, nn.Linear(width, 512)).cuda()
    optimizer, text = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(512, (9999,))

    def step():
        starts = torch.randint(len(text) - length - 1, (batch,))
        ids, following = (
            torch.stack([text[i + shift : i + shift + length] for i in starts])
            .pin_memory()
            .to("cuda", non_blocking=True)
            for shift in (0, 1)
        )
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(ids).flatten(0, 1), following.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def large_language_model():
    return language_model(768, 512, 16)


def q_learning():
    """As in cleanrl's DQN: one action for a numpy environment, and one update from its buffer."""
    network, target = _perceptron(4, 120, 84, 2), _perceptron(4, 120, 84, 2)
    optimizer, random = torch.optim.Adam(network.parameters()), np.random.default_rng(0)
    states, actions = random.random((5000, 4), np.float32), random.integers(2, size=(5000, 1))

    def step():
        network(torch.Tensor(states[:1]).to("cuda")).argmax(1).cpu().numpy()
        rows = random.integers(4999, size=128)
        now, action, later = (
            torch.tensor(part, device="cuda")
            for part in (states[rows], actions[rows], states[rows + 1])
        )
        with torch.no_grad():
            wanted = 1 + 0.99 * target(later).max(dim=1)[0]
        _descend(optimizer, functional.mse_loss(network(now).gather(1, action).squeeze(), wanted))

    return step


def denoising():
    """One step of a diffusion model's training, with a schedule that each sample indexes."""
    model, points = _perceptron(3, 128, 128, 2), _on_gpu(256, 2)
    optimizer = torch.optim.Adam(model.parameters())
    kept = (1 - torch.linspace(1e-4, 0.02, 1000, device="cuda")).cumprod(0)

    def step():
        times, noise = torch.randint(1000, (256,), device="cuda"), torch.randn_like(points)
        noisy = kept[times].sqrt()[:, None] * points + (1 - kept[times]).sqrt()[:, None] * noise
        guess = model(torch.cat([noisy, times[:, None] / 1000], dim=1))
        _descend(optimizer, functional.mse_loss(guess, noise))

    return step


def packed_sequences():
    table, lstm = nn.Embedding(1000, 64).cuda(), nn.LSTM(64, 64, batch_first=True).cuda()
    optimizer = torch.optim.SGD([*table.parameters(), *lstm.parameters()])
    sentences = [torch.randint(1000, (length,)) for length in range(5, 21)]

    def step():
        ids = nn.utils.rnn.pad_sequence(sentences, batch_first=True).cuda()
        lengths = [len(sentence) for sentence in sentences]
        packed = nn.utils.rnn.pack_padded_sequence(table(ids), lengths, True, enforce_sorted=False)
        _descend(optimizer, lstm(packed)[1][0].square().mean())

    return step


def adversarial():
    maker, judge = _perceptron(16, 128, 64), _perceptron(64, 128, 1).append(nn.Sigmoid())
    optimizers = [torch.optim.Adam(model.parameters(), 1e-6) for model in (maker, judge)]
    real, criterion = torch.randn(64, 64), nn.BCELoss()

    def step():
        yes, fake = torch.ones(64, 1, device="cuda"), maker(_on_gpu(64, 16))
        loss = criterion(judge(real.cuda()), yes) + criterion(judge(fake.detach()), 1 - yes)
        _descend(optimizers[1], loss)
        _descend(optimizers[0], criterion(judge(fake), yes))
        return loss.item()

    return step


def heat_equation():
    """A physics-informed network, whose loss has second derivatives."""
    model = _perceptron(2, 32, 32, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        points = torch.rand(256, 2, device="cuda", requires_grad=True)
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        _descend(optimizer, (slope[:, 1] - curvature[:, 0]).square().mean())

    return step


def beam_search():
    table, cell, head = (
        nn.Embedding(500, 64).cuda(),
        nn.GRUCell(64, 64).cuda(),
        _perceptron(64, 500),
    )

    @torch.inference_mode()
    def step():
        words, state = torch.zeros(4, 1, dtype=torch.long, device="cuda"), _on_gpu(4, 64)
        scores = torch.zeros(4, device="cuda")
        for _ in range(8):
            state = cell(table(words[:, -1]), state)
            scores, best = (scores[:, None] + head(state).log_softmax(-1)).view(-1).topk(4)
            beams = best // 500
            words, state = torch.cat([words[beams], best[:, None] % 500], 1), state[beams]
        return words.tolist()

    return step


def moving_average():
    """The soft update of a target network, one parameter at a time."""
    model = _perceptron(*[64] * 9)
    average = copy.deepcopy(model)

    def step():
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.copy_(0.005 * new.data + 0.995 * old.data)

    return step


def k_means():
    points, centers = _on_gpu(1_000_000, 32), _on_gpu(256, 32)

    def step():
        nearest = torch.cdist(points, centers).argmin(1)
        sums = torch.zeros_like(centers).index_add_(0, nearest, points)
        return sums / nearest.bincount(minlength=256).clamp(min=1)[:, None]

    return step


STEPS = [
    *(graph_network, large_graph_network, experts, checkpointed, per_sample_gradients),
    *(four_threads, copies_in_flight, language_model, large_language_model, q_learning, denoising),
    *(packed_sequences, adversarial, heat_equation, beam_search, moving_average, k_means),
]
CALLS = [
    *(uploaded_ids, uploaded_masks, numpy_index, large_gather, small_gather, sampling, views),
    *(cpu_transforms, from_list, to_numpy),
]
