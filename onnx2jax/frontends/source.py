"""A model as it was read, before it is interpreted."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Source:
    """All that a frontend needs to build the graph again or to write it back.

    Pickles hold these fields, so a frontend keeps reading every `format` and key it ever wrote.
    """

    format: str  # "onnx", "graph_def", "saved_model" or "function"
    data: bytes  # The format's own protobuf message, less the contents of `tensors`.
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
