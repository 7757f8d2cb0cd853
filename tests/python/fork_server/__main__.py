"""Usage: python -m fork_server COMMAND...  Runs the command, with its Python programs forked."""

import os
import subprocess
import sys

from fork_server import serving

with serving() as variables:
    status = subprocess.call(sys.argv[1:], env=os.environ | variables)
sys.exit(status)
