"""A full GPU is explained by who holds its memory, unless the program handles the error."""

import pytest
import torch

from support import fill, notes


def test_a_full_gpu_blames_the_holder_and_not_the_last_line(program):
    script, (finding,), run = fill(
        program,
        """
def load():
    features = [torch.zeros(10_000_000, device="cuda") for _ in range(6)]  # made
    try:
        torch.zeros(20_000_000, device="cuda")  # fails
    finally:
        features.clear()
try:
    load()
except RuntimeError as error:
    if "something else" not in str(error):
        raise
""",
    )
    assert finding["site"]["line"] == script.line("# fails")
    assert "The cause is live data" in finding["message"]
    assert (
        f"240.0 MB  features in load(): 6 tensors, from train.py:{script.line('# made')}"
        in finding["message"]
    )
    assert run.stderr.count("The cause is live data") == 1


def test_an_evaluation_with_gradients_gets_no_grad_which_cures_it(program):
    source = """
model = nn.Sequential(*[nn.Tanh() for _ in range(30)], nn.Linear(1000, 1))
model = nn.Sequential(nn.Linear(1, 1000), model).cuda().eval()
scores = model(torch.zeros(5000, 1, device="cuda"))
"""
    _, (finding,), _ = fill(program, source)
    assert "saved activations" in finding["message"]
    assert (
        finding["hint"]
        == 'with torch.no_grad():\n    scores = model(torch.zeros(5000, 1, device="cuda"))'
    )
    assert fill(program, source.rpartition("scores =")[0] + finding["hint"])[2].returncode == 0
    _, (finding,), _ = fill(program, source + "scores.sum().backward()")
    assert finding["hint"] == ""
    assert "smaller batch" in finding["message"]


def test_no_grad_is_offered_only_where_no_backward_pass_needs_the_result(program):
    start = """
model = nn.Sequential(nn.Linear(1, 1000), *[nn.Tanh() for _ in range(30)]).cuda().eval()
def update(loss):
    loss.backward()
def evaluate(rows):
    scores = model(torch.zeros(rows, 1, device="cuda"))
    return scores.sum()
"""
    epochs = "for _ in range(2):\n    update(evaluate(1))\n    best = evaluate(5000).item()"
    assert fill(
        program,
        start.replace("sum()", "sum().item() if rows > 1 else model[0].bias.sum()") + epochs,
    )[1][0]["hint"]
    assert fill(program, start + "loss = evaluate(5000)\nupdate(loss)")[1][0]["hint"] == ""


def test_a_search_for_the_batch_size_is_no_finding(program):
    source = """
def fits(size):
    torch.empty(size, device="cuda")
for size in [2**n for n in range(29, 20, -1)]:
    try:
        fits(size)
        break
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
"""
    _, findings, run = fill(program, source)
    assert (findings, run.returncode, run.stderr) == ([], 0, "")


def test_a_full_gpu_in_the_backward_pass_and_one_huge_tensor_are_explained(program):
    source = (
        "w = nn.Parameter(torch.zeros(45_000_000, device='cuda'))\nw[:5].sum().backward()  # fails"
    )
    script, (finding,), _ = fill(program, source)
    assert finding["site"]["line"] == script.line("# fails")
    assert "w: parameters" in finding["message"]
    with pytest.raises(torch.OutOfMemoryError) as raised:
        torch.empty(1_000_000, 1_000_000, device="cuda")
    assert "It needs 4.0 TB in one piece" in notes(raised.value)


@pytest.mark.gpu
def test_fragmentation_gets_the_setting_which_cures_it(program):
    source = """
torch.empty(280_000_000, dtype=torch.uint8, device="cuda")
pieces = [torch.empty(20_000_000, dtype=torch.uint8, device="cuda") for _ in range(12)][1::4]
torch.empty(100_000_000, dtype=torch.uint8, device="cuda")
"""
    script, (finding,), _ = fill(program, source)
    assert "The cause is fragmentation" in finding["message"]
    name, _, value = finding["hint"].removeprefix("export ").partition("=")
    assert script.launch(**{name: value}).returncode == 0


@pytest.mark.gpu
@pytest.mark.alone
def test_another_process_is_blamed(program):
    hog = torch.empty(torch.cuda.mem_get_info()[1] // 2, dtype=torch.uint8, device="cuda")
    run = program(f"torch.empty({hog.numel()} * 3 // 2, dtype=torch.uint8, device='cuda')").launch()
    del hog
    torch.cuda.empty_cache()
    assert "another process" in run.stderr
