"""`devguard run`: hands this process over to the program, unless a page is due afterwards."""

import os
import signal

from _devguard import paths
from _devguard.config import preload
from _devguard.errors import print_line


def main(command: list[str], html: str | None) -> int:
    preload.add(paths.PRELOAD_LIBRARY, os.environ)
    try:
        if html is not None:
            from _devguard.commands import run_with_page

            return run_with_page.main(command, html)
        # Python ignores these two, and a program would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        # The program takes over this process, and with it the signals and the exit status.
        os.execvp(command[0], command)
    except OSError as error:
        print_line(f"devguard: cannot run {command[0]}: {error.strerror}.")
        return 127 if isinstance(error, FileNotFoundError) else 126
