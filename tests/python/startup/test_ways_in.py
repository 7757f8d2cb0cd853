"""The preload, the import and `devguard run`, each in a process of its own."""

import os
import signal
import sys

import pytest

from support import COMMAND, LIBRARY, ROOT, Program, launch, read_report

DEMO = ROOT / "examples/broken_training.py"
MIX = "print((torch.ones(2).cuda() + torch.ones(2)).tolist())\n"


def python(code, cwd, *flags, **variables):
    return launch([sys.executable, *flags, "-c", code], cwd, **variables)


def test_the_demo_runs_under_the_preload_by_its_bare_name(tmp_path):
    (tmp_path / LIBRARY.name).symlink_to(launch([*COMMAND, "lib"], tmp_path).stdout.strip())
    path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    run = launch([sys.executable, DEMO], tmp_path, LD_PRELOAD=LIBRARY.name, LD_LIBRARY_PATH=path)
    assert run.returncode == 0, run.stderr
    warnings, _, summary = run.stderr.partition("devguard: 4 findings (1 of them advice)")
    assert warnings.count("Fix, ") == 3
    assert "labels_on_gpu" not in summary
    assert "devguard: transfers on" in run.stderr

    fixed = DEMO.read_text()
    for old, new in [
        (
            "self.projection = torch.randn(2, 16)",
            'self.register_buffer("projection", torch.randn(2, 16), persistent=False)',
        ),
        ("    labels.to(device)", "    labels = labels.to(device)"),
        (".to(device).numpy()", ".cpu().numpy()"),
    ]:
        assert new.strip() in run.stderr
        fixed = fixed.replace(old, new)
    fixed = fixed.replace("labels.numpy()", "labels.cpu().numpy()")
    by_hand = Program(tmp_path / "fixed.py", fixed, "").launch(
        DEVGUARD_MODE="strict", DEVGUARD_SUMMARY="never"
    )
    assert (by_hand.returncode, by_hand.stdout, by_hand.stderr) == (0, run.stdout, "")


@pytest.mark.parametrize(
    ("imports", "preload"),
    [("devguard, torch", False), ("torch, devguard", False), ("torch, devguard", True)],
)
def test_import_in_either_order_shares_one_state(tmp_path, imports, preload):
    code = f"import {imports}\nassert not torch.cuda.is_initialized()\n{MIX}"
    run = python(code + "print(devguard.report().findings[0].count)", tmp_path, preload=preload)
    assert run.stdout == "[2.0, 2.0]\n1\n", run.stderr
    assert run.stderr.count("devguard: mixed-devices at") == 1


def test_hooked_functions_keep_their_hash_and_equality(tmp_path):
    code = (
        "import torch; table = {torch.add, torch.mm, torch.ops.aten.add.Tensor}; import devguard\n"
        "print(table == {torch.add, torch.spmm, torch.ops.aten.add.Tensor})"
    )
    assert python(code, tmp_path).stdout == "True\n"


def test_a_correct_program_hears_nothing(program):
    run = program("print(torch.ones(2).cuda().sum().item())").launch()
    assert (run.returncode, run.stdout, run.stderr) == (0, "2.0\n", "")


def test_arming_does_not_import_torch(tmp_path):
    run = python("import devguard, sys; print('torch' in sys.modules)", tmp_path)
    assert (run.stdout, run.stderr) == ("False\n", "")


@pytest.mark.parametrize("flags", [[], ["-I"], ["-X", "dev"], ["-S"]])
def test_python_without_torch_notices_nothing(tmp_path, flags):
    code = "import sys; print('_devguard._native' in sys.modules)"
    run = python(code, tmp_path, *flags, preload=True, DEVGUARD_MODE="misspelt")
    assert (run.returncode, run.stdout, run.stderr) == (0, "False\n", "")


def test_other_programs_notice_nothing(tmp_path):
    command = ["sh", "-c", "grep -c -e 'libstdc++' -e libpython /proc/$$/maps; exit 3"]
    run = launch(command, tmp_path, preload=True, DEVGUARD_REPORT="report.json")
    assert (run.returncode, run.stdout, run.stderr) == (3, "0\n", "")
    assert list(tmp_path.iterdir()) == []


def test_the_real_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("value = 7; print('customized')")
    code = "import sitecustomize; print(sitecustomize.value)"
    assert python(code, tmp_path, preload=True, PYTHONPATH=tmp_path).stdout == "customized\n7\n"


def test_run_passes_flags_arguments_and_the_exit_status(program, tmp_path):
    program(f"import sys\nprint(sys.argv[1:])\n{MIX}sys.exit(7)")
    flags = ["--report", "out.json", "--Mode=migrate"]
    run = launch(
        [*COMMAND, "run", *flags, "train.py", "--mode", "x"], tmp_path, DEVGUARD_MODE="off"
    )
    assert (run.returncode, run.stdout) == (7, "['--mode', 'x']\n[2.0, 2.0]\n")
    assert len(read_report(tmp_path / "out.json")["findings"]) == 1


def test_run_keeps_an_existing_preload_and_passes_on_signals(tmp_path):
    command = [*COMMAND, "run", "--", "sh", "-c", "echo $LD_PRELOAD; kill -PIPE $$"]
    run = launch(command, tmp_path, LD_PRELOAD="libm.so.6")
    assert (run.returncode, run.stdout) == (-signal.SIGPIPE, f"libm.so.6:{LIBRARY}\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--mdoe", "strict", "a.py"], 2, "Did you mean 'mode'?"),
        (["--mode"], 2, "--mode needs a value"),
        ([], 2, "name a script"),
        (["--", "no-such-command"], 127, "cannot run no-such-command"),
    ],
)
def test_run_explains_a_bad_command_line(tmp_path, arguments, status, message):
    run = launch([*COMMAND, "run", *arguments], tmp_path)
    assert (run.returncode, len(run.stderr.splitlines())) == (status, 1)
    assert message in run.stderr


def test_a_swallowed_strict_error_fails_the_exit_status(program):
    source = f"def step():\n    {MIX}try: step()\nexcept Exception: print('carried on')"
    run = program(source).launch(DEVGUARD_MODE="strict")
    assert (run.returncode, run.stdout) == (1, "carried on\n")
    assert "swallowed 1 strict error" in run.stderr


def test_a_failure_while_explaining_is_mentioned_once(program):
    run = program(
        f"import sys\nsys.modules['_devguard.causes.network'] = None\n{MIX}{MIX}"
    ).launch()
    assert (run.returncode, run.stdout) == (0, "[2.0, 2.0]\n" * 2)
    assert run.stderr.count("hints incomplete") == 1
