"""Times functions against each other."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

ROUNDS = 5
SETTLE_SECONDS = 0.1
"""A runtime's idle threads spin for a while after a call, and would slow the next runtime down."""


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def medians(functions: Mapping[str, Callable[[], Any]], budget: float) -> dict[str, float]:
    """Each function's median time, from alternating blocks that add up to `budget` seconds."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            time.sleep(SETTLE_SECONDS)
            block = [seconds(function)]
            if block[0] < budget / ROUNDS:  # The first call of a block finds cold caches.
                block, end = [], time.perf_counter() + budget / ROUNDS
                while not block or time.perf_counter() < end:
                    block.append(seconds(function))
            times[name] += block
    return {name: statistics.median(values) for name, values in times.items()}
