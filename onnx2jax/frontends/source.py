"""A model as it was read, before it is interpreted."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Source:
    """All that a frontend needs to build the graph again or to write it back.

    Pickles hold these fields, so a frontend keeps reading every `format` and key that it ever wrote.
    """

    format: str  # "onnx", "graph_def" or "saved_model"
    data: bytes  # The format's own protobuf message, less the contents of `tensors`.
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)


def aligned_buffer(size: int) -> np.ndarray:
    """Uninitialised bytes, aligned so that XLA's CPU client uses them without a copy."""
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size]
