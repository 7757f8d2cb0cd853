"""`devguard fix`: prints a patch for a program's device faults, verified by running it."""

import importlib.util
import math
import os
import shlex
import signal
import sys
import textwrap
from pathlib import Path

from _devguard import _native
from _devguard.commands.report import MAX_REPORT_BYTES
from _devguard.config.settings import read_json_text
from _devguard.errors import OptionError, print_line
from _devguard.fix import notebook, speed, wording
from _devguard.fix.plans import Planner, by_cause
from _devguard.fix.protocol import Setup, name_of
from _devguard.fix.runs import Program, Run
from _devguard.fix.sandbox import Sandbox
from _devguard.fix.search import Search
from _devguard.fix.sources import Sources, Version, real_path, root_of
from _devguard.fix.trials import NO_GPU, Trials
from _devguard.reports.results import Report, TextEdit

DEFAULT_TIMEOUT_SECONDS = 600
OUTPUT_LINES_SHOWN = 12
# It sets these itself for each run.
RESERVED_OPTIONS = ["mode", "report", "summary"]
FLAGS = [
    ("--write", "", "apply the patch"),
    (
        "--speed",
        "",
        "also try the advice, and keep what changes no result and measurably saves time",
    ),
    ("--steps", "N", "end each run after N optimizer steps"),
    ("--timeout", "SECONDS", f"the limit for one run. Default: {DEFAULT_TIMEOUT_SECONDS}."),
    ("--writable", "PATH", "let the program really write below this path. May be repeated."),
    ("--from", "REPORT", "take the safe edits from a saved report, and run nothing"),
    ("--unsafe", "", "with --from, also take the edits that could change the result"),
]

NO_FAULT_LEFT, FAULTS_LEFT, CANNOT_TELL = range(3)


class _CannotTell(Exception):
    pass


def _say(text: str) -> None:
    print_line(f"devguard: {text}")


def _hand_over(sources: Sources, version: Version, write: bool) -> None:
    diff = sources.diff(version)
    sys.stdout.buffer.write(_native.printable(diff) if sys.stdout.isatty() else diff)
    sys.stdout.flush()
    if write and version:
        try:
            sources.write(version)
        except (OSError, ValueError) as error:
            raise _CannotTell(f"nothing was written: {error}.") from None
        _say(f"wrote {wording.listed([os.path.relpath(path) for path in version])}.")
    elif (root := os.path.relpath(root_of(version))) != ".":
        _say(
            "the patch changes a file outside this folder, so apply it with "
            f"`git -C {shlex.quote(root)} apply`, or use --write."
        )


def _from_report(path: Path, write: bool, takes_unsafe: bool) -> int:
    try:
        report = Report(_native.read_report(read_json_text(path, MAX_REPORT_BYTES)))
    except (OSError, ValueError) as error:
        raise _CannotTell(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    faults = [f for f in report.findings if f.severity != "advice" and not f.known]
    _say(wording.causes(faults) if faults else "the report has no device faults.")
    sources, left = Sources(), []
    edits: list[TextEdit] = []
    for cause in by_cause(faults):
        first = cause[0]
        try:
            if not first.edits:
                raise ValueError("the report has no edit for it")
            sources.patched({}, [*edits, *first.edits])
            if not takes_unsafe and not all(edit.safe for f in cause for edit in f.edits):
                raise ValueError("its edit could change the result. --unsafe takes it anyway")
            edits += first.edits
        except ValueError as reason:
            left.append(f"left {wording.place(first.site.file, first.site.line)}: {reason}.")
    _hand_over(sources, sources.patched({}, edits), write)
    if edits:
        unsafe = sorted({wording.place(edit.file, edit.line) for edit in edits if not edit.safe})
        warning = f" Check {wording.listed(unsafe)}: it could change the result." if unsafe else ""
        _say(f"this patch is untested, because nothing was run.{warning}")
    for line in left:
        _say(line)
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


def _first_run(trials: Trials) -> Run:
    first = trials.run({}, "as it is, with repairs", Setup())
    _check_first_run(first, trials.program)
    if first.faults and any(log.has_compiled for log in first.logs):
        # A repair breaks the graph and a cure does not, so the two round and draw differently.
        trials.program.is_eager = True
        eager = trials.run({}, "without torch.compile, whose results cannot be compared", Setup())
        if eager.faults and eager.completed >= first.completed:
            return eager
        trials.program.is_eager = False
    return first


def _speed_up(trials: Trials, start: Run) -> tuple[Version, list[str]]:
    """The fastest version that has kept the results, and what there is to say about it."""
    searching = speed.SpeedSearch(trials, start)
    if not searching.outcome.candidates:
        return start.version, ["no advice has an edit, so there is nothing to time."]
    try:
        outcome = searching.improve()
    except speed.TimingError as reason:
        return start.version, [f"no advice is applied, because {reason}"]
    return outcome.version, wording.speed_outcome(trials, start, outcome)


def _by_running(program: Program, sources: Sources, write: bool, for_speed: bool) -> int:
    trials = Trials(program, sources, lambda text: _say(sources.with_cells(text)))
    first = _first_run(trials)
    planner = Planner(sources)
    trials.lacks_gpu = any(fault.cause == NO_GPU for fault in first.faults)
    if not first.faults:
        trials.progress("no device faults.")
    elif not first.hint_failure:  # Untraced findings would each count as a cause.
        trials.progress(wording.causes(first.faults, planner.propose(first)))
    search = Search(trials, planner, trials.reference(first, "repaired"))
    best = search.improve()
    if not first.completed:
        best.comparison.gaps["the program stopped at a fault"]["the later results"] = None
    left = [
        wording.left(
            finding,
            name_of(trials.line_of(best.run, finding)),
            search.reason(best.run, finding),
        )
        for finding, *_ in by_cause(best.run.faults)
    ]
    version, remarks = best.run.version, wording.held_draws(trials, best.run)
    if version and not left:
        strict = trials.run(version, "patched, in strict mode", Setup("strict", surveys=False))
        if not strict.completed or strict.faults:
            left.append(f"no fault is left, but strict mode fails: {strict.last_line}")
    if version:
        remarks += wording.what_remains(trials, first, best.run) * (not trials.lacks_gpu)
        remarks.append(wording.verdict(best, not left, trials.lacks_gpu))
    if for_speed and left:
        remarks.append("the advice is only tried once no fault is left.")
    elif for_speed:
        version, about_speed = _speed_up(trials, best.run)
        remarks += about_speed
    _hand_over(trials.sources, version, write)
    for line in (*remarks, *left):
        trials.progress(line)
    return FAULTS_LEFT if left else NO_FAULT_LEFT


def _command_for_notebook(sources: Sources, file: str, *arguments: str) -> list[str]:
    if arguments:
        raise _CannotTell("a notebook takes no arguments. Put the flags before its name.")
    if not all(map(importlib.util.find_spec, ("nbclient", "ipykernel"))):
        raise _CannotTell("for a notebook, run `pip install nbclient ipykernel` first.")
    try:
        sources.content(real_path(file))
    except (OSError, ValueError) as error:
        raise _CannotTell(f"cannot read {file}: {getattr(error, 'strerror', error)}.") from None
    return [sys.executable, "-P", "-m", "_devguard.fix.notebook_run", file]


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
    if "unsafe" in flags and "from" not in flags:
        raise OptionError("devguard: --unsafe goes with --from. A run proves unsafe edits itself.")
    if "" in writable:
        raise OptionError("devguard: --writable needs a path.")
    steps = int(_positive(flags, "steps", int, 0))
    timeout = _positive(flags, "timeout", float, DEFAULT_TIMEOUT_SECONDS)
    # The program has a session of its own, so these would not reach it.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    sources = Sources()
    try:
        if "from" in flags:
            return _from_report(Path(flags["from"]), "write" in flags, "unsafe" in flags)
        paths = [Path(path).expanduser() for path in writable]
        if command[0] == sys.executable and "".join(command[1:2]).endswith(notebook.SUFFIX):
            command = _command_for_notebook(sources, *command[1:])
        with Sandbox(command, timeout, paths) as sandbox:
            # The command is not shown, because its arguments may hold a token.
            opening = "this runs the program several times, each on a private copy of your files"
            opening += ", except below the writable paths." if writable else "."
            for line in (opening, *sandbox.caveats):
                _say(line)
            program = Program(sandbox, steps, timeout, paths)
            return _by_running(program, sources, "write" in flags, "speed" in flags)
    except OSError as error:
        _say(f"cannot run {command[0] if command else 'fix'}: {error.strerror}.")
        return CANNOT_TELL
    except _CannotTell as reason:
        _say(sources.with_cells(str(reason)))
        return CANNOT_TELL
    except KeyboardInterrupt:
        _say("interrupted.")
        return 128 + signal.SIGINT
