"""Spares test programs the import of torch, by forking them from a process that has it.

A Python that starts with the variables from `serving()` runs client/sitecustomize.py, which passes
its script, streams, folder and environment to server.py. That also works for the runs of
`devguard run` and `devguard fix`. A forked program differs from a new one in three ways: devguard
starts after torch, the process is no descendant of its caller, and Landlock does not confine it.
"""

import contextlib
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

from _devguard import paths

FOLDER = Path(__file__).parent
# Under this name, devguard does not take the server's frames for the user's.
RUN_SERVER = "exec(compile(open({!r}).read(), '<fork server>', 'exec'), {{}})"


@contextlib.contextmanager
def serving():
    name = f"fork-server-{uuid.uuid4()}"
    # The overlay of `devguard fix` has to be loaded from the start. It is idle outside a run.
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {paths.OVERLAY_LIBRARY}".lstrip()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("\0" + name)
        listener.listen()
        code = RUN_SERVER.format(str(FOLDER / "server.py"))
        server = subprocess.Popen(
            [sys.executable, "-c", code, str(listener.fileno())],
            env={**os.environ, "LD_PRELOAD": preloaded, "PYTHONHASHSEED": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    with server:
        path = filter(None, [os.environ.get("PYTHONPATH"), str(FOLDER / "client")])
        yield {"FORK_SERVER": name, "PYTHONPATH": os.pathsep.join(path)}
