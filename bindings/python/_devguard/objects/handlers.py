"""Works out from bytecode what would happen to an exception. Source may not be there to read."""

import bisect
import builtins
import contextlib
import dis
import enum
import inspect
import os
import re
import sys
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from _devguard.objects.values import attribute
from _devguard.source.frames import MISSING, Frame, cached_by_identity

OUT_OF_FRAME = -1
_PASS_ON = {"RERAISE", "END_ASYNC_FOR", "CLEANUP_THROW"}
_ALWAYS_JUMP = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_FILLER = {"EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_CALL_PARTS = {"PUSH_NULL", "PRECALL", "CALL"}
_EXITS = [sys.exit, os._exit, *(vars(builtins).get(name, sys.exit) for name in ("exit", "quit"))]
# A subtest's manager hands the error to the test runner, so it is no handler of the program's.
_SUBTESTS = ("TestCase.subTest", "_SubTestContextManager.__exit__")

# The class of an exception. None stands for one that could not be worked out.
Raised = type | None


class _Code:
    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.table = bytecode.exception_entries
        self.carries_on_after: dict[type, bool] = {}
        self.instructions: list[dis.Instruction] = []
        self.index_at: dict[int, int] = {}
        for instruction in bytecode:
            self.index_at[instruction.offset] = len(self.instructions)
            if instruction.opname not in _FILLER:
                self.instructions.append(instruction)
        self.jump_targets = {
            self.index_at[i.argval] for i in self.instructions if i.opcode in dis.hasjrel
        }

    def index_before(self, offset: int) -> int:
        """Of the instruction that this offset lies in. A frame's may point into its caches."""
        return bisect.bisect(self.instructions, offset, key=lambda i: i.offset) - 1

    def handler_of(self, offset: int) -> Any:
        index = bisect.bisect(self.table, offset, key=lambda entry: entry.start) - 1
        return self.table[index] if index >= 0 and offset < self.table[index].end else None

    def surrounds(self, handler: Any, offset: int) -> bool:
        """Whether the instruction lies inside that handler's `try` or `with`."""
        seen = set()
        while (entry := self.handler_of(offset)) and entry.target not in seen:
            seen.add(offset := entry.target)
        return handler.target in seen


_read = cached_by_identity(_Code)


def _matches(classes: object, raised: Raised) -> bool:
    """What cannot be worked out counts as a match: the program is then left alone."""
    if type(classes) is tuple:
        return any(_matches(item, raised) for item in classes)
    if not issubclass(type(classes), type):
        return True
    lineage = type.mro(classes) if raised is None else []  # type: ignore[arg-type]
    return (
        Exception in lineage
        or classes is BaseException
        or classes in getattr(raised, "__mro__", ())
    )


@dataclass
class Step:
    """What the innermost handler around one instruction does with an exception."""

    with_depth: int = -1  # For a `with` block: where its manager is on the frame's stack.
    may_end: bool = False  # It swallows the exception, or exits.
    carries_on: bool = False  # The program may then go on, or end with success.
    raises: list[tuple[int, Raised]] = field(default_factory=list)  # With the offset.
    constant: bool = True  # The answer holds for every run of this code.


class _Walk:
    """Follows every path through one handler's code."""

    def __init__(self, frame: Frame, raised: Raised) -> None:
        self.frame, self.raised = frame, raised
        self.code = _read(frame.code)
        self.instructions = self.code.instructions
        self.step = Step()

    def run(self, start: int) -> Step:
        # A path that passes the error to sys.excepthook and then exits treats it as uncaught.
        pending, seen = [(start, False)], set()
        while pending:
            if (state := pending.pop()) not in seen:
                seen.add(state)
                index, is_uncaught = state
                is_uncaught |= self._calls(index, sys.excepthook, sys.__excepthook__)
                pending += [(after, is_uncaught) for after in self._successors(index, is_uncaught)]
        return self.step

    def _end(self, carries_on: bool) -> list[int]:
        self.step.may_end = True
        self.step.carries_on |= carries_on
        return []

    def _successors(self, index: int, is_uncaught: bool) -> list[int]:
        instruction = self.instructions[index]
        name = instruction.opname
        # Clean-up code also pops the exception, but then raises it again.
        if name == "POP_EXCEPT" and self.instructions[index + 1].opname != "RERAISE":
            self._end(carries_on=not is_uncaught)
            return [index + 1] if is_uncaught else []
        is_retry = is_uncaught and index == self.code.index_before(self.frame.offset)
        if is_retry or name in ("RETURN_VALUE", "RETURN_CONST"):
            return self._end(carries_on=True)
        if self._calls(index, *_EXITS):
            return self._end(carries_on=not is_uncaught and not self._has_failing_status(index))
        if name in _PASS_ON or name == "RAISE_VARARGS":
            raised = self.raised if name in _PASS_ON or not instruction.arg else self._new(index)
            is_exit = raised is SystemExit and raised is not self.raised
            if is_exit and not is_uncaught and not self._has_failing_status(index):
                return self._end(carries_on=True)
            self.step.raises.append((instruction.offset, raised))
            return []
        if name in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
            return self._enter_clause(index)
        if "PREP_RERAISE_STAR" in (name, instruction.argrepr.removeprefix("INTRINSIC_")):
            # No `except*` clause has matched, so there is something left to raise.
            jump = self._next_jump(index)
            return [
                self._target(jump) if "NOT_NONE" in self.instructions[jump].opname else jump + 1
            ]
        if instruction.opcode not in dis.hasjrel:
            return [index + 1]
        return [self._target(index), *([] if name in _ALWAYS_JUMP else [index + 1])]

    def _target(self, jump: int) -> int:
        return self.code.index_at[self.instructions[jump].argval]

    def _next_jump(self, index: int) -> int:
        while self.instructions[index].opcode not in dis.hasjrel:
            index += 1
        return index

    def _enter_clause(self, index: int) -> list[int]:
        classes = MISSING if index in self.code.jump_targets else self._value(index - 1)[0]
        jump = self._next_jump(index)
        if not _matches(classes, self.raised):
            return [self._target(jump)]
        if self.instructions[index].opname == "CHECK_EXC_MATCH":
            return [jump + 1]
        return self._end(carries_on=True)

    def _value(self, index: int) -> tuple[object, int]:
        """The value of the expression that ends at `index`, and the index before its start."""
        name, argument = self.instructions[index].opname, self.instructions[index].argval
        # Where two paths meet, as after `A if lenient else B`, the value is that of either.
        if name in ("LOAD_ATTR", "BUILD_TUPLE") and index in self.code.jump_targets:
            return MISSING, index
        if name == "LOAD_ATTR":
            owner, index = self._value(index - 1)
            return attribute(owner, argument), index
        if name == "BUILD_TUPLE":
            items, index = [], index - 1
            for position in range(argument):
                merges = position > 0 and index + 1 in self.code.jump_targets
                item, index = (MISSING, index) if merges else self._value(index)
                items.append(item)
            return tuple(items), index
        if name.startswith("LOAD_") and name != "LOAD_CONST" and isinstance(argument, str):
            self.step.constant &= name in ("LOAD_GLOBAL", "LOAD_NAME")
            return self.frame.variable(argument), index - 1
        return MISSING, index

    def _operands(self, index: int) -> list[dis.Instruction]:
        """What a call or a `raise` evaluates first. Empty if the code keeps no columns."""
        span: Any = self.instructions[index].positions
        start = index
        while None not in span and start and _within(self.instructions[start - 1].positions, span):
            start -= 1
        return [i for i in self.instructions[start:index] if i.opname not in _CALL_PARTS]

    def _split_call(self, index: int) -> tuple[object, list[dis.Instruction]]:
        """The value of the dotted name that a call or a `raise` starts with, and what follows."""
        parts = self._operands(index)
        if not parts or parts[0].opname not in ("LOAD_GLOBAL", "LOAD_NAME"):
            return MISSING, []
        value = self.frame.variable(parts.pop(0).argval)
        while parts and parts[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            value = attribute(value, parts.pop(0).argval)
        return value, parts

    def _calls(self, index: int, *functions: object) -> bool:
        if self.instructions[index].opname not in ("CALL", "CALL_FUNCTION_EX"):
            return False
        callee = self._split_call(index)[0]
        return any(callee is function for function in functions)

    def _has_failing_status(self, index: int) -> bool:
        """Whether the argument of an exit is a literal that stands for failure."""
        arguments = self._split_call(index)[1]
        is_literal = len(arguments) == 1 and arguments[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        return is_literal and bool(arguments[0].argval)

    def _new(self, index: int) -> Raised:
        """The class that the `raise` statement at `index` raises."""
        parts = self._operands(index)
        if len(parts) == 1 and parts[0].argval == self._caught_as(index):
            return self.raised
        value: Any = self._split_call(index)[0]
        return value if issubclass(type(value), type) and issubclass(value, BaseException) else None

    def _caught_as(self, index: int) -> object:
        """The name after `as` in the nearest `except` clause above."""
        while index > 0 and self.instructions[index].opname != "CHECK_EXC_MATCH":
            index -= 1
        store = self.instructions[index + 2]
        return store.argval if store.opname.startswith("STORE_") else MISSING


def _within(inner: Any, outer: Any) -> bool:
    return (
        None not in inner
        and (outer.lineno, outer.col_offset) <= (inner.lineno, inner.col_offset)
        and (inner.end_lineno, inner.end_col_offset) <= (outer.end_lineno, outer.end_col_offset)
    )


def step(frame: Frame, offset: int, raised: Raised) -> Step:
    """Where an error of this type goes from that instruction."""
    code = _read(frame.code)
    handler = code.handler_of(offset)
    if handler is None or frame.code.co_qualname in _SUBTESTS:
        return Step(raises=[(OUT_OF_FRAME, raised)])
    start = code.index_at[handler.target]
    if code.instructions[start : start + 2][-1].opname != "WITH_EXCEPT_START":
        return _Walk(frame, raised).run(start)
    index = start
    while code.instructions[index].opname != "RERAISE":
        index += 1
    # A `with` block inside a handler has not been entered yet, so it has no manager to look at.
    depth = handler.depth if code.surrounds(handler, frame.offset) else -1
    return Step(depth, raises=[(code.instructions[index].offset, raised)])


def carries_on_anywhere(code: CodeType, globals: dict[str, Any], raised: type) -> bool:
    """Whether any `except` clause of this code can carry on after such an exception."""
    read = _read(code)
    if raised not in read.carries_on_after:
        frames = (Frame(code, entry.start, globals, {}, is_user=True) for entry in read.table)
        read.carries_on_after[raised] = any(step(f, f.offset, raised).carries_on for f in frames)
    return read.carries_on_after[raised]


class Manager(enum.IntEnum):
    """As in exception_handlers.cc, which tells the user's unreadable ones from a library's."""

    PASSES_ON = 0
    UNREADABLE = 1
    GENERATOR = 3
    EXIT_STACK = 4
    SUPPRESS = 5
    ASSERTION = 6


# Where each keeps the classes that it catches, and its pattern.
_CATCHERS = {
    "RaisesExc": ("expected_exceptions", "match"),
    "RaisesContext": ("expected_exception", "match_expr"),
    "_AssertRaisesContext": ("expected", ""),
    "suppress": ("_exceptions", ""),
}
_CONTEXTLIB = {
    contextlib._GeneratorContextManagerBase: Manager.GENERATOR,
    contextlib._BaseExitStack: Manager.EXIT_STACK,
    contextlib.suppress: Manager.SUPPRESS,
}
# Their other managers pass every exception on, though some forward what another one returns.
_TRUSTED_PACKAGES = {*sys.stdlib_module_names, "torch", "_devguard"}


def _returns_false(code: list[dis.Instruction], index: int, error_class: object) -> bool:
    if code[index].opname == "RETURN_CONST":
        return not code[index].argval
    if code[index].is_jump_target:
        return False
    last = [(i.opname, i.argval) for i in code[max(index - 3, 0) : index]]
    asks_for_success = (
        last[1:] == [("LOAD_CONST", None), ("IS_OP", 0)] and last[0][1] == error_class
    )
    return asks_for_success or last[-1] in (("LOAD_CONST", None), ("LOAD_CONST", False))


def manager_kind(manager: object) -> tuple[Manager, bytes]:
    """For a context manager or an exit function. Also gives the file of an unreadable one."""
    lineage = type(manager).__mro__
    for cls in lineage:
        if cls in _CONTEXTLIB or cls.__name__ in _CATCHERS:
            return _CONTEXTLIB.get(cls, Manager.ASSERTION), b""
    methods = (vars(cls).get(name) for cls in lineage for name in ("__exit__", "__aexit__"))
    function = next((method for method in methods if method is not None), manager)
    while type(function) is FunctionType and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    if type(function) is not FunctionType:
        return Manager.PASSES_ON, b""  # Locks, files and their like, which are written in C.
    if function.__qualname__ in _SUBTESTS:
        return Manager.PASSES_ON, b""
    code = _read(function.__code__).instructions
    error_class = function.__code__.co_varnames[function is not manager :][:1] or (None,)
    passes = str(function.__module__).partition(".")[0] in _TRUSTED_PACKAGES or all(
        _returns_false(code, index, *error_class)
        for index, instruction in enumerate(code)
        if instruction.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
    file = os.fsencode(inspect.getfile(function))
    return Manager.PASSES_ON if passes else Manager.UNREADABLE, file


def _full_text(error: BaseException, *notes: str) -> str:
    return "\n".join([str(error), *getattr(error, "__notes__", []), *notes])


def catcher(
    manager: object, raised: Raised, error: BaseException | None
) -> tuple[bool, bool, object]:
    """Whether suppress, pytest.raises or assertRaises catches the class, whether the error's text
    fits its pattern, and that pattern."""
    names = next(_CATCHERS[c.__name__] for c in type(manager).__mro__ if c.__name__ in _CATCHERS)
    classes, pattern = (getattr(manager, name, None) for name in names)
    if classes == () and not isinstance(manager, contextlib.suppress):
        classes = BaseException  # pytest.raises(match=...) names none.
    fits = pattern is None or error is None or re.search(pattern, _full_text(error)) is not None
    return _matches(classes, raised), fits, pattern


def doctest_expects(frame: Frame) -> bool:
    return getattr(frame.locals.get("example"), "exc_msg", None) is not None


def allows_note(comparison: Any, error: BaseException, note: str) -> bool:
    """Whether the note leaves a passing comparison passing. True compares the whole text."""
    if comparison is True:
        return False
    passes = re.search(comparison, _full_text(error))
    return not passes or re.search(comparison, _full_text(error, note)) is not None
