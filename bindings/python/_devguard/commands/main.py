"""The `devguard` command."""

import argparse
import os
import signal
import sys
from pathlib import Path

from _devguard import _native, paths
from _devguard.commands import report as report_command
from _devguard.config import compiler, settings
from _devguard.doctor import command as doctor_command
from _devguard.errors import OptionError

LIBRARY = Path(paths.PRELOAD_LIBRARY)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="devguard", description="A tensor-device guard.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run a program under the guard",
        usage="devguard run [--OPTION VALUE]... (SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND)",
    )
    for name, default, text in _native.option_table():
        text += f" Default: {default}." if default else ""
        run.add_argument("--" + name.replace("_", "-"), help=text.replace("%", "%%"))
    commands.add_parser("lib", help="print the path of the library to preload")
    commands.add_parser("build", help="compile ahead for the installed torch")
    report_command.add_arguments(commands.add_parser("report", help="merge and show saved reports"))
    doctor_command.add_arguments(commands.add_parser("doctor", help="check the whole CUDA stack"))
    return parser


def _split_flags(words: list[str]) -> tuple[dict[str, str], list[str]]:
    # Not argparse: the option table judges the names, and the program's own flags stay untouched.
    flags = {}
    while words and words[0].startswith("--") and words[0] != "--":
        name, equals, value = words.pop(0)[2:].partition("=")
        if not equals and not words:
            raise OptionError(f"devguard: --{name} needs a value.")
        flags[name] = value if equals else words.pop(0)
    return flags, words


def _run(words: list[str]) -> int:
    flags, words = _split_flags(words)
    given = [(f"--{name}", name, value) for name, value in flags.items()]
    for _, name, value in given:
        os.environ[settings.PREFIX + name.strip().upper().replace("-", "_")] = value
    settings.resolve([*given, *settings.ambient()])
    command = words[1:] if words[:1] == ["--"] else [sys.executable, *words]
    if not words or not command:
        raise OptionError("devguard: name a script to run, or a command after --.")

    preload = str(LIBRARY)
    if " " in preload or ":" in preload:
        # LD_PRELOAD splits at these, but the loader's search path takes spaces.
        _add_to("LD_LIBRARY_PATH", str(LIBRARY.parent))
        preload = LIBRARY.name
    _add_to("LD_PRELOAD", preload, last=True)
    # Python ignores these two, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # The program takes over this process, and with it the signals and the exit status.
        os.execvp(command[0], command)
    except OSError as error:
        print(f"devguard: cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _add_to(variable: str, entry: str, last: bool = False) -> None:
    present = os.environ.get(variable, "")
    if entry not in present:
        entries = [present, entry] if last else [entry, present]
        os.environ[variable] = ":".join(filter(None, entries))


def _build() -> int:
    options = settings.resolve(settings.ambient())
    try:
        libraries = compiler.build(["torch", "simulator"], options.cache)
    except ImportError as error:
        raise compiler.BuildError(f"{error}. Install torch first.") from None
    print(f"devguard: ready in {libraries['torch'].parent}", file=sys.stderr)
    return 0


def main() -> int:
    words = sys.argv[1:]
    try:
        if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
            return _run(words[1:])
        arguments = _parser().parse_args(words)
        if arguments.command == "build":
            return _build()
        if arguments.command == "doctor":
            return doctor_command.main(arguments)
        if arguments.command == "report":
            return report_command.main(arguments)
    except OptionError as error:
        print(error, file=sys.stderr)
        return 2
    except compiler.BuildError as error:
        print(f"devguard: {error}", file=sys.stderr)
        return 1
    print(LIBRARY)
    return 0
