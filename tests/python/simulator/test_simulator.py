"""What these assert holds on a real GPU too, and they run there to show it."""

import copy
import functools
import io
import math

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import devguard

MODELS = {
    "conv": (lambda: nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Tanh()), (2, 2, 5, 5)),
    "lstm": (lambda: nn.LSTM(3, 2, num_layers=2, bidirectional=True), (4, 2, 3)),
    "gru": (lambda: nn.GRU(3, 2), (4, 2, 3)),
    "lstm cell": (lambda: nn.LSTMCell(3, 2, bias=False), (2, 3)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (3, 2, 4)),
    "rms norm": (lambda: nn.RMSNorm(3), (2, 3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_equal_the_cpus(name):
    build, shape = MODELS[name]
    x, on_cpu = torch.randn(shape).double(), build().double()
    results = []
    for model, device in ((copy.deepcopy(on_cpu).cuda(), "cuda"), (on_cpu, "cpu")):
        with devguard.strict():
            y = model(x.to(device))
            y = y[0] if isinstance(y, tuple) else y
            y.sin().sum().backward()
        assert y.device.type == device
        results.append([y, *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*results, check_device=False)


FUNCTIONS = {
    "arithmetic": lambda x, c: (c * x + c) ** 3 / (c - x.exp()),
    "matrices": lambda x, c: torch.addmm(c, x, c).tanh() @ torch.linalg.solve(c, x),
    "selection": lambda x, c: torch.where(c > 0, x, c).maximum(c)[c[0].argsort()] ** 2,
    "joins and views": lambda x, c: torch.cat([x, c]).T.reshape(-1)[1::2].cumprod(0),
    "in place": lambda x, c: c.clone().mul_(x).add_(c).index_fill_(0, c.argmax(0)[:1], 1).sin(),
    "layers": lambda x, c: nn.functional.conv1d(x[None], c[..., None]).softmax(1),
    "complex": lambda x, c: (torch.complex(x, c).conj() * torch.fft.fft(c)).abs(),
    "to the host and back": lambda x, c: ((x * c).cpu() * c.cpu()).to(x.device) ** 2,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_mode_equals_the_cpus(name):
    def derivatives(x, c):
        function = functools.partial(FUNCTIONS[name], c=c)
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(function(forward_ad.make_dual(x, c)))
        jvp = torch.func.jvp(function, (x,), (c,))
        hessian = torch.func.hessian(lambda x: function(x).sum())(x)
        return [*dual, *jvp, torch.func.jacfwd(function)(x), hessian]

    x, c = torch.randn(2, 3, 3, dtype=torch.float64)
    with devguard.strict():
        results = derivatives(x.cuda(), c.cuda())
    assert all(result.is_cuda for result in results)
    torch.testing.assert_close(results, derivatives(x, c), check_device=False)


def test_views_and_resizes_share_memory():
    x = torch.zeros(4, device="cuda")
    view = x[:2]
    x.resize_(1000)[:4] = 1
    view.add_(1)
    assert x[:4].tolist() == [2, 2, 1, 1]


def test_the_gpu_has_a_random_stream_of_its_own():
    before = torch.get_rng_state()
    first = nn.functional.dropout(torch.randn(64, device="cuda"))
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(0)
    assert torch.equal(nn.functional.dropout(torch.randn(64, device="cuda")), first)


def test_streams_and_events():
    stream, default = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream != default
        x = torch.ones(2, device="cuda")
        done = stream.record_event()
    assert torch.cuda.current_stream() == default == torch.cuda.default_stream()
    default.wait_event(done)
    default.wait_stream(stream)
    x.record_stream(default)
    done.synchronize()
    assert done.query()
    assert x.tolist() == [1, 1]


def test_pinned_memory():
    assert not torch.ones(4).is_pinned()
    assert torch.ones(4).pin_memory()[1:].is_pinned()
    assert torch.ones(4, device="cuda").to("cpu", non_blocking=True).is_pinned()


def test_saving_and_copying():
    x, file = torch.arange(3.0, device="cuda"), io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    for same in (torch.load(file), copy.deepcopy(x)):
        assert (same.device, same.tolist()) == (x.device, [0, 1, 2])


def test_mixed_precision_step():
    model, scaler = nn.Linear(3, 2).cuda(), torch.amp.GradScaler(init_scale=2)
    optimizer, before = torch.optim.AdamW(model.parameters(), fused=True), model.weight.clone()
    with torch.autocast("cuda"):
        logits = model(torch.randn(4, 3).cuda())
        loss = logits.softmax(1)[:, 0].sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert not torch.equal(model.weight, before)


@pytest.mark.simulated
def test_it_invents_no_time():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    assert math.isnan(start.elapsed_time(end))


@pytest.mark.simulated
def test_it_says_what_it_cannot_run():
    with pytest.raises(NotImplementedError, match="simulated GPU"):
        torch.quantize_per_tensor(torch.ones(2, device="cuda"), 0.1, 0, torch.qint8)
    with pytest.raises(NotImplementedError, match="simulated GPU"):
        torch.cuda.CUDAGraph().raw_cuda_graph()


@pytest.mark.simulated
def test_it_says_that_it_cannot_run_compiled_kernels(program):
    # After a failed compile, torch 2.6 leaves its frame hook on, so this gets its own process.
    compiled = program("torch.compile(lambda x: x.sin() + 1)(torch.ones(2).cuda())").launch()
    assert "simulated GPU cannot run Inductor" in compiled.stderr
    with pytest.raises(NotImplementedError, match="custom CUDA kernels"):
        program("from torch.utils.cpp_extension import load\nload('a', ['a.cu'])").run()
    triton = pytest.importorskip("triton")
    with pytest.raises(NotImplementedError, match="Triton kernels"):
        program("@triton.jit\ndef kernel(x): pass\nkernel[(1,)](0)").run(triton=triton)


def test_two_gpus(program):
    run = program("""
        y = torch.ones(2, device="cuda:1").add_(torch.ones(2, device="cuda:0"))
        print(torch.cuda.device_count(), y.device, y.tolist())
        """).launch(DEVGUARD_SIMULATE=2)
    assert run.stdout == "2 cuda:1 [2.0, 2.0]\n", run.stderr
    assert "1 p2p" in run.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_traced_convolution_follows_its_input(kind):
    trace = getattr(torch.jit, "trace", None) or torch.jit._trace.trace
    layer, x = kind(1, 2, 3).cuda(), torch.randn(1, 1, 6, 6).cuda()
    torch.testing.assert_close(trace(layer, torch.zeros_like(x))(x), layer(x))
