"""devguard's implementation. Unlike `devguard`, importing this package arms nothing.

PYTEST_DONT_REWRITE: the preload imports it before pytest can, and pytest would warn of that.
"""

import os

# Where the process began. The preload imports this before the program can change directory.
try:
    START_FOLDER = os.getcwd()
except OSError:
    START_FOLDER = ""
