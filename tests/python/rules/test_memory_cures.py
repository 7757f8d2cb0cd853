"""The cure for a full GPU follows from who holds it, and following the cure makes room."""

import pytest

from support import fill

# Words of the message, a program, and the change that those words ask for.
CASES = {
    "cached method": ("Runner.size has an lru_cache", """
import functools
class Runner:
    def __init__(self):
        self.table = nn.Embedding(45_000, 1000, device="cuda")
    @functools.lru_cache
    def size(self):
        return 1
Runner().size()
Runner()
""", ("\nRunner()\n", "\nRunner.size.cache_clear()\nRunner()\n")),
    "retry in a handler": ("Retry after the block", """
def attempt(rows):
    first = torch.ones(rows, 1_000_000, device="cuda")
    return (first * 2).sum()
# The real allocator would put the retry inside the first attempt's cached block, and not free that.
def retry():
    torch.cuda.empty_cache()
    attempt(28)
try:
    attempt(55)
except torch.OutOfMemoryError:
    retry()
""", ("    retry()", "    pass\nretry()")),
    "stored error": ("failures holds an exception", """
def attempt():
    scratch = torch.ones(45_000_000, device="cuda")
    raise ValueError
failures = []
for _ in range(2):
    try:
        attempt()
    except ValueError as error:
        failures.append(error)
""", ("append(error)", "append(str(error))")),
    "hook": ("A hook in model._forward_hooks", """
def recorder():
    seen = []
    return lambda module, inputs, output: seen.append(output)
model = nn.Tanh()
handle = model.register_forward_hook(recorder())
for _ in range(10):
    model(torch.ones(10_000_000, device="cuda"))
""", ("for _ in", "handle.remove()\nfor _ in")),
    "growing list": ("train.py:6 adds to outputs", """
outputs = []
for _ in range(10):
    outputs.append(torch.ones(10_000_000, device="cuda"))
""", ('"cuda"))', '"cuda").cpu())')),
    "evaluation in the Trainer": ("eval_accumulation_steps", """
import transformers as t
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=8000, n_embd=8, n_layer=1, n_head=2, use_cache=False))
rows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(8000, (200, 32))]
options = t.TrainingArguments("out", report_to=[], disable_tqdm=True)
t.Trainer(model, options, compute_metrics=lambda outcome: dict()).evaluate(rows)
""", ("report_to", "eval_accumulation_steps=2, report_to")),
}  # fmt: skip
# The hint, and a program.
EDITED = {
    "checkpoint": ('model.load_state_dict(torch.load("model.pt", map_location="cpu"))', """
model = nn.Sequential(*(nn.Embedding(10_000, 1000, device="cuda") for _ in range(4)))
torch.save(model.state_dict(), "model.pt")
model.load_state_dict(torch.load("model.pt"))
"""),
    "sum of losses": ("total += loss.detach()", """
weight, total = torch.ones(1, device="cuda", requires_grad=True), 0
for _ in range(20):
    loss = (weight * torch.ones(5_000_000, device="cuda")).sum()
    total += loss
"""),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_the_cure_names_the_holder_and_works(program, name):
    words, source, change = CASES[name]
    if "transformers" in source:
        pytest.importorskip("accelerate")
    _, (finding,), _ = fill(program, source)
    assert words in finding["message"]
    _, findings, run = fill(program, source.replace(*change))
    assert (findings, run.returncode) == ([], 0)


@pytest.mark.parametrize("name", EDITED)
def test_the_edit_works(program, name):
    hint, source = EDITED[name]
    script, (finding,), _ = fill(program, source)
    assert finding["hint"] == hint
    line = script.source.splitlines()[finding["edit"]["line"] - 1].strip()
    assert fill(program, source.replace(line, hint))[2].returncode == 0


def test_a_cache_is_not_blamed_for_what_the_program_still_uses(program):
    source = """
import functools
@functools.lru_cache
def table():
    return torch.ones(45_000_000, device="cuda")
def work():
    rows = table()
    return rows * 2
work()
"""
    _, (finding,), _ = fill(program, source)
    assert "rows in work()" in finding["message"]
    assert finding["message"].splitlines()[-1].startswith("In all")  # No cure is known.


def test_the_model_is_not_blamed_for_a_copy_of_its_weights(program):
    source = """
model = nn.Embedding(30_000, 1000, device="cuda")
saved = dict(weights=model.weight.detach()[:29_000].clone())
model(torch.zeros(1, dtype=torch.long, device="cuda")).sum().backward()
"""
    _, (finding,), _ = fill(program, source)
    assert "saved['weights']" in finding["message"]
    assert "take the most" not in finding["message"]
