"""Spells a GPU the way the program does, at a given statement."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from _devguard import _native
from _devguard.causes.scene import Running, Scene, mentions, paths_in
from _devguard.objects.ownership import state_of
from _devguard.objects.values import fields, is_gpu_tensor, is_module, is_tensor
from _devguard.parsing import parse_expression
from _devguard.source import edits, flow, index
from _devguard.source.edits import Patch
from _devguard.source.frames import MISSING
from _devguard.source.index import Source

MAX_MOVES = 40  # Of the program's own, looked at for one spelling.
MAX_STATEMENTS = 60  # Looked at for a place to insert a move.

# How far each kind of spelling is from what an author would write, in tenths of an edit.
OWN, VARIABLE, TENSOR, LITERAL, MODULE = 0, 1, 2, 3, 4
FAR_LITERAL, CONDITIONAL, SCRIPT_ONLY, INVENTED = 5, 3, 6, 400
BYSTANDER = 2  # Added for a tensor or module that has nothing to do with the statement.
JOINS_OWN_MOVES = -1

MOVE = "\0"  # Stands for `.to(device)` in a statement. No source can have it.


@dataclass(frozen=True)
class Spelling:
    blemish: int
    device: str
    is_cuda_call: bool = False  # The program writes `.cuda()`.
    condition: str = ""  # The program's own test for a GPU.

    @property
    def move(self) -> str:
        return ".cuda()" if self.is_cuda_call and not self.condition else f".to({self.device})"

    @property
    def blemish_of_statement(self) -> int:
        """An `if` of its own reads better than a conditional expression."""
        return self.blemish - 2 * bool(self.condition)

    def statement(self, text: str) -> str:
        """`text` has MOVE in place of the method call."""
        if self.condition:
            return f"if {self.condition}:\n    {text.replace(MOVE, '.cuda()')}"
        return text.replace(MOVE, self.move)


def device_of(at: Running, node: ast.expr) -> Any:
    """The device that the expression names. None if it names none, and MISSING if unknown."""
    value = at.value(node)
    if isinstance(node, ast.Attribute) and value is MISSING and node.attr == "device":
        owner = at.value(node.value)
        # Lightning's property reads a private attribute.
        value = owner.device if is_tensor(owner) else fields(owner).get("_device", MISSING)
    if isinstance(node, ast.Call) and flow.qualified(at.file, node.func) == "torch.device":
        value = at.value(node.args[0]) if len(node.args) == 1 else MISSING
    return as_device(value) if value is not MISSING else MISSING


def as_device(value: object) -> str | None:
    text = str(value) if type(value) in (str, torch.device) else None
    if text != "cuda":
        return text
    has_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return f"cuda:{torch.cuda.current_device() if has_started else 0}"


def has_move(node: ast.AST) -> bool:
    return any(map(index.is_move, index.calls_in(node)))


def _condition_around(file: Source, node: ast.AST) -> ast.If | ast.IfExp | None:
    """The innermost `if`, unless the node is in its `else`."""
    for inner in file.ancestors(node):
        outer = file.parents.get(inner)
        if isinstance(outer, ast.If | ast.IfExp) and inner is not outer.test:
            body = outer.body if isinstance(outer.body, list) else [outer.body]
            return outer if inner in body else None
    return None


@functools.lru_cache(index.MAX_PARSED_FILES)
def _gpu_tests(file: Source) -> set[str]:
    """The conditions that are there to call `.cuda()`: that do little else, or guard every call."""
    conditions = [_condition_around(file, call) for call in file.find("call", "cuda")[:MAX_MOVES]]
    texts = {ast.unparse(each.test) if each else "" for each in conditions}
    tests = set()
    for each in filter(None, conditions):
        names = list(map(index.function_name, index.calls_in(each)))
        others = each.orelse if isinstance(each.orelse, list) else [each.orelse]
        if _is_main_test(each) or any(map(has_move, others)):
            continue
        if len(texts) == 1 or 2 * names.count("cuda") >= len(names) or _asks_torch(file, each.test):
            tests.add(ast.unparse(each.test))
    return tests


def _asks_torch(file: Source, test: ast.expr) -> bool:
    value = flow.only_value(file, test) or test
    return flow.qualified(file, getattr(value, "func", value)) == "torch.cuda.is_available"


def _is_main_test(condition: ast.If | ast.IfExp) -> bool:
    return "__name__" in ast.unparse(condition.test)


def gpu_test_around(file: Source, node: ast.AST) -> ast.If | ast.IfExp | None:
    """The program's own test for a GPU, if the node is right under one."""
    condition = _condition_around(file, node)
    return condition if condition and ast.unparse(condition.test) in _gpu_tests(file) else None


def _given(file: Source, target: ast.AST) -> ast.expr | None:
    return (
        flow.default_of(file, target)
        if isinstance(target, ast.arg)
        else flow.value_of(file, target)
    )


def may_be_no_tensor(file: Source, path: ast.expr) -> bool:
    """Whether the source shows that it can be None or a number here."""
    if isinstance(path, ast.IfExp):
        return any(may_be_no_tensor(file, side) for side in (path.body, path.orelse))
    if not isinstance(path, ast.Name | ast.Attribute):
        return isinstance(path, ast.Constant)
    text = ast.unparse(path)
    tests = (n.test for n in file.ancestors(path) if isinstance(n, ast.If | ast.IfExp))
    if any(ast.unparse(each) == text for test in tests for each in paths_in(test)):
        return False
    values = [_given(file, target) for target in flow.targets_of(file, path)]
    # `None` in an attribute only holds its place, and `total = 0` is a tensor after `+=`.
    return any(
        isinstance(value, ast.Constant | ast.IfExp)
        and may_be_no_tensor(file, value)
        and (isinstance(path, ast.Name) or getattr(value, "value", 0) is not None)
        for value in values
    )


def _is_choice_of_device(file: Source, value: ast.expr | None) -> bool:
    """Such as `torch.device("cuda" if wanted else "cpu")`."""
    if isinstance(value, ast.Call) and flow.qualified(file, value.func) == "torch.device":
        value = next(iter(value.args), None)
    sides = (value.body, value.orelse) if isinstance(value, ast.IfExp) else ()
    return {str(getattr(side, "value", "")).partition(":")[0] for side in sides} == {"cpu", "cuda"}


def _names_met(at: Running) -> list[str]:
    """The variables that the statement's result goes on to meet, and then those that they are made
    from, the nearest first."""
    file, found = at.file, dict.fromkeys(at.statement.names())
    for context, linked in (ast.Store, flow.reads), (ast.Load, flow.definitions):
        for name in (queue := list(found)):
            if isinstance(name.ctx, context) and len(found) < flow.MAX_LINKS:
                others = (each for each in linked(file, name) if isinstance(each, ast.Name))
                for other in others:
                    more = [n for n in index.Statement(file, other).names() if n not in found]
                    found |= dict.fromkeys(more)
                    queue += more
    return [name.id for name in found]


class Devices:
    def __init__(self, scene: Scene, gpu: str = "cuda") -> None:
        """Without a number, `gpu` stands for any."""
        self._scene, self.gpu = scene, gpu
        self._known: dict[ast.stmt, list[Spelling]] = {}

    def _is_gpu(self, device: object) -> bool:
        return type(device) is str and self.gpu in (device, device.partition(":")[0])

    def at(self, file: Source, node: ast.AST, prefer_tensor: bool = False) -> Spelling:
        """In a layer, a tensor's own device also holds for copies of the layer on other GPUs."""
        at = self._scene.at(file, node)
        prefer_tensor &= at.is_in_layer
        return min(
            self._all(at), key=lambda s: -1 if prefer_tensor and s.blemish == TENSOR else s.blemish
        )

    def for_statement(self, file: Source, node: ast.AST) -> Spelling:
        """For a new statement before this one."""
        return min(self._all(self._scene.at(file, node)), key=lambda s: s.blemish_of_statement)

    def _all(self, at: Running) -> list[Spelling]:
        if (key := at.statement.node) not in self._known:
            self._known[key] = [*self._own_moves(at), *self._variables(at), self._invented(at)]
        return self._known[key]

    def insert_move(
        self, file: Source, first: ast.stmt | None, name: str, text: str
    ) -> tuple[Patch, int]:
        """Before `first` or a later statement of its block, but before `name` is read again.

        Also gives the blemish. Beside the program's own moves is best, and then the earliest place.
        """
        options: list[tuple[int, Patch]] = []
        statement, has_good_one = first, False
        for distance in range(MAX_STATEMENTS):
            if statement is None:
                break
            if not has_good_one:
                spelling = self.for_statement(file, statement)
                earlier, line = file.neighbour(statement, -1), spelling.statement(text)
                patch = edits.insert_after(file, earlier, line) if earlier else None
                patch = patch or edits.insert_before(file, statement, line)
                options.append((spelling.blemish_of_statement + bool(distance), patch))
                has_good_one = bool(patch) and spelling.blemish_of_statement <= VARIABLE
            if (
                isinstance(statement, ast.If)
                and gpu_test_around(file, statement.body[0])
                and not mentions(statement.test, name)
                and self._scene.at(file, statement).value(statement.test) is not False
            ):
                patch = edits.insert_before(file, statement.body[0], text.replace(MOVE, ".cuda()"))
                options.append((JOINS_OWN_MOVES, patch))
            # What is running may read it as a global.
            running = self._scene.running_in(file.scope(statement))
            if mentions(statement, name) or (
                running and file.contains(statement, running.statement.node)
            ):
                break
            statement = file.neighbour(statement, 1)
        blemish, patch = min((o for o in options if o[1]), key=lambda o: o[0], default=(0, []))
        return patch, blemish

    def _blemish_of_name(self, at: Running, path: ast.expr) -> int | None:
        """None unless it has, at that statement, the value that it has in the frame."""
        file, node, name = at.file, at.statement.node, index.root_name(path)
        home = flow.home_of(file, name, node)
        if home is None:
            return 0 if file.find("import", name) or not file.find("binding", name) else None
        bindings, is_certain = flow.reaching(file, name, node)
        running = self._scene.running_in(home)
        if home is file.scope(node):
            now = flow.reaching(file, name, running.statement.node)[0] if running else bindings
            # A name that is only set further down is a variable of a later turn.
            if not is_certain or not set(bindings) & set(now):
                return None
            if running and self._is_moved_since(at, running, path, now):
                return None
        elif not bindings or not (
            self._scene.running_in(file.scope(node)) or bindings[0].lineno < node.lineno
        ):
            return None
        stores = [
            file.find("target", ast.unparse(part), file.scope(node))
            for part in ast.walk(path)
            if isinstance(part, ast.Attribute)
        ]
        if any(
            each and index.end_of(file.statement(each[0])) > index.start_of(node) for each in stores
        ):
            return None
        return 0 if is_certain else SCRIPT_ONLY

    @staticmethod
    def _is_moved_since(at: Running, now: Running, path: ast.expr, seen: list[Any]) -> bool:
        """Whether the lines down to the running one may have taken it to the GPU."""
        file, lines = at.file, range(at.statement.line, now.statement.line)
        if any(b.lineno in lines and has_move(file.statement(b)) for b in seen):
            return True
        value = at.value(path)
        if not is_module(value) or not (state := state_of(value)):
            return False
        for site, *_ in _native.where(state[0])[1][-1:]:
            if (site[0], site[2]) == (file.file, now.frame.code.co_name):
                return site[1] in lines
        # Another function has moved it, which may be one that these lines give it to.
        reads = file.find("name", index.root_name(path), at.statement.scope)
        takers = (file.parents[read] for read in reads if read.lineno in lines)
        return any(isinstance(each, ast.Call | ast.keyword) for each in takers)

    def _own_moves(self, at: Running) -> Iterator[Spelling]:
        file, node = at.file, at.statement.node
        if (test := gpu_test_around(file, node)) and self._holds(at, test.test):
            yield Spelling(OWN, '"cuda"', True)
        for call in index.nearest(file.find("moves", ""), node.lineno, MAX_MOVES):
            argument, test = index.device_argument(call), gpu_test_around(file, call)
            is_cuda_call = argument is None and index.function_name(call) == "cuda"
            if is_cuda_call or isinstance(argument, ast.Constant):
                if not self._is_gpu(as_device(getattr(argument, "value", "cuda"))):
                    continue
                literal = file.text_of(argument) if argument else '"cuda"'
                conditions = [n for n in file.ancestors(call) if isinstance(n, ast.If | ast.IfExp)]
                if all(map(_is_main_test, conditions)):
                    # A layer or a helper may also serve code that runs on the CPU.
                    is_beside = file.scope(call) is file.scope(node)
                    yield Spelling(LITERAL if is_beside else FAR_LITERAL, literal, is_cuda_call)
                elif test and self._holds(at, test.test):
                    condition = file.text_of(test.test)
                    yield Spelling(
                        CONDITIONAL, f'"cuda" if {condition} else "cpu"', True, condition
                    )
            elif argument and index.is_path(argument):
                device = device_of(at, argument)
                is_unknown = device is MISSING and file.scope(call) is file.scope(node)
                if self._is_gpu(device) or (
                    is_unknown and (file.file, call.lineno) in self._uploads
                ):
                    is_tensors = is_tensor(at.value(getattr(argument, "value", argument)))
                    if (blemish := self._blemish_of_name(at, argument)) is not None:
                        yield Spelling(blemish + TENSOR * is_tensors, file.text_of(argument))

    def _holds(self, at: Running, test: ast.expr) -> bool:
        """Whether the condition means at that statement what it means where it stands."""
        paths = [path for path in paths_in(test) if not flow.qualified(at.file, path)]
        return at.value(test) is not False and all(
            self._blemish_of_name(at, path) is not None and type(at.value(path)) in (bool, int)
            for path in paths
        )

    @functools.cached_property
    def _uploads(self) -> set[tuple[str, int]]:
        """The lines that have moved something to the GPU which is still there."""
        held = (state_of(v)[:1] if is_module(v) else [v] for v in self._scene.objects)
        moves = (_native.where(t)[1] for tensors in held for t in tensors if is_gpu_tensor(t))
        return {site[:2] for each in moves for site, _, target, _ in each if self._is_gpu(target)}

    def _variables(self, at: Running) -> Iterator[Spelling]:
        file, scope = at.file, at.statement.scope
        running = self._scene.running_in(scope)
        # The variables of a function that has returned are gone, but its source may show a device.
        for statement in () if running else getattr(scope, "body", ()):
            for target in getattr(statement, "targets", ()):
                is_device = _is_choice_of_device(file, flow.value_of(file, target))
                if is_device and self._blemish_of_name(at, target) is not None:
                    yield Spelling(VARIABLE, ast.unparse(target))
        read = running.statement.expressions() if running else []
        named = {
            ast.unparse(n): at.value(n)
            for n in read
            if index.is_path(n)
            and isinstance(getattr(n, "ctx", None), ast.Load)
            and getattr(n, "attr", "") not in ("T", "mT", "data")
        }
        involved = {*named, *map(ast.unparse, at.statement.expressions())}
        variables = at.frame.variables()
        # For another caller, a tensor that the stray never meets may be on another device.
        met = [name for name in _names_met(running or at) if is_tensor(variables.get(name))]
        named |= {name: variables[name] for name in (*met, *variables)}
        # A constructor that has returned ran before its layer was moved.
        is_too_early = not running and at.is_in_layer
        best = INVENTED
        for name, value in named.items():
            for blemish, text in self._ways_from(name, value, depth=2):
                # A library's other attributes, such as DataParallel's, may not always be there.
                is_own = text.endswith(".device") or text in at.file.text
                if (
                    not is_own
                    or (blemish >= best and blemish != TENSOR)
                    or (is_too_early and blemish > VARIABLE)
                ):
                    continue
                path = parse_expression(text.removeprefix("next(").partition(".parameters()")[0])
                extra = self._blemish_of_name(at, path)
                if extra is not None and not self._is_optional(at, name):
                    if blemish >= TENSOR and not self._belongs(at, name, name in involved):
                        extra += BYSTANDER
                    best = min(best, blemish + extra)
                    yield Spelling(blemish + extra, text)
                    if best <= VARIABLE:
                        return

    @staticmethod
    def _belongs(at: Running, name: str, is_operand: bool) -> bool:
        """Whether an author would take the device from that variable."""
        file, node = at.file, at.statement.node
        if flow.home_of(file, name.partition(".")[0], node) is not file.scope(node):
            return False
        is_given = any(isinstance(b, ast.arg) for b in flow.reaching(file, name, node)[0])
        return is_operand or is_given or at.is_in_layer or is_module(at.frame.variable(name))

    @staticmethod
    def _is_optional(at: Running, name: str) -> bool:
        """Whether it may still be None or a number."""
        values = (_given(at.file, b) for b in flow.reaching(at.file, name, at.statement.node)[0])
        return any(isinstance(v, ast.Constant) and type(v.value) is not str for v in values)

    def _ways_from(self, name: str, value: object, depth: int) -> Iterator[tuple[int, str]]:
        if self._is_gpu(as_device(value)):
            yield VARIABLE, name
        elif is_tensor(value):
            yield from [(TENSOR, f"{name}.device")] * (
                depth == 2 and self._is_gpu(str(value.device))
            )
        elif depth and not issubclass(type(value), type | type(ast)):
            own = fields(value)
            if "_device" in own and hasattr(type(value), "device"):
                own = {"device": own["_device"]}
            for key, item in own.items():
                if type(key) is str and key.isidentifier() and key[0] != "_":
                    yield from self._ways_from(f"{name}.{key}", item, depth - 1)
            state = state_of(value) if is_module(value) else []
            has_parameter = any(issubclass(type(each), torch.nn.Parameter) for each in state)
            if has_parameter and all(self._is_gpu(str(each.device)) for each in state):
                yield MODULE, f"next({name}.parameters()).device"

    def _invented(self, at: Running) -> Spelling:
        """The program has no name for its GPU here."""
        literal = '"cuda"' if self._is_gpu(as_device("cuda")) else f'"{self.gpu}"'
        if name := flow.spelling_of(at.file, "torch", at.statement.node):
            literal += f' if {name}.cuda.is_available() else "cpu"'
        return Spelling(INVENTED, literal)
