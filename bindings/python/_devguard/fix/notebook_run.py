"""The program that `devguard fix` runs for a notebook: it sends the cells to a new kernel.

The kernel prints straight to this process's streams. What a cell displays is printed after it, so
that it is compared too.
"""

import os
import re
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from _devguard.fix.notebook import Notebook

_KERNEL_FLAGS = [
    "--ext=_devguard.integrations.notebook_script",
    "--IPKernelApp.outstream_class=None",
    "--IPKernelApp.log_level=ERROR",
    "--HistoryManager.enabled=False",
    "--colors=nocolor",
    "--InteractiveShell.xmode=Plain",
]
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def _print_displayed(cell: Any, **_: object) -> None:
    for output in cell.outputs:
        for kind, data in sorted(output.get("data", {}).items()):
            if kind == "text/plain":
                print(_ADDRESS.sub("", data), flush=True)
            elif kind.startswith("image/"):
                print(kind, zlib.crc32(data.encode()), flush=True)


def main(path: Path) -> int:
    notebook = Notebook(path.read_bytes())
    for cell in notebook.cells:
        notebook.node.cells[cell.index].update(source=cell.code, outputs=[])
    # With no folders to search, the kernel is this Python's. The run's own time limit ends it.
    specs = KernelSpecManager(kernel_dirs=[])
    kernel = AsyncKernelManager(kernel_spec_manager=specs, shutdown_wait_time=1e9)
    processes = []
    client = NotebookClient(
        notebook.node,
        km=kernel,
        extra_arguments=_KERNEL_FLAGS,
        on_cell_executed=_print_displayed,
        on_notebook_start=lambda **_: processes.append(
            getattr(kernel.provisioner, "process", None)
        ),
    )
    with tempfile.TemporaryDirectory() as profile:
        environment = os.environ | {"IPYTHONDIR": profile, "_DEVGUARD_NOTEBOOK": str(path)}
        try:
            client.execute(cwd=path.parent, env=environment, cleanup_kc=True)
        except CellExecutionError as error:
            print(f"{error.traceback}\n{error.ename}: {error.evalue}", file=sys.stderr)
            return 1
        except DeadKernelError:
            pass  # As after --steps. Its status tells.
    return int(processes[0].wait() != 0) if processes[0] else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
