"""Measures the memory of a function, in a new process or in this one. It needs Linux."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def megabytes(field="VmRSS"):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        * 1024
        // 10**6
    )


def _measured(function, *args):
    return function(*args), megabytes("VmHWM")


def peak_megabytes(function, *args):
    """The function's result, and the peak resident memory of its process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *args).result()


def growth(function):
    """How many megabytes above its present size this process peaks during a call."""
    Path("/proc/self/clear_refs").write_text("5")  # Forgets earlier peaks.
    before = megabytes()
    function()
    return megabytes("VmHWM") - before
