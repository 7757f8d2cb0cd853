"""Guards a Dask cluster: `attach(client)`, or `dask worker --preload devguard.dask`."""

from _devguard.integrations.dask_client import attach
from _devguard.integrations.dask_worker import dask_setup

__all__ = ["attach", "dask_setup"]
