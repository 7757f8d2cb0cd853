"""stale-graph, for an output that the program keeps: it keeps a copy instead."""

from _devguard.objects.graph_results import HeldResult
from _devguard.source import edits, index
from _devguard.source.edits import Cure


def cure(held: HeldResult) -> Cure:
    statement = index.statement_at(held.span)
    if statement is None or not held.is_tensor:
        return Cure(statement, "Keep a clone() of each tensor in it.")
    return Cure(statement, patches=[edits.append(statement.source, statement.focus, ".clone()")])
