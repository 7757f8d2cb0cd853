"""Works out from bytecode what would happen to an exception. Source may not be there to read."""

import dis
from typing import Any

from _devguard.objects import MISSING, Frame, attribute

_PASS_ON = {"RERAISE", "RAISE_VARARGS", "END_ASYNC_FOR", "CLEANUP_THROW"}
_ALWAYS_JUMP = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_FILLER = {"EXTENDED_ARG", "NOP", "NOT_TAKEN"}


class _Flow:
    """Follows one type of exception through a frame's handlers."""

    def __init__(self, frame: Frame, error_type: type) -> None:
        self.frame, self.error_type = frame, error_type
        bytecode: Any = dis.Bytecode(frame.code)
        self.table = bytecode.exception_entries
        self.code: list[dis.Instruction] = []
        self.index_at: dict[int, int] = {}
        for instruction in bytecode:
            self.index_at[instruction.offset] = len(self.code)
            if instruction.opname not in _FILLER:
                self.code.append(instruction)
        self.with_depths: list[int] = []
        self.constant = True

    def is_caught(self) -> bool:
        pending, seen = self._raise(self.frame.offset), set()
        while pending:
            index = pending.pop()
            if index in seen:
                continue
            seen.add(index)
            name = self.code[index].opname
            # Clean-up code also pops the exception, but then raises it again.
            popped = name == "POP_EXCEPT" and self.code[index + 1].opname != "RERAISE"
            if popped or name in ("RETURN_VALUE", "RETURN_CONST"):
                return True
            pending += self._successors(index)
        return False

    def _entry(self, offset: int) -> Any:
        return next((entry for entry in self.table if entry.start <= offset < entry.end), None)

    def _raise(self, offset: int) -> list[int]:
        entry = self._entry(offset)
        if entry is None:
            return []
        index = self.index_at[entry.target]
        if [i.opname for i in self.code[index : index + 2]][-1] != "WITH_EXCEPT_START":
            return [index]
        # Deeper slots belong to `with` blocks inside a handler, which have not been entered.
        if entry.depth <= self._entry(self.frame.offset).depth:
            self.with_depths.append(entry.depth)
        return [next(i for i in range(index, len(self.code)) if self.code[i].opname == "RERAISE")]

    def _successors(self, index: int) -> list[int]:
        instruction = self.code[index]
        if instruction.opname in _PASS_ON:
            return self._raise(instruction.offset)
        if instruction.opname == "CHECK_EXC_MATCH":
            classes, _ = self._value(index - 1)
            skipped = self.index_at[self.code[index + 1].argval]
            return [index + 2 if self._matches(classes) else skipped]
        if instruction.opcode not in dis.hasjrel:
            return [index + 1]
        target = self.index_at[instruction.argval]
        return [target] if instruction.opname in _ALWAYS_JUMP else [target, index + 1]

    def _matches(self, classes: object) -> bool:
        if isinstance(classes, tuple):
            return any(map(self._matches, classes))
        # What cannot be worked out counts as a match: the program is then left alone.
        return not isinstance(classes, type) or classes in self.error_type.__mro__

    def _value(self, index: int) -> tuple[object, int]:
        """The value of the expression that ends at `index`, and the index before its start."""
        name, argument = self.code[index].opname, self.code[index].argval
        if name == "LOAD_ATTR":
            owner, index = self._value(index - 1)
            return attribute(owner, argument), index
        if name == "BUILD_TUPLE":
            items, index = [], index - 1
            for _ in range(argument):
                item, index = self._value(index)
                items.append(item)
            return tuple(items), index
        if name.startswith("LOAD_") and name != "LOAD_CONST" and isinstance(argument, str):
            self.constant &= name in ("LOAD_GLOBAL", "LOAD_NAME")
            return self.frame.variable(argument), index - 1
        return MISSING, index


def guards(frame: Frame, error_type: type) -> tuple[bool, list[int], bool]:
    """Whether an `except` would end the error, the stack depths of the `with` blocks around the
    call, and whether the answer holds for every run of this code."""
    flow = _Flow(frame, error_type)
    return flow.is_caught(), flow.with_depths, flow.constant
