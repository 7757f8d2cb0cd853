"""The places in torch and in common libraries that make the host wait, each with its cure."""

import ast
import linecache
from collections.abc import Callable
from dataclasses import dataclass

from _devguard.source import edits, fates, flow, index, loops
from _devguard.source.edits import Patch
from _devguard.source.index import Source, Statement, end_of, keyword_of, method_call, start_of

Place = tuple[str, int, str]  # A frame's file, line and function.


@dataclass
class Cause:
    # Part of the path of a frame beneath the user's line. Empty for an operator that has no frame.
    file: str
    functions: str  # The frame's function, or the operator. Any of these, or any if there are none.
    message: str
    edit: Callable[[Source, ast.Call], Patch] | None = None
    text: str = ""  # Part of the frame's line, where one function syncs for several reasons.

    def matches(self, frame: Place) -> bool:
        file, line, function = frame
        if not self.file or self.file not in file:
            return False
        # Python 3.11 books a condition of several lines on its `if (`.
        lines = linecache.getlines(file)[line - 1 : line + 3]
        text = "".join(lines if lines and lines[0].endswith("if (\n") else lines[:1])
        return self.text in text and function in (self.functions.split() or [function])

    def explain(self, statement: Statement | None) -> edits.Cure:
        found = edits.Cure(statement, self.message)
        if self.edit and statement and statement.call:
            found.patches = [self.edit(statement.source, statement.call)]
        return found


def _add_keyword(file: Source, call: ast.Call | None, name: str, value: str) -> Patch:
    """A keyword that the user has set, or that may hide in **kwargs, is left alone."""
    if call is None or keyword_of(call, name) or keyword_of(call, None):
        return []
    return edits.set_keyword(file, call, name, value)


def _maker(file: Source, node: ast.AST | None, hops: int = 4) -> ast.Call | None:
    """The call that has made the object, if nothing has written to that."""
    while inner := index.moved(node):
        node = inner
    if isinstance(node, ast.Name | ast.Attribute) and hops:
        is_written = loops.writes(file, file.tree, node)
        return None if is_written else _maker(file, flow.only_value(file, node), hops - 1)
    return node if isinstance(node, ast.Call) else None


def _constructor(file: Source, call: ast.Call) -> ast.Call | None:
    """Of the object that is called, or whose method is."""
    for made in call.func, getattr(call.func, "value", None):
        if found := _maker(file, made and (flow.only_value(file, made) or made)):
            return found
    return None


def _only_call(file: Source, *names: str) -> ast.Call | None:
    found = [call for call in index.calls_in(file.tree) if fates.api_name(file, call) in names]
    return found[0] if len(found) == 1 else None


def _skip_distribution_checks(file: Source, call: ast.Call) -> Patch:
    """One line reaches every distribution, also those that others make inside themselves."""
    asked = (keyword_of(each, "validate_args") for each in (call, _constructor(file, call)) if each)
    if any(getattr(value, "value", None) is True for value in asked):
        return []
    body, imports = file.tree.body, ast.Import | ast.ImportFrom
    first = next(
        i
        for i, s in enumerate(body)
        if not isinstance(s, imports) and (i or not ast.get_docstring(file.tree))
    )
    # The program may have to set something up before it imports torch, so that is not moved up.
    of_torch = [
        i for i, s in enumerate(body) if isinstance(s, imports) and "torch" in ast.unparse(s)
    ]
    above = body[: max([first, *(i + 1 for i in of_torch[:1])])]
    torch = flow.spelling_of(file, "torch", file.tree)
    aliases = file.find("import", torch) if torch else []
    is_bound = torch and (not aliases or any(file.parents[each] in above for each in aliases))
    text = f"{torch}." if is_bound else "import torch\ntorch."
    text += "distributions.Distribution.set_default_validate_args(False)"
    return (
        edits.insert_after(file, above[-1], text)
        if above
        else edits.insert_before(file, body[0], text)
    )


def _reparameterize(file: Source, call: ast.Call) -> Patch:
    kind = fates.api_name(file, _constructor(file, call))
    if fates.api_name(file, call) != "sample" or kind not in ("Normal", "LogNormal", "Independent"):
        return []
    return edits.rename(file, call, "rsample") + edits.append(file, call, ".detach()")


def _declare_causal_mask(file: Source, call: ast.Call) -> Patch:
    masks = {k.arg: k.value for k in call.keywords if k.arg in ("mask", "src_mask", "tgt_mask")}
    # Of torch's transformers, only the encoder takes its mask second.
    masks = masks or ({"mask": call.args[1]} if len(call.args) == 2 else {})
    makers = {fates.api_name(file, _maker(file, mask)) for mask in masks.values()}
    if makers != {"generate_square_subsequent_mask"}:
        return []
    return _add_keyword(file, call, max(map(str, masks)).replace("mask", "is_causal"), "True")


def _move_step_counters(file: Source, call: ast.Call) -> Patch:
    step, point = method_call(call), loops.insertion_point(file, call)
    # GradScaler.step() takes the optimizer as its argument.
    if not step or step[1] != "step" or call.args or call.keywords or point is None:
        return []
    # An outer loop may load a checkpoint, so one loop is far enough.
    loop = flow.loop_around(file, point)
    if loop and not loops.binds(file, loop, index.root_name(call.func)):
        point = loop
    name = loops.spare_name(file, "parameter_state")
    text = f"for {name} in {file.receiver_text(step[0])}.state.values():\n"
    return edits.insert_before(file, point, f'{text}    {name}["step"] = {name}["step"].cpu()')


def _fuse_optimizer(file: Source, _: ast.Call) -> Patch:
    made = _only_call(file, "Adam", "AdamW", "SGD")
    return [] if made and keyword_of(made, "foreach") else _add_keyword(file, made, "fused", "True")


def _trainer_option(name: str, value: str) -> Callable[[Source, ast.Call], Patch]:
    classes = "TrainingArguments", "Seq2SeqTrainingArguments"
    return lambda file, _: _add_keyword(file, _only_call(file, *classes), name, value)


def _skip_metric_checks(file: Source, call: ast.Call) -> Patch:
    """Only the classification metrics take the keyword, and they are told their task."""
    made = _constructor(file, call)
    classifies = fates.api_name(file, made).startswith(("Binary", "Multiclass", "Multilabel"))
    if not classifies and not (made and keyword_of(made, "task")):
        return []
    return _add_keyword(file, made, "validate_args", "False")


def _multiply_by_alpha(file: Source, call: ast.Call) -> Patch:
    match call:
        case ast.Call(args=[*_, term], keywords=[ast.keyword("alpha", alpha)]):
            between = file.lines[alpha.lineno - 1][end_of(term)[1] : alpha.col_offset]
            # Parentheses or a comment between the two would be cut in half.
            if end_of(term)[0] == alpha.lineno and not set(between) & set(b"()"):
                product = f"{file.receiver_text(term)} * {file.receiver_text(alpha)}"
                return edits.replace_range(file, call, start_of(term), end_of(alpha), product)
    return []


def _skip_failure_check(file: Source, call: ast.Call) -> Patch:
    if not method_call(call) or not flow.qualified(file, call.func).startswith("torch.linalg."):
        return []
    return edits.wrap(file, call.func, "", "_ex") + edits.append(file, call, "[0]")


# tests/python/rules/test_sync_causes.py runs each row against the real library.
_CAUSES = [
    Cause(
        "/torch/distributions/distribution.py",
        "",
        "torch.distributions checks its arguments, and the host waits for each verdict.\n"
        "Once the program works, validate_args=False spares it the checks.",
        _skip_distribution_checks,
    ),
    Cause(
        "/torch/distributions/normal.py",
        "sample",
        "Normal.sample() makes the host wait while it checks that no deviation is negative.\n"
        "rsample() does not, but gives the wider type of the mean and the deviation.",
        _reparameterize,
    ),
    Cause(
        "/torch/nn/modules/transformer.py",
        "_detect_is_causal_mask",
        "The transformer makes the host wait while it tests whether the mask is causal.\n"
        "Tell it, with is_causal, or tgt_is_causal for a decoder.",
        _declare_causal_mask,
    ),
    Cause(
        "/torch/optim/optimizer.py",
        "_get_value",
        "The optimizer's step counters are on the GPU, and it reads each of them back.\n"
        "They belong on the CPU, unless the optimizer is fused or capturable.",
        _move_step_counters,
    ),
    Cause(
        "/torch/amp/grad_scaler.py",
        "",
        "GradScaler makes the host wait to learn whether a gradient has overflowed.\n"
        "An optimizer with fused=True decides that on the GPU.",
        _fuse_optimizer,
        text="found_inf",
    ),
    Cause(
        "/torch/amp/grad_scaler.py",
        "get_scale",
        "get_scale() makes the host wait for the scale. Read it less often.",
    ),
    Cause(
        "/torch/nn/modules/batchnorm.py",
        "",
        "With momentum=None, batch norm makes the host wait for its count of batches.",
        text="num_batches_tracked",
    ),
    Cause(
        "/torch/nn/functional.py",
        "gaussian_nll_loss",
        "gaussian_nll_loss makes the host wait while it checks that no variance is negative.",
    ),
    Cause(
        "/torch/nn/utils/rnn.py",
        "",
        "With enforce_sorted=False, the order of the batch travels between host and GPU.\n"
        "A batch that is sorted by length needs none.",
        text="sorted_indices",
    ),
    Cause(
        "/torch/cuda/memory.py",
        "empty_cache",
        "empty_cache() makes the host wait, and the next step allocates the memory again.\n"
        "torch reuses its cache by itself, so only another process needs this.",
    ),
    Cause(
        "/torch/functional.py",
        "_unique_impl _unique_consecutive_impl",
        "The host waits while the GPU counts the distinct values, which set the result's size.",
    ),
    Cause(
        "/transformers/trainer.py",
        "",
        "Trainer makes the host wait on every step, to keep losses that are NaN out of its log.\n"
        "With logging_nan_inf_filter=False it does not, but NaN can then reach eval_loss too.",
        _trainer_option("logging_nan_inf_filter", "False"),
        text="torch.isnan(",
    ),
    Cause(
        "/accelerate/utils/operations.py",
        "send_to_device",
        "accelerate makes the host wait for the upload of each batch.\n"
        "With non_blocking=True in its configuration, and pinned batches, it does not.",
        _trainer_option("accelerator_config", '{"non_blocking": True}'),
    ),
    Cause(
        "/torchmetrics/functional/classification/",
        "",
        "The metric checks its inputs, and the host waits for each verdict.\n"
        "Once the program works, validate_args=False spares it the checks.",
        _skip_metric_checks,
        text="unique",
    ),
    Cause(
        "/utilities/apply_func.py",
        "to_item",
        "Lightning makes the host wait for each logged value that it shows.\n"
        "With prog_bar=True it does so on every step, unless on_step=False.",
    ),
    Cause(
        "/core/module.py",
        "__to_tensor",
        "Lightning uploads each Python number that is logged, and waits for that.\n"
        "Log the tensor itself, without .item().",
    ),
    Cause(
        "",
        "nonzero argwhere masked_select",
        "The host waits while the GPU counts the hits, which set the result's size.\n"
        "torch.where(mask, a, b) and torch.nonzero_static() keep a fixed size.",
    ),
    Cause(
        "",
        "add add_ sub sub_",
        "alpha= takes a number, so the host waits to read the GPU tensor that it is given.\n"
        "Multiplying by that tensor does not.",
        _multiply_by_alpha,
    ),
    Cause(
        "",
        "addcmul addcmul_ addcdiv addcdiv_",
        "value= takes a number, so the host waits to read the GPU tensor that it is given.\n"
        "Multiplying by that tensor does not.",
    ),
    Cause(
        "",
        "repeat_interleave",
        "The host waits while the GPU adds up the repeats. With output_size= it does not.",
    ),
    Cause("", "one_hot", "The host waits for the largest class. With num_classes= it does not."),
    Cause(
        "",
        "bincount",
        "The host waits for the largest value, which sets the result's size. index_add_() counts "
        "into a fixed size.",
    ),
    Cause(
        "",
        "normal",
        "torch.normal() makes the host wait while it checks that no deviation is negative.\n"
        "mean + std * torch.randn_like(std) does not.",
    ),
    Cause(
        "",
        "inv solve cholesky",
        "The host waits to learn whether the factorization has failed. The function's _ex variant"
        " does not.",
        _skip_failure_check,
    ),
]


def of_library(inside: Place | None, innermost: Place) -> Cause | None:
    """A library's own row comes first. Its user cannot reach the call of torch beneath it."""
    found = next((cause for cause in _CAUSES if inside and cause.matches(inside)), None)
    # The default for distributions is the exception, since it holds for the whole process.
    return found or (_CAUSES[0] if _CAUSES[0].matches(innermost) else None)


def of_operator(name: str) -> Cause | None:
    return next((c for c in _CAUSES if not c.file and name in c.functions.split()), None)
