"""The program's data stays out of what devguard writes, and escape codes out of the terminal."""

import re

import pytest

import devguard
from support import notes

SECRET, CONSTANT = "tok_" + "c0ffee" * 3, "key_" + "decade" * 3
GROWS = "for _ in range(60):\n    {}.append(torch.ones(500_000, device='cuda') * 2)"
ONES = "torch.ones(2, device='cuda')"
MODEL = """
class Model(nn.Module):
    def forward(self, x):
        return self.heads[key](x)
model = Model()
model.heads = {}
model(torch.ones(2, device="cuda"))
"""
# A program, and how its finding names the place.
KEYED = {
    "growth": ("held = {key: []}\n" + GROWS.format("held[key]"), "held[...] holds"),
    "literal key": ("held = {'loss': {key: []}}\n" + GROWS.format("held['loss'][key]"), "held['loss'][...]"),
    "constant": (f"TOKEN = '{CONSTANT}'\n" + "\n" * 9 + "held = {TOKEN: []}\n" + GROWS.format("held[TOKEN]"), "held[...]"),
    "namespace": ("import types\nheld = types.SimpleNamespace(**{key: []})\n" + GROWS.format("vars(held)[key]"), None),
    "container": (f"batch = {{key: torch.ones(2)}}\ntorch.stack([{ONES}, *batch.values()])", "batch[...]"),
    "heads": (MODEL.format("nn.ModuleDict({'a': nn.Linear(2, 2).cuda(), key: nn.Linear(2, 2)})"), "heads[...].weight"),
    "parameters": (f"table = nn.ParameterDict({{key: torch.ones(2)}})\ntable[key] + {ONES}", "table[...]"),
    "plain dict": (MODEL.format("{key: nn.Linear(2, 2)}"), "heads[...].weight"),
    "added module": (f"model = nn.Sequential(nn.Linear(2, 2).cuda())\nmodel.add_module(key, nn.Linear(2, 2))\nmodel({ONES})", "model[...].weight"),
    "numbered module": (f"model = nn.Sequential(nn.Linear(2, 2).cuda())\nmodel.add_module(f'block{{3 * 4}}', nn.Linear(2, 2))\nmodel({ONES})", "model.block12.weight"),
}  # fmt: skip


@pytest.mark.parametrize("case", KEYED)
def test_a_key_is_named_only_if_the_source_spells_it(program, capsys, case):
    source, name = KEYED[case]
    script = program(source + "\nmemory = devguard.memory()")
    with devguard.record() as report:
        memory = script.run(key="".join(SECRET))["memory"]
    said = [capsys.readouterr().err, *script.warnings, str(memory), str(report)]
    written = [report.to_json(), report.to_html(), report.native.sarif(b"/")]
    assert not [text for text in said + written if SECRET in text or CONSTANT in text]
    assert (name or "held[...]") in (script.finding.message if name else str(memory))


def test_an_internal_error_is_told_without_its_text(program, monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError(SECRET)

    with monkeypatch.context() as patch:
        patch.setattr("ast.parse", fail)
        program(f"{ONES} + torch.ones(2)").run()
    reasons = [gap["reason"] for gap in devguard.report().unavailable]
    assert any(re.search(r"KeyError at .*test_privacy.py:\d+$", reason) for reason in reasons)
    assert SECRET not in devguard.report().to_json()


def test_a_page_has_only_the_lines_around_its_findings(program):
    script = program(f"KEY = '{SECRET}'\n" + "\n" * 3 + f"near = 1\n{ONES} + torch.ones(2)")
    with devguard.record() as report:
        script.run()
    assert ("near = " in report.to_html(), SECRET in report.to_html()) == (True, False)


CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
ESCAPES = "\x1b[2J\x9b2J\u202e"


def test_escape_codes_in_source_and_names_are_masked_on_every_route(program, capsys):
    script = program(
        f"""
        def work():
            kept = [({ONES} + torch.ones(2), "{ESCAPES}")]
            return kept, devguard.memory()
        work.__code__ = work.__code__.replace(co_name="{ESCAPES}")
        kept, memory = work()
        texts = [memory, devguard.where(kept[0][0])]
        for scope in devguard.budget(copies=0), devguard.strict():
            try:
                with scope:
                    work()
            except RuntimeError as error:
                texts += [error, notes(error)]
        """,
        f"{ESCAPES}.py",
    )
    with devguard.record() as report:
        texts = script.run(notes=notes)["texts"]
    texts = [*map(str, texts), *script.warnings, str(report), capsys.readouterr().err]
    assert sum("2J" in text for text in texts) >= 6
    assert [text for text in texts if CONTROLS.search(text)] == []


def test_the_summary_and_a_printed_report_are_masked_and_the_edit_is_exact(program):
    script = program(f"{ONES} + torch.ones(2), '{ESCAPES}'", f"{ESCAPES}.py")
    run = script.launch(DEVGUARD_REPORT="/dev/stdout")
    assert "devguard: 1 finding" in run.stderr
    assert not CONTROLS.search(run.stdout + run.stderr)
    assert r"\u001b[2J\u009b2J\u202e" in run.stdout
