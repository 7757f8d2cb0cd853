"""`devguard fix`: prints a patch for a program's device faults, verified by running it."""

import math
import os
import shlex
import signal
import sys
import textwrap
from pathlib import Path

from _devguard import _native
from _devguard.commands.report import MAX_REPORT_BYTES, printable
from _devguard.config.settings import read_json_text
from _devguard.errors import OptionError
from _devguard.fix import speed
from _devguard.fix.reference import Reference
from _devguard.fix.runs import Program, Run
from _devguard.fix.search import MAX_RUNS, Search, by_cause
from _devguard.fix.sources import Sources, Version
from _devguard.reports.results import Finding, Report, TextEdit

DEFAULT_TIMEOUT_SECONDS = 600
OUTPUT_LINES_SHOWN = 12
# It sets these itself for each run.
RESERVED_OPTIONS = ["mode", "report", "summary"]
FLAGS = [
    ("--write", "", "apply the verified edits"),
    (
        "--speed",
        "",
        "also try the advice, and keep what changes no result and measurably saves time",
    ),
    ("--steps", "N", "end each run after N optimizer steps"),
    ("--timeout", "SECONDS", f"the limit for one run. Default: {DEFAULT_TIMEOUT_SECONDS}."),
    ("--from", "REPORT", "take the edits from a saved report, and run nothing"),
]

NO_FAULT_LEFT, FAULTS_LEFT, CANNOT_TELL = range(3)


class _CannotTell(Exception):
    pass


def _say(text: str) -> None:
    print("devguard:", printable(text), file=sys.stderr, flush=True)


def _count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _place(file: str, line: int) -> str:
    return f"{os.path.relpath(file) if os.path.isabs(file) else file}:{line}"


def _describe_causes(findings: list[Finding]) -> str:
    causes = by_cause(findings)
    lines = [f"{_count(len(causes), 'cause')}, {_count(len(findings), 'finding')}"]
    for cause in causes:
        first, place = cause[0], cause[0].edit or cause[0].site
        sites = [_place(f.site.file, f.site.line) for f in cause]
        text = " ".join(first.message.splitlines())
        lines.append(f"  {_place(place.file, place.line)}  {text} It fails at {_listed(sites)}.")
        if first.hint and not first.edits:
            lines.append(textwrap.indent(first.hint, "    "))
    return "\n".join(lines)


def _hand_over(sources: Sources, version: Version, write: bool) -> None:
    sys.stdout.buffer.write(sources.diff(version))
    sys.stdout.flush()
    if write and version:
        try:
            sources.write(version)
        except (OSError, ValueError) as error:
            raise _CannotTell(f"nothing was written: {error}.") from None
        _say(f"wrote {_listed([os.path.relpath(path) for path in version])}.")


def _from_report(path: Path, write: bool) -> int:
    try:
        report = Report(_native.read_report(read_json_text(path, MAX_REPORT_BYTES)))
    except (OSError, ValueError) as error:
        raise _CannotTell(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    faults = [f for f in report.findings if f.severity != "advice" and not f.known]
    _say(_describe_causes(faults) if faults else "the report has no device faults.")
    sources, left = Sources(), 0
    edits: list[TextEdit] = []
    for first, *_ in by_cause(faults):
        try:
            if not first.edits:
                raise ValueError("the report has no edit for it")
            sources.patched({}, [*edits, *first.edits])
            edits += first.edits
        except ValueError as reason:
            left += 1
            _say(f"left {_place(first.site.file, first.site.line)}: {reason}.")
    _hand_over(sources, sources.patched({}, edits), write)
    if edits:
        unsafe = sorted({_place(edit.file, edit.line) for edit in edits if not edit.safe})
        warning = (
            f" Check {_listed(unsafe)}, where an edit might change the result." if unsafe else ""
        )
        _say(f"this patch is untested, because nothing was run.{warning}")
    return FAULTS_LEFT if left else NO_FAULT_LEFT


def _check_first_run(run: Run, program: Program) -> None:
    output = textwrap.indent("\n".join(run.output.splitlines()[-OUTPUT_LINES_SHOWN:]), "  ")
    if run.status is None:
        raise _CannotTell(
            f"the program ran for more than {program.timeout:g} s, and was stopped. "
            "Shorten it with --steps, or raise --timeout."
        )
    if not run.completed and not run.stopped_at_fault:
        raise _CannotTell(
            f"the program fails for another reason, with status {run.status}:\n{output}"
        )
    if not run.guarded:
        raise _CannotTell("the program has loaded no GPU library in a Python that devguard guards.")


def _what_was_compared(reference: Reference, patched: Run) -> str:
    losses, reads = reference.counts[0], min(reference.counts[1], len(patched.reads))
    parts = [_count(losses, "loss", "losses")] * (losses > 0) + [_count(reads, "host value")] * (
        reads > 0
    )
    verb = "equals that" if losses + reads == 1 else "equal those"
    equal = f"{_listed(parts)} {verb} of the {reference.name} run" if parts else ""
    if not reference.is_repeatable:
        doubt = "two runs of the same code differ"
    elif not reference.run.completed:
        doubt = "the program stopped before the patch"
    else:
        return equal or "there were no losses or host values to compare"
    return (
        f"{equal}. Later results were not compared, because {doubt}"
        if equal
        else f"results were not compared, because {doubt}"
    )


def _speed_up(search: Search, start: Run) -> tuple[Version, list[str]]:
    """The fastest version that could be verified, and what there is to say about it."""
    searching = speed.SpeedSearch(search, start)
    if not searching.outcome.candidates:
        return start.version, ["no advice has an edit, so there is nothing to time."]
    try:
        outcome = searching.improve()
    except speed.TimingError as reason:
        return start.version, [f"no advice is applied, because {reason}"]
    remarks = []
    for candidate in outcome.candidates:
        first = candidate.findings[0]
        _, file, line = search.line_of(start, first)
        decision = "kept" if candidate in outcome.kept else "dropped"
        remarks.append(
            f"{decision} the edit for {first.rule} at {_place(file, line)}: {candidate.verdict}."
        )
    if not (outcome.kept and outcome.speedup and outcome.compared):
        return start.version, [*remarks, "no edit made the program measurably faster."]
    device = (
        "the simulated GPU, which says little about a real one" if start.simulated else "the GPU"
    )
    begin = "the first optimizer step" if outcome.timed_from_step else "`import torch`"
    return outcome.version, [
        *remarks,
        f"speed-up {speed.describe(outcome.speedup)} on {device}: the median and range of "
        f"{outcome.pairs} alternating pairs of runs, timed from {begin} to the end.",
        f"with these edits, {_what_was_compared(*outcome.compared)}.",
    ]


def _by_running(program: Program, write: bool, for_speed: bool) -> int:
    _say(
        f"this runs `{shlex.join(program.command)}` several times: 3 for one cause, at most "
        f"{MAX_RUNS + 2}{', and up to 60 more for the advice' * for_speed}. "
        "Whatever the program writes, it writes each time."
    )
    sources = Sources()
    search = Search(program, sources, _say)
    try:
        first = search.run({}, "as it is, with repairs")
    except OSError as error:
        raise _CannotTell(f"cannot run {program.command[0]}: {error.strerror}.") from None
    _check_first_run(first, program)
    device = "the simulated GPU" if first.simulated else "the GPU"
    if not first.faults:
        _say("no device faults.")
        if for_speed:
            version, remarks = _speed_up(search, first)
            _hand_over(sources, version, write)
            for remark in remarks:
                _say(remark)
        return NO_FAULT_LEFT
    _say(_describe_causes(first.faults))

    reference = Reference(
        first, lambda: search.run({}, "as it is again, to see whether it repeats")
    )
    best = search.improve(first, reference)
    strict = None if best.faults else search.run(best.version, "patched, in strict mode", "strict")
    passes = strict is not None and strict.completed and not strict.faults
    version, remarks = best.version, []
    if for_speed:
        untried = version, ["the advice is only tried once no fault is left."]
        version, remarks = _speed_up(search, best) if passes else untried
    _hand_over(sources, version, write)
    for finding, *_ in by_cause(best.faults):
        _, file, line = search.line_of(best, finding)
        reason = search.reasons[search.key_of(best, finding)]
        _say(f"left {finding.rule} at {_place(file, line)}: {reason}.")
    if strict and not passes:
        _say(f"no fault is left, but strict mode fails: {strict.last_line}")
    if best.version:
        cured = "strict mode passes" if passes else "each edit removes its fault"
        _say(f"verified on {device}: {cured}, and {_what_was_compared(reference, best)}.")
    for remark in remarks:
        _say(remark)
    return NO_FAULT_LEFT if passes else FAULTS_LEFT


def _positive(flags: dict[str, str], name: str, kind: type, default: float) -> float:
    if (text := flags.get(name)) is None:
        return default
    try:
        if 0 < (value := kind(text)) < math.inf:
            return float(value)
    except ValueError:
        pass
    raise OptionError(
        f"devguard: --{name} needs a {'whole ' * (kind is int)}number above 0, not {text!r}."
    )


def main(flags: dict[str, str], writable: list[str], command: list[str]) -> int:
    """`flags` has those of FLAGS, without their dashes."""
    if ("from" in flags) == bool(command):
        raise OptionError(
            "devguard: name one script, one command after --, or one report with --from."
        )
    if "from" in flags and "speed" in flags:
        raise OptionError("devguard: --speed has to run the program, which --from does not.")
    steps = int(_positive(flags, "steps", int, 0))
    timeout = _positive(flags, "timeout", float, DEFAULT_TIMEOUT_SECONDS)
    # The program has a session of its own, so these would not reach it.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        if "from" in flags:
            return _from_report(Path(flags["from"]), "write" in flags)
        return _by_running(Program(command, steps, timeout), "write" in flags, "speed" in flags)
    except _CannotTell as reason:
        _say(str(reason))
        return CANNOT_TELL
    except KeyboardInterrupt:
        _say("interrupted.")
        return 128 + signal.SIGINT
