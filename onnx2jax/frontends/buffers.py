"""The host's memory for a model's tensors."""

import ctypes
import sys

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64


def aligned_buffer(size: int) -> np.ndarray:
    """Uninitialised bytes, aligned so that XLA's CPU client uses them without a copy."""
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size]


def aligned_copy(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`x.astype(dtype)`, in an aligned buffer."""
    y = aligned_buffer(x.size * np.dtype(dtype).itemsize).view(dtype).reshape(x.shape)
    np.copyto(y, x, "unsafe")
    return y


def return_freed_memory() -> None:
    """Hands freed tensors back to the system. glibc keeps those of up to 32 MB for itself."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
