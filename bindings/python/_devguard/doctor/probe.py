"""`--probe`: each framework lists its devices and runs one operation, in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _devguard.doctor.checks import Check, Status
from _devguard.doctor.machine import Machine, check_visibility
from _devguard.doctor.packages import Environment

TIMEOUT_SECONDS = 180

_IMPORTED, _RESULT = "devguard-imported", "devguard-result"
# The import, and code that sets `devices`, `place` and `total`, which must be 8.
_PROGRAMS = {
    "torch": (
        "torch",
        "devices = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]\n"
        "x = torch.ones(2, 2, device='cuda' if torch.cuda.is_available() else 'cpu')\n"
        "place, total = x.device, (x @ x).sum()",
    ),
    "tensorflow": (
        "tensorflow as tf",
        "devices = [device.name for device in tf.config.list_physical_devices('GPU')]\n"
        "x = tf.matmul(tf.ones((2, 2)), tf.ones((2, 2)))\n"
        "place, total = x.device.split('device:')[-1], tf.reduce_sum(x)",
    ),
    "jax": (
        "jax",
        "devices = [device.device_kind for device in jax.devices() if device.platform != 'cpu']\n"
        "x = jax.numpy.ones((2, 2))\n"
        "place, total = next(iter(x.devices())), (x @ x).sum()",
    ),
    "cupy": (
        "cupy",
        "cuda = cupy.cuda.runtime\n"
        "devices = [cuda.getDeviceProperties(i)['name'].decode()"
        " for i in range(cuda.getDeviceCount())]\n"
        "x = cupy.ones((2, 2))\n"
        "place, total = f'cuda:{x.device.id}', (x @ x).sum()",
    ),
    "dgl": (
        "dgl, torch",
        "has_cuda = dgl.get_global_func('device_api.cuda', allow_missing=True)\n"
        "count = torch.cuda.device_count() if has_cuda else 0\n"
        "devices = [torch.cuda.get_device_name(i) for i in range(count)]\n"
        "graph = dgl.graph(([0, 1], [1, 0])).to('cuda' if devices else 'cpu')\n"
        "x = torch.ones(2, 4, device=graph.device)\n"
        "place, total = graph.device, dgl.ops.copy_u_sum(graph, x).sum()",
    ),
    "rapids": (
        "cudf, rmm",
        "devices = [f'cuda:{i}' for i in range(rmm._cuda.gpu.getDeviceCount())]\n"
        "place, total = devices[0], cudf.Series([3, 5]).sum()",
    ),
}
# Probes run side by side, and perhaps beside a job.
_SHARE_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def _run(command: list[str], variables: dict[str, str]) -> tuple[str, str]:
    """The standard output, and why it failed if it did."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("DEVGUARD_") or name == "DEVGUARD_CACHE"
    }
    try:
        child = subprocess.run(
            command,
            env=inherited | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return "", f"It did not finish in {TIMEOUT_SECONDS} s."
    except OSError as error:
        return "", f"{command[0]} does not start: {error.strerror}."
    if child.returncode < 0:
        return child.stdout, f"It was killed: {signal.strsignal(-child.returncode)}."
    if child.returncode == 0:
        return child.stdout, ""
    # TensorFlow follows its error with lines of advice.
    lines = child.stderr.splitlines()
    errors = [line for line in lines if "Error: " in line and not line.startswith(" ")]
    return child.stdout, (errors or lines or [f"It exited with {child.returncode}."])[-1]


def _framework(name: str, python: str, variables: dict[str, str], machine: Machine) -> Check:
    modules, work = _PROGRAMS[name]
    source = (
        f"import json, {modules}\nprint('{_IMPORTED}', flush=True)\n{work}\n"
        f"print('{_RESULT}', json.dumps([devices, str(place), float(total)]))"
    )
    output, failure = _run([python, "-c", source], _SHARE_MEMORY | variables)
    subject = f"{name} probe"
    has_gpu = bool(machine.gpus) and not check_visibility(machine)
    if failure or _RESULT not in output:
        needs_gpu = name in ("cupy", "rapids") and _IMPORTED in output
        status: Status = "warning" if needs_gpu and not has_gpu else "fault"
        step = "An operation" if _IMPORTED in output else "The import"
        return Check(subject, status, f"{step} failed.\n{failure}".strip())
    devices, place, total = json.loads(output.rpartition(_RESULT)[2].splitlines()[0])
    if total != 8:
        return Check(subject, "fault", f"An operation on {place} gave {total}, not 8.")
    status = "warning" if has_gpu and not devices else "ok"
    return Check(subject, status, f"It sees {', '.join(devices) or 'no GPU'}, and ran on {place}.")


def _guard(machine: Machine) -> Check:
    simulate = not machine.gpus or bool(check_visibility(machine))
    with tempfile.TemporaryDirectory() as folder:
        script, report = Path(folder, "probe.py"), Path(folder, "report.json")
        script.write_text("import torch\ntorch.ones(2, device='cuda') + torch.ones(2)\n")
        options = [
            f"--simulate={simulate:d}",
            "--mode=migrate",
            "--suppress=",
            f"--report={report}",
        ]
        _, failure = _run([sys.executable, "-m", "_devguard", "run", *options, str(script)], {})
        findings = json.loads(report.read_bytes())["findings"] if report.exists() else []
    if failure or not any(finding["rule"] == "mixed-devices" for finding in findings):
        message = f"The guard did not repair a planted fault.\n{failure}".strip()
        return Check("devguard probe", "fault", message, "devguard build")
    where = "the simulated GPU" if simulate else "the GPU"
    return Check("devguard probe", "ok", f"The guard repaired a planted fault on {where}.")


def check(
    names: Sequence[str], environment: Environment, machine: Machine, own: bool
) -> list[Check]:
    """`own` says that the environment is this interpreter's."""
    python, variables = sys.executable, {}
    if not own and environment.prefix and (environment.prefix / "bin/python").exists():
        python = str(environment.prefix / "bin/python")
    elif not own:
        variables = {"PYTHONPATH": os.pathsep.join(map(str, environment.sites))}
    # Of RAPIDS, only cuDF is probed.
    names = [name for name in names if name != "rapids" or environment.find(r"cudf-cu\d+")]
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(_framework, name, python, variables, machine) for name in names]
        if own and "torch" in names:
            jobs.append(pool.submit(_guard, machine))
        return [job.result() for job in jobs]
