"""Explains a failure in this process, from the error's text and the state of the machine."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from _devguard.doctor import fat_binaries, faults, loader, machine, releases
from _devguard.doctor.checks import Check, dotted, listed, parse_version
from _devguard.doctor.diagnosis import Diagnosis
from _devguard.doctor.packages import Environment

_NOT_FOUND = re.compile(
    r"(lib[\w-]+\.so[\d.]*)\W*(?:cannot open shared|not found|No such file)"
    r"|Failure finding \W(lib[\w-]+\.so[\d.]*)"
)
_NO_SYMBOL = re.compile(r"(\S+): undefined symbol: (\w+)(?:, version (\S+))?")
_PROBE = "devguard doctor --probe"

this_machine = functools.cache(machine.read)


def _diagnosis() -> Diagnosis:
    return Diagnosis(Environment.current(), this_machine(), loader.mapped_libraries())


def _problems(diagnosis: Diagnosis, framework: str) -> list[Check]:
    checks = [*diagnosis.driver_library(), *(diagnosis.framework(framework) if framework else [])]
    problems = [check for check in checks if check.status in ("fault", "warning")]
    return sorted(problems, key=lambda check: check.status != "fault")


def _without_driver(diagnosis: Diagnosis, framework: str) -> Check:
    driver = machine.check_driver(diagnosis.machine)
    message = f"{framework or 'This line'} needs the NVIDIA driver.\n{driver.message}"
    cure = "Run it on a machine with an NVIDIA GPU."
    if framework == "torch":
        cure = "export DEVGUARD_SIMULATE=1  # a GPU in host memory"
    return Check("driver", "fault", message, driver.hint or cure)


def _install(name: str, diagnosis: Diagnosis) -> str:
    """The command that installs a library that no installed framework depends on."""
    ceiling = diagnosis.machine.ceiling or (12,)
    ending = dotted(parse_version(name.partition(".so")[2]))
    candidates = releases.cuda_of(name)
    cuda = max((c for c in candidates if c <= ceiling), default=min(candidates, default=ceiling))
    if name.startswith("libcudnn") and ending:
        if parse_version(ending) < (8,):
            return f"conda install cudnn={ending}"
        return (
            f"pip install 'nvidia-cudnn-cu{min(cuda[0], 12 if ending == '8' else 13)}=={ending}.*'"
        )
    if cuda < (11,) or (ending == "10" and not candidates):
        return f"conda install cudatoolkit={dotted(cuda) if candidates else ending}"
    return f"pip install {releases.wheel(name, cuda[0])}"


def _not_found(name: str, diagnosis: Diagnosis, framework: str) -> Check:
    has_copy = any(copy.path.name == name for copy in diagnosis.loader.installed)
    is_driver = releases.stem(name) in releases.DRIVER_LIBRARIES
    if is_driver and not has_copy and not diagnosis.machine.driver:
        return _without_driver(diagnosis, framework)
    if name.endswith(".so") and not has_copy and (copies := diagnosis.loader.copies(name)):
        found = listed(map(str, copies))
        message = f"Only a toolkit has the bare name {name}.\nThis machine has {found}."
        return Check(name, "fault", message, f"ctypes.CDLL({str(copies[0].path)!r})")
    cudas = " or ".join(map(dotted, releases.cuda_of(name)))
    who = (framework or "This line") + (f" (CUDA {cudas})" if cudas else "")
    install = machine.INSTALL_DRIVER if is_driver else _install(name, diagnosis)
    return faults.absent(name, "fault", who, [name], diagnosis.loader, install)


def _no_symbol(user: Path, symbol: str, provider: str, diagnosis: Diagnosis) -> Check | None:
    # The failed load has been undone, so the winner is worked out again.
    picked = diagnosis.loader.load([user]).picked
    for name, winner in picked.items():
        if name == provider or symbol.lstrip("_").startswith(releases.stem(name)[3:]):
            install = faults.upgrade("pip", winner)
            return faults.lacks_symbol(name, user.name, symbol, winner, diagnosis.loader, install)
    return None


def explain_kernel_image(gpus: Iterable[machine.Gpu]) -> Check | None:
    """For the first of these GPUs that some loaded library has no code for."""
    for gpu in dict.fromkeys(gpus):
        libraries = {
            path: built
            for path, built in fat_binaries.without_code_for(gpu.capability).items()
            if releases.stem(path.name) not in releases.DRIVER_LIBRARIES
        }
        if not libraries:
            continue
        major, minor = gpu.capability
        number = f"{major}{minor}"
        lines = [
            f"{path} has no code for {gpu.name} (sm_{number}).\n"
            f"It was built for {listed(map(str, built))}."
            for path, built in libraries.items()
        ]
        if any(path.name == "libtorch_cuda.so" for path in libraries):
            lines.append("Install a build of torch for this GPU.")
            return Check("torch", "fault", "\n".join(lines), "devguard doctor")
        lines.append(
            f"Install a build for this GPU, or rebuild with TORCH_CUDA_ARCH_LIST={major}.{minor} "
            f"or nvcc -arch=sm_{number}."
        )
        return Check("gpu", "fault", "\n".join(lines))
    return None


def explain_error(text: str, framework: str) -> Check:
    """`framework` is empty for a load through ctypes."""
    diagnosis = _diagnosis()
    problems = _problems(diagnosis, framework)
    names = [name for pair in _NOT_FOUND.findall(text) for name in pair if releases.is_cuda(name)]
    if names:
        # The framework's diagnosis lists every library that it lacks, not only the first.
        about = (check for check in problems if releases.stem(names[-1]) in check.message)
        return next(about, None) or _not_found(names[-1], diagnosis, framework)
    for user, symbol, provider in _NO_SYMBOL.findall(text):
        if Path(user).is_file() and (check := _no_symbol(Path(user), symbol, provider, diagnosis)):
            return check
    if "no kernel image" in text and (check := explain_kernel_image(diagnosis.machine.gpus)):
        return check
    if not diagnosis.machine.driver and "driver" in text.lower():
        return _without_driver(diagnosis, framework)
    if check := machine.check_visibility(diagnosis.machine) or next(iter(problems), None):
        return check
    loaded = listed([str(loader.Copy(path)) for path in loader.mapped_libraries()] or ["none"])
    message = (
        f"The files on this machine show no cause.\nThe CUDA libraries loaded so far: {loaded}."
    )
    return Check(framework, "fault", message, _PROBE)


def explain_cpu_build(framework: str) -> Check:
    diagnosis = _diagnosis()
    checks = diagnosis.framework(framework)
    hint = needs.replace if (needs := diagnosis.needs.get(framework)) else _PROBE
    lines = [checks[0].message if checks else f"This {framework} is built without CUDA."]
    if not diagnosis.machine.gpus:
        lines.append(machine.check_driver(diagnosis.machine).message)
        hint = _without_driver(diagnosis, framework).hint
    return Check(framework, "fault", "\n".join(lines), hint)


def explain_fallback(framework: str) -> Check:
    """Why a framework runs on the CPU. Call it only on a machine with a GPU."""
    diagnosis = _diagnosis()
    gpu = diagnosis.machine.gpus[0].name
    opening = f"{framework} carries on on the CPU, although this machine has {gpu}."
    hidden = machine.check_visibility(diagnosis.machine)
    cause = hidden or next(iter(_problems(diagnosis, framework)), None)
    if cause is None:
        return Check(framework, "warning", f"{opening}\nIts files show no cause.", _PROBE)
    return Check(framework, "warning", f"{opening}\n{cause.message}", cause.hint or _PROBE)
