"""What each installed framework needs, read from its files. A new one is a function and a row."""

import json
import mmap
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from _devguard.doctor import dgl_install, releases, toolkits
from _devguard.doctor.checks import Check, Version, dotted, listed, parse_version
from _devguard.doctor.machine import Machine
from _devguard.doctor.packages import Environment, Package, constants

_MATH = ("libcublas", "libcufft", "libcusolver", "libcusparse")
_RAPIDS = r"(lib|pylib|dask-)?(cudf|cuml|cugraph|cuvs|rmm|raft)-cu\d+"


@dataclass
class Needs:
    title: str
    cuda: Version = ()  # Empty for a build without CUDA.
    cudnn: Version = ()  # The lowest that it accepts.
    architectures: list[str] = field(default_factory=list)
    # The arguments of Loader.load.
    linked: list[Path] = field(default_factory=list)
    opened: list[str] = field(default_factory=list)
    preloaded: list[Path] = field(default_factory=list)
    fallback: list[Path] = field(default_factory=list)
    complete: str = ""  # The command that brings this build's libraries.
    replace: str = ""  # The command that brings a build which suits the machine.
    other_vendor: bool = False
    remarks: list[Check] = field(default_factory=list)


def _sonames(libraries: Iterable[str], cuda: Version) -> list[str]:
    return [releases.soname(library, cuda) for library in libraries]


def _wheels(environment: Environment, cuda: Version) -> list[Path]:
    # CUDA 12 and 13 share some sonames, so this release's folder goes first.
    def rank(folder: Path) -> int:
        shared = re.fullmatch(r"cu(\d+)", folder.parent.name)
        return 1 if not shared else 0 if (int(shared[1]),) == cuda[:1] else 2

    return [folder for folder in sorted(environment.wheel_folders, key=rank) if rank(folder) < 2]


def _best_major(machine: Machine) -> int:
    """The newest CUDA with wheels that the driver and every GPU can run."""
    for major in (13, 12):
        lowest = releases.LOWEST_CAPABILITY[major]
        runs = not machine.ceiling or machine.ceiling >= (major,)
        if runs and all(gpu.capability >= lowest for gpu in machine.gpus):
            return major
    return 11


def _torch_architectures(library: Path) -> list[str]:
    # The string that torch.cuda.get_arch_list() splits.
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        found = re.search(rb"sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)+", data)
        return found[0].decode().split() if found else []


def _torch(package: Package, environment: Environment, machine: Machine) -> Needs:
    folder = package.site / "torch"
    build = constants(folder / "version.py")
    needs = Needs(f"torch {build['__version__']}", parse_version(build.get("cuda") or ""))
    needs.other_vendor = bool(build.get("hip") or build.get("xpu"))
    install = f"{package.pip} install --force-reinstall"
    index = "--index-url https://download.pytorch.org/whl/cu"
    blackwell = any(gpu.capability >= (10,) for gpu in machine.gpus)
    best = {13: "130", 12: "128" if blackwell else "126", 11: "118"}[_best_major(machine)]
    needs.replace = f"{install} torch {index}{best}"
    if not needs.cuda:
        return needs
    release = package.version.partition("+")[0]
    needs.complete = f"{install} torch=={release} {index}{dotted(needs.cuda).replace('.', '')}"
    needs.cudnn = package.lowest("nvidia-cudnn")[:2]
    needs.linked = [folder / "lib/libtorch_python.so"]
    needs.architectures = _torch_architectures(needs.linked[0])
    # Every release falls back on the wheels. Those that read this file load them in any case.
    needs.fallback = _wheels(environment, needs.cuda)
    if b"/proc/self/maps" in (folder / "__init__.py").read_bytes():
        needs.preloaded = needs.fallback
    return needs


def _tensorflow(package: Package, environment: Environment, machine: Machine) -> Needs:
    version = parse_version(package.version)
    core = package.site / "tensorflow_core"  # In 1.15 to 2.1.
    folder = core if core.is_dir() else package.site / "tensorflow"
    build = constants(folder / "python/platform/build_info.py")
    build |= dict(build.get("build_info", ()))  # From 2.3 on.
    needs = Needs(f"{package.name} {package.version}")
    needs.other_vendor = bool(build.get("is_rocm_build"))
    needs.replace = f"{package.pip} install --upgrade 'tensorflow[and-cuda]'"
    if package.name != "tensorflow":
        # These distributions own the same folder.
        needs.replace = package.swap(package.name, "--upgrade 'tensorflow[and-cuda]'")
    if not build.get("is_cuda_build", package.name.endswith("-gpu")):
        return needs
    cuda, cudnn = releases.tensorflow_needs(version)
    recorded = build.get("cuda_version") or build.get("cuda_version_number") or ""
    needs.cuda = (parse_version(recorded) or package.lowest("nvidia-cuda-runtime") or cuda)[:2]
    recorded = build.get("cudnn_version") or build.get("cudnn_version_number") or ""
    needs.cudnn = (package.lowest("nvidia-cudnn") or parse_version(recorded) or cudnn)[:2]
    needs.architectures = list(build.get("cuda_compute_capabilities", ()))
    needs.linked = sorted(folder.glob("libtensorflow_framework.so*"))[:1]
    if version < (2,):
        needs.linked[:0] = folder.glob("python/_pywrap_tensorflow*.so")
    if not needs.linked:
        raise ValueError(f"{folder} has no libtensorflow_framework.so")
    needs.opened = [*_sonames(["libcudart", *_MATH], needs.cuda), f"libcudnn.so.{needs.cudnn[0]}"]
    has_extra = any("and-cuda" in requirement for requirement in package.requirements)
    with_cuda = f"{package.pip} install '{package.name}[and-cuda]=={package.version}'"
    needs.complete = with_cuda if has_extra else needs.replace
    return needs


def _jax(package: Package, environment: Environment, machine: Machine) -> Needs:
    needs = Needs(f"jaxlib {package.version}")
    needs.other_vendor = bool(environment.find(r"jax-rocm.*|libtpu.*"))
    if (major := _best_major(machine)) >= 12:
        needs.replace = f"{package.pip} install --upgrade 'jax[cuda{major}]'"
    plugin = environment.find(r"jax-cuda\d+-plugin")
    if plugin:
        needs.cuda = parse_version(plugin.name)
        needs.cudnn = plugin.lowest("nvidia-cudnn")[:2]
        needs.linked = [plugin.site / plugin.name.replace("-", "_") / "_versions.so"]
        needs.linked = [path for path in needs.linked if path.exists()]
        runtime = environment.find(plugin.name.replace("plugin", "pjrt")) or plugin
        needs.linked.append(
            runtime.site / f"jax_plugins/xla_cuda{needs.cuda[0]}/xla_cuda_plugin.so"
        )
        needs.preloaded = _wheels(environment, needs.cuda)
    elif old := re.search(r"\+cuda(\d+)\.cudnn(\d)(\d+)", package.version):
        needs.cuda, needs.cudnn = (int(old[1]),), (int(old[2]), int(old[3]))
        needs.fallback = _wheels(environment, needs.cuda)
    else:
        return needs
    needs.opened = _sonames(["libcudart", *_MATH], needs.cuda)
    needs.opened += _sonames(["libcupti"], needs.cuda) if needs.cuda >= (12,) else []
    needs.opened += [f"libcudnn.so.{major}" for major in needs.cudnn[:1]]
    release = package.version.partition("+")[0]
    needs.complete = f"{package.pip} install 'jax[cuda{needs.cuda[0]}]=={release}'"
    if plugin and plugin.version != package.version:
        message = f"{plugin.name} {plugin.version} does not match {needs.title}."
        needs.remarks.append(Check("jax", "warning", message, needs.complete))
    return needs


def _cupy(package: Package, environment: Environment, machine: Machine) -> Needs:
    needs = Needs(f"{package.name} {package.version}", other_vendor="rocm" in package.name)
    record = package.site / "cupy/.data/_wheel.json"
    if needs.other_vendor or (package.name == "cupy" and not record.exists()):
        # A build from source links to the toolkit that it was built with.
        needs.linked = sorted(package.site.glob("cupy_backends/cuda/libs/cublas.*.so"))
        return needs
    needs.cuda = parse_version(json.loads(record.read_bytes())["cuda"])
    needs.opened = _sonames(["libnvrtc", "libcurand", *_MATH], needs.cuda)
    if parse_version(package.version) >= (14,):
        needs.preloaded = _wheels(environment, needs.cuda)
        needs.fallback = [
            f for root in toolkits.named_roots() for f in toolkits.library_folders(root)
        ]
    needs.complete = f"{package.pip} install --upgrade 'cupy-cuda{max(needs.cuda[0], 12)}x[ctk]'"
    major = _best_major(machine)
    best = f"'cupy-cuda{major}x[ctk]'" if major >= 12 else "cupy-cuda11x"
    needs.replace = package.swap(package.name, best)
    if needs.cuda < (12,):
        needs.complete = needs.replace
    return needs


def _dgl_command(package: Package, torch: Package | None) -> str:
    installer = "uv" if package.pip == "uv pip" else "pip"
    if torch:
        release = dotted(parse_version(torch.version)[:2])
        cuda = (constants(torch.site / "torch/version.py").get("cuda") or "").replace(".", "")
        if command := dgl_install.install_command(release, cuda, installer):
            return command
    return f"{dgl_install.newest_command(installer)}  # none exists for this torch"


def _dgl(package: Package, environment: Environment, machine: Machine) -> Needs:
    needs = Needs(f"{package.name} {package.version}", linked=[package.site / "dgl/libdgl.so"])
    if built := re.search(r"[-+]cu(\d+)(\d)\b", package.pin):
        needs.cuda = (int(built[1]), int(built[2]))
    needs.preloaded = _wheels(environment, needs.cuda)  # torch has loaded them by then.
    torch = environment.find("torch")
    needs.complete = needs.replace = _dgl_command(package, torch)
    parts = sorted(package.site.glob("dgl/graphbolt/libgraphbolt_pytorch_*.so"))
    fitting = [part.stem.rpartition("_")[2] for part in parts]
    imports_them = (2, 1) <= parse_version(package.version) < (2, 4)
    if torch and fitting and imports_them and torch.version.partition("+")[0] not in fitting:
        message = f"{needs.title} imports only with torch {listed(fitting)}, not {torch.version}."
        needs.remarks.append(Check("dgl", "fault", message, needs.replace))
    return needs


def _rapids(package: Package, environment: Environment, machine: Machine) -> Needs:
    parts = environment.find_all(_RAPIDS)
    release = parse_version(package.version)[:2]
    needs = Needs(f"RAPIDS {package.version}", parse_version(package.name))
    libraries = ["libnvrtc", *(("libcurand", *_MATH) if environment.find(r"cuml-cu\d+") else ())]
    needs.opened = _sonames(libraries, needs.cuda)
    needs.preloaded = _wheels(environment, needs.cuda)
    wheels = {releases.wheel(name, needs.cuda[0]) for name in needs.opened}
    needs.complete = f"{package.pip} install {' '.join(sorted(wheels))}"
    names = sorted({part.name.rpartition("-")[0] for part in parts})
    best = " ".join(f"{name}-cu{_best_major(machine)}" for name in names)
    needs.replace = package.swap(" ".join(part.name for part in parts), best)
    kinds = {(parse_version(part.name), parse_version(part.version)[:2]) for part in parts}
    if kinds != {(needs.cuda, release)}:
        message = f"Its parts are from different releases: {listed(part.pin for part in parts)}."
        needs.remarks.append(Check("rapids", "warning", message, needs.replace))
    return needs


# The name, the distributions that provide it, and how to read one.
READERS: dict[str, tuple[str, Callable[[Package, Environment, Machine], Needs]]] = {
    "torch": ("torch", _torch),
    "tensorflow": (r"(tensorflow|tf-nightly)(-gpu|-cpu|-rocm)?", _tensorflow),
    "jax": ("jaxlib", _jax),
    "cupy": (r"cupy(-cuda\w+|-rocm.*)?", _cupy),
    "dgl": (r"dgl(-cu\d+)?", _dgl),
    "rapids": (_RAPIDS, _rapids),
}
