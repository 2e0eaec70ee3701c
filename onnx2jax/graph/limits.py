"""Bounds on what a model file may ask for. Each is far above what real models need."""

import math
from collections.abc import Sequence

from onnx2jax.errors import ModelError

MAX_NODES = 1_000_000
"""Nodes in a model, counting subgraphs and every expansion of a function."""

MAX_NESTING = 32
"""Subgraphs and function calls inside one another."""

MAX_RANK = 32
"""Axes of a stored tensor."""

MAX_HOST_ELEMENTS = 2**26
"""Elements of one value that is computed on the host."""

MAX_EXPANDED_ELEMENTS = 2**28
"""Elements of all tensors together that a file stores in a shorter form, such as sparse ones."""


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"with its functions expanded, the model has over {MAX_NODES:,} nodes")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs and functions are nested over {MAX_NESTING} deep")


def check_expansion(count: int) -> None:
    if count > MAX_EXPANDED_ELEMENTS:
        raise ModelError(
            f"sparse and filled constants expand to over {MAX_EXPANDED_ELEMENTS:,} elements"
        )


def element_count(dims: Sequence[int]) -> int:
    """The size of a stored tensor. A shape that no array may have raises `ValueError`."""
    is_huge_and_empty = 0 in dims and max(dims) > MAX_HOST_ELEMENTS
    if len(dims) > MAX_RANK or min(dims, default=0) < 0 or is_huge_and_empty:
        raise ValueError(f"{list(dims[: MAX_RANK + 1])} is no valid shape")
    return math.prod(dims)
