"""Modes, scopes and suppression."""

import asyncio
import contextlib
import threading
import warnings

import pytest
import torch

import devguard
from runners import as_test_runner
from support import notes

MIX = "y = torch.ones(2).cuda() + torch.ones(2)"


def mix():
    return torch.ones(2).cuda() + torch.ones(2)


@as_test_runner
def outcome(function):
    try:
        with warnings.catch_warnings(action="ignore"):
            function()
    except Exception:
        return "raised"
    return "repaired"


def test_observe_adds_the_hint_and_changes_nothing(program):
    devguard.configure(mode=" Observe ")
    broken = program(MIX)
    with pytest.raises(RuntimeError, match="same device") as raised:
        broken.run()
    assert "Fix, " in notes(raised.value)
    assert broken.finding.action == "observed"


def test_strict_raises_the_frameworks_own_error(program):
    broken = program("torch.ones(2).cuda().numpy()")
    with pytest.raises(TypeError, match="can't convert") as raised, devguard.strict():
        broken.run()
    assert type(raised.value) is TypeError
    assert notes(raised.value).startswith("devguard: host-read at ")
    assert broken.finding.action == "raised"


def test_off_does_nothing(program):
    devguard.configure(mode="off")
    broken = program(MIX)
    with pytest.raises(RuntimeError) as raised:
        broken.run()
    assert (notes(raised.value), broken.findings, broken.transfers("y =")) == ("", [], {})


def test_a_scope_wins_over_the_mode_and_ends(program):
    broken = program(MIX)
    broken.run()
    with pytest.raises(RuntimeError):
        devguard.strict()(broken.run)()
    broken.run()
    assert [(f.action, f.count) for f in broken.findings] == [("migrated", 2), ("raised", 1)]


def test_a_swallowed_error_fails_its_scope():
    with pytest.raises(devguard.DeviceError, match="mixed-devices"), devguard.strict():
        outcome(mix)


def test_an_expected_error_does_not_fail_its_scope():
    with devguard.strict(), pytest.raises(RuntimeError, match="same device"):
        mix()


def test_a_scope_stays_on_its_thread():
    results = []
    with devguard.strict():
        thread = threading.Thread(target=lambda: results.append(outcome(mix)))
        thread.start()
        thread.join()
    assert results == ["repaired"]


def test_a_scope_stays_with_its_task():
    @devguard.strict()
    async def careful():
        await asyncio.sleep(0)
        mix()

    async def relaxed():
        return outcome(mix)

    async def both():
        return await asyncio.gather(careful(), relaxed(), return_exceptions=True)

    first, second = asyncio.run(both())
    assert (type(first), second) == (RuntimeError, "repaired")


def test_a_generators_scope_covers_the_generator_and_not_its_consumer():
    def items():
        with devguard.strict():
            yield outcome(mix)
            yield outcome(mix)

    source = items()
    assert [next(source), outcome(mix), next(source)] == ["raised", "repaired", "raised"]
    with pytest.raises(devguard.DeviceError):
        next(source)


def test_a_generator_that_ends_its_scope_leaves_its_consumers_alone():
    def items():
        with devguard.allow("sync-in-loop"):
            yield

    source = items()
    next(source)
    with pytest.raises(RuntimeError, match="same device"), devguard.strict():
        source.close()
        mix()


def test_a_context_manager_made_from_a_generator_passes_its_scope_on():
    @contextlib.contextmanager
    def careful():
        with devguard.strict():
            yield

    with pytest.raises(devguard.DeviceError), careful():
        assert outcome(mix) == "raised"


def test_a_scope_reaches_autograds_threads(program):
    broken = program("""
        x = torch.ones(2, device="cuda", requires_grad=True)
        x.register_hook(lambda grad: grad * torch.ones(2))
        with devguard.strict():
            x.sum().backward()
        """)
    with pytest.raises(RuntimeError, match="same device"):
        broken.run()


@pytest.mark.parametrize(
    ("suppress", "silent"),
    [
        ("mixed-devices", True),
        ("host-read, Mixed-Devices:train.py", True),
        ("mixed-devices:*/tr*.py", True),
        ("mixed-devices:other.py", False),
        ("host-read", False),
    ],
)
def test_suppression_silences_but_still_repairs(program, suppress, silent):
    devguard.configure(suppress=suppress)
    broken = program(MIX)
    assert broken.run()["y"].tolist() == [2, 2]
    assert len(broken.findings) == len(broken.warnings) == (0 if silent else 1)


@pytest.mark.parametrize(
    ("rules", "found"), [((), 0), (("mixed-devices",), 0), (("host-read",), 1)]
)
def test_allow(program, rules, found):
    broken = program(MIX)
    with devguard.allow(*rules):
        broken.run()
    assert len(broken.findings) == found


def test_allow_does_not_make_strict_mode_repair(program):
    broken = program(MIX)
    with pytest.raises(RuntimeError), devguard.strict(), devguard.allow():
        broken.run()
    assert broken.findings == []


def test_a_misspelt_rule_is_refused_at_once():
    with pytest.raises(ValueError, match="Did you mean 'host-read'"):
        devguard.allow("hostread")


def test_a_warning_filter_can_make_the_warning_an_error():
    with warnings.catch_warnings(action="error"), pytest.raises(devguard.DeviceWarning):
        (lambda: torch.ones(2).cuda() * torch.ones(2))()


def test_user_code_moves_the_site_into_a_package(program):
    package = program(
        "def mix(): return torch.ones(2).cuda() + torch.ones(2)", "site-packages/p.py"
    )
    user, names = program("mix()"), package.run()
    user.run(**names)
    devguard.configure(user_code=["site-packages/p.py"])
    user.run(**names)
    assert (user.finding.count, package.finding.count) == (1, 1)


def test_code_that_a_library_of_another_environment_generates_is_not_the_users(program, tmp_path):
    program("", "beneath/site-packages/graphs/layers/__init__.py")
    program("def mix(): return torch.ones(2).cuda() + torch.ones(2)", "graphs.layers.conv_1.py")
    script = program("import runpy\nrunpy.run_path('graphs.layers.conv_1.py')['mix']()  # fault")
    run = script.launch(PYTHONPATH=str(tmp_path / "beneath/site-packages"))
    assert f"mixed-devices at train.py:{script.line('# fault')}" in run.stderr, run.stderr
