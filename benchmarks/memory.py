"""Runs a function in a new process, and measures that process's memory. It needs Linux."""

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
