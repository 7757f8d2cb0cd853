"""missing-device, without any GPU: one device is chosen once, and used wherever CUDA was named.

On a machine with a GPU, each edit does what the code did before.
"""

import ast
import re
from collections.abc import Collection, Iterator

from _devguard.cures import lost_copies
from _devguard.source import edits, flow, index
from _devguard.source.edits import Cure, Patch
from _devguard.source.frames import Frame
from _devguard.source.index import Source, Statement

_TESTS = ("torch.cuda.is_available", "torch.cuda.device_count")
_NEED_GPU = ("set_device", "synchronize", "reset_peak_memory_stats")
_LEGACY_TYPE = r"torch\.cuda\.((?:sparse\.)?\w+Tensor)"
_DEVICE_KEYWORDS = ("device", "map_location")


def _names_gpu(node: ast.AST) -> bool:
    """Such as "cuda", "cuda:1" or f"cuda:{rank}"."""
    match node:
        case ast.Constant(str(text)):
            return bool(re.fullmatch(r"cuda(:\d+)?", text))
        case ast.JoinedStr([ast.Constant("cuda:"), _]):
            return True
        case ast.BinOp(ast.Constant("cuda:" | "cuda:%d" | "cuda:%s")):
            return True
        case ast.Call(ast.Attribute(ast.Constant("cuda:{}"), "format")):
            return True
    return False


class Port:
    """The edits for one file. `faults` has the lines on which a GPU was missed.

    With `copied`, the lines that have moved a tensor, each move that can be a copy stays one.
    """

    def __init__(
        self, file: Source, faults: Collection[int], copied: Collection[int] | None = None
    ) -> None:
        self._file, self._faults, self._copied = file, faults, copied
        self.undecided: list[int] = []  # The lines whose cuda() may be the file's own method.
        spelling = flow.spelling_of(file, "torch", file.tree.body[-1])
        self._lacks_import, self._torch = not spelling, spelling or "torch"
        # is_available() starts CUDA, after which the choice of GPUs is final and a fork has none.
        must_not_start = not file.words.isdisjoint(("CUDA_VISIBLE_DEVICES", "multiprocessing"))
        self._test = f"{self._torch}.cuda.{'device_count' if must_not_start else 'is_available'}()"
        self._own = self._own_device()
        names = ("device", "DEVICE", "default_device", "chosen_device")
        taken = (name for name in names if not file.find("name", name) + file.find("binding", name))
        self._name = self._own.id if self._own else next(taken, "")
        self._uses_name = False

    def _own_device(self) -> ast.Name | None:
        """A variable that the file sets once, at its top level, to the current GPU if it can."""
        file = self._file
        for statement in file.tree.body:
            match statement:
                case ast.Assign([ast.Name(name) as target], value) if (
                    len(file.find("binding", name)) == 1
                ):
                    value = self._bare(value)
                    if isinstance(value, ast.IfExp) and self._asks(value.test):
                        value = value.body
                    if _names_gpu(value) and self._is_current_gpu(value):
                        return target
            is_definition = isinstance(statement, index.Function | ast.ClassDef)
            if not is_definition and any(
                isinstance(n, ast.Call) and index.is_move(n) for n in ast.walk(statement)
            ):
                break
        return None

    def _is_device(self, node: ast.AST) -> bool:
        return (
            isinstance(node, ast.Call) and flow.qualified(self._file, node.func) == "torch.device"
        )

    def _bare(self, node: ast.expr) -> ast.expr:
        """Without a torch.device() around it."""
        return (
            node.args[0]
            if isinstance(node, ast.Call) and self._is_device(node) and node.args
            else node
        )

    def _is_current_gpu(self, node: ast.AST) -> bool:
        first = ("'cuda:0'", "0") if "set_device" not in self._file.words else ()
        return ast.unparse(node) in ("'cuda'", *first)

    def _asks(self, test: ast.AST) -> bool:
        """Whether it tests for a GPU, itself or through a variable that the file sets."""
        file = self._file
        paths = [ast.unparse(node) for node in ast.walk(test) if index.is_path(node)]
        targets = [
            t for path in paths for t in file.find("binding", path) + file.find("target", path)
        ]
        values = [test, *filter(None, (flow.value_of(file, target) for target in targets))]
        return any(flow.qualified(file, n) in _TESTS for value in values for n in ast.walk(value))

    def _for_choice(self, choice: ast.IfExp) -> Patch:
        """`"cuda" if option else "cpu"`, where the option does not ask for a GPU."""
        gpu, cpu = self._bare(choice.body), self._bare(choice.orelse)
        if not _names_gpu(gpu) or getattr(cpu, "value", "") != "cpu" or self._asks(choice.test):
            return []
        is_loose = isinstance(choice.test, ast.BoolOp) and isinstance(choice.test.op, ast.Or)
        return edits.wrap(
            self._file, choice.test, "(" * is_loose, ")" * is_loose + f" and {self._test}"
        )

    def _device(self) -> str:
        self._uses_name = True
        return self._name

    def _or_cpu(self, node: ast.AST, other: str = '"cpu"') -> Patch:
        parent = self._file.parents[node]
        is_whole = isinstance(parent, ast.Assign | ast.keyword | ast.arguments | ast.AnnAssign)
        is_whole |= isinstance(parent, ast.Call) and node in parent.args
        choice = f" if {self._test} else {other}"
        return edits.wrap(self._file, node, "" if is_whole else "(", choice + ")" * (not is_whole))

    def _needs_edit(self, node: ast.AST) -> bool:
        """Code that has not failed is left alone if the program asks first, or expects an error."""
        file = self._file
        statement = Statement(file, node)
        if any(statement.line <= line <= statement.last_line for line in self._faults):
            return not any(
                isinstance(n, ast.IfExp) and self._asks(n.test) for n in file.ancestors(node)
            )
        for outer in file.ancestors(file.parents[node]):
            if isinstance(outer, ast.IfExp) or (
                isinstance(outer, ast.If) and self._asks(outer.test)
            ):
                return False
            if (
                isinstance(outer, ast.Try)
                and outer.handlers
                and file.parents[statement.node] is outer
            ):
                return False
        block = file.parents[statement.node]
        # A condition that does nothing but guard such calls is the program's own test for a GPU.
        # One that is only an option of another call, such as map_location, does not count.
        is_option = any(isinstance(outer, ast.keyword) for outer in file.ancestors(node))
        return (
            is_option
            or not isinstance(block, ast.If)
            or not all(
                any(isinstance(n, ast.Attribute) and n.attr == "cuda" for n in ast.walk(each))
                for each in file.block(statement.node)
            )
        )

    def _copy_flag(self, call: ast.Call) -> str:
        must_copy = call.lineno in (self._copied or ()) or lost_copies.is_written(self._file, call)
        return f", copy=not {self._test}" * (must_copy and not index.keyword_of(call, "copy"))

    def _for_move(self, call: ast.Call) -> Patch:
        """A `.cpu()`, or a `.to()` whose device is mended elsewhere."""
        file, flag = self._file, f"not {self._test}"
        if lost_copies.is_snapshot(file, call, is_wary=self._copied is not None):
            if index.method_name(call) == "cpu":
                return edits.drop_method(file, call, f'.to("cpu", copy={flag})')
            return edits.set_keyword(file, call, "copy", flag)
        device = next(iter(call.args), None) if index.method_name(call) == "to" else None
        is_dtype = device and flow.qualified(file, device).startswith("torch.")
        if device and index.is_path(device) and not is_dtype and self._copy_flag(call):
            return edits.set_keyword(file, call, "copy", flag)
        return []

    def _for_cuda_call(self, call: ast.Call) -> Patch:
        file = self._file
        gpu = index.keyword_of(call, "device") or next(iter(call.args), None)
        where = f'{file.text_of(gpu)} if {self._test} else "cpu"' if gpu else ""
        if gpu is None or self._is_current_gpu(gpu) or ast.unparse(gpu) == self._name:
            where = self._device()
        elif index.is_path(gpu):  # For .cuda(), None is the current GPU. For .to(), it is no move.
            name = file.text_of(gpu)
            where = f"{name} if {name} is not None and {self._test} else {self._device()}"
        rest = [f"non_blocking={file.text_of(each)}" for each in call.args[1:2]]
        rest += [file.text_of(keyword) for keyword in call.keywords if keyword.arg != "device"]
        return edits.drop_method(
            file, call, f".to({', '.join([where, *rest])}{self._copy_flag(call)})"
        )

    def _for_literal(self, node: ast.AST) -> Patch:
        file = self._file
        whole = file.parents[node] if self._is_device(file.parents[node]) else node
        user = file.parents[whole]
        is_move = (index.method_call(user) or (None, ""))[1] == "to"
        is_device = is_move or getattr(user, "arg", None) in _DEVICE_KEYWORDS
        is_device |= isinstance(user, ast.Call) and index.function_name(user) in (
            "Generator",
            "set_default_device",
        )
        if is_device and self._is_current_gpu(node):
            flag = self._copy_flag(user) if is_move else ""  # type: ignore[arg-type]
            last = [*user.args, *user.keywords][-1] if flag else whole  # type: ignore[attr-defined]
            if last is whole:
                return edits.replace_node(file, whole, self._device() + flag)
            return edits.replace_node(file, whole, self._device()) + edits.wrap(
                file, last, "", flag
            )
        is_stored = isinstance(user, ast.Assign | ast.AnnAssign | ast.arguments)
        is_stored |= getattr(user, "arg", None) == "default"
        if isinstance(user, ast.Dict) and whole in user.values:
            key = user.keys[user.values.index(whole)]
            is_stored = getattr(key, "value", None) == "device"
        return self._or_cpu(node) if is_device or is_stored or whole is not node else []

    def _for_legacy_type(self, node: ast.Attribute, name: str) -> Patch:
        file, user = self._file, self._file.parents[node]
        if isinstance(user, ast.Call) and user.func is node:
            twin = edits.replace_node(file, node, f"{self._torch}.{name}")
            return twin + edits.append(file, user, f".to({self._device()})")
        is_test = isinstance(user, ast.Compare) or (
            isinstance(user, ast.Call) and index.function_name(user) == "isinstance"
        )
        return [] if is_test else self._or_cpu(node, f"{self._torch}.{name}")

    def _for_call(self, call: ast.Call) -> Patch:
        file, statement = self._file, Statement(self._file, call)
        receiver, method = index.method_call(call) or (call, "")
        module, _, function = flow.qualified(file, call.func).rpartition(".")
        has_failed = any(call.lineno <= line <= statement.last_line for line in self._faults)
        if method == "cuda" and not module:
            # This is a storage, whose .to() takes other arguments.
            if any(getattr(node, "arg", "") == "map_location" for node in file.ancestors(call)):
                return self._or_cpu(call, file.text_of(receiver))
            if has_failed or not file.find("function", "cuda"):
                return self._for_cuda_call(call)
            self.undecided += [call.lineno] * self._needs_edit(call)
        if method in ("cpu", "to"):
            return self._for_move(call)
        if module == "torch" and function == "as_tensor" and call.lineno in (self._copied or ()):
            return edits.append(file, call, f".to(copy=not {self._test})")
        if (
            module == "torch.cuda"
            and function in _NEED_GPU
            and file.parents[call] is statement.node
        ):
            margin = " " * call.col_offset
            guard = f"if {self._test}:\n{margin}    "
            if statement.fills_lines:
                return edits.wrap(file, call, guard, "")
            return edits.wrap(file, call, f"{self._test} and ", "")
        if module == "torch.cuda" and function == "current_device" and has_failed:
            return self._or_cpu(call)
        if module == "torch.cuda" and function == "device" and call.args:
            return self._or_cpu(call.args[0], "-1")
        if method == "pin_memory" and index.is_path(receiver):
            return self._or_cpu(call, f"{file.text_of(receiver)}.clone()")
        # Pinning changes no result, and only one of the two copies is ever run.
        if method == "pin_memory" and "\n" not in file.text_of(call):
            return self._or_cpu(call, file.text_of(receiver))
        pins = index.keyword_of(call, "pin_memory")
        if module == "torch" and isinstance(pins, ast.Constant) and pins.value is True:
            return edits.replace_node(file, pins, f"{self._torch}.cuda.is_available()")
        return []

    def _for_node(self, node: ast.AST) -> Patch:
        if _names_gpu(node):
            return self._for_literal(node)
        if isinstance(node, ast.IfExp):
            return self._for_choice(node)
        if isinstance(node, ast.Call):
            return self._for_call(node)
        if isinstance(node, ast.Constant) and (name := re.fullmatch(_LEGACY_TYPE, str(node.value))):
            is_test = isinstance(self._file.parents[node], ast.Compare)
            return [] if is_test else self._or_cpu(node, f'"torch.{name[1]}"')
        if isinstance(node, ast.Attribute) and (
            name := re.fullmatch(_LEGACY_TYPE, flow.qualified(self._file, node))
        ):
            return self._for_legacy_type(node, name[1])
        return []

    def _definition(self, lines: list[str]) -> Patch:
        """Below the imports at the top, or below that of torch if it comes later."""
        file, body = self._file, self._file.tree.body
        is_import = [isinstance(each, ast.Import | ast.ImportFrom) for each in body]
        start = int(ast.get_docstring(file.tree) is not None)
        own = [
            body.index(s)
            for a in file.find("import", self._torch)
            if (s := file.statement(a)) in body
        ]
        place = max([start, *own[:1]])
        while place < len(body) - 1 and (
            is_import[place] or not Statement(file, body[place]).starts_line
        ):
            place += 1
        text = "\n".join(lines)
        if place > start:
            return edits.insert_after(file, body[place - 1], text)
        return edits.insert_before(file, body[place], text)

    def for_given_devices(self) -> Patch:
        """For a device that no source spells out, such as a number from the command line."""
        found: Patch = []
        for call in self._file.parents:
            if isinstance(call, ast.Call) and call.lineno in self._faults:
                first = call.args[:1] if index.method_name(call) == "to" else []
                device = index.keyword_of(call, "device") or next(iter(first), None)
                if device and index.is_path(device) and not flow.qualified(self._file, device):
                    found += self._or_cpu(device)
        return [] if self._lacks_import else sorted(found)

    def patch(self, nodes: Iterator[ast.AST] | None = None) -> Patch:
        """For these nodes, or else for the whole file."""
        found: Patch = []
        for node in nodes or self._file.parents:
            used = self._uses_name
            if (
                isinstance(node, ast.expr)
                and (own := self._for_node(node))
                and self._needs_edit(node)
            ):
                found += own
            else:
                self._uses_name = used
        lines = ["import torch"] * self._lacks_import
        if self._uses_name and not self._own:
            lines.append(f'{self._name} = {self._torch}.device("cuda" if {self._test} else "cpu")')
        definition = self._definition(lines) if found and lines else []
        return sorted(found) + definition if self._name and (definition or not lines) else []


def cure(frames: list[Frame], site: int) -> Cure:
    statement = index.statement_of(frames[site])
    found = Cure(statement, "`devguard fix` makes the whole program run on either.")
    if statement is None:
        return found
    port = Port(statement.source, [statement.line])
    found.patches = [port.patch(iter(statement.expressions()))]
    # The device may have been named elsewhere, as in a default of an option.
    if not found.patches[0]:
        found.patches = [Port(statement.source, [statement.line]).patch()[:1]]
    return found
