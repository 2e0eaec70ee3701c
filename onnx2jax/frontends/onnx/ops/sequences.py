"""Sequences, which are lists of tensors, and optional values, which may be `None`."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onnx2jax.frontends.onnx.domains import op
from onnx2jax.frontends.onnx.ops.shapes import pieces
from onnx2jax.graph.graph import TensorSpec
from onnx2jax.graph.limits import MAX_NODES
from onnx2jax.graph.static import Tensor, Value, ints, is_static, namespace, scalar, to_device
from onnx2jax.numerics.indices.indexing import take
from onnx2jax.runtime.context import Context

# Static items stay static, so that shape arithmetic can pass through a container.
container = partial(op, folds=True, maybe_static=["items", "item"])


def _place(position: np.ndarray, items: list[Tensor], room: int = 0) -> int:
    index = scalar(position)
    if not -len(items) <= index < len(items) + room:
        raise ValueError(f"position {index} is out of range for a sequence of {len(items)}")
    return index + len(items) if index < 0 else index


@container("SequenceEmpty")
def sequence_empty(*, dtype: int | None = None) -> list[Tensor]:
    return []


@container("SequenceConstruct")
def sequence_construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@op("SequenceLength", shape_only=True)
def sequence_length(items: list[Tensor]) -> np.ndarray:
    return np.array(len(items), np.int64)


@op("SequenceAt", folds=True, maybe_static=["items", "position"])
def sequence_at(ctx: Context, items: list[Tensor], position: Tensor) -> Tensor:
    if not is_static(position) and len({item.shape for item in items}) == 1:
        return take(jnp.stack(to_device(items)), position.reshape(()), 0)
    return items[_place(ctx.read(position, "picks among tensors of different shapes"), items)]


@container("SequenceInsert", static=["position"])
def sequence_insert(
    items: list[Tensor], item: Tensor, position: np.ndarray | None = None
) -> list[Tensor]:
    index = len(items) if position is None else _place(position, items, room=1)
    return [*items[:index], item, *items[index:]]


@container("SequenceErase", static=["position"])
def sequence_erase(items: list[Tensor], position: np.ndarray | None = None) -> list[Tensor]:
    index = _place(np.array(-1) if position is None else position, items)
    return [*items[:index], *items[index + 1 :]]


@container("ConcatFromSequence")
def concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    if not items:
        raise ValueError("the sequence is empty")
    xp = namespace(*items)
    return (xp.stack if new_axis else xp.concatenate)(items if xp is np else to_device(items), axis)


@op("SplitToSequence", folds=True, static=["split"])
def split_to_sequence(
    x: Tensor, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = normalize_axis_index(axis, x.ndim)
    if split is not None and split.ndim:
        return pieces(x, ints(split), axis)
    step = 1 if split is None else scalar(split)
    if step < 1:
        raise ValueError(f"the parts cannot have the size {step}")
    whole, rest = divmod(x.shape[axis], step)
    if whole > MAX_NODES:
        raise ValueError(f"a sequence may have at most {MAX_NODES:,} items")
    parts = pieces(x, [step] * whole + [rest] * (rest > 0), axis)
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@container("Optional")
def optional(item: Value = None, *, type: TensorSpec | None = None) -> Value:
    return item


@op("OptionalHasElement", shape_only=True)
def optional_has_element(item: Value = None) -> np.ndarray:
    return np.array(item is not None)


@container("OptionalGetElement")
def optional_get_element(item: Value) -> Value:
    if item is None:
        raise ValueError("the optional value is empty")
    return item
