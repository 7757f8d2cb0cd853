"""How the benchmarks time a turn, and print a ratio."""

import statistics
import time


def time_turn(step, calls):
    """The seconds for one call, after some that refill the caches."""
    for _ in range(1 + calls // 4):
        step()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def show_quartiles(name, ratios):
    low, middle, high = statistics.quantiles(ratios)
    print(f"  {name:16} {middle:.3f}x ({low:.3f} to {high:.3f})", flush=True)


def show_ratios(name, ratios):
    middle, low, high = (f(ratios) for f in (statistics.median, min, max))
    print(f"  {name:16} {middle:.3f}x ({low:.3f} to {high:.3f})", flush=True)
