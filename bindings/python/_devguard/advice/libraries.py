"""The places in the user's file at which a library can be told not to sync."""

import ast

from _devguard.advice.evidence import LibraryEvidence
from _devguard.analysis import variables
from _devguard.analysis.evidence import Excerpt, SourceCall
from _devguard.source.index import Source, Statement, is_path, root_name

MAX_HOPS = 3


def _constructor(source: Source, call: ast.Call) -> SourceCall | None:
    for made in call.func, variables.receiver_of(call):
        if made is not None and is_path(made):
            made = variables.only_value(source, made)
        while isinstance(made, ast.Call) and getattr(made.func, "attr", "") in ("to", "cuda"):
            made = variables.receiver_of(made)
        if isinstance(made, ast.Call):
            return Statement(source, made).call()
    return None


def _after_imports(source: Source, call: ast.AST) -> tuple[Excerpt | None, bool]:
    """The first line after the imports at the top, and whether those have bound `torch`."""
    head: list[ast.stmt] = []
    for statement in source.tree.body:
        is_docstring = isinstance(getattr(statement, "value", None), ast.Constant) and not head
        if not isinstance(statement, ast.Import | ast.ImportFrom) and not is_docstring:
            break
        head.append(statement)
    # The program may have to set something up before it imports torch, so that is not moved up.
    imports = [s for s in source.tree.body if isinstance(s, ast.Import | ast.ImportFrom)]
    of_torch = [s for s in imports if "torch" in ast.unparse(s)]
    last = max([*head[-1:], *of_torch[:1]], key=lambda s: s.lineno, default=None)
    line = (last.end_lineno or 0) + 1 if last else 1
    if line > len(source.lines) or (last and variables.is_within(source, call, last)):
        return None, False
    following = next((s for s in source.tree.body if (s.end_lineno or 0) >= line), None)
    if source.lines[line - 1][:1].isspace() or (following and following.lineno < line):
        return None, False
    aliases = [a for s in imports if s.lineno < line and isinstance(s, ast.Import) for a in s.names]
    is_bound = any(a.name.partition(".")[0] == "torch" and not a.asname for a in aliases)
    return Excerpt(source.file, line, line, ""), is_bound


def _before(source: Source, call: ast.Call) -> Excerpt | None:
    """Before the loop around the call, if the receiver stays the same in it."""
    if (point := variables.insertion_point(source, call)) is None:
        return None
    # An outer loop may load a checkpoint, so one loop is far enough.
    loop = variables.loop_around(source, point)
    stays = loop is not None and not variables.is_bound_within(source, root_name(call.func), loop)
    return Statement(source, loop if loop and stays else point).excerpt


def _is_causal_mask(source: Source, node: ast.expr, hops: int = MAX_HOPS) -> bool:
    while isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("to", "cuda"):
        node = variables.receiver_of(node) or node
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).endswith(".generate_square_subsequent_mask")
    value = variables.only_value(source, node) if hops else None
    if value is not None and variables.is_changed_in_place(source, node, source.tree):
        return False
    return value is not None and _is_causal_mask(source, value, hops - 1)


def collect(statement: Statement, names: list[str]) -> LibraryEvidence:
    source, call = statement.source, statement.focus
    evidence = LibraryEvidence(spare_name=variables.spare_name(source, "parameter_state"))
    evidence.after_imports, evidence.imports_torch = _after_imports(source, call)
    named = [found for name in names for found in source.find("call", name)]
    if len(named) == 1:
        evidence.named_call = Statement(source, named[0]).call()
    if isinstance(call, ast.Call):
        evidence.constructor, evidence.before = _constructor(source, call), _before(source, call)
        masks = [k.value for k in call.keywords if k.arg in ("mask", "src_mask", "tgt_mask")]
        masks = masks or call.args[1:2]
        evidence.has_causal_mask = bool(masks) and all(_is_causal_mask(source, m) for m in masks)
    return evidence
