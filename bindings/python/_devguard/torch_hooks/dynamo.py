"""torch.compile meets a mix of devices while it traces, where there is no data to move.

A graph break there sends the operator to eager mode, where the guard sees it like any other.
"""

import functools
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from _devguard import _native, import_watch, torch_versions


def _break_at_mixed_devices() -> None:
    utils: Any = sys.modules["torch._dynamo.utils"]
    run_node = utils.run_node

    @functools.wraps(run_node)
    def guarded(tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        try:
            return run_node(tracer, node, args, kwargs, module)
        except RuntimeError as error:
            operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
            devices = {str(operand.device) for operand in operands}
            if type(error) is not RuntimeError or not _native.is_device_refusal(
                devices, str(error.__cause__)
            ):
                raise
        torch_versions.break_graph(
            kind="devguard: operands on different devices",
            context=str(node.target),
            explanation=f"The operands are on {' and '.join(sorted(devices))}.",
            hint="Run this once without fullgraph=True, and devguard names the line to fix.",
        )

    utils.run_node = guarded


def watch() -> None:
    import_watch.after("torch._dynamo.utils", _break_at_mixed_devices)
