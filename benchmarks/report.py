"""Prints results as Markdown tables, a row at a time."""

import statistics
import time

from onnx2jax.tools import timing
from onnx2jax.tools.distance import relative_error


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    row("---", *["---:"] * (len(cells) - 1))


def agree(name, got, want, tolerance):
    error = relative_error(got, want)
    if not error <= tolerance:
        raise SystemExit(f"{name}: the results differ by {error:.1e}, so timing them means nothing")


def race(name, ours, peers, seconds, *extra):
    """Prints our time, and each peer's with the ratio to it. Returns the last ratio."""
    times = timing.medians({"ours": ours, **peers}, seconds)
    ratios = {peer: times["ours"] / times[peer] for peer in peers}
    cells = (cell for p in peers for cell in (milliseconds(times[p]), f"{ratios[p]:.2f}"))
    row(name, milliseconds(times["ours"]), *cells, *extra)
    return list(ratios.values())[-1]


def paired_ratio(first, second, seconds):
    """For two JAX functions, which can take turns call by call and so meet the same noise."""
    ratios, end = [], time.perf_counter() + 2 * seconds
    while len(ratios) < 9 or time.perf_counter() < end:
        a, b, c, d = map(timing.seconds, (first, second, second, first))
        ratios.append((a + d) / (b + c))
    return statistics.median(ratios)


def race_header(peers, *extra):
    header(
        "Model", "onnx2jax, ms", *(cell for p in peers for cell in (f"{p}, ms", "Ratio")), *extra
    )


def milliseconds(seconds):
    return f"{seconds * 1e3:.0f}" if seconds >= 0.1 else f"{seconds * 1e3:.3g}"


def summary(ratios):
    if ratios:
        mean, worst = statistics.geometric_mean(ratios), max(ratios)
        print(f"\nGeometric mean of {len(ratios)} ratios: {mean:.2f}. Largest: {worst:.2f}.")
