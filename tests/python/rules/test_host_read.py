import numpy as np
import pytest
import torch

import devguard
from support import notes


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x.numpy()", [1, 2]),
        ("np.asarray(x, dtype='float64')", [1, 2]),
        ("np.vstack([x, x])", [[1, 2], [1, 2]]),
        ("np.mean([x[0], x[1]])", 1.5),
        ("np.square(x)", [1, 4]),
    ],
)
def test_numpy_gets_the_values(program, expression, expected):
    broken = program(f"result = {expression}")
    result = broken.run(x=torch.tensor([1.0, 2.0]).cuda())["result"]
    assert np.asarray(result).tolist() == expected
    assert (broken.finding.rule, broken.finding.action) == ("host-read", "migrated")


def test_arithmetic_with_an_array_stays_on_the_gpu(program):
    names = program("""
        x = torch.ones(2).cuda()
        alias = x[:]
        y = x * np.array([3.0, 2.0])[::-1]
        x += np.ones(2, "float32")
        """).run()
    assert (names["y"].tolist(), names["y"].is_cuda) == ([2, 3], True)
    assert names["alias"].tolist() == [2, 2]


@pytest.mark.parametrize("dtype", ["float64", "int64", "float16"])
@pytest.mark.parametrize("start", [torch.float32, torch.int32])
@pytest.mark.parametrize("values", [[3, 7], 3])
@pytest.mark.parametrize("operator", "*/")
def test_arithmetic_with_an_array_is_repaired_if_both_cures_give_one_type(
    program, start, dtype, values, operator
):
    broken = program(f"y = x {operator} np.array({values}, '{dtype}')")
    x = torch.ones(2, dtype=start)
    on_cpu = broken.run(x=x)["y"]
    on_gpu = program(
        f"y = x {operator} torch.as_tensor(np.array({values}, '{dtype}')).cuda()", "b.py"
    )
    expected = on_gpu.run(x=x.cuda())["y"]
    if expected.dtype == on_cpu.dtype:
        torch.testing.assert_close(broken.run(x=x.cuda())["y"], expected, rtol=0, atol=0)
    else:
        with pytest.raises(TypeError) as refusal:
            broken.run(x=x.cuda())
        assert "different types" in notes(refusal.value)


def test_from_dlpack_gets_a_hint_that_works(program):
    broken = program("array = np.from_dlpack(x)")
    with pytest.raises((RuntimeError, BufferError)), devguard.strict():
        broken.run(x=torch.ones(2).cuda())
    assert broken.with_hint(broken.finding).run(x=torch.ones(2).cuda())["array"].tolist() == [1, 1]


def test_a_gradient_is_not_cut(program):
    broken = program("np.cosh(torch.ones(2, device='cuda', requires_grad=True))")
    with pytest.raises(TypeError, match="to numpy") as raised:
        broken.run()
    assert "no gradient can pass through numpy" in notes(raised.value)


def test_there_is_no_gradient_to_cut_under_no_grad(program):
    names = program("""
        weight = torch.ones(2, device="cuda", requires_grad=True)
        with torch.no_grad():
            array = weight.numpy()
        """).run()
    assert names["array"].tolist() == [1, 1]


def test_a_plot_may_read_a_tensor_that_requires_grad(program):
    pytest.importorskip("matplotlib")
    names = program("""
        from matplotlib.figure import Figure
        loss = torch.ones(2, device="cuda", requires_grad=True) * 3
        (line,) = Figure().add_subplot().plot(loss)
        """).run()
    assert names["line"].get_xydata().tolist() == [[0, 3], [1, 3]]


@pytest.mark.parametrize(
    "write",
    [
        "view[0] = 5",
        "view[:1][0] = 5",
        "view += 1",
        "view.fill(5)",
        "np.copyto(view, 5)",
        "np.add.at(view, 0, 5)",
        "np.add(view, 1, out=view)",
        "np.negative(view, view)",
        "torch.from_numpy(view).numpy()[0] = 5",
    ],
)
def test_a_write_to_the_copy_fails_with_the_hint(program, write):
    broken = program(f"view = x.numpy()\n{write}")
    with pytest.raises(ValueError, match="read-only") as raised:
        broken.run(x=torch.ones(2).cuda())
    assert "view = x.cpu().numpy()" in notes(raised.value)
    assert [(f.site.line, f.action) for f in broken.findings] == [(2, "migrated"), (3, "raised")]


@pytest.mark.parametrize("wrap", ["from_numpy", "as_tensor", "asarray", "Tensor"])
@pytest.mark.parametrize(
    "write", ["t[0] = 5", "t[1:].zero_()", "torch.neg(t, out=t)", "t += x[1:]"]
)
def test_a_write_through_a_tensor_of_the_copy_fails_with_the_hint(program, wrap, write):
    broken = program(f"view = x.numpy()\nt = torch.{wrap}(view[1:]); t.clone().zero_()\n{write}")
    with pytest.raises(RuntimeError) as raised:
        broken.run(x=torch.ones(3).cuda())
    assert "a write to it would never reach the tensor" in notes(raised.value)


def test_a_write_that_no_hook_sees_is_explained_when_it_ends_the_program(program):
    run = program(
        "view = torch.eye(2).cuda()[:]; array = view.numpy()\nnp.fill_diagonal(array, 0)"
    ).launch()
    assert "read-only copy of a GPU tensor" in run.stderr.partition("ValueError")[2]


def test_a_write_through_dlpack_is_not_lost(program):
    # Older releases of torch cannot take a read-only array this way.
    with pytest.raises((devguard.DeviceError, BufferError)):
        program("torch.from_dlpack(x.numpy()).zero_()").run(x=torch.ones(2).cuda())


@pytest.mark.parametrize("compare", ["array_equal", "array_equiv"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_comparison_that_swallows_errors_gets_the_values(program, compare, requires_grad):
    broken = program(f"same = np.{compare}(x, [1, 1])")
    assert broken.run(x=torch.ones(2, device="cuda", requires_grad=requires_grad))["same"]
    assert broken.finding.action == "migrated"


def test_other_read_only_arrays_get_no_hint(program):
    broken = program("x.numpy(); np.broadcast_to(1, 2)[0] = 5")
    with pytest.raises(ValueError, match="read-only") as raised:
        broken.run(x=torch.ones(2).cuda())
    assert notes(raised.value) == ""


@pytest.mark.parametrize(
    ("expression", "writable"),
    [("(x * 2).numpy()", True), ("x.numpy()", False), ("x.detach().numpy()", False)],
)
def test_only_the_copy_of_an_unshared_temporary_is_writable(program, expression, writable):
    source = f"def read():\n    x = torch.ones(2).cuda()\n    return {expression}\narray = read()"
    assert program(source).run()["array"].flags.writeable is writable
