"""Follows a stray tensor back through the user's code, to the places where it can be moved."""

import ast
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import torch

from _devguard.analysis import definitions, uses
from _devguard.analysis.device_expression import DeviceSpeller
from _devguard.analysis.evidence import Entry, EntryKind, Holder
from _devguard.objects.values import (
    evaluate,
    is_module,
    is_tensor,
    members,
    same_memory,
    tuple_fields,
)
from _devguard.source import index as source
from _devguard.source.frames import MISSING, Frame
from _devguard.source.index import Function, Source, Statement, is_path, method_call

MAX_STEPS = 12
MAX_ENTRIES = 5
# A larger tensor is probably a data set, which may not fit on the GPU.
MAX_SOURCE_BYTES = 256 << 20

_MAKERS = {
    *("clone", "cat", "stack", "repeat", "tensor", "load", "arange", "linspace", "eye", "full"),
    *("zeros", "ones", "empty", "zeros_like", "ones_like", "empty_like", "full_like"),
}
_NOT_TENSORS = {"size", "dim", "numel", "item", "tolist", "numpy", "stride", "element_size"}
_CONTAINERS: dict[type, Holder] = {
    list: Holder.TENSOR_LIST,
    tuple: Holder.TENSOR_TUPLE,
    dict: Holder.TENSOR_DICT,
}


def shape_of(value: object) -> Holder:
    """How a variable holds tensors, if one statement can move them all."""
    if is_tensor(value):
        return Holder.LOOSE_PARAMETER if value.requires_grad and value.is_leaf else Holder.VARIABLE
    if not is_module(value) and any("to" in vars(cls) for cls in type(value).__mro__):
        return Holder.VARIABLE  # A library's batch, such as a tokenizer's output.
    holder = Holder.NAMED_TUPLE if tuple_fields(value) else _CONTAINERS.get(type(value))
    items = members(value).values() if holder else ()
    if not holder or not any(map(is_tensor, items)) or len(items) != len(value):  # type: ignore[arg-type]
        return Holder.UNKNOWN
    if all(map(is_tensor, items)):
        return holder
    # A nested container with tensors would stay behind, and a module would be moved by mistake.
    is_flat = not any(is_module(v) or (not is_tensor(v) and is_on_cpu(v)) for v in items)
    return Holder.MIXED_DICT if holder == Holder.TENSOR_DICT and is_flat else Holder.UNKNOWN


def is_on_cpu(value: object) -> bool:
    """Whether it is or holds a CPU tensor that a GPU operator would refuse."""
    items = [value, *([] if is_module(value) else members(value).values())]
    return any(is_tensor(item) and item.is_cpu and item.dim() > 0 for item in items)


def cpu_inputs(node: ast.expr, frame: Frame) -> list[ast.expr]:
    """The variables and calls that a tensor expression gets its device from."""
    parts: list[ast.expr] = []
    match node:
        case ast.Name() | ast.Attribute() if is_path(node):
            value = evaluate(node, frame)
            if isinstance(node, ast.Attribute) and node.attr in ("data", "T", "mT"):
                return cpu_inputs(node.value, frame)
            return [node] if is_on_cpu(value) else []
        case ast.Subscript(value=inner):
            parts = [inner]
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.List() | ast.Tuple():
            parts = [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
        case ast.Call(func=callee, args=arguments):
            receiver, name = method_call(node) or (None, "")
            package = uses.package_of(callee, frame)
            if name in _NOT_TENSORS or package == "builtins":
                return []
            if package.startswith("torch"):
                return [n for argument in arguments for n in cpu_inputs(argument, frame)] or [node]
            if package or receiver is None or not hasattr(torch.Tensor, name):
                return [node]
            parts = [receiver, *arguments]
    return [found for part in parts for found in cpu_inputs(part, frame)]


def goes_to_cpu(call: Any, method: str, frame: Frame) -> bool:
    """For a method call whose result is known to be on the CPU: whether it has chosen that."""
    if method != "to" or len(call.args) != 1 or call.keywords:
        return method == "cpu"
    target = evaluate(call.args[0], frame)
    is_device = type(target) in (str, torch.device)
    return str(target) == "cpu" if is_device else ast.unparse(call.args[0]).endswith("device")


def _makes_new_memory(node: ast.expr, frame: Frame) -> bool:
    """If not, the value may be a view of something that the program also holds."""
    receiver, method = method_call(node) or (node, "")
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare)
    if uses.package_of(node.func, frame).startswith("torch"):
        return source.function_name(node) in _MAKERS or source.function_name(node).startswith(
            "rand"
        )
    is_method = hasattr(torch.Tensor, method) and not uses.package_of(node.func, frame)
    return is_method and (method in _MAKERS or _makes_new_memory(receiver, frame))


@dataclass(frozen=True)
class _Scope:
    """A function or module that the tensor has passed through."""

    source: Source
    frame: Frame
    position: int | None  # Among the running frames. None if the function has returned.
    # For one that has returned: the scope of its call, and the argument of each parameter.
    caller: "_Scope | None" = None
    arguments: dict[str, ast.expr] = field(default_factory=dict)


def _bind(function: Function, call: ast.Call, is_method: bool) -> dict[str, ast.expr]:
    names = [a.arg for a in (*function.args.posonlyargs, *function.args.args)][is_method:]
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    positional = {} if starred else dict(zip(names, call.args, strict=False))
    return positional | {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}


class Tracer:
    def __init__(
        self, frames: list[Frame], speller: DeviceSpeller, made: source.Span | None, written: bool
    ) -> None:
        self._frames, self._speller, self._made, self._written = frames, speller, made, written
        self._steps = 0
        # The variables that host code needs, so that rebinding them would break it.
        self.needed_on_host: set[str] = set()
        # The variables that hold memory of their own, so that rebinding them loses no write.
        self.unshared: set[str] = set()

    def trace(self, site: int, statement: Statement, node: ast.expr, value: object) -> list[Entry]:
        """The earliest place first, unless the program's own habits point to a later one."""
        scope = _Scope(statement.source, self._frames[site], site)
        entries = self._expression(scope, node, value, at_use=True)
        entries.sort(key=lambda entry: not entry.leads)
        # A literal would tie a program to the GPU that now runs anywhere.
        if any(entry.device.isidentifier() for entry in entries):
            entries.sort(key=lambda entry: entry.device.startswith('"'))
        return entries[:MAX_ENTRIES]

    def _expression(
        self, scope: _Scope, node: ast.expr, value: object, at_use: bool = False
    ) -> list[Entry]:
        self._steps += 1
        if self._steps > MAX_STEPS:
            return []
        if isinstance(node, ast.Name):
            return self._variable(scope, node, value)
        inputs = cpu_inputs(node, scope.frame)
        if len({ast.dump(each) for each in inputs}) != 1:
            return []
        if isinstance(only := inputs[0], ast.Call):
            return self._call(scope, only, None, value)
        root = next(n for n in ast.walk(only) if isinstance(n, ast.Name))
        held = scope.frame.variable(root.id)
        if is_tensor(held):
            small = held.numel() * held.element_size() <= MAX_SOURCE_BYTES
            return self._variable(scope, root, held) if small else []
        # Once an item has a name of its own, the rest of its container may be meant to stay.
        return self._variable(scope, root, held) if at_use else []

    def _home(self, scope: _Scope, read: ast.Name) -> tuple[_Scope, ast.AST] | None:
        """The scope that binds the variable, and the node there that stands for the read."""
        file = scope.source
        if definitions.is_bound_in(file, read.id, file.scope(read)):
            return scope, read
        homes = (n for n in file.ancestors(read) if isinstance(n, Function | ast.Module))
        home = next((n for n in homes if definitions.is_bound_in(file, read.id, n)), None)
        for position, frame in enumerate(self._frames if home else ()):
            running = source.statement_of(frame) if frame.is_user else None
            if running and running.source is file and file.scope(running.node) is home:
                return _Scope(file, frame, position), running.node
        bindings = file.find("binding", read.id, home) if home else []
        after = definitions.statement_around(file, bindings[0]) if len(bindings) == 1 else None
        if (
            after
            and isinstance(bindings[0], ast.Name)
            and (later := definitions.neighbour(file, after, 1))
        ):
            return scope, later
        return None

    def _variable(self, scope: _Scope, read: ast.Name, value: object) -> list[Entry]:
        holder = shape_of(value)
        is_inner = read.id in source.bound_inside(Statement(scope.source, read))
        home = None if is_inner else self._home(scope, read)
        if home is None or holder in (Holder.UNKNOWN, Holder.LOOSE_PARAMETER):
            return []
        scope, file = home[0], scope.source
        binding = definitions.reaching(file, read.id, home[1], scope.frame, self._has_made(file))
        if binding is None:
            return []
        reads = uses.reads_of(file, binding, read.id)
        # A loop's batch is meant for the GPU, whatever is drawn for it.
        is_batch = isinstance(definitions.statement_around(file, binding), ast.For | ast.AsyncFor)
        if (
            any(uses.flows_to_host(file, each, scope.frame) for each in reads)
            or (not is_batch and any(uses.feeds_draw(file, each) for each in reads))
            or self._follows_other_writes(scope, binding)
        ):
            self.needed_on_host.add(read.id)
            return []
        if any(uses.is_changed(file, each) for each in reads):
            if holder != Holder.VARIABLE:
                return []  # It gets its items later.
            self._written = True
        if isinstance(binding, ast.arg):
            return self._parameter(scope, binding, value)
        return self._assignment(scope, binding, value)

    @staticmethod
    def _follows_other_writes(scope: _Scope, binding: definitions.Binding) -> bool:
        """Whether it shares memory with a variable that a later line writes to."""
        expression = definitions.assigned_value(scope.source, binding)
        if expression is None or _makes_new_memory(expression, scope.frame):
            return False
        own = getattr(binding, "id", "")
        names = [n for n in ast.walk(expression) if isinstance(n, ast.Name) and n.id != own]
        return any(
            (is_tensor(value := evaluate(name, scope.frame)) or type(value).__name__ == "ndarray")
            and uses.is_changed_after(scope.source, name)
            for name in names
        )

    def _has_made(self, file: Source) -> Any:
        def has_made(binding: definitions.Binding) -> bool:
            statement = Statement(file, binding).excerpt
            made_file, line = (self._made or ("", 0))[:2]
            return made_file == file.file and statement.line <= line <= statement.last_line

        return has_made

    def _assignment(self, scope: _Scope, binding: ast.Name, value: object) -> list[Entry]:
        file, name, written = scope.source, binding.id, self._written
        statement = definitions.statement_around(file, binding)
        if isinstance(statement, ast.For | ast.AsyncFor):
            own = self._rebinding(scope, statement.body[0], binding, value)
            return [replace(entry, leads=True) for entry in own]
        after = definitions.neighbour(file, statement, 1)
        expression = definitions.assigned_value(file, binding)
        if expression is None:
            targets, whole = file.parents[binding], getattr(statement, "value", None)
            earlier = []
            if isinstance(targets, ast.Tuple) and isinstance(whole, ast.Call):
                earlier = self._call(scope, whole, targets.elts.index(binding), value)
            is_unpacked = isinstance(statement, ast.Assign)
            return earlier + self._rebinding(scope, after if is_unpacked else None, binding, value)
        if shape_of(value) != Holder.VARIABLE:
            match expression:
                case ast.ListComp(elt=item) | ast.DictComp(value=item):
                    return self._values(scope, item, name) if not written else []
            return self._rebinding(scope, after, binding, value)
        receiver, method = method_call(expression) or (expression, "")
        if goes_to_cpu(expression, method, scope.frame):
            whole_move = Statement(file, expression).piece(expression)
            own = self._values(scope, receiver, name)
            return [
                replace(e, kind=EntryKind.WRONG_MOVE, replaced=whole_move, leads=True) for e in own
            ]
        is_new = _makes_new_memory(expression, scope.frame)
        self._written &= not is_new
        if is_new:
            self.unshared.add(name)
        # The earlier value under the same name is only known to be a tensor if it acts as one.
        reuses_name = any(getattr(n, "id", "") == name for n in cpu_inputs(expression, scope.frame))
        acts_as_tensor = hasattr(torch.Tensor, method) or isinstance(
            expression, ast.Name | ast.BinOp
        )
        acts_as_tensor &= not uses.package_of(getattr(expression, "func", expression), scope.frame)
        goes_on = acts_as_tensor or not reuses_name
        earlier = self._expression(scope, expression, value) if goes_on else []
        # A write to a moved view would no longer reach its base.
        own = self._values(scope, expression, name) if is_new or not written else []
        nearby = [definitions.neighbour(file, statement, step) for step in (-1, 0, 1)]
        is_where_moves_are = any(
            isinstance(n, ast.Assign) and definitions.has_move(n) for n in nearby
        )
        in_loop = any(isinstance(n, ast.For | ast.While) for n in file.ancestors(statement))
        if is_where_moves_are and in_loop:
            return [replace(entry, leads=True) for entry in own] + earlier
        return earlier + own

    def _parameter(self, scope: _Scope, parameter: ast.arg, value: object) -> list[Entry]:
        if scope.caller is not None:
            argument = scope.arguments.get(parameter.arg)
            given = evaluate(argument, scope.caller.frame) if argument else MISSING
            known = given if isinstance(argument, ast.Name) and given is not MISSING else value
            return self._expression(scope.caller, argument, known) if argument else []
        function: Any = scope.source.scope(parameter)
        if found := self._argument(scope, function, parameter.arg):
            caller, argument, is_whole = found
            given = evaluate(argument, caller.frame) if isinstance(argument, ast.Name) else value
            written = self._written
            earlier = self._expression(caller, argument, given, at_use=True)
            can_move = is_whole and shape_of(value) == Holder.VARIABLE and not written
            own = self._values(caller, argument, ast.unparse(argument)) if can_move else []
            return earlier + own
        body = function.body[ast.get_docstring(function) is not None :]
        return self._rebinding(scope, body[0], parameter, value) if body else []

    def _argument(
        self, scope: _Scope, function: Function, name: str
    ) -> tuple[_Scope, ast.expr, bool] | None:
        """The caller's expression for a parameter, and whether it is the value itself."""
        outer = list(enumerate(self._frames))[(scope.position or 0) + 1 :]
        position, frame = next(((i, f) for i, f in outer if f.is_user), (0, None))
        running = source.statement_of(frame) if frame and scope.position is not None else None
        if frame is None or running is None or not isinstance(call := running.focus, ast.Call):
            return None
        caller, callee = _Scope(running.source, frame, position), evaluate(call.func, frame)
        is_method = isinstance(scope.source.parents[function], ast.ClassDef) and not any(
            ast.unparse(decorator) == "staticmethod" for decorator in function.decorator_list
        )
        called_directly = position == outer[0][0] and source.function_name(call) == function.name
        instance = scope.frame.locals.get(scope.frame.code.co_varnames[0]) if is_method else MISSING
        runs_instance = callee is instance and function.name in ("forward", "__call__")
        builds_instance = callee is type(instance) and function.name == "__init__"
        if (called_directly or runs_instance or builds_instance) and (
            argument := _bind(function, call, is_method).get(name)
        ):
            return caller, argument, True
        # A library stands between the two, so only the object itself tells.
        value = scope.frame.variable(name)
        for argument in running.operands()[1:]:
            argument = argument.value if isinstance(argument, ast.Starred) else argument
            given = evaluate(argument, frame)
            if any(same_memory(item, value) for item in [given, *members(given).values()]):
                return caller, argument, is_tensor(given)
        return None

    def _call(self, scope: _Scope, call: ast.Call, index: int | None, value: object) -> list[Entry]:
        """Into a function of the user's that has returned the tensor, or a tuple with it."""
        callee = evaluate(call.func, scope.frame)
        found = source.definition_of(callee.__code__) if type(callee) is FunctionType else None
        returned = source.only_return(*found) if found else None
        result = returned.value if returned else None
        if index is not None:
            result = (
                result.elts[index]
                if isinstance(result, ast.Tuple) and index < len(result.elts)
                else None
            )
        if found is None or result is None:
            return []
        file, function = found
        receiver = evaluate((method_call(call) or (call, ""))[0], scope.frame)
        is_method = isinstance(file.parents[function], ast.ClassDef)
        arguments = _bind(function, call, is_method)
        values = {name: evaluate(node, scope.frame) for name, node in arguments.items()}
        if is_method and function.args.args:
            values[function.args.args[0].arg] = receiver
        frame = Frame(callee.__code__, 0, callee.__globals__, values, True)
        inner = _Scope(file, frame, None, scope, arguments)
        written = self._written
        earlier = self._expression(inner, result, value)
        statement = Statement(file, result)
        device = self._speller.after_return(statement, frame)
        if written or not device or not self._suits_all_callers(scope, call):
            return earlier
        name = ast.unparse(result)
        return [
            *earlier,
            Entry(
                EntryKind.VALUES,
                statement.excerpt,
                name,
                device,
                statement.line,
                [statement.piece(result)],
            ),
        ]

    @staticmethod
    def _suits_all_callers(scope: _Scope, call: ast.Call) -> bool:
        """Not if one of them moves the result itself, or needs it on the host."""
        file = scope.source
        for other in file.find("call", source.function_name(call))[: uses.MAX_READS]:
            statement = definitions.statement_around(file, other)
            names = [
                n
                for t in getattr(statement, "targets", ())
                for n in ast.walk(t)
                if isinstance(n, ast.Name)
            ]
            reads = [
                other,
                *(read for name in names for read in uses.reads_of(file, name, name.id)),
            ]
            is_moved = getattr(file.parents[other], "attr", "") in ("to", "cuda")
            if is_moved or any(uses.flows_to_host(file, read, scope.frame) for read in reads):
                return False
        return True

    def _values(self, scope: _Scope, node: ast.expr, name: str) -> list[Entry]:
        # Of a function that has returned, only the `return` is known to have run.
        if scope.position is None:
            return []
        statement = Statement(scope.source, node)
        device = self._speller.at(statement)
        return [
            Entry(
                EntryKind.VALUES,
                statement.excerpt,
                name,
                device,
                statement.line,
                [statement.piece(node)],
            )
        ]

    def _rebinding(
        self, scope: _Scope, before: ast.stmt | None, binding: definitions.Binding, value: object
    ) -> list[Entry]:
        statement = Statement(scope.source, before) if before else None
        if scope.position is None or self._written or not statement or not statement.starts_line:
            return []
        name = binding.arg if isinstance(binding, ast.arg) else binding.id
        device = self._speller.at(statement)
        return [
            Entry(
                EntryKind.VARIABLE,
                statement.excerpt,
                name,
                device,
                binding.lineno,
                holder=shape_of(value),
            )
        ]
