"""partition-order: by default, Dask sorts a frame by its index while it partitions it."""

import functools
import inspect
import sys
from typing import Any

from _devguard.adapters import incidents

_MESSAGE = (
    "Partitioning sorts these rows by their index, which is not in order.\n"
    "They no longer line up with other arrays, and a shuffle is undone."
)


def _explain(statement: Any) -> Any:
    from _devguard.source import edits, index

    if statement and index.first_argument(statement.focus, "from_pandas", "from_cudf"):
        patch = edits.set_keyword(statement.source, statement.focus, "sort", "False")
        return edits.Cure(message=_MESSAGE, patches=[patch])
    return edits.Cure(message=f"{_MESSAGE}\nPass sort=False.")


def _guarded(partition: Any, module: str) -> Any:
    signature = inspect.signature(partition)

    @functools.wraps(partition)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = partition(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        by_dask = sys._getframe(1).f_globals.get("__name__", "").startswith(("dask.", "dask_cudf."))
        if "sort" not in given and not by_dask and not given["data"].index.is_monotonic_increasing:
            incidents.flag("partition-order", _explain)
        return result

    call.__module__ = module  # pickle looks the function up by this name.
    return call


def watch_dask() -> None:
    dataframe: Any = sys.modules["dask.dataframe"]
    dataframe.from_pandas = _guarded(dataframe.from_pandas, "dask.dataframe")


def watch_dask_cudf() -> None:
    module: Any = sys.modules["dask_cudf"]
    module.from_cudf = _guarded(module.from_cudf, "dask_cudf")
