"""device-assert: the user's names for the tensors of a call that was given a value out of range."""

import ast
from collections.abc import Iterator

import torch

from _devguard.objects import keys
from _devguard.objects.values import evaluate, is_tensor, members, name_in, same_memory
from _devguard.source import edits, fates, flow
from _devguard.source.frames import Frame
from _devguard.source.index import Source, Span, Statement, is_path, keyword_of, statement_at

MAX_NAME_LENGTH = 60

# Words by which models commonly name an embedding, and the advice for an id that is too large.
_EMBEDDINGS = {
    ("wpe", "position", "pos_emb", "pos("): "These are positions, so the sequence is longer than "
    "the model allows. Truncate the input, or generate fewer tokens.",
    ("token_type",): "These are segment ids, and type_vocab_size sets how many the model has. "
    "Leave out token_type_ids for a model with one.",
    ("wte", "embed_tokens", "word_embeddings", "embed_in", "get_input_embeddings"): "If the "
    "tokenizer has gained tokens, call resize_token_embeddings(len(tokenizer)) on the model.",
}


def _has_same_elements(a: object, b: object) -> bool:
    """Libraries often pass on a view of the whole tensor."""
    if not (is_tensor(a) and is_tensor(b) and same_memory(a, b)):
        return a is b
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())


def _name_of(values: object, statement: Statement, frame: Frame) -> str:
    for node in filter(is_path, statement.expressions()):
        found = evaluate(node, frame)
        if _has_same_elements(found, values) and not isinstance(node, ast.Subscript):
            return ast.unparse(node)
        for key, member in members(found).items():
            if _has_same_elements(member, values):
                return keys.masked([f"{ast.unparse(node)}[{key!r}]"])[0]
    return name_in(values, frame.variables())


def _arguments(call: ast.Call, caller: Frame, callee: Frame) -> Iterator[tuple[str, str, object]]:
    """The text, keyword and value of each. A module's call still has them as they were passed."""
    is_module_call = callee.module == "torch.nn.modules.module"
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


def _passed(
    call: ast.Call, frames: list[Frame], values: object, wanted: int | None, name: str
) -> dict[str, str]:
    """The argument that a library has passed on, or else the only one that has the bad value."""
    arguments = list(_arguments(call, frames[-1], frames[-2]))
    for text, keyword, value in arguments:
        if _has_same_elements(value, values):
            return {"values": name or text, "keyword": keyword}
    if name or wanted is None:
        return {}
    holders = [text for text, _, value in arguments if _holds(value, wanted)]
    return {"input": holders[0]} if len(holders) == 1 else {}


def _argument(
    file: Source, call: ast.Call, place: int, keyword: str, is_method: bool
) -> ast.expr | None:
    given = list(call.args)
    if is_method:
        # `tensor.gather(...)`, and not an alias or `Tensor.gather(tensor, ...)`.
        if not isinstance(call.func, ast.Attribute) or flow.qualified(file, call.func).startswith(
            "torch."
        ):
            return None
        given.insert(0, call.func.value)
    if any(isinstance(node, ast.Starred) for node in given[: place + 1]):
        return None
    return given[place] if place < len(given) else keyword_of(call, keyword)


def _items(subscript: ast.Subscript, frames: list[Frame]) -> dict[int, ast.expr]:
    items = subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]
    # A variable may hold a whole tuple of indices.
    is_tuple = frames and issubclass(type(evaluate(subscript.slice, frames[-1])), tuple)
    return (
        {} if is_tuple or any(isinstance(i, ast.Starred) for i in items) else dict(enumerate(items))
    )


def _advice_on_id(bad_id: int, call: Statement | None, through_library: bool) -> str:
    if bad_id < 0:
        return "An id cannot be negative. A label such as -100 may have got into the input."
    callee = f"{ast.unparse(getattr(call.focus, 'func', call.focus))}(" if call else ""
    known = (text for words, text in _EMBEDDINGS.items() if any(word in callee for word in words))
    return next(
        known, "" if through_library else "num_embeddings has to be one more than the largest id."
    )


def _edit(
    file: Source, call: ast.Call, ignore_index: int | None, wants_logits: bool
) -> edits.Patch:
    name = fates.api_name(file, call)
    if wants_logits and name == "binary_cross_entropy" and isinstance(call.func, ast.Attribute):
        return edits.wrap(file, call.func, "", "_with_logits")
    if ignore_index is None or len(call.args) > 3 or keyword_of(call, None):
        return []
    is_loss = name in ("cross_entropy", "nll_loss")
    return edits.set_keyword(file, call, "ignore_index", str(ignore_index)) if is_loss else []


def cure(
    site: Span | None,
    library: Span | None,
    frames: list[Frame],
    values: object,
    wanted: int | None,
    item: int | None = None,
    argument: int | None = None,
    keyword: str = "",
    is_method: bool = False,
    bad_id: int | None = None,
    through_library: bool = False,
    ignore_index: int | None = None,
    wants_logits: bool = False,
) -> edits.Cure:
    """`frames` end with the site's, if that still runs. `wanted` is looked for in its arguments.

    The site has the values as `item` of its subscript, or else as `argument` or `keyword`.
    """
    statement, inner = statement_at(site), statement_at(library)
    found = edits.Cure(statement)
    if statement:
        file, focus = statement.source, statement.focus
        name = found.names["values"] = _name_of(values, statement, frames[-1]) if frames else ""
        spelt: dict[str, ast.expr | None] = {}
        if isinstance(focus, ast.Subscript) and item is not None:
            spelt = {"indexed": focus.value, "values": _items(focus, frames).get(item)}
        elif isinstance(focus, ast.Call):
            found.patches = [_edit(file, focus, ignore_index, wants_logits)]
            if inner and len(frames) > 1:
                found.names |= _passed(focus, frames, values, wanted, name)
            if argument is not None:
                spelt["indexed"] = _argument(file, focus, 0, "input", is_method)
                spelt["values"] = _argument(file, focus, argument, keyword, is_method)
        for role, node in spelt.items():
            if (
                node
                and len(text := file.receiver_text(node)) <= MAX_NAME_LENGTH
                and "\n" not in text
            ):
                found.names[role] = text
    # A value that only an input holds may be a label, which a library has shifted.
    if bad_id is not None and "input" not in found.names:
        found.message = _advice_on_id(bad_id, inner or statement, through_library)
    return found
