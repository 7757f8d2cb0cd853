"""How the benchmarks print a ratio."""

import statistics


def show_quartiles(name, ratios):
    low, middle, high = statistics.quantiles(ratios)
    print(f"  {name:16} {middle:.3f}x ({low:.3f} to {high:.3f})", flush=True)


def show_ratios(name, ratios):
    middle, low, high = (f(ratios) for f in (statistics.median, min, max))
    print(f"  {name:16} {middle:.3f}x ({low:.3f} to {high:.3f})", flush=True)
