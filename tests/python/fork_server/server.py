"""Imports torch once, and forks for each script that a client sends. See __init__.py."""

import ctypes
import gc
import importlib
import marshal
import os
import select
import signal
import socket
import sys
import tempfile
import types

import numpy
import torch

# These take effect when a process starts, or when torch is imported.
FIXED_AT_START = (b"LD_", b"PYTHON", b"TORCH", b"PYTORCH", b"OMP_", b"MKL_", b"LC_", b"LANG")
READ_LATER = {b"TORCHDYNAMO_DISABLE", b"TORCHINDUCTOR_CACHE_DIR"}
FOLLOWED = {b"PYTHONPATH", b"PYTHONDONTWRITEBYTECODE", b"LD_PRELOAD", *READ_LATER}


def start_up_settings(environment):
    settings = {b"PYTHONHASHSEED": b"0", **environment}
    preloaded = settings.get(b"LD_PRELOAD", b"").replace(b":", b" ").split()
    return [library for library in preloaded if b"libdevguard" not in library], {
        name: value
        for name, value in settings.items()
        if name.startswith(FIXED_AT_START) and name not in FOLLOWED
    }


def await_job(listener, settings):
    """Returns only in a process that is to run the job. The server ends with its input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        message, streams, _, _ = socket.recv_fds(client, 1 << 20, 3)
        origin, *job = marshal.loads(message)
        if origin != torch.__file__ or start_up_settings(job[0]) != settings:
            client.send(b"0")
        elif os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if child := os.fork():
                supervise(child, client, streams)
            client.close()
            return streams, *job
        client.close()
        for stream in streams:
            os.close(stream)
    os._exit(0)


def supervise(child, client, streams):
    """Tells the client the status, and lets nothing of the job outlive it."""
    try:
        for stream in streams:
            os.close(stream)
        client.send(b"%d" % child)
        if client not in select.select([client, os.pidfd_open(child)], [], [])[0]:
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os.killpg(child, signal.SIGKILL)
    finally:
        os._exit(0)


def become(streams, environment, folder, argv, path, writes_no_bytecode):
    """Makes this process what the client was, and returns the module for its script."""
    os.setsid()
    for number, (stream, name) in enumerate(
        zip(streams, ("stdin", "stdout", "stderr"), strict=True)
    ):
        os.dup2(stream, number)
        os.close(stream)
        mode, buffering = "w" if number else "r", 1 if name == "stderr" else -1
        file = open(number, mode, buffering, errors=getattr(sys, name).errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, file)
        setattr(sys, f"__{name}__", file)
    os.chdir(folder)
    os.environb.clear()
    os.environb.update(environment)
    script = os.path.abspath(argv[0])
    sys.argv[:], sys.orig_argv[1:], sys.path[:] = argv, argv, path
    sys.dont_write_bytecode, tempfile.tempdir = writes_no_bytecode, None
    torch.seed()
    numpy.random.seed()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if b"libdevguard.so" in environment.get(b"LD_PRELOAD", b""):
        importlib.import_module("_devguard.preload")
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    main.__file__ = script
    return main


def import_dynamo():
    """Any optimizer imports it, which takes longer than torch itself."""
    sys.modules["triton"] = None  # It would complain of its frozen objects at exit.
    importlib.import_module("torch._dynamo")
    del sys.modules["triton"]


def skip_torch_destructors():
    """They take longer than most jobs. Exit handlers run last to first, so the job's still run."""
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc["__cxa_atexit"](libc.fflush, None, None)


import_dynamo()
settings = start_up_settings(os.environb)
gc.freeze()  # Or each child would touch, and so copy, all of torch's objects.
skip_torch_destructors()
main = become(*await_job(socket.socket(fileno=int(sys.argv[1])), settings))
with open(main.__file__, "rb") as file:
    source = file.read()
exec(compile(source, main.__file__, "exec"), vars(main))
