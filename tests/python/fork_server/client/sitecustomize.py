"""Hands a starting Python's script to the fork server, and then ends as that script does.

Only a script that does nothing before it imports torch is handed over. Others start as usual.
"""

import os
import sys


def imports_torch_first(path):
    import ast

    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return False
    for statement in statements:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            continue
        if not isinstance(statement, (ast.Import, ast.ImportFrom)):
            return False
        module = getattr(statement, "module", None)
        for name in [module] if module else [alias.name for alias in statement.names]:
            package = name.partition(".")[0]
            if package == "torch":
                return True
            if package not in {*sys.stdlib_module_names, "numpy", "verdicts"}:
                return False
    return False


def hand_over():
    import importlib.util
    import marshal
    import signal
    import socket

    # As the process got it, before the preload has claimed its outputs.
    with open("/proc/self/environ", "rb") as file:
        environment = dict(item.split(b"=", 1) for item in file.read().split(b"\0") if item)
    torch = getattr(importlib.util.find_spec("torch"), "origin", None)
    job = (torch, environment, os.getcwd(), sys.argv, sys.path, sys.dont_write_bytecode)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect("\0" + os.environ["FORK_SERVER"])
        socket.send_fds(server, [marshal.dumps(job)], [0, 1, 2])
        if not (child := int(server.recv(32))):
            return
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda number, _: os.kill(child, number))
        status = int(server.recv(32))
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


has_no_flags = getattr(sys, "orig_argv", [])[1:] == sys.argv
# devguard's preload runs this file once more in the forked process, which has torch already.
is_waiting = "FORK_SERVER" in os.environ and "torch" not in sys.modules
if is_waiting and has_no_flags and imports_torch_first(sys.argv[0]):
    hand_over()
