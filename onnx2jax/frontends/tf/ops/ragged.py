"""Dense results from a ragged tensor, which is flat values and the bounds of its rows."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.tf.ops.indexing import counted
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.graph import Node
from onnx2jax.graph.static import Tensor, ints, namespace, scalar


def _coordinates(levels: Sequence[tuple[np.ndarray, int]]) -> tuple[np.ndarray, list[int]]:
    """The place of each value and the shape around them all.

    A level is the row of each of its items, and the number of rows.
    """
    places, shape = np.arange(levels[0][1])[:, None], [levels[0][1]]
    for rows, _ in levels:
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        places = np.column_stack([places[rows], columns])
        shape.append(columns.max(initial=-1) + 1)
    return places, shape


def _level(splits: np.ndarray) -> tuple[np.ndarray, int]:
    return np.repeat(np.arange(len(splits) - 1), np.diff(splits)), len(splits) - 1


def _has_no_gradient(node: Node) -> bool:
    """Whether the values are not floats. They stay on the host, to spare compiling each length."""
    return np.dtype(node.attributes["T"]).kind in "biuT"


@op("RaggedTensorToTensor", static=["shape", "partitions"], host=_has_no_gradient)
def to_dense(
    shape: np.ndarray,
    values: Tensor,
    default: Tensor,
    *partitions: np.ndarray,
    T: np.dtype,
    row_partition_types: tuple[str, ...],
) -> Tensor:
    levels, count = [], 0
    for kind, partition in zip(row_partition_types, partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            count = scalar(partition)
        elif kind in ("ROW_SPLITS", "VALUE_ROWIDS"):
            levels.append(_level(partition) if kind == "ROW_SPLITS" else (partition, count))
            count = len(levels[-1][0])
        else:
            raise ValueError(f"the partition '{kind}' is not supported")
    places, sizes = _coordinates(levels)
    wanted = ints(shape) if shape.ndim else (-1,) * len(sizes)
    sizes = [size if n < 0 else n for size, n in zip(sizes, wanted, strict=False)]
    inside = np.flatnonzero((places < sizes).all(1))
    sources = np.full(sizes, -1)
    sources[*places[inside].T] = inside
    xp = namespace(values, default)
    return xp.concatenate([values, xp.broadcast_to(default, (1, *values.shape[1:]))])[sources]


@op("RaggedBincount", static=["size"])
def bincount(
    splits: Array, x: Array, size: Tensor, weights: Array, *, binary_output: bool = False
) -> Array:
    rows = jnp.searchsorted(splits, jnp.arange(x.shape[0]), side="right") - 1
    shape = splits.shape[0] - 1, scalar(size)
    return counted(shape, (rows,), x, weights, binary_output)
