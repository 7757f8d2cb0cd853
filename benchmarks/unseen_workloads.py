"""Held-back workloads. Each function sets up, and returns the step to repeat."""

import itertools
import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


def _mlp(*widths, activation=nn.ReLU):
    layers = []
    for fan_in, fan_out in itertools.pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out, device="cuda"), activation()]
    return nn.Sequential(*layers[:-1])


def click_model():
    """Recommendation: trains embedding bags and an MLP on batches uploaded from numpy."""
    fields, rows, width, batch, bag = 8, 20_000, 32, 2048, 4
    rng = np.random.default_rng(0)
    batches = itertools.cycle(
        [
            (
                rng.standard_normal((batch, 13), dtype=np.float32),
                rng.integers(rows, size=(fields, batch, bag)),
                (rng.random(batch) < 0.2).astype(np.float32),
            )
            for _ in range(8)
        ]
    )
    tables = nn.ModuleList(nn.EmbeddingBag(rows, width, device="cuda") for _ in range(fields))
    left, right = torch.triu_indices(fields + 1, fields + 1, offset=1, device="cuda")
    bottom, top = _mlp(13, 128, width), _mlp(width + len(left), 256, 64, 1)
    parameters = [*tables.parameters(), *bottom.parameters(), *top.parameters()]
    optimizer = torch.optim.Adagrad(parameters, lr=1e-2, weight_decay=1e-5)

    def step():
        numbers, ids, clicks = (torch.from_numpy(array).cuda() for array in next(batches))
        dense = bottom(numbers)
        vectors = torch.stack(
            [dense, *(table(i) for table, i in zip(tables, ids, strict=False))], dim=1
        )
        crossed = torch.bmm(vectors, vectors.transpose(1, 2))[:, left, right]
        logits = top(torch.cat([dense, crossed], dim=1)).squeeze(1)
        loss = F.binary_cross_entropy_with_logits(logits, clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def detections():
    """Detection: decodes and suppresses four images' boxes, with shapes that depend on data."""
    images, anchors, classes, size = 4, 8400, 80, 640
    centers = torch.rand(anchors, 2, device="cuda") * size
    extents = torch.rand(anchors, 2, device="cuda") * 160 + 32
    offsets = torch.randn(images, anchors, 4, device="cuda") * 0.2
    logits = torch.randn(images, anchors, classes, device="cuda") - 4

    def overlaps(boxes):
        low = torch.maximum(boxes[:, None, :2], boxes[None, :, :2])
        high = torch.minimum(boxes[:, None, 2:], boxes[None, :, 2:])
        shared = (high - low).clamp(min=0).prod(dim=2)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
        return shared / (areas[:, None] + areas - shared + 1e-6)

    @torch.no_grad()
    def step():
        middle = centers + offsets[..., :2] * extents
        half = extents * offsets[..., 2:].exp() / 2
        decoded = torch.cat([middle - half, middle + half], dim=-1).clamp_(0, size)
        results = []
        for boxes, raw in zip(decoded, logits, strict=False):
            scores, labels = raw.sigmoid().max(dim=1)
            likely = torch.nonzero(scores > 0.3).squeeze(1)
            order = likely[scores[likely].argsort(descending=True)[:500]]
            if len(order) == 0:
                continue
            boxes, scores, labels = boxes[order], scores[order], labels[order]
            rivals = overlaps(boxes).triu(1) * (labels[:, None] == labels)
            keep = rivals.amax(dim=0) < 0.5
            results.append(
                (boxes[keep].cpu().numpy(), scores[keep].tolist(), labels[keep].tolist())
            )
        return results

    return step


def actor_critic():
    """Reinforcement learning: a short rollout of 256 point masses, then one update."""
    worlds, horizon, discount = 256, 6, 0.95
    actor = _mlp(4, 64, 64, 5, activation=nn.Tanh)
    critic = _mlp(4, 64, 64, 1, activation=nn.Tanh)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=3e-4)
    pushes = torch.tensor([[0.0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], device="cuda")
    state = torch.rand(worlds, 4, device="cuda") - 0.5

    def advance(before, action):
        velocity = 0.9 * before[:, 2:] + 0.1 * pushes[action]
        position = before[:, :2] + 0.1 * velocity
        distance = position.norm(dim=1)
        done = (distance < 0.05) | (distance > 2)
        after = torch.cat([position, velocity], dim=1)
        return torch.where(done[:, None], torch.rand_like(after) - 0.5, after), -distance, done

    def step():
        nonlocal state
        rollout = []
        with torch.no_grad():
            for _ in range(horizon):
                action = torch.distributions.Categorical(logits=actor(state)).sample()
                after, reward, done = advance(state, action)
                rollout.append((state, action, reward, done))
                state = after
            states, actions, rewards, dones = map(torch.stack, zip(*rollout, strict=False))
            returns, future = torch.empty_like(rewards), critic(state).squeeze(1)
            for t in reversed(range(horizon)):
                future = rewards[t] + discount * future * ~dones[t]
                returns[t] = future
        policy = torch.distributions.Categorical(logits=actor(states))
        values = critic(states).squeeze(2)
        gain = policy.log_prob(actions) * (returns - values.detach()) + 0.02 * policy.entropy()
        loss = F.smooth_l1_loss(values, returns) - gain.mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        return rewards.mean().item()

    return step


class _CachedLayer(nn.Module):
    def __init__(self, batch, heads, length, width, **like):
        super().__init__()
        self.heads = heads
        self.before_attention = nn.LayerNorm(width, **like)
        self.before_mlp = nn.LayerNorm(width, **like)
        self.qkv = nn.Linear(width, 3 * width, bias=False, **like)
        self.out = nn.Linear(width, width, bias=False, **like)
        self.up = nn.Linear(width, 6 * width, bias=False, **like)
        self.down = nn.Linear(3 * width, width, bias=False, **like)
        self.register_buffer("cache", torch.zeros(2, batch, heads, length, width // heads, **like))

    def forward(self, x, at):
        q, k, v = self.qkv(self.before_attention(x)).view(len(x), 3, self.heads, -1).unbind(1)
        self.cache[0, :, :, at] = k
        self.cache[1, :, :, at] = v
        keys, values = self.cache[:, :, :, : at + 1]
        x = x + self.out(F.scaled_dot_product_attention(q.unsqueeze(2), keys, values).flatten(1))
        gate, signal = self.up(self.before_mlp(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * signal)


def next_token():
    """Decoding: samples one token for each of four sequences from eight layers with a cache."""
    batch, length, width, vocabulary = 4, 64, 512, 16_000
    like = {"device": "cuda", "dtype": torch.bfloat16}
    embed, places = nn.Embedding(vocabulary, width, **like), torch.randn(length, width, **like)
    layers = [_CachedLayer(batch, 8, length, width, **like) for _ in range(8)]
    head = nn.Sequential(nn.LayerNorm(width, **like), nn.Linear(width, vocabulary, **like))
    tokens = torch.randint(vocabulary, (batch,), device="cuda")
    positions = itertools.cycle(range(length))

    @torch.inference_mode()
    def step():
        nonlocal tokens
        at = next(positions)
        x = embed(tokens) + places[at]
        for layer in layers:
            x = layer(x, at)
        best, candidates = head(x).float().topk(40)
        choice = torch.multinomial((best / 0.8).softmax(dim=-1), 1)
        tokens = candidates.gather(1, choice).squeeze(1)
        return tokens.tolist()

    return step


class _Denoiser(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.first = nn.Conv2d(3, width, 3, padding=1, device="cuda")
        self.condition = _mlp(width + 1, width, width * depth, activation=nn.SiLU)
        self.blocks = nn.ModuleList(self._block(width, width) for _ in range(depth))
        self.last = self._block(width, 3)

    @staticmethod
    def _block(fan_in, fan_out):
        return nn.Sequential(
            nn.GroupNorm(16, fan_in, device="cuda"),
            nn.SiLU(),
            nn.Conv2d(fan_in, fan_out, 3, padding=1, device="cuda"),
        )

    def forward(self, images, level, prompts):
        shifts = self.condition(torch.cat([prompts, level.expand(len(prompts), 1)], dim=1))
        x = self.first(images)
        for block, shift in zip(self.blocks, shifts.chunk(len(self.blocks), dim=1), strict=False):
            x = x + block(x + shift[:, :, None, None])
        return self.last(x)


def denoise():
    """Diffusion, GPU-bound: one guided sampling step in mixed precision."""
    batch, width, count = 8, 64, 30
    model = _Denoiser(width, depth=8).eval()
    prompts = F.pad(torch.randn(batch, width, device="cuda"), (0, 0, 0, batch))
    angles = torch.linspace(0.98 * math.pi / 2, 0, count + 1, device="cuda")
    signal, noise = angles.cos(), angles.sin()
    images = torch.empty(batch, 3, 128, 128, device="cuda")
    times = itertools.cycle(range(count))

    @torch.no_grad()
    def step():
        t = next(times)
        if t == 0:
            images.normal_()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            both = model(images.repeat(2, 1, 1, 1), noise[t], prompts)
        prompted, plain = both.float().chunk(2)
        velocity = plain + 4 * (prompted - plain)
        clean = (signal[t] * images - noise[t] * velocity).clamp(-1, 1)
        residual = (images - signal[t] * clean) / noise[t]
        return images.copy_(signal[t + 1] * clean + noise[t + 1] * residual)

    return step


def voice_cleanup():
    """Audio: uploads 16-bit clips, masks their spectra with a GRU, and downloads the result."""
    clips, samples, size, hop, bands = 8, 16_000, 512, 160, 64
    recorded = (torch.randn(clips, samples) * 3000).to(torch.int16).pin_memory()
    window = torch.hann_window(size, device="cuda")
    pitch = torch.linspace(0, 8000 / 700, size // 2 + 1, device="cuda").log1p()
    pitch = pitch / pitch[-1] * (bands - 1)
    filters = (1 - (pitch[:, None] - torch.arange(bands, device="cuda")).abs()).relu()
    recurrent = nn.GRU(bands, 128, num_layers=2, batch_first=True, device="cuda").eval()
    gains = nn.Linear(128, bands, device="cuda")

    @torch.inference_mode()
    def step():
        sound = recorded.to("cuda", non_blocking=True).float() / 32768
        spectrum = torch.stft(sound, size, hop, window=window, return_complex=True)
        energy = (spectrum.abs().square().mT @ filters).clamp_min(1e-8).log10()
        spread, mean = torch.std_mean(energy, dim=1, keepdim=True)
        hidden, _ = recurrent((energy - mean) / (spread + 1e-5))
        mask = filters @ gains(hidden).sigmoid().mT
        cleaned = torch.istft(spectrum * mask, size, hop, window=window, length=samples)
        return (cleaned.clamp(-1, 1) * 32767).to(torch.int16).cpu()

    return step


def phase_field():
    """Scientific, GPU-bound: four spectral Allen-Cahn steps on a 192-cube of doubles."""
    side, dt = 192, 0.1
    like = {"device": "cuda", "dtype": torch.float64}
    full = (2 * math.pi * torch.fft.fftfreq(side, **like)).square()
    half = (2 * math.pi * torch.fft.rfftfreq(side, **like)).square()
    damping = 1 / (1 + dt * (full[:, None, None] + full[:, None] + half))
    field = 0.1 * torch.randn(side, side, side, **like)

    def step():
        nonlocal field
        for _ in range(4):
            reacted = field + dt * (field - field**3)
            field = torch.fft.irfftn(torch.fft.rfftn(reacted) * damping, s=field.shape)
        return float((1 - field.square()).square().mean() / 4)

    return step


def point_distances():
    """Point clouds: the distances from 128 centers to 1,024 points, in two clouds."""
    centers, points = torch.rand(2, 128, 3, device="cuda"), torch.rand(2, 1024, 3, device="cuda")
    return lambda: torch.cdist(centers, points)


def confusion_counts():
    """Metrics: adds a batch of predictions to a confusion matrix."""
    counts = torch.zeros(20, 20, dtype=torch.int64, device="cuda")
    truth, predicted = torch.randint(20, (2, 512), device="cuda")
    ones = torch.ones_like(truth)
    return lambda: counts.index_put_((truth, predicted), ones, accumulate=True)


def crop():
    """Imaging: takes a window of a batch of frames, which launches no kernel."""
    frames = torch.rand(4, 3, 256, 256, device="cuda")
    return lambda: frames[..., 16:240, 16:240]


STEPS = [click_model, detections, actor_critic, next_token, denoise, voice_cleanup, phase_field]
CALLS = [point_distances, confusion_counts, crop]
