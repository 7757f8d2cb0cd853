"""Without a GPU, a program still learns where each tensor would be, or is refused."""

import pytest
import torch

from support import NO_GPU

# Each holds on a GPU.
COPIES = [
    "x = torch.zeros(1); x.cuda().add_(1); assert x == 0",
    "x = torch.zeros(1).cuda(); assert x.cuda() is x and (y := x + 1).to('cuda') is y",
    "x = torch.zeros(1).cuda(); old = x.cpu(); x += 1; assert old == 0",
    "x = torch.cat([torch.zeros(1).cuda()]); old = x.to('cpu'); x += 1; assert old == 0",
    "x = torch.zeros(1, device=torch.ones(1).cuda().device); old = x.cpu(); x += 1; assert old == 0",
    "x = torch.zeros(1); x.to(torch.ones(1).cuda().device).add_(1); assert x == 0",
    "a = np.zeros(1); torch.as_tensor(a, device='cuda').add_(1); assert a[0] == 0",
    "a = np.zeros(1); torch.from_numpy(a).cuda().add_(1); assert a[0] == 0",
    "m = nn.Linear(1, 1).cuda(); old = m.cpu().state_dict(); m.cuda().bias.data.fill_(7); assert old['bias'] != 7",
    "x = torch.ones(1, requires_grad=True); x.cuda().sum().backward(); assert x.grad == 1",
    "x = torch.zeros(1).cuda(); old = x.cpu() if x.is_cuda else x; x += 1; assert old == 0",
    "s = torch.eye(1).to_sparse().cuda(); old = s.cpu(); s._values().zero_(); assert old.sum() == 1 and s.is_cuda",
    "p = nn.utils.rnn.pack_sequence([torch.ones(1)]).cuda(); p.cpu().data.zero_(); assert p.is_cuda and p.data == 1",
    "h = -torch.ones(1, 1); nn.DataParallel(nn.Sequential(nn.ReLU(True), m))(h); assert h == -1",
    "p = h.pin_memory(); assert p.is_pinned() and p.pin_memory() is p and not (p + 1).is_pinned()",
    "with torch.device('cuda'): assert torch.as_tensor(a).add_(1).is_cuda and a[0] == 0",
    "a = np.zeros(1); torch.as_tensor(a, device=x.device).add_(1); assert a[0] == 0",
]

# Where a GPU leaves these, with `x` on it and `host` on the CPU.
PLACES = {
    "cuda:0": [
        "x",
        "(x + 1)[0]",
        "x.max(0).indices",
        "torch._foreach_add([x.detach()], 1)[0]",
        "nn.Linear(1, 1).cuda().weight",
        "nn.Linear(1, 1).to(x.device).weight",
        "nn.Linear(1, 1).cuda().to(x).weight",
        "copy.deepcopy(x)",
        "host.to(x.device, torch.float64)",
        "host.double().type_as(x)",
        "torch.tensor([1], device=torch.device(x.device))",
        "torch.ones(1, device=x.device.type)",
        "torch.ones(1, device=x.get_device())",
        "host.type(x.type())" if torch.version.cuda else "x",
        "torch.autograd.grad(x.sum(), x)[0]",
        "torch.load('x.pt', map_location='cuda')",
        "torch.zeros(1, device=copy.deepcopy(x.device))",
        "torch.vmap(lambda row: check(row, 'cuda:0') or row * 2)(x)",
        "torch.func.grad(lambda t: check(t, 'cuda:0') or t.sum())(x)",
        "torch.save(x, 'y.pt') or os.rename('y.pt', 'z.pt') or torch.load('z.pt')",
        "torch.save(x, open('y.pt', 'wb')) or torch.load(open('y.pt', 'rb'))",
        "x[torch.tensor([0])]",
        "host.sum() + x.sum()",
        "torch.load('x.pt', map_location=x.device)",
        "torch.load('x.pt', map_location=lambda storage, _: storage.cuda())",
    ],
    "cpu": [
        "host",
        "x.cpu() + 1",
        "torch.load('x.pt', map_location=host.device)",
        "torch.arange(x.long().max())",
        "torch.LongTensor([x.long().max()])",
        "host.new_zeros(x.long().max())",
        "host.repeat(x.long().max(), 1)",
        "torch.tensor([x.detach().sum()])",
        "nn.utils.rnn.pack_sequence([x]).batch_sizes",
        "torch.vmap(lambda row: check(row, 'cpu') or row * 2)(host)",
        "torch.save(host, 'y.pt') or torch.load('y.pt')",
        "torch.load('z.pt', map_location={'cuda:0': 'cpu'})",
        "torch.load('z.pt', map_location=lambda storage, _: storage)",
        "loaded",
        "torch.load('x.pt')",
        "x.to('cpu', torch.float64)",
        "x.type(torch.LongTensor)",
        "x.double().type_as(host)",
        "torch.zeros_like(x, device='cpu')",
        "torch.autograd.grad(host.cuda().exp(), host)[0]",
    ],
}
ANSWERS = """
import copy, os
host = torch.ones(1, requires_grad=True)
torch.save(host.detach(), "x.pt")
loaded = torch.load("x.pt")
x = host.detach().cuda().requires_grad_()
def check(t, place):
    on_gpu, device = place != "cpu", t.device
    assert (t.is_cuda, t.is_cpu) == (on_gpu, not on_gpu)
    assert t.get_device() == torch.get_device(t) == on_gpu - 1
    assert f"{device}" == place and repr(device) == repr(torch.device(place))
    assert (device.type, device.index) == (("cuda", 0) if on_gpu else ("cpu", None))
    assert (device == x.device, device != host.device) == (on_gpu, on_gpu)
    assert device == torch.device(place) and t.to(device) is t
    assert ("cuda" in t.type()) == on_gpu
    assert isinstance(t.float(), torch.FloatTensor) != on_gpu
"""


def assert_holds_with_and_without_gpu(script):
    for variables in {}, NO_GPU:
        run = script.launch(**variables)
        assert run.returncode == 0, run.stderr


def test_a_move_copies_just_where_it_would_with_a_gpu(program):
    assert_holds_with_and_without_gpu(program("\n".join(COPIES)))


def test_the_program_is_told_what_a_gpu_would_tell_it(program):
    checks = [f"check({each}, {place!r})" for place in PLACES for each in PLACES[place]]
    assert_holds_with_and_without_gpu(program(ANSWERS + "\n".join(checks)))


def test_a_default_type_decides_where_new_tensors_are(program):
    source = """
    for kind in "torch.cuda.FloatTensor", "torch.FloatTensor":
        torch.set_default_tensor_type(kind)
        made = torch.ones(1), torch.Tensor(1), torch.ones(1, device="cpu"), torch.FloatTensor(1)
        print(*(int(t.is_cuda) for t in (*made, torch.from_numpy(np.ones(1)))))
    """
    assert program(source).launch(**NO_GPU).stdout == "1 1 0 0 0\n0 0 0 0 0\n"


def test_libraries_are_told_the_truth(program):
    source = """
    x = torch.ones(2).cuda()
    ask = "lambda x, device: (x.is_cuda, x.device.type, str(device), x.get_device())"
    print(*eval(compile(ask, np.__file__, "eval"))(x, x.device), x)
    """
    assert program(source).launch(**NO_GPU).stdout == "False cpu cpu -1 tensor([1., 1.])\n"


def test_a_gradient_is_where_its_forward_pass_was(program):
    script = program("""
        kept = []
        def keep(gradient):
            kept.append(gradient.cpu() if gradient.is_cuda else gradient)
            gradient.mul_(0)
        class Same(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: kept.append(gradient.is_cuda) or gradient)
        w, layer = torch.ones(1).cuda().requires_grad_(), nn.Identity()
        w.register_hook(keep)
        layer.register_full_backward_hook(lambda _, a, b: kept.append(b[0].device.type))
        layer(Same.apply(w * w)).exp().log().backward()
        assert kept[:2] == ["cuda", True] and abs(kept[2] - 2) < 1e-3, kept
        """)
    assert_holds_with_and_without_gpu(script)


def test_a_resumed_optimizer_shares_its_state_with_the_checkpoint(program):
    script = program("""
        w = torch.zeros(2).cuda().requires_grad_()
        w.grad = torch.ones(2).cuda()
        optimizer = torch.optim.SGD([w], momentum=0.5)
        optimizer.step()
        torch.save(optimizer.state_dict(), "optimizer.pt")
        saved = torch.load("optimizer.pt")
        optimizer.load_state_dict(saved)
        optimizer.step()
        assert saved["state"][0]["momentum_buffer"][0] == 1.5
        """)
    assert_holds_with_and_without_gpu(script)


def test_compiled_code_is_told_the_same(program):
    script = program("""
        @torch.compile(backend="eager", fullgraph=True)
        def snapshot(x):
            return x.cpu() if x.is_cuda else x
        host = torch.zeros(1)
        assert snapshot(host) is host
        x = host.cuda()
        old = snapshot(x)
        x += 1
        assert old == 0
        """)
    assert_holds_with_and_without_gpu(script)


def test_a_tensor_keeps_its_device_on_the_way_to_another_process(program):
    script = program("""
        def tell(*tensors):
            print(*(t.is_cuda for t in tensors))
        if __name__ == "__main__":
            x = torch.ones(1).cuda()
            child = torch.multiprocessing.get_context("spawn").Process(target=tell, args=(x.cpu(), x))
            child.start(), child.join()
            tell(*torch.utils.data.DataLoader(torch.ones(2, 1), num_workers=1))
        """)
    assert script.launch(**NO_GPU).stdout == "False True\nFalse False\n"


UNSEEN = {
    "a pickle": "t = pickle.loads(pickle.dumps(x))",
    "a file of look-alikes": "torch.save([x, x.cpu()], 'x.pt'); t = torch.load('x.pt')[0]",
    "an extension": "t = torch.from_dlpack(x * 2)",
    "a result of such a tensor": "t = torch.zeros(2, device=torch.from_dlpack(x).device) + 1",
    "a pass over both devices": "w = torch.ones(2, requires_grad=True); seen = []\n"
    "w.register_hook(seen.append); w.cuda().exp().sum().backward(); t = seen[0]",
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_depends_on_an_unknown_device_is_refused(program, name):
    source = f"""import pickle
x = torch.zeros(2).cuda()
{UNSEEN[name]}
moved = t.cpu()
for line in ("t.is_cuda", "t.device.type", "t.get_device()", "t.device == x.device", "t.type()",
             "t.add_(1)", "moved.add_(1)"):
    try:
        eval(compile(line, __file__, "eval"))
    except RuntimeError as error:
        assert "devguard has refused" in str(error)
    else:
        raise SystemExit(line)
del moved
assert (t + x).is_cuda and t.add_(1).cuda().is_cuda and not t.cpu().is_cuda
"""
    run = program(source).launch(**NO_GPU)
    assert run.returncode == 0, run.stderr


def test_a_script_that_depends_on_a_device_is_refused(program):
    script = program("""
        from torch.jit._script import script
        @script
        def snapshot(x):
            return x.cpu() if x.is_cuda else x
        x = torch.zeros(1).cuda()
        print(script(nn.Linear(1, 1).cuda())(x).is_cuda, snapshot(x.cpu()).item())
        snapshot(x)
        """)
    run = script.launch(**NO_GPU)
    assert run.stdout == "True 0.0\n" and "refused a call of TorchScript" in run.stderr
    assert script.launch(**NO_GPU, PYTORCH_JIT="0").returncode == 0
