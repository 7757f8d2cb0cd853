"""devguard's implementation. Unlike `devguard`, importing this package arms nothing.

PYTEST_DONT_REWRITE: the preload imports it before pytest can, and pytest would warn of that.
"""

import os
import sys


def _start_folder() -> str:
    """The preload asks before the program runs. A plain import may come after an os.chdir(), but
    Python has joined the script's name to the folder of that time."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    given = os.sep + "".join(getattr(sys, "argv", [])[:1])
    if os.path.isabs(script) and script.endswith(given):
        return script[: -len(given)] or os.sep
    try:
        return os.getcwd()
    except OSError:
        return ""


START_FOLDER = _start_folder()
