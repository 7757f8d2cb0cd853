"""Random programs with random placement equal the all-GPU run, and few are refused."""

import collections
import random

import torch

from runners import as_test_runner
from support import notes

# Each makes or changes `{c}` from 4x4 tensors. None depends on where a tensor lives.
STEPS = [
    "{c} = {a} + {b}",
    "{c} = ({a} @ {b}).tanh()",
    "{c} = torch.where({a} > 0, {b}, {a})",
    "{c} = torch.cat([{a}, {b}])[2:6]",
    "{c} = {a} * {b}.mean()",
    "{c} = {a}[{b}.detach().sum(1).round(decimals=2).argsort(stable=True)]",
    "{c} = F.linear({a}, weight).sin()",
    "{c} = {a}.t()",
    "{c} = {a}.view_as({a})",
    "{c} = {a}.detach()",
    "{a}.add_({b}.cos())",
    "{a}[1:3].mul_({b}[:2].sigmoid())",
    "{a}[0] = {b}[3].clone()",
    "{a}.masked_fill_({b}.sin() > 0.5, 0.25)",
    "torch.mul({b}.detach().cos(), 2, out={a}.detach())",
    "torch._foreach_add_([{a}.detach()], [{b}.detach().sin()])",
    "weight.data.add_({a}.detach().sin())",
]
END = """
values = [{names}, weight]
sum(value.sin().sum().cpu() for value in values).backward()
result = values, [leaf.grad for leaf in [*leaves, weight]]
"""


def generate(seed):
    chance = random.Random(seed)
    names = ["t0", "t1", "t2"]
    lines = [
        "leaves = [torch.randn(4, 4).double().to(d).requires_grad_() for d in devices[:3]]",
        "weight = nn.Parameter(torch.randn(4, 4).double().to(devices[3]))",
        "t0, t1, t2 = (leaf.clone() for leaf in leaves)",
    ]
    for step in chance.choices(STEPS, k=6):
        new = f"t{len(names)}"
        lines.append(step.format(a=chance.choice(names), b=chance.choice(names), c=new))
        names += [new] * ("{c}" in step)
    source = "\n".join(lines) + END.format(names=", ".join(names))
    return source, chance.choices(["cpu", "cuda"], k=4)


def working_programs(program, seed):
    """Many random programs are wrong wherever they run: they change what autograd has saved."""
    for attempt in range(100):
        source, devices = generate(seed * 100 + attempt)
        try:
            return source, devices, program(source, "gpu.py").run(devices=["cuda"] * 4)["result"]
        except RuntimeError:
            continue
    raise AssertionError("the generator makes no working program")


@as_test_runner
def outcome(program, seed):
    source, devices, expected = working_programs(program, seed)
    broken = program(source, f"train{seed}.py")
    try:
        result = broken.run(devices=devices)["result"]
    except Exception as error:
        assert "Not migrated" in notes(error), (source, devices)
        return "refused"
    torch.testing.assert_close(result, expected, check_device=False, msg=f"{devices}\n{source}")
    return "repaired" if broken.findings else "correct"


def test_random_placement(program):
    outcomes = collections.Counter(outcome(program, seed) for seed in range(100))
    assert outcomes["repaired"] >= 70, outcomes
    assert outcomes["refused"] <= 5, outcomes
