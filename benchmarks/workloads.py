"""The work that is timed. Each function sets up, and returns the step to repeat."""

import os

import torch
from torch import nn


def add():
    a, b = torch.ones(64, device="cuda"), torch.ones(64, device="cuda")
    return lambda: a + b


def item():
    scalar = torch.ones((), device="cuda")
    return lambda: scalar.item()


def _training(model, loss_of):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _small_model():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())))


def step(device="cuda", wrap=lambda model: model):
    """Launch-bound: four 64-wide layers, one upload and one .item()."""
    model, batch = wrap(_small_model().to(device)), torch.randn(32, 64)
    return _training(model, lambda model: model(batch.to("cuda")).square().mean())


def prefetch(host):
    """Uploads each batch on a stream of its own, one step ahead."""
    host, copier, main, batch = (
        host.pin_memory(),
        torch.cuda.Stream(),
        torch.cuda.current_stream(),
        None,
    )
    while True:
        with torch.cuda.stream(copier):
            upcoming = host.to("cuda", non_blocking=True)
        if batch is not None:
            yield batch
        main.wait_stream(copier)
        batch = upcoming
        batch.record_stream(main)


def prefetched_step():
    batches = prefetch(torch.randn(32, 64))
    return _training(_small_model().cuda(), lambda model: model(next(batches)).square().mean())


def prefetched_resnet50(batch=64):
    from torchvision.models import resnet50

    batches = prefetch(torch.randn(batch, 3, 224, 224))
    labels = torch.randint(1000, (batch,)).cuda()
    return _training(
        resnet50().cuda(), lambda model: nn.functional.cross_entropy(model(next(batches)), labels)
    )


def prefetched_resnet50_large():
    return prefetched_resnet50(256)


def tokens(made_on_gpu=False):
    """Launch-bound: an embedding, the same four layers and a cross-entropy, on a fresh batch."""
    layers = [layer for _ in range(4) for layer in (nn.ReLU(), nn.Linear(64, 64))]
    model = nn.Sequential(nn.Embedding(64, 64), *layers).cuda()
    batches = torch.randint(64, (32,)), torch.randint(64, (32,))
    on_gpu = [batch.cuda() for batch in batches]

    def loss_of(model):
        ids, labels = [b.roll(1) for b in on_gpu] if made_on_gpu else [b.cuda() for b in batches]
        return nn.functional.cross_entropy(model(ids), labels)

    return _training(model, loss_of)


def tokens_from_gpu():
    """Both of its checks need the check kernel."""
    return tokens(made_on_gpu=True)


def resnet50(batch=256, wrap=lambda model: model):
    from torchvision.models import resnet50

    with torch.device("cuda"):
        images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
        model = resnet50()
    return _training(wrap(model), lambda model: nn.functional.cross_entropy(model(images), labels))


def resnet50_small(batch=64):
    return resnet50(batch)


def gpt2(batch=8):
    from transformers import GPT2Config, GPT2LMHeadModel

    ids = torch.randint(50257, (batch, 512)).cuda()
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config())
    return _training(model, lambda model: model(ids, labels=ids).loss)


def gpt2_generate(batch=1):
    """Sixteen greedy tokens after a prompt of 32."""
    from transformers import GPT2Config, GPT2LMHeadModel

    ids = torch.randint(50257, (batch, 32)).cuda()
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config()).eval()
    mask, lengths = torch.ones_like(ids), {"min_new_tokens": 16, "max_new_tokens": 16}
    return lambda: model.generate(ids, attention_mask=mask, pad_token_id=0, **lengths)


def _on_one_rank(model):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    return nn.parallel.DistributedDataParallel(model)


def ddp_step():
    return step(wrap=_on_one_rank)


def ddp_resnet50(batch=256):
    return resnet50(batch, _on_one_rank)


def cupy_add():
    import cupy

    a = cupy.ones(64)
    return lambda: a + a


def jax_call():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    double, x = jax.jit(lambda x: x * 2), jax.numpy.ones(64)
    return lambda: double(x)


def dgl_on_cpu():
    from dgl import nn, rand_graph

    graph, x, layer = rand_graph(100, 2000), torch.ones(100, 16), nn.SAGEConv(16, 16, "mean")
    return lambda: layer(graph, x)


def repaired_line(broken=False):
    a, b = torch.ones(64, device="cuda"), torch.ones(64)
    return (lambda: a + b) if broken else (lambda: a + b.to("cuda"))


def model_on_cpu(broken=False):
    return step("cpu" if broken else "cuda")


_SMALL = [work.__name__ for work in (add, item, step, tokens, tokens_from_gpu, prefetched_step)]
_MODELS = [work.__name__ for work in (resnet50, resnet50_small, gpt2, gpt2_generate)]
CORRECT = _SMALL + _MODELS
LARGE = [*_MODELS, "ddp_resnet50"]
GPU_BOUND = [name for name in LARGE if name != "gpt2_generate"]
IMPORTS = {
    "resnet50": "torchvision",
    "resnet50_small": "torchvision",
    "ddp_resnet50": "torchvision",
    "prefetched_resnet50": "torchvision",
    "gpt2": "transformers.models.gpt2.modeling_gpt2",
    "gpt2_generate": "transformers.models.gpt2.modeling_gpt2",
    "cupy_add": "cupy",
    "dgl_on_cpu": "dgl",
}
# These need a library of their own.
ADAPTED = [work.__name__ for work in (cupy_add, jax_call, dgl_on_cpu)]
DISTRIBUTED = [work.__name__ for work in (ddp_step, ddp_resnet50)]
# Stock torch runs these fixed by hand, and devguard runs them broken.
BROKEN = [work.__name__ for work in (repaired_line, model_on_cpu)]
