"""`%%devguard`: runs a cell, and then shows each of its findings once."""

import ast
import contextlib
import importlib
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from _devguard import _native
from _devguard.api import scopes
from _devguard.errors import DeviceWarning
from _devguard.reports import results


def _scope(line: str) -> contextlib.AbstractContextManager[None]:
    argument = line.partition("#")[0].strip()
    if argument not in ("", "strict"):
        raise importlib.import_module("IPython.core.error").UsageError(
            f"%%devguard takes no argument, or 'strict', not {argument!r}. The cell was not run."
        )
    return scopes.strict() if argument else contextlib.nullcontext()


@contextlib.contextmanager
def _warnings_left_to(report: results.Report) -> Iterator[None]:
    """Hides the warnings that the report will show. One from a Dask cluster is not among them."""
    show = warnings.showwarning
    running = True

    def showwarning(
        message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any
    ) -> None:
        text = str(message).encode(errors="replace")
        if not (
            running and category is DeviceWarning and _native.shows_finding(report.native, text)
        ):
            show(message, category, *args, **kwargs)

    warnings.showwarning = showwarning
    try:
        yield
    finally:
        running = False
        # The cell may have put in a function of its own, which may go on calling this one.
        if warnings.showwarning is showwarning:
            warnings.showwarning = show


def _show(report: _native.Report, error_text: bytes) -> None:
    from _devguard.reports import page

    bundle = {"text/plain": _native.summarize(report, error_text)}
    # The page would repeat the finding that the traceback shows.
    if not _native.shows_finding(report, error_text):
        bundle["text/html"] = page.render(report, whole_page=False)
    importlib.import_module("IPython.display").display(bundle, raw=True)


def run(shell: Any, line: str, cell: str) -> Any:
    __tracebackhide__ = True
    scope = _scope(line)
    # The magic's own line is line 1, and blank lines after it must count too.
    source = shell.transform_cell(f"# %%devguard\n{cell}")
    file = shell.compile.cache(source, getattr(shell.compile, "latest_cell", 0), source)
    tree = ast.parse(source, file)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    error_text = ""
    with results.record() as report:
        try:
            with _warnings_left_to(report), scope:
                exec(compile(tree, file, "exec"), shell.user_ns)
                if isinstance(last, ast.Expr):
                    return eval(compile(ast.Expression(last.value), file, "eval"), shell.user_ns)
        except Exception as error:
            error_text = "".join(traceback.format_exception(error))
            raise
        finally:
            _show(report.native, error_text.encode(errors="replace"))
    return None
