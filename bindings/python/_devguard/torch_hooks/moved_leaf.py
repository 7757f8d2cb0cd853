"""The parts of the moved-leaf rule that torch only offers in Python."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from _devguard import _native


def moves_in_graph(roots: Sequence[Any]) -> list[tuple[Any, Any]]:
    """For each move of a leaf below `roots`: its node, and the leaf's accumulator."""
    waiting = [getattr(root, "grad_fn", None) for root in roots]
    seen, moves = {None}, []
    while waiting:
        if (node := waiting.pop()) in seen or node is None:
            continue
        seen.add(node)
        inputs = [edge[0] for edge in node.next_functions]
        waiting += inputs
        if node.name().startswith("ToCopyBackward") and hasattr(inputs[0], "variable"):
            moves.append((node, inputs[0]))
    return moves


def watch_optimizers() -> None:
    """From now on, adds a hint when an optimizer refuses a moved leaf."""
    add_param_group = torch.optim.Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def explained(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        try:
            add_param_group(self, param_group)
        except ValueError as error:
            tensors = (t for t in param_group["params"] if isinstance(t, torch.Tensor))
            if "non-leaf" in str(error):
                _native.explain_refused_leaf(
                    next((t for t in tensors if not t.is_leaf), None), error
                )
            raise

    torch.optim.Optimizer.add_param_group = explained  # type: ignore[method-assign]
