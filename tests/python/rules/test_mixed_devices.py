"""A repair gives what the all-GPU program gives."""

import pytest
import torch

import devguard
from _devguard import _native
from support import notes

# Each sets `result`, and runs twice: with `stray` as "cuda" and as "cpu".
CASES = {
    "operator": "result = x + make(3)",
    "keyword": "result = torch.add(input=make(3), other=x)",
    "list": "result = torch.cat([x, make(3), x])",
    "gpu scalar": "result = make(3) * x.sum()",
    "cpu scalar that is refused": "result = torch.stack([x.sum(), make(())])",
    "python number keeps its promotion": "result = torch.add(x.half(), make(3).half(), alpha=2)",
    "torch.ops overload": "result = torch.ops.aten.lerp.Scalar(x, make(3), 0.25)",
    "torch.ops packet": "result = torch.ops.aten.hypot(x, make(3))",
    "linalg": "result = torch.linalg.cross(x, make(3))",
    "autocast": """
        with torch.autocast("cuda", torch.bfloat16):
            result = F.linear(make(2, 3), x.expand(4, 3))
        """,
    "inference mode": """
        with torch.inference_mode():
            result = make(3).add_(x)
        """,
    "vmap": "w = make(3); result = torch.vmap(lambda row: row * w)(x.expand(2, 3))",
    "default device mode": """
        other = make(3)
        with torch.device("cuda"):
            result = x + other
        """,
    "subclass": """
        class Tagged(torch.Tensor): pass
        result = (x.as_subclass(Tagged) + make(3)).as_subclass(torch.Tensor)
        """,
    "in place, seen through a view": """
        base = make(3)
        result = base.view(1, 3)
        assert base.mul_(x) is base
        """,
    "in place, seen through numpy": """
        target = make(3)
        shared = target.numpy() if stray == "cpu" else None
        target += x
        result = torch.tensor(shared) if stray == "cpu" else target
        """,
    "in place on itself": "result = make(3); result.addcmul_(result, x)",
    "out": """
        buffers = (make(2), make(2).long())
        assert torch.max(x.expand(2, 3), 1, out=buffers)[0] is buffers[0]
        result = buffers
        """,
    "out that grows": "result = make(0); torch.mul(x, x, out=result)",
    "index assignment": "result = make(4); result[torch.tensor([0, 2, 3]).cuda()] = x",
    "values of an index assignment": "result = x.clone(); result[x > -9] = make(3)",
    "running statistics": """
        result = (make(3), make(3).abs())
        F.batch_norm(x * torch.arange(4.0).cuda()[:, None], *result, training=True)
        """,
    "foreach writes once": """
        result = [x.clone(), x.clone(), make(3)]
        torch._foreach_add_(result, [x, make(3), x])
        """,
    "foreach through torch.ops": """
        result = [x.clone(), x.clone()]
        torch.ops.aten._foreach_add_.List(result, [x, make(3)])
        """,
    "gradient": """
        leaf = make(3).requires_grad_()
        (x * leaf.exp()).sum().backward()
        result = leaf.grad
        """,
    "gradient through a write": """
        leaf, gpu = make(3).requires_grad_(), x.clone().requires_grad_()
        total = leaf * 2
        total[:] *= gpu
        total.square().sum().backward()
        result = (leaf.grad, gpu.grad)
        """,
    "second derivative": """
        leaf = make(3).requires_grad_()
        (first,) = torch.autograd.grad((x * leaf).pow(3).sum(), leaf, create_graph=True)
        result = torch.autograd.grad(first.sum(), leaf)
        """,
    "no stale copy": """
        array = np.zeros(3, "float32")
        result = []
        shared = torch.from_numpy(array)
        for _ in range(3):
            array += 1
            result.append(x + shared.to(stray))
        """,
    "attention": """
        q = x.expand(1, 2, 3, 3) * x[:, None]
        result = F.scaled_dot_product_attention(q, q, q, attn_mask=make(3, 3))
        """,
    "gru": "gru = nn.GRU(3, 2).cuda(); result = gru(x.expand(4, 1, 3), make(1, 1, 2))",
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            result = list(pool.map(lambda row: x * row, make(64, 3)))
        """,
    "svd, which writes before it refuses": """
        result = [torch.zeros(3, 3).cuda(), torch.zeros(3).cuda(), torch.zeros(3, 3).cuda()]
        aliases = [t.detach() for t in result]
        torch.svd(make(3, 3), out=tuple(result))
        result += aliases
        """,
    "gradient argument": "x.requires_grad_().square().backward(make(3)); result = x.grad",
    "assigned gradient": "x.grad = make(3); assert x.grad.is_cuda; result = x.grad",
    "gradient from a custom function": """
        class Host(torch.autograd.Function):
            @staticmethod
            def forward(ctx, scale, constant, value): return value * constant
            @staticmethod
            def backward(ctx, grad): return None, None, grad.to(stray) * 2
        x.requires_grad_()
        (x.exp() + Host.apply(2, x.detach(), x)).sum().backward()
        result = x.grad
        """,
    "python custom operator": """
        @torch.library.custom_op(f"guard_{stray}::accumulate", mutates_args=["total"])
        def accumulate(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
            total.add_(a).add_(b)
        result = x.clone()
        accumulate(result, x, make(3))
        """,
    "compiled kernel whose autograd is in Python": """
        from torch.library import _scoped_library, register_autograd
        def save(ctx, inputs, output): ctx.save_for_backward(*inputs)
        def backward(ctx, grad): return tuple(grad * saved for saved in ctx.saved_tensors[::-1])
        with _scoped_library("aten", "IMPL") as library:
            register_autograd("aten::nextafter", backward, setup_context=save, lib=library)
            leaf = make(3).requires_grad_()
            result = [torch.nextafter(x, other) for other in (leaf, leaf.detach(), leaf)]
            (result[0] + result[2]).sum().backward()
        result.append(leaf.grad)
        """,
    "torchscript writes once": """
        unit = torch.jit.CompilationUnit("def f(a, b):\\n  a.add_(1)\\n  return a * b.sum() + b\\n")
        leaf = make(3).requires_grad_()
        result = [unit.f(a, leaf) for a in [x.clone(), x.clone(), x.clone(), x.clone(), x]] + [x]
        result[3].sum().backward()
        result.append(leaf.grad)
        """,
    "torch.compile": """
        torch.compiler.reset()
        compiled = torch.compile(lambda a, b: (a.sin() + b).cos(), backend="aot_eager")
        result = [compiled(x, make(3)) for _ in range(2)]
        """,
    "custom backward": """
        class Damp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value): return value.clone()
            @staticmethod
            def backward(ctx, grad): return grad * make(3)
        Damp.apply(x.requires_grad_()).sum().backward()
        result = x.grad
        """,
}


def run(program, source, stray):
    written = program(source, f"{stray}.py")
    torch.manual_seed(1)
    names = written.run(
        x=torch.randn(3).cuda(),
        stray=stray,
        make=lambda *shape: torch.randn(*shape).to(stray),
    )
    return written, names["result"]


@pytest.mark.parametrize("case", CASES)
def test_repair_equals_the_all_gpu_run(program, case):
    _native.rearm_findings()  # All cases have one cause, in make(), which warns only once.
    correct, expected = run(program, CASES[case], "cuda")
    broken, result = run(program, CASES[case], "cpu")
    torch.testing.assert_close(result, expected, check_device=False)
    assert correct.findings == []
    assert (broken.finding.rule, broken.finding.action) == ("mixed-devices", "migrated")
    assert len(broken.warnings) == 1


PYTHON_AUTOGRAD = """
from torch.library import _scoped_library, register_autograd
from torch.utils.checkpoint import checkpoint
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), 2.0))
    def forward(self, x): return torch.nextafter(x, self.weight)
def save(ctx, inputs, output): ctx.save_for_backward(*inputs)
def backward(ctx, grad): return tuple(grad * saved for saved in ctx.saved_tensors[::-1])
layer, x = Layer(), torch.arange(3.0).cuda().requires_grad_()
with _scoped_library("aten", "IMPL") as library:
    register_autograd("aten::nextafter", backward, setup_context=save, lib=library)
    {}.sum().backward()
"""


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_layer_whose_operator_has_its_autograd_in_python(program, checkpointed):
    call = "checkpoint(layer, x, use_reentrant=False)" if checkpointed else "layer(x)"
    names = program(PYTHON_AUTOGRAD.format(call)).run()
    weight = names["layer"].weight
    assert (weight.grad.tolist(), names["x"].grad.tolist()) == ([0, 1, 2], [2, 2, 2])
    assert weight.is_cuda != checkpointed


@pytest.mark.parametrize(
    ("key", "error"), [("CompositeExplicitAutograd", "cast"), ("CPU", "'CUDA' backend")]
)
def test_a_custom_operator_that_fails_for_another_reason_is_left_alone(program, key, error):
    written = program(f"""
        def kernel(a, b):
            calls.append(1)
            return a, b
        with torch.library._scoped_library("other_reason", "DEF") as library:
            library.define("pair(Tensor a, Tensor b) -> Tensor")
            library.impl("pair", kernel, "{key}")
            torch.ops.other_reason.pair(torch.ones(2).cuda(), torch.ones(2))
        """)
    calls = []
    with pytest.raises(RuntimeError, match=error):
        written.run(calls=calls)
    assert (written.findings, len(calls)) == ([], int(key != "CPU"))


def test_repeats_are_counted_and_warned_once(program):
    broken = program("for _ in range(5): y = torch.ones(4).cuda() + torch.ones(4)")
    assert broken.run()["y"].is_cuda
    assert (broken.finding.count, broken.finding.bytes, len(broken.warnings)) == (5, 80, 1)


def test_a_repaired_line_leaves_its_legal_calls_alone(program):
    broken = program("""
        x = torch.ones(2).cuda()
        for other in (torch.ones(2), torch.tensor(2.0), x, torch.ones(2)):
            x * other
        """)
    broken.run()
    assert broken.finding.count == 2


@pytest.mark.parametrize(
    "source",
    [
        "x * torch.tensor(2.0)",
        "x[torch.tensor([0, 1])]",
        "x.copy_(torch.ones(3))",
        "torch.ones(3).type_as(x)",
        "torch._foreach_mul_([x, torch.ones(2)], [x, torch.ones(2)])",
        "torch._foreach_mul_([x], torch.tensor(2.0))",
        "x == np.ones(3).sum()",
    ],
)
def test_legal_mixes_give_no_finding(program, source):
    correct = program(source)
    with devguard.strict():
        correct.run(x=torch.ones(3).cuda())
    assert correct.findings == []


@pytest.mark.parametrize(
    "source",
    ["x + torch.ones(4).cuda()", "x.copy_(torch.ones(4))", "x.bool() - torch.tensor(True)"],
)
def test_other_errors_are_left_as_they_are(program, source):
    broken = program(source)
    with pytest.raises(RuntimeError) as raised:
        broken.run(x=torch.ones(3).cuda())
    assert (notes(raised.value), broken.findings) == ("", [])


def test_a_retry_that_fails_shows_its_own_reason(program):
    broken = program("torch.ones(2, 3).cuda() @ torch.ones(4, 5)")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        broken.run()
    assert (broken.finding.action, broken.warnings) == ("raised", [])


def test_in_place_on_a_leaf_still_fails(program):
    broken = program("torch.ones(2, requires_grad=True).add_(torch.ones(2).cuda())")
    with pytest.raises(RuntimeError, match="leaf Variable"):
        broken.run()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("x.set_(torch.ones(2))", "share memory"),
        ("a = torch.ones(3); torch._foreach_add_([a[:2], a[1:]], [x, x])", "share memory"),
    ],
)
def test_refuses_where_no_faithful_repair_exists(program, source, reason):
    broken = program(source)
    with pytest.raises(RuntimeError):
        broken.run(x=torch.ones(2).cuda())
    assert reason in broken.finding.outcome


def test_refuses_during_graph_capture(program):
    broken = program("""
        x = torch.ones(2).cuda()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x * 2 + torch.ones(2)
        """)
    with pytest.raises(RuntimeError, match="same device"):
        broken.run()
    assert "graph is being captured" in broken.finding.outcome


def test_strict_mode_reaches_into_torchscript(program):
    broken = program('torch.jit.CompilationUnit("def f(a, b): return a + b\\n").f(x, x.cpu())')
    with pytest.raises(RuntimeError, match="same device") as raised, devguard.strict():
        broken.run(x=torch.ones(2).cuda())
    assert "mixed-devices at" in notes(raised.value)


def test_a_handled_backward_error_is_left_alone(program):
    working = program("""
        class Host(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, grad: grad.cpu())
        try:
            Host.apply(x).sum().backward()
        except RuntimeError as error:
            caught = error
        """)
    names = working.run(x=torch.ones(2, device="cuda", requires_grad=True))
    assert "Fix" in notes(names["caught"])
    assert working.findings == []


def test_hooked_functions_still_script_and_compile():
    def function(x):
        return torch.cat([x, x.relu()])[1:]

    x = torch.randn(3)
    if hasattr(torch.jit, "script"):
        assert torch.equal(torch.jit.script(function)(x), function(x))
    assert torch.equal(torch.compile(function, fullgraph=True, backend="eager")(x), function(x))


@pytest.mark.parametrize(
    ("call", "name"),
    [("y.backward(stray)", "backward()"), ("torch.autograd.grad(y, x, stray)", "autograd.grad()")],
)
def test_a_stray_gradient_names_the_function_that_was_given_it(program, call, name):
    written = program(
        f"x = torch.ones(2, device='cuda', requires_grad=True)\ny = x * 2\n"
        f"stray = torch.ones(2)\n{call}"
    )
    written.run()
    assert written.finding.message.startswith(f"{name} runs on cuda:0")


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("torch.add(*pair[::-1])", "its first operand"),
        ("torch.add(*pair)", "its other operand"),
    ],
)
def test_a_stray_without_a_name_is_told_by_its_place(program, call, name):
    names = {"pair": (torch.ones(2).cuda(), torch.ones(2))}
    written = program(f"exec(compile({call!r}, '<no source>', 'exec'))")
    with devguard.record() as report:
        written.run(**names)
    assert f"but {name} " in report.findings[0].message
