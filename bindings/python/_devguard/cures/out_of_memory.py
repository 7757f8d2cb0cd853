"""out-of-memory: the cure for what the program is doing. C++ decides whether that is to blame."""

import ast
import os

from _devguard.cures.gradients import Need, need_of
from _devguard.objects.memory_roots import is_in
from _devguard.objects.values import fields, is_module, name_in
from _devguard.source import edits, flow
from _devguard.source.frames import Frame
from _devguard.source.index import Statement, end_of, keyword_of, start_of, statement_of

# Whoever calls these runs the backward pass.
_TRAINING_CALLBACKS = ("training_step", "compute_loss")


def _under_no_grad(statement: Statement) -> edits.Patch:
    file, node = statement.source, statement.node
    torch = flow.spelling_of(file, "torch", node)
    if not torch or not statement.fills_lines or hasattr(node, "body"):
        return []
    margin = file.lines[node.lineno - 1][: node.col_offset].decode()
    body = file.text_of(node).replace("\n", "\n    ")
    text = f"with {torch}.no_grad():\n{margin}    {body}"
    return edits.replace_range(file, node, start_of(node), end_of(node), text)


def _cure_evaluation(frames: list[Frame], site: int) -> edits.Cure | None:
    calls = [i for i, frame in enumerate(frames) if frame.code.co_name == "_call_impl"]
    outermost = calls[-1] if calls else site
    depth = next((i for i in range(outermost, len(frames)) if frames[i].is_user), site)
    variables, statement = frames[depth].variables(), statement_of(frames[depth])
    modules = [frames[outermost].locals.get("self")] if calls else variables.values()
    module = next((m for m in modules if is_module(m) and not fields(m).get("training")), None)
    trains = any(frame.code.co_name in _TRAINING_CALLBACKS for frame in frames[outermost:])
    if module is None or statement is None or trains:
        return None
    need = need_of(statement.source, [statement.focus], frames[depth:])
    if need >= Need.LIBRARY:
        return None
    return edits.Cure(
        message=f"{name_in(module, variables) or 'The model'} is in eval mode, but still saves "
        "activations for a backward pass. If none follows, evaluate under torch.no_grad().",
        patches=[_under_no_grad(statement)] if calls and need == Need.NONE else [],
        names={"activity": "evaluating"},
    )


def _cure_load(frames: list[Frame], site: int) -> edits.Cure | None:
    loads = [frame for frame in frames[:site] if is_in(frame, "torch.serialization", "load")]
    if not loads:
        return None
    found = edits.Cure(
        message="torch.load puts the checkpoint on the GPU, beside what is there already. With "
        'map_location="cpu" it takes no room there, and load_state_dict still copies it into a '
        "model.",
        names={"activity": "loading"},
    )
    if loads[-1] is frames[site - 1] and (statement := statement_of(frames[site])):
        file = statement.source
        # That copies to wherever the weights are. Any other use may need the tensors on the GPU.
        match file.parents[statement.focus]:
            case ast.Call(ast.Attribute(attr="load_state_dict"), [ast.Call() as load], keywords):
                if all(k.arg == "strict" for k in keywords) and not keyword_of(load, None):
                    found.patches = [edits.set_keyword(file, load, "map_location", '"cpu"', 1)]
    return found


def cure(frames: list[Frame], site: int) -> edits.Cure:
    found = _cure_load(frames, site) or _cure_evaluation(frames, site) or edits.Cure()
    found.statement = statement_of(frames[site])
    settings = "".join(os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_"))
    # The pool of cudaMallocAsync always expands.
    if "expandable_segments:True" not in settings and "cudaMallocAsync" not in settings:
        found.names["against_fragmentation"] = (
            "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        )
    return found
