"""IPython: cell names in sites, findings as HTML, and the %%devguard magic."""

import ast
import importlib
import warnings
from typing import Any

from _devguard import _native
from _devguard.errors import DeviceWarning, print_line
from _devguard.reports import results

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
    show = warnings.showwarning

    def showwarning(
        message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
    ) -> None:
        if category is not DeviceWarning:
            return show(message, category, *args, **kwargs)
        from _devguard.reports import page

        html = page.render_finding(_native.report(None), str(message))
        _display({"text/plain": str(message)} | ({"text/html": html} if html else {}), raw=True)

    warnings.showwarning = showwarning


def _run_cell(shell: Any, line: str, cell: str) -> Any:
    if line.strip():
        raise importlib.import_module("IPython.core.error").UsageError(
            "%%devguard takes no arguments."
        )
    # The magic's own line is line 1, and blank lines after it must count too.
    source = shell.transform_cell(f"# %%devguard\n{cell}")
    file = shell.compile.cache(source, getattr(shell.compile, "latest_cell", 0), source)
    tree = ast.parse(source, file)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    with results.record() as report:
        try:
            exec(compile(tree, file, "exec"), shell.user_ns)
            if isinstance(last, ast.Expr):
                return eval(compile(ast.Expression(last.value), file, "eval"), shell.user_ns)
        finally:
            _display(report)
    return None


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
    shell.events.register("pre_run_cell", lambda info: _native.rearm_findings())
    shell.events.register("post_run_cell", _explain_error)
    if hasattr(shell, "kernel"):
        _show_findings_as_html()

    def devguard(line: str, cell: str) -> Any:
        """Run the cell, and report on its findings and transfers."""
        return _run_cell(shell, line, cell)

    shell.register_magic_function(devguard, "cell")
