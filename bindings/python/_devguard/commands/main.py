"""The `devguard` command."""

import argparse
import os
import sys
from collections.abc import Container
from pathlib import Path

from _devguard import _native, paths
from _devguard.commands import fix as fix_command
from _devguard.commands import report as report_command
from _devguard.commands import run as run_command
from _devguard.config import compiler, output_owner, settings
from _devguard.doctor import command as doctor_command
from _devguard.errors import OptionError, print_line
from _devguard.startup import torch_parts

LIBRARY = Path(paths.PRELOAD_LIBRARY)


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        # Imported here, because it would slow the start of every other command.
        from importlib import metadata

        from _devguard.config.install_source import DISTRIBUTION

        try:
            print("devguard", metadata.version(DISTRIBUTION))
        except metadata.PackageNotFoundError:
            parser.exit(1, "devguard: the version is unknown, because pip did not install it.\n")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="devguard", description="A tensor-device guard.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="run a program under the guard",
        usage="devguard run [--html OUT] [--OPTION VALUE]... "
        "(SCRIPT [ARGS] | -m MODULE [ARGS] | -- COMMAND)",
    )
    run.add_argument("--html", metavar="OUT", help="Write the report as a page when the run ends.")
    fix = commands.add_parser(
        "fix",
        help="print a patch for a program's device faults, verified by running it",
        usage="devguard fix [--write] [--steps N] [--OPTION VALUE]... "
        "(SCRIPT [ARGS] | NOTEBOOK | -m MODULE [ARGS] | -- COMMAND | --from REPORT)",
    )
    for flag, value, text in fix_command.FLAGS:
        if value:
            fix.add_argument(flag, metavar=value, help=text)
        else:
            fix.add_argument(flag, action="store_true", help=text)
    for name, default, text in _native.option_table():
        text += f" Default: {default}." if default else ""
        for command in [run] if name in fix_command.RESERVED_OPTIONS else [run, fix]:
            command.add_argument("--" + name.replace("_", "-"), help=text.replace("%", "%%"))
    commands.add_parser("lib", help="print the path of the library to preload")
    commands.add_parser("build", help="compile ahead for the installed torch")
    report_command.add_arguments(commands.add_parser("report", help="merge and show saved reports"))
    doctor_command.add_arguments(commands.add_parser("doctor", help="check the whole CUDA stack"))
    return parser


def _split_flags(
    words: list[str], switches: Container[str] = ()
) -> tuple[list[tuple[str, str]], list[str]]:
    # Not argparse: the option table judges the names, and the program's own flags stay untouched.
    flags = []
    while words and words[0].startswith("--") and words[0] != "--":
        name, equals, value = words.pop(0)[2:].partition("=")
        if name in switches:
            if equals:
                raise OptionError(f"devguard: --{name} takes no value.")
            equals = "="
        if not equals and not words:
            raise OptionError(f"devguard: --{name} needs a value.")
        flags.append((name, value if equals else words.pop(0)))
    return flags, words


def _export(flags: dict[str, str]) -> None:
    given = [(f"--{name}", name, value) for name, value in flags.items()]
    for _, name, value in given:
        os.environ[settings.PREFIX + name.strip().upper().replace("-", "_")] = value
    output_owner.pass_on_anchors(settings.resolve([*given, *settings.ambient()]))


def _command(words: list[str]) -> list[str]:
    return words[1:] if words[:1] in (["--"], []) else [sys.executable, *words]


def _fix(words: list[str]) -> int:
    switches = [flag[2:] for flag, value, _ in fix_command.FLAGS if not value]
    given, words = _split_flags(words, switches)
    writable = [value for name, value in given if name == "writable"]
    flags = dict(given)
    own = {flag[2:]: flags.pop(flag[2:]) for flag, _, _ in fix_command.FLAGS if flag[2:] in flags}
    if reserved := flags.keys() & fix_command.RESERVED_OPTIONS:
        raise OptionError(f"devguard: fix sets --{min(reserved)} itself.")
    _export(flags)
    return fix_command.main(own, writable, _command(words))


def _run(words: list[str]) -> int:
    given, words = _split_flags(words)
    flags = dict(given)
    html = flags.pop("html", None)
    _export(flags)
    if not (command := _command(words)):
        raise OptionError("devguard: name a script to run, or a command after --.")
    return run_command.main(command, html)


def _build() -> int:
    options = settings.resolve(settings.ambient())
    try:
        libraries = torch_parts.find(compiler.PARTS, options.cache, retry=True)
    except ImportError as error:
        raise compiler.BuildError(f"{error}. Install torch first.") from None
    print_line(f"devguard: ready in {libraries['torch'].parent}")
    return 0


def main() -> int:
    words = sys.argv[1:]
    output_owner.forget_anchors()
    try:
        if words[:1] in (["run"], ["fix"]) and words[1:2] not in (["-h"], ["--help"]):
            return _run(words[1:]) if words[0] == "run" else _fix(words[1:])
        arguments = _parser().parse_args(words)
        if arguments.command == "build":
            return _build()
        if arguments.command == "doctor":
            return doctor_command.main(arguments)
        if arguments.command == "report":
            return report_command.main(arguments)
    except OptionError as error:
        print_line(error)
        return 2
    except compiler.BuildError as error:
        print_line(f"devguard: {error}")
        return 1
    print(LIBRARY)
    return 0
