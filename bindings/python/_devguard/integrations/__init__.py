"""pytest, Dask and notebooks."""
