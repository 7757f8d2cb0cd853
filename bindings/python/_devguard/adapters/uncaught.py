"""Device errors that pass no hook, such as those of a check that is written in Python.

They are explained when they reach sys.excepthook, pytest or IPython, where the traceback still has
their frames. Only their text can tell them apart from other errors.
"""

import re
import sys
import traceback
from types import FunctionType, TracebackType
from typing import Any

from _devguard import _native, paths
from _devguard.adapters import hidden_causes, incidents
from _devguard.cures import adapter
from _devguard.objects.values import evaluate, fields, is_module, is_tensor, members
from _devguard.source import edits
from _devguard.source import index as source
from _devguard.source.edits import Cure
from _devguard.source.frames import Frame
from _devguard.source.index import Statement

MAX_FRAMES_SEARCHED = 4  # For the tensors that a check has compared.

_Site = tuple[str, int, str]

_ABOUT_CUDA = re.compile(
    r"cu(da|blas|dnn|solver|fft)|an engine|Allocation on device", re.IGNORECASE
)
_ABOUT_DEVICES = re.compile(
    r"(same|different|on|one|supported|wrong) devices?\b|device mismatch"
    r"|must be (a )?(CUDA|on (the )?(GPU|cuda))|cannot be accessed from Triton",
    re.IGNORECASE,
)
_NCCL_REFUSES = "No backend type associated with device type cpu"


def _legacy_constructor(statement: Statement | None) -> Cure:
    message = "torch.FloatTensor() and its kin only take CPU data, and this tensor is on a GPU."
    call: Any = statement.focus if statement else None
    name = source.function_name(call) if len(getattr(call, "args", ())) == 1 else ""
    cast = {"Tensor": "float"}.get(name, name.removesuffix("Tensor").lower())
    if statement is None or not name.endswith("Tensor") or statement.frame is None:
        return Cure(message=message)
    if members(evaluate(call.args[0], statement.frame)):
        return Cure(message=message)
    cured = f"{statement.source.receiver_text(call.args[0])}.{cast}()"
    return Cure(message=message, patches=[edits.replace_node(statement.source, call, cured)])


def _cupy_for_host_code(statement: Statement | None) -> Cure:
    message = "Compiled code has been given a CuPy array, but can only read host memory."
    frame = statement.frame if statement else None
    given = [evaluate(node, frame) for node in statement.operands()] if statement and frame else []
    arrays = [
        value
        for value in given
        if type(value).__module__.partition(".")[0] == "cupy" and type(value).__name__ == "ndarray"
    ]
    if not arrays:
        return Cure()
    return incidents.converted(message, arrays[0], "{}.get()")(statement)


# The error's text, its rule, and what to say. An empty message means that it is another error.
_KNOWN: list[tuple[str, str, str | incidents.Explain]] = [
    (
        r"Could not run 'quantized::\w+' with arguments from the 'CUDA' backend",
        "cpu-argument",
        "The model is quantized, and its kernels exist only for the CPU.\n"
        "Keep the model and its inputs on the CPU.",
    ),
    (
        r"Found no NVIDIA driver|Torch not compiled with CUDA|No CUDA GPUs are available",
        "missing-device",
        "This line asks for a GPU, and this process has none. The CPU cannot stand in here.\n"
        "Run it only if torch.cuda.is_available(), or on a simulated GPU: DEVGUARD_SIMULATE=1.",
    ),
    (
        r"Tensor device mismatch! Expected",
        "mixed-devices",
        "An exported graph keeps the devices that it was exported with, whatever .to() does.\n"
        "Move the exported program with torch.export.passes.move_to_device_pass(), "
        "or export it on the GPU.",
    ),
    (
        r"Tensor on device (meta is not on the expected device cuda|cuda:\d+ is not on .* meta)",
        "missing-device",
        "One operand is on meta, so it has no data.\n"
        "An offloaded weight is only loaded while its own module runs: call that instead\n"
        "of reading its weight. A model that was built on meta has to be loaded first.",
    ),
    (
        r"Received incompatible devices for",
        "mixed-devices",
        "The arguments are committed to different devices, so JAX will not move them.\n"
        "Put them all on one device with jax.device_put(). The error says where each one is.",
    ),
    (
        r"expected TensorOptions\(.*device=cpu.*\(got TensorOptions\(.*device=cuda",
        "cpu-argument",
        _legacy_constructor,
    ),
    (
        r"(bytes-like|buffer).*'(cupy\.)?ndarray'"
        r"|expected numpy\.ndarray, got (cupy\S*)?ndarray|Accessing a CuPy",
        "host-read",
        _cupy_for_host_code,
    ),
    (hidden_causes.NO_KERNEL_IMAGE, "missing-library", hidden_causes.missing_kernel_image),
    (hidden_causes.FAILED_HANDLE, "out-of-memory", hidden_causes.full_gpu),
]


def _frames_of(trace: TracebackType | None) -> tuple[list[Frame], list[_Site], int | None]:
    """Innermost first, without devguard's own. Also gives the position of the user's first."""
    frames, sites = [], []
    while trace is not None:
        live, code = trace.tb_frame, trace.tb_frame.f_code
        if not code.co_filename.startswith(paths.PACKAGE):
            # Cython names its frames by relative paths, and torch.fx generates code of its own.
            is_foreign = re.search(r"\.px[di]$|\.pyx$|^<eval_with_key|^<string>", code.co_filename)
            is_user = source.is_editable(code.co_filename) and not is_foreign
            frames.append(Frame(code, trace.tb_lasti, live.f_globals, dict(live.f_locals), is_user))
            sites.append((code.co_filename, trace.tb_lineno, code.co_name))
        trace = trace.tb_next
    site = next((i for i, frame in enumerate(reversed(frames)) if frame.is_user), None)
    return frames[::-1], sites[::-1], site


def _compared_tensors(frame: Frame) -> list[Any]:
    """The frame's own tensors first, then those that its objects and lists hold."""
    values = list(frame.locals.values())
    this = frame.locals.get("self")
    values += [item for value in values if not is_module(value) for item in members(value).values()]
    values += fields(this).values()
    return [value for value in values if is_tensor(value)]


def _find_stray(frames: list[Frame], gpu: int | None = None) -> tuple[Any, int] | None:
    """A CPU tensor of the code that has raised, and the GPU that the code around it works on."""
    tensors = [_compared_tensors(frame) for frame in frames[:MAX_FRAMES_SEARCHED]]
    stray = next((tensor for tensor in tensors[0] if tensor.is_cpu), None)
    gpu = next((t.device.index for each in tensors for t in each if t.is_cuda), gpu)
    return None if stray is None or gpu is None else (stray, gpu)


def _find_traced_stray(frame: Frame) -> tuple[Any, int] | None:
    """A tracer's frames have only stand-ins, so this goes by what the user's call was given."""
    from _devguard.causes.scene import paths_in, tensors_in
    from _devguard.objects.ownership import state_of  # These import torch.

    statement = source.statement_of(frame)
    given = [
        evaluate(n, frame)
        for node in (statement.operands() if statement else ())
        for n in paths_in(node)
    ]
    tensors = [
        t for v in given for t in (state_of(v) if is_module(v) else [t for _, t in tensors_in(v)])
    ]
    stray = next((tensor for tensor in tensors if tensor.is_cpu and tensor.dim()), None)
    gpu = next((tensor.device.index for tensor in tensors if tensor.is_cuda), None)
    return None if stray is None or gpu is None else (stray, gpu)


def _ask_rules(error: Exception, text: str, notes: list[str]) -> str:
    frames, sites, site = _frames_of(error.__traceback__)
    if site is None:
        return ""
    said, noted = (words.encode(errors="replace") for words in (text, "".join(notes[-1:])))
    return _native.ask_rules_about(said, noted, frames, site, sites[site])


def explain(error: Exception) -> str:
    """Records the finding and returns its text, if this is a device error that has none yet."""
    text = str(error)
    notes = [
        note for note in map(str, getattr(error, "__notes__", ())) if note.startswith("devguard:")
    ]
    if (_ABOUT_CUDA.search(text) or "read-only" in text) and (
        answer := _ask_rules(error, text, notes)
    ):
        return answer
    if notes:
        return ""
    known = next((row for row in _KNOWN if re.search(row[0], text)), None)
    is_about_devices = _ABOUT_DEVICES.search(text) or _NCCL_REFUSES in text
    if not known and (not is_about_devices or text.startswith(("devguard", "CUDA"))):
        return ""
    frames, sites, site = _frames_of(error.__traceback__)
    if site is None:
        return ""
    inside = sites[0] if site > 0 else None
    if known:
        _, rule, say = known
        hint = adapter.cure(frames, site, say if callable(say) else lambda _: Cure(message=say))
        if not hint.message:
            return ""
        return _native.record_uncaught(rule, sites[site], inside, hint.to_json())
    function = sites[0][2]
    if _NCCL_REFUSES in text:
        found = _find_stray(frames, sys.modules["torch"].cuda.current_device())
    elif "from Triton" in text:
        # The innermost frames are those of its launcher, which say nothing of the kernel.
        kernels = (fields(f.locals.get("self")).get("fn") for f in frames[:site])
        function = next((k.__name__ for k in kernels if type(k) is FunctionType), function)
        found = _find_stray(frames)
    else:
        found = _find_traced_stray(frames[site]) if "FakeTensor" in text else _find_stray(frames)
    if found:
        return _native.record_uncaught_stray(sites[site], inside, frames, site, function, *found)
    return ""


def annotate_received_tensor(error: Exception) -> None:
    """A fork still has its parent's frames, so the site is the line that started the worker."""
    trace = None
    for frame, line in traceback.walk_stack(sys._getframe()):
        trace = TracebackType(trace, frame, frame.f_lasti, line)
    frames, sites, site = _frames_of(trace)
    site = site or 0
    hint = adapter.cure(frames, site, hidden_causes.sent_to_fork)
    if note := _native.record_uncaught("missing-device", sites[site], None, hint.to_json()):
        error.add_note(note)


def annotate(error: Exception) -> None:
    if note := explain(error):
        error.add_note(note)
