"""mixed-devices, for a write to a CPU tensor that shares its memory with an array.

The tensor cannot move, so the cure brings the call's GPU arguments to it.
"""

import ast

from _devguard.causes.scene import Scene
from _devguard.cures.mixed_devices import names_for
from _devguard.objects.optimizers import find_optimizer
from _devguard.objects.ownership import Holder, owner_for_hint
from _devguard.objects.values import evaluate, is_tensor
from _devguard.source import edits, index
from _devguard.source.edits import Cure
from _devguard.source.frames import Frame


def indexed_target(frame: Frame) -> object:
    """`table` in `table[i] += x`, if one of that update's three calls is running. Else None."""
    statement = index.statement_of(frame)
    if statement is None or not isinstance(node := statement.node, ast.AugAssign):
        return None
    if not isinstance(node.target, ast.Subscript) or statement.focus not in (node, node.target):
        return None
    target = evaluate(node.target.value, frame)
    return target if is_tensor(target) else None


def _argument(statement: index.Statement, frame: Frame, position: int | str) -> ast.expr | None:
    focus = statement.focus
    # Any other function, such as list() around map(), only passes the call on.
    if isinstance(focus, ast.Call) and not (
        index.function_name(focus).endswith("_") or index.keyword_of(focus, "out")
    ):
        return None
    node = statement.argument(position)
    if node is None or isinstance(node, ast.Tuple | ast.List | ast.Slice):
        return None
    return None if is_tensor(value := evaluate(node, frame)) and value.is_cpu else node


def cure(
    frames: list[Frame], site: int, target: object, anchor: object, downloads: list[int | str]
) -> Cure | None:
    """None for the state of a module or an optimizer, which moves with its owner."""
    owner, scene = owner_for_hint(frames, target), Scene(frames)
    if (owner and owner.holder != Holder.PLAIN_ATTRIBUTE) or find_optimizer(frames, target):
        return None
    message = (
        "It shares its memory with an array, which a write to a copy on the GPU would not reach."
    )
    found = Cure(statement := index.statement_of(frames[site]), message)
    if statement and scene.running:
        found.names = names_for(scene, target, anchor, None)
        nodes = [_argument(statement, frames[site], position) for position in downloads]
        if site == 0 and all(nodes):
            found.patches = [
                [c for n in nodes if n for c in edits.append(statement.source, n, ".cpu()")]
            ]
    return found
