"""What the source shows about a call that was given a value out of range."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from _devguard.analysis.evidence import Excerpt, Piece, SourceCall
from _devguard.objects import keys
from _devguard.objects.values import evaluate, is_tensor, members, name_in, same_memory
from _devguard.source import index as source
from _devguard.source.frames import Frame


@dataclass
class AssertEvidence:
    """guard/rules/device_assert.h documents the fields."""

    statement: Excerpt | None = None
    call: SourceCall | None = None
    subscript: list[Piece] = field(default_factory=list)
    name: str = ""
    library_line: str = ""
    keyword: str = ""
    input: str = ""


def _has_same_elements(a: object, b: object) -> bool:
    """Libraries often pass on a view of the whole tensor."""
    if not (is_tensor(a) and is_tensor(b) and same_memory(a, b)):
        return a is b
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())


def _name_of(values: object, statement: source.Statement, frame: Frame) -> str:
    for node in filter(source.is_path, statement.expressions()):
        found = evaluate(node, frame)
        if _has_same_elements(found, values) and not isinstance(node, ast.Subscript):
            return ast.unparse(node)
        for key, member in members(found).items():
            if _has_same_elements(member, values):
                return keys.masked([f"{ast.unparse(node)}[{key!r}]"])[0]
    return name_in(values, frame.variables())


def _arguments(call: ast.Call, caller: Frame, callee: Frame) -> Iterator[tuple[str, str, object]]:
    """The text, keyword and value of each. A module's call still has them as they were passed."""
    is_module_call = callee.globals.get("__name__") == "torch.nn.modules.module"
    given = callee.locals if is_module_call else {}
    positional, named = members(given.get("args")), members(given.get("kwargs"))
    is_spread = any(isinstance(node, ast.Starred) for node in call.args)
    for i, node in enumerate(() if is_spread else call.args):
        yield ast.unparse(node), "", positional.get(i, evaluate(node, caller))
    for keyword in call.keywords:
        text, value = ast.unparse(keyword.value), evaluate(keyword.value, caller)
        if keyword.arg:
            yield text, keyword.arg, named.get(keyword.arg, value)
            continue
        for key, member in members(value).items():
            yield keys.masked([f"{text}[{key!r}]"])[0], "", member


def _holds(tensor: object, wanted: int) -> bool:
    if type(tensor) is not torch.Tensor:  # A subclass would run the program's own code.
        return False
    is_index = tensor.is_cuda and tensor.dtype == torch.int64 and not tensor.is_sparse
    return is_index and wanted in tensor


def _add_argument(
    call: ast.Call, frames: list[Frame], values: object, wanted: int | None, to: AssertEvidence
) -> None:
    arguments = list(_arguments(call, frames[-1], frames[-2]))
    for text, keyword, value in arguments:
        if _has_same_elements(value, values):
            to.name, to.keyword = to.name or text, keyword
    if not to.name and wanted is not None:
        holders = [text for text, _, value in arguments if _holds(value, wanted)]
        to.input = holders[0] if len(holders) == 1 else ""


def collect(
    expression: source.Span | None,
    library: source.Span | None,
    frames: list[Frame],
    values: object,
    wanted: int | None,
) -> AssertEvidence:
    """`frames` end with the site's, if that still runs. `wanted` is looked for in its arguments."""
    frame = frames[-1] if frames else None
    statement, inner = source.statement_at(expression), source.statement_at(library)
    if statement is None:
        return AssertEvidence()
    evidence = AssertEvidence(statement.excerpt, statement.call())
    evidence.library_line = ast.unparse(getattr(inner.focus, "func", inner.focus)) if inner else ""
    evidence.name = _name_of(values, statement, frame) if frame else ""
    if isinstance(focus := statement.focus, ast.Call) and inner and len(frames) > 1:
        _add_argument(focus, frames, values, wanted, evidence)
    if isinstance(focus, ast.Subscript):
        items = focus.slice.elts if isinstance(focus.slice, ast.Tuple) else [focus.slice]
        # A variable may hold a whole tuple of indices.
        is_tuple = frame and issubclass(type(evaluate(focus.slice, frame)), tuple)
        if is_tuple or any(isinstance(item, ast.Starred) for item in items):
            items = []
        evidence.subscript = [statement.piece(node) for node in [focus.value, *items]]
    return evidence
