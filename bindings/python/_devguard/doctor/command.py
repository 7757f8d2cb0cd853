"""`devguard doctor`. Every `devguard run` imports this file, so the rest loads on use."""

import argparse
import sys
from pathlib import Path

from _devguard.errors import print_line, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    parser.add_argument(
        "--site",
        type=Path,
        metavar="DIR",
        help="inspect another environment: its root, or its folder of packages",
    )
    parser.add_argument(
        "--probe",
        action="store_true",
        help="also have each framework list its devices and run one operation",
    )


def main(arguments: argparse.Namespace) -> int:
    from _devguard.doctor import verdict
    from _devguard.doctor.packages import Environment

    site = arguments.site
    try:
        environment = Environment.at(site) if site else Environment.current()
    except OSError as error:
        print_line(f"devguard: cannot read --site {site}: {error.strerror}.")
        return 2
    result = verdict.examine(environment, own=not site, with_probe=arguments.probe)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    print(result.to_json() if arguments.json else printable(str(result)))
    return int(result.count("fault") > 0)
