"""`missing-library` and `cpu-fallback`: a CUDA stack that fails, or that is silently not used.

The hooks sit on paths that run once or only on failure. The doctor loads only to explain a fault.
"""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from _devguard import _native, torch_internals
from _devguard.adapters import incidents

_CUDA_LIBRARY = r"lib(cu(?!rl|ps)|nv|nccl)[\w-]*\.so"
_STACK_FAILURE = re.compile(
    rf"{_CUDA_LIBRARY}|undefined symbol: _*(cu|nv|nccl)|NVIDIA driver|CUDA driver"
    r"|cuDNN version|DNN library|No DNN|no kernel image|unsupported toolchain|StubLibrary"
    r"|cudaGetDeviceCount|SystemDriverMismatch|CompatNotSupported|[Bb]ackend 'cuda'"
)
# These try one name after another, and their own error is explained if none loads.
_PROBING_PACKAGES = {"cuda", "cupy", "jax_plugins", "numba", "pynvml", "tensorflow", "torch"}

_explaining = threading.local()


def _ask_doctor(question: str, *arguments: str) -> incidents.Explain:
    def explain(statement: object) -> Any:
        _explaining.active = True  # The doctor loads NVML through ctypes.
        try:
            from _devguard.doctor import failures

            check = getattr(failures, question)(*arguments)
        finally:
            _explaining.active = False
        return incidents.words(check.message, check.hint)

    return explain


def _calling_package() -> str:
    frame: FrameType | None = sys._getframe()
    while frame:
        package: str = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("_devguard", "ctypes") and frame.f_code.co_filename != __file__:
            return package
        frame = frame.f_back
    return ""


def explain_failure(error: BaseException, package: str) -> None:
    """Add a finding to the error if the CUDA stack caused it. `package` is empty for ctypes."""
    if getattr(_explaining, "active", False) or not isinstance(error, Exception):
        return
    if not package and _calling_package() in _PROBING_PACKAGES:
        return
    if any("missing-library" in note for note in getattr(error, "__notes__", [])):
        return
    # torch raises an error of its own while it handles the loader's.
    text = "\n".join(str(part) for part in (error, error.__context__) if part is not None)
    if _STACK_FAILURE.search(text):
        incidents.annotate("missing-library", error, _ask_doctor("explain_error", text, package))


def _gpu_is_wanted() -> bool:
    """Whether the machine has a GPU that the user has not hidden on purpose."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    if not visible[:1].isdigit() and not visible.startswith(("GPU-", "MIG-")):
        return False
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
        return False
    from _devguard.doctor import failures

    return bool(failures.this_machine().gpus)


def _flag_fallback(package: str) -> None:
    incidents.flag("cpu-fallback", _ask_doctor("explain_fallback", package))


def _detour(*, _devguard_detour: Callable[[], Any]) -> Any:
    return _devguard_detour()


def _divert(function: Any, around: Callable[[Callable[[], Any], Callable[[], None]], Any]) -> None:
    """Run `around(original, restore)` in place of a function of no arguments, until it restores.

    The function's code is swapped, not the function. So TorchDynamo's tables and names that were
    imported earlier stay right, and nothing is left behind.
    """
    if not isinstance(function, FunctionType) or function.__closure__:
        return
    code = function.__code__
    if code.co_argcount or code.co_kwonlyargcount:
        return
    original = FunctionType(code, function.__globals__)

    def restore() -> None:
        function.__code__ = code
        function.__kwdefaults__ = None

    function.__kwdefaults__ = {"_devguard_detour": functools.partial(around, original, restore)}
    function.__code__ = _detour.__code__


def _until_it_works(
    function: Any, failed: Callable[[Exception], None], worked: Callable[[Any], None] | None = None
) -> None:
    def around(original: Callable[[], Any], restore: Callable[[], None]) -> Any:
        try:
            result = original()
        except Exception as error:
            failed(error)
            raise
        restore()
        if worked:
            worked(result)
        return result

    _divert(function, around)


def _explain_on_construction(kind: Any, package: str) -> None:
    # These errors come from native code, with no Python function on the way to wrap.
    construct = kind.__init__

    @functools.wraps(construct)
    def construct_and_explain(self: Exception, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        explain_failure(self, package)

    kind.__init__ = construct_and_explain


def watch_torch() -> None:
    torch: Any = sys.modules["torch"]
    other_vendor = torch.version.hip or getattr(torch.version, "xpu", None)
    if other_vendor or _native.Options().simulate:
        return

    from _devguard.adapters import no_gpu

    def failed(error: Exception) -> None:
        # Without any GPU, the call that has asked for one gets the finding.
        if _native.Options().simulate or no_gpu.has_no_gpu():
            return
        if torch.version.cuda:
            explain_failure(error, "torch")
        else:
            incidents.annotate("cpu-fallback", error, _ask_doctor("explain_cpu_build", "torch"))

    def around_is_available(original: Callable[[], bool], restore: Callable[[], None]) -> bool:
        available = original()
        if available or _native.Options().simulate or not _gpu_is_wanted():
            restore()
        elif _calling_package() != "torch":  # torch asks on paths that never wanted a GPU.
            restore()
            _flag_fallback("torch")
        return available

    no_gpu.watch()
    _until_it_works(torch_internals.cuda_start(), failed)
    _until_it_works(torch.backends.cudnn._init, failed)
    _divert(torch.cuda.is_available, around_is_available)


def watch_tensorflow() -> None:
    module = sys.modules.get("tensorflow.python.eager.context")
    context: Any = getattr(module, "Context", None)
    if not hasattr(context, "ensure_initialized"):
        return
    initialize, set_visible = context.ensure_initialized, context.set_visible_devices
    asked_for_cpu = False

    @functools.wraps(set_visible)
    def note_choice(self: Any, devices: Any, device_type: str | None = None) -> None:
        nonlocal asked_for_cpu
        set_visible(self, devices, device_type)
        asked_for_cpu |= device_type in (None, "GPU") and not self.get_visible_devices("GPU")

    @functools.wraps(initialize)
    def initialize_and_check(self: Any) -> None:
        try:
            initialize(self)
        except Exception as error:
            explain_failure(error, "tensorflow")
            raise
        context.ensure_initialized, context.set_visible_devices = initialize, set_visible
        on_cpu = all(device.device_type == "CPU" for device in self.list_physical_devices())
        if on_cpu and not asked_for_cpu and _gpu_is_wanted():
            _flag_fallback("tensorflow")

    context.ensure_initialized, context.set_visible_devices = initialize_and_check, note_choice
    _explain_on_construction(sys.modules["tensorflow"].errors.OpError, "tensorflow")


def watch_jax() -> None:
    config = sys.modules["jax"].config

    def started(backends: dict[str, object]) -> None:
        chosen = config.values.get("jax_platforms") or config.values.get("jax_platform_name")
        if set(backends) == {"cpu"} and not chosen and _gpu_is_wanted():
            _flag_fallback("jax")

    def failed(error: Exception) -> None:
        asked_for_gpu = re.search("cuda|gpu", config.values.get("jax_platforms") or "")
        if asked_for_gpu and isinstance(error, AssertionError):
            # It skips CUDA when the driver has made no device files, and is left with no backend.
            explain = _ask_doctor("explain_error", "no NVIDIA driver", "jax")
            incidents.annotate("missing-library", error, explain)
        else:
            explain_failure(error, "jax")

    start = getattr(sys.modules.get("jax._src.xla_bridge"), "backends", None)
    _until_it_works(start, failed, started)


def _explain_lazy_imports(module: Any) -> None:
    load = getattr(module, "__getattr__", None)
    if load is None:
        return

    @functools.wraps(load)
    def load_and_explain(name: str) -> Any:
        try:
            return load(name)
        except (ImportError, RuntimeError) as error:
            explain_failure(error, "cupy")
            raise

    module.__getattr__ = load_and_explain


def watch_cupy() -> None:
    cuda = sys.modules["cupy"].cuda
    _explain_on_construction(cuda.runtime.CUDARuntimeError, "cupy")
    _explain_on_construction(cuda.driver.CUDADriverError, "cupy")
    _explain_lazy_imports(cuda)
    _explain_lazy_imports(sys.modules.get("cupy_backends.cuda.libs"))
    # The first kernel loads NVRTC here.
    first_use = getattr(cuda.compiler, "_get_nvrtc_version", None)
    _until_it_works(first_use, lambda error: explain_failure(error, "cupy"))
