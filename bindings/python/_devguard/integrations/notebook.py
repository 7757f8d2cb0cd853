"""IPython: cell names in sites, findings as HTML, and the registration of %%devguard."""

import importlib
import os
import warnings
from typing import Any

from _devguard import _native
from _devguard.errors import DeviceWarning, print_line
from _devguard.integrations import cell_magic

_MARK = "_devguard_installed"


def _name_cells(compiler: Any) -> None:
    for file, number in compiler._filename_map.items():
        _native.name_file(file, f"Cell In[{number}]")
    cache = compiler.cache

    def cache_and_name(transformed_code: str, number: int = 0, raw_code: str | None = None) -> Any:
        file = cache(transformed_code, number, raw_code)
        _native.name_file(file, f"Cell In[{number}]")
        compiler.latest_cell = number
        return file

    compiler.cache = cache_and_name


def _display(*values: object, **keywords: object) -> None:
    importlib.import_module("IPython.display").display(*values, **keywords)


def _show_findings_as_html() -> None:
    show, kernel = warnings.showwarning, os.getpid()

    def showwarning(
        message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
    ) -> None:
        # A forked worker's display() is lost, but the kernel passes on its standard error.
        if category is not DeviceWarning or os.getpid() != kernel:
            return show(message, category, *args, **kwargs)
        from _devguard.reports import page

        html = page.render_finding(_native.report(None), str(message))
        _display({"text/plain": str(message)} | ({"text/html": html} if html else {}), raw=True)

    warnings.showwarning = showwarning


def _explain_error(result: Any) -> None:
    if isinstance(error := getattr(result, "error_in_exec", None), Exception):
        from _devguard.adapters import uncaught

        if text := uncaught.explain(error):
            print_line(text)


def install(shell: Any) -> None:
    # The flag is kept on the shell, so that it survives a reload of this module.
    if getattr(shell, _MARK, False):
        return
    setattr(shell, _MARK, True)
    _name_cells(shell.compile)
    _native.check_before_each_launch()
    shell.events.register("pre_run_cell", lambda info: _native.rearm_findings())
    shell.events.register("post_run_cell", _explain_error)
    if hasattr(shell, "kernel"):
        _show_findings_as_html()

    def devguard(line: str, cell: str) -> Any:
        """Run the cell, and report on its findings and transfers.

        `%%devguard strict` raises on a fault instead of repairing it.
        """
        __tracebackhide__ = True
        return cell_magic.run(shell, line, cell)

    shell.register_magic_function(devguard, "cell")
