"""The GPU libraries that devguard knows. Every preloaded Python, 3.6 too, loads this file."""

# The library, and its adapter's module in `adapters` and function.
ADAPTERS = [
    ("dgl", "dgl_graphs", "watch"),
    ("cupy", "cupy_arrays", "watch"),
    ("cudf", "cudf_frames", "watch"),
    ("jax", "jax_copies", "watch"),
    ("dask.dataframe", "partitions", "watch_dask"),
    ("dask_cudf", "partitions", "watch_dask_cudf"),
    ("torch", "cuda_stack", "watch_torch"),
    ("cupy", "cuda_stack", "watch_cupy"),
    ("jax", "cuda_stack", "watch_jax"),
    ("tensorflow", "cuda_stack", "watch_tensorflow"),
]
# Their import can fail on a CUDA library.
FRAMEWORKS = ["torch", "cupy", "jax", "tensorflow"]
