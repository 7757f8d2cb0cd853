"""Builds a program from a fault and its contexts, runs it, and notes all that it leaves behind."""

import contextlib
import linecache
import random
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import devguard
from differential.contexts import CONTEXTS
from differential.faults import FAULTS
from runners import as_test_runner

START = """\
import contextlib, numpy as np, torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
"""
LOOP = """
outputs = []
for step in range({steps}):
    x = torch.randn(4, 4)
    x = ({place}).requires_grad_()
    y = f{depth}(x * 1)
    if y.requires_grad:
        y.float().sin().sum().backward()
    if "optimizer" in globals():
        optimizer.step()
    outputs += [y, x]
"""
# A repair adds these, which the hand-fixed program has run in its set-up.
COPIES = (
    "_to_copy",
    "copy_",
    "clone",
    "detach",
    "lift_fresh",
    "empty",
    "alias",
    "_local_scalar",
    "to",
)
MOVES = (
    "to",
    "cuda",
    "cpu",
    "clone",
    "detach",
    "numpy",
    "__get__",
    "from_numpy",
    "device",
    "get_device",
)
# Words in the names of an inner and an outer part.
NOT_COMPARABLE = [
    # These transforms forbid a write to captured data, unless a move has copied it first.
    (["batch of"], ["grad", "jvp"]),
    # Only for an absent GPU does a handler on another thread stop a repair.
    (["thread"], ["fallback"]),
    # Stock torch crashes.
    (["lazy"], ["vmap", "grad", "jvp"]),
    # Stock torch loses gradients here once it has optimized the script.
    (["script"], ["vmap", "grad", "jvp", "make_fx"]),
    # A function mode would log make_fx's own calls.
    (["make_fx"], ["function mode"]),
    (["function mode"], ["make_fx"]),
]


@dataclass(frozen=True)
class Case:
    fault: str
    contexts: tuple[str, ...]  # Innermost first.
    steps: int

    @staticmethod
    def from_seed(seed):
        """The first seeds cross every fault with every context. Later ones nest contexts."""
        chance = random.Random(seed)
        context, fault = divmod(seed, len(FAULTS))
        contexts = list(CONTEXTS)[context : context + 1] or chance.sample(
            list(CONTEXTS), chance.choice([2, 2, 3])
        )
        return Case(list(FAULTS)[fault], tuple(contexts), chance.choice([1, 3, 3]))

    @property
    def is_comparable(self):
        around = [self.fault, *self.contexts]

        def nests(inner, outer):
            return any(
                any(word in a for word in inner) and any(word in b for word in outer)
                for i, a in enumerate(around)
                for b in around[i + 1 :]
            )

        return not any(nests(*pair) for pair in NOT_COMPARABLE)

    def source(self, fixed):
        fault = FAULTS[self.fault]
        parts = [START, fault.setup]
        for depth, body in enumerate([fault.body, *map(CONTEXTS.get, self.contexts)]):
            body = textwrap.dedent(body).strip().replace("inner", f"f{depth - 1}")
            parts.append(f"def f{depth}(x):\n{textwrap.indent(body, '    ')}")
        place = "stray(x)" if fault.input_is_stray else "x.cuda()"
        loop = LOOP.format(steps=self.steps, place=place, depth=len(self.contexts))
        # A Fix has to see the program as its author would have written it.
        return "\n".join([*parts, loop]).replace("stray(", "stray(" if fixed else "(")


CROSSED = len(FAULTS) * len(CONTEXTS)


class LogOperators(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.__name__.startswith(COPIES):
            self.seen.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})


class LogFunctions(torch.overrides.TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (name := getattr(function, "__name__", "")) not in MOVES:
            self.seen.append(name)
        return function(*args, **kwargs or {})


class Tagged(torch.Tensor):
    pass


def in_threads(work, count=2):
    stream = torch.cuda.current_stream()

    def on_same_stream(_):
        with torch.cuda.stream(stream):
            return work()

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(on_same_stream, range(count)))


def tensors_of(names):
    found = {}
    for name, value in names.items():
        if isinstance(value, torch.nn.Module):
            value = dict([*value.named_parameters(), *value.named_buffers()])
        elif isinstance(value, torch.optim.Optimizer):
            value = [tensor for state in value.state.values() for tensor in state.values()]
        items = enumerate(value) if isinstance(value, list) else [("", value)]
        for key, item in value.items() if isinstance(value, dict) else items:
            if isinstance(item, torch.Tensor):
                found[f"{name}[{key}]"] = item
                if item.is_leaf and item.grad is not None:
                    found[f"{name}[{key}].grad"] = item.grad
    return found


def values_of(tensors):
    return {name: t.detach().cpu().as_subclass(torch.Tensor).clone() for name, t in tensors.items()}


def observe(names):
    tensors = tensors_of(names)
    result = {"values": values_of(tensors), "seen": names["seen"]}
    result["random"] = [torch.rand(2), torch.rand(2, device="cuda").cpu()]
    # Each tensor gets a write of its own size, so the values afterwards show what shares memory.
    with torch.inference_mode(), contextlib.suppress(devguard.DeviceError):  # It may be refused.
        for size, tensor in enumerate(tensors.values(), 1):
            if tensor.is_floating_point() and 0 not in tensor.stride():
                tensor.detach().add_(size)
        result["aliases"] = values_of(tensors)
    return result


@as_test_runner
def run(source, fixed, path):
    """What the program leaves behind, or its error. `path` becomes its file."""
    path.write_text(source)
    linecache.checkcache(str(path))
    unit = torch.jit.CompilationUnit("def f(a, b):\n  return a.sin() * b + a\n")
    names = {
        "fixed": fixed,
        "stray": lambda value: value.cuda(),
        "scripted": unit.f,
        "seen": [],
        **{item.__name__: item for item in (LogOperators, LogFunctions, Tagged, in_threads)},
    }
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(compile(source, str(path), "exec"), names)
        return observe(names)
    except Exception as error:
        notes = getattr(error, "__notes__", [])
        return {
            "error": "\n".join([f"{type(error).__name__}: {str(error)[:200]}", *notes]),
            "seen": names["seen"],
        }
    finally:
        names.clear()
