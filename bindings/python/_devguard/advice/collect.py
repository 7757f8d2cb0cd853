"""Gathers the evidence for all advice rules on one expression."""

from _devguard.advice import indices, libraries, syncs, uploads
from _devguard.advice.evidence import AdviceEvidence
from _devguard.analysis import variables
from _devguard.source.index import Span, Statement, statement_at


def collect(
    span: Span | None, cause: Span | None, host_indices: dict[Span, int], named_calls: str
) -> AdviceEvidence:
    if (statement := statement_at(span)) is None:
        return AdviceEvidence()
    source = statement.source
    loop = variables.loop_around(source, statement.focus)
    return AdviceEvidence(
        statement.excerpt,
        statement.call(),
        Statement(source, loop).excerpt if loop else None,
        variables.torch_spelling(source, statement.focus),
        syncs.collect(statement),
        libraries.collect(statement, named_calls.split()),
        uploads.collect(statement, statement_at(cause)),
        indices.collect(statement, host_indices),
    )
