"""TensorList and TensorArray.

A list is one array whose rows are its elements. Before any element shows their shape it is
`Unwritten`, and once elements differ in shape it is a Python list of them.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.frontends.shared.loops import counts_within
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.dtypes import STRING, is_integer
from onnx2jax.graph.static import (
    Value,
    from_dims,
    ints,
    is_host_only,
    is_static,
    is_symbolic,
    scalar,
    to_device,
)
from onnx2jax.numerics.indices.indexing import readable
from onnx2jax.numerics.indices.ranges import require_between
from onnx2jax.runtime.context import Context

PartialShape = tuple[Any, ...] | None


@jax.tree_util.register_static
@dataclass(frozen=True)
class Unwritten:
    """A list of zeros whose shape is not fully known. It also serves as a TensorArray's handle."""

    length: Any
    element_shape: PartialShape
    dtype: np.dtype
    grows: bool = False

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self.length,)

    def filled(self, *hints: PartialShape) -> Value:
        """An array of zeros, if this list and the hints together tell the elements' shape."""
        shapes = [shape for shape in (self.element_shape, *hints) if shape is not None]
        dims = [next((d for d in ds if d is not None), None) for ds in zip(*shapes, strict=True)]
        if not shapes or any(d is None for d in dims):
            return self
        return (np if self.dtype == STRING else jnp).zeros((self.length, *dims), self.dtype)


def _partial_shape(shape: Value) -> PartialShape:
    """The sizes in a shape tensor, where -1 is an unknown size or, alone, an unknown rank."""
    if not is_static(shape) or shape.ndim == 0:
        return None
    return tuple(None if d == -1 else d for d in ints(shape))


def _length(items: Value) -> Any:
    return len(items) if isinstance(items, list) else items.shape[0]


def _stacked(items: Value, hint: PartialShape = None) -> Array:
    if isinstance(items, Unwritten):
        items = items.filled(hint)
    if isinstance(items, Unwritten):
        raise ValueError("no element of the list was written, and their shape is unknown")
    return jnp.stack(items) if isinstance(items, list) else items


def _resized(items: Value, length: Any) -> Value:
    if isinstance(items, Unwritten):
        return Unwritten(length, items.element_shape, items.dtype)
    if isinstance(items, list):
        return (items + [jnp.zeros_like(items[0])] * (length - len(items)))[:length]
    extra = jax.core.max_dim(length - _length(items), 0)
    return jnp.pad(items, [(0, extra)] + [(0, 0)] * (items.ndim - 1))[:length]


def _read(ctx: Context, items: Value, index: Value, hint: PartialShape) -> Array:
    if isinstance(items, list):
        index = ctx.read(index, "reads a list whose elements differ in shape")
        _check_index(ctx, index, len(items))
        return jnp.stack([items[i] for i in index]) if index.ndim else items[scalar(index)]
    _check_index(ctx, index, _length(items))
    if is_host_only(items):
        return items[index, ...]
    rows = readable(_stacked(items, hint), [0])
    return rows.at[to_device(index)].get(mode="clip", wrap_negative_indices=False)


def _write(ctx: Context, items: Value, index: Value, rows: Array, grows: bool) -> Value:
    """Writes one element at a scalar index, or several at a vector of them."""
    shape = rows.shape[index.ndim :]
    items = items.filled(shape) if isinstance(items, Unwritten) else items
    is_ragged = isinstance(items, list) or items.shape[1:] != shape
    if grows or is_ragged:
        index = ctx.read(index, "writes to a list that grows or whose elements differ in shape")
    if grows and index.size:
        items = _resized(items, jax.core.max_dim(_length(items), max(ints(index)) + 1))
    _check_index(ctx, index, _length(items))
    if is_host_only(items) and not is_ragged:
        items = items.copy()
        items[index, ...] = rows
        return items
    if not is_ragged:
        return items.at[to_device(index)].set(rows, mode="drop", wrap_negative_indices=False)
    written = dict(zip(ints(index), rows if index.ndim else [rows], strict=True))
    return [written.get(i, item) for i, item in enumerate(items)]


def _check_index(ctx: Context, index: Value, length: Any) -> None:
    message = "the index {} is outside a list of {} elements"
    if is_static(index) and not is_symbolic(index) and not jax.export.is_symbolic_dim(length):
        if np.any((index < 0) | (index >= length)):
            raise ValueError(message.format(index, length))
    elif not counts_within(ctx, index, length):
        index = to_device(index) if is_symbolic(index) else index
        require_between(index, 0, length - 1, message, length)


def _concatenated(items: Value, hint: PartialShape) -> tuple[Array, Value]:
    if isinstance(items, list):
        return jnp.concatenate(items), from_dims([item.shape[0] for item in items])
    rows = _stacked(items, hint)
    count, length, *rest = rows.shape
    return rows.reshape(count * length, *rest), jnp.full(count, length, np.int64)


def _split(x: Array, lengths: np.ndarray) -> Value:
    if len(set(ints(lengths))) == 1:
        return x.reshape(len(lengths), ints(lengths)[0], *x.shape[1:])
    return jax.lax.split(x, ints(lengths))


@op("TensorListReserve", static=["num_elements"], maybe_static=["element_shape"])
def reserve(element_shape: Value, num_elements: np.ndarray, *, element_dtype: np.dtype) -> Value:
    return Unwritten(scalar(num_elements), _partial_shape(element_shape), element_dtype).filled()


@op("EmptyTensorList", maybe_static=["element_shape"])
def empty(element_shape: Value, max_num_elements: Array, *, element_dtype: np.dtype) -> Value:
    return reserve(element_shape, np.asarray(0), element_dtype=element_dtype)


@op("TensorListFromTensor", maybe_static=["element_shape"])
def from_tensor(tensor: Array, element_shape: Value) -> Array:
    return tensor


@op("TensorListStack", maybe_static=["element_shape"])
def stack(items: Value, element_shape: Value) -> Array:
    return _stacked(items, _partial_shape(element_shape))


@op("TensorListLength", shape_only=True)
def length(items: Value) -> np.ndarray:
    return from_dims(_length(items), np.int32)


@op("TensorListElementShape", shape_only=True)
def element_shape_of(items: Value, *, shape_type: np.dtype) -> np.ndarray:
    if isinstance(items, Unwritten):
        shape = items.element_shape
    else:
        shape = None if isinstance(items, list) else items.shape[1:]
    return from_dims(-1 if shape is None else [-1 if d is None else d for d in shape], shape_type)


@op("TensorListGetItem", "TensorListGather", maybe_static=["index", "element_shape"])
def get_item(ctx: Context, items: Value, index: Value, element_shape: Value) -> Array:
    return _read(ctx, items, index, _partial_shape(element_shape))


@op("TensorListSetItem", maybe_static=["index"])
def set_item(
    ctx: Context,
    items: Value,
    index: Value,
    item: Array,
    *,
    resize_if_index_out_of_bounds: bool = False,
) -> Value:
    return _write(ctx, items, index, item, resize_if_index_out_of_bounds)


@op("TensorListScatterIntoExistingList", maybe_static=["indices"])
def scatter_into(ctx: Context, items: Value, tensor: Array, indices: Value) -> Value:
    return _write(ctx, items, indices, tensor, grows=is_static(indices))


@op("TensorListScatterV2", static=["num_elements"], maybe_static=["indices", "element_shape"])
def scatter(
    ctx: Context, tensor: Array, indices: Value, element_shape: Value, num_elements: np.ndarray
) -> Value:
    grows = scalar(num_elements) == -1
    items = Unwritten(0 if grows else scalar(num_elements), None, tensor.dtype)
    return _write(ctx, items, indices, tensor, grows)


@op("TensorListPushBack", maybe_static=["items", "item"])
def push_back(items: Value, item: Value) -> Value:
    """The list with one more item. Integers stay static, for the shapes that a gradient pops."""
    if is_static(item) and is_integer(item):
        if _length(items) == 0:
            return item[None]
        if is_static(items) and items.shape[1:] == item.shape:
            return np.concatenate([items, item[None]])
    items, item = to_device([items, item])
    if not isinstance(item, Array):  # It is a list or an optional itself.
        return [*(items if _length(items) else ()), item]
    items = Unwritten(0, None, item.dtype) if _length(items) == 0 else items
    items = items.filled(item.shape) if isinstance(items, Unwritten) else items
    if isinstance(items, list) or items.shape[1:] != item.shape:
        return [*items, item]
    return jnp.concatenate([items, item[None]])


@op("TensorListPopBack", maybe_static=["items", "element_shape"])
def pop_back(items: Value, element_shape: Value) -> tuple[Value, Array]:
    if _length(items) == 0:
        raise ValueError("the list is empty")
    items = items if isinstance(items, list) else stack(items, element_shape)
    return items[:-1], items[-1] if isinstance(items, list) else items[-1, ...]


@op("TensorListResize", static=["size"])
def resize(items: Value, size: np.ndarray) -> Value:
    return _resized(items, scalar(size))


@op("TensorListConcatV2", maybe_static=["element_shape"])
def concat(items: Value, element_shape: Value, leading_dims: Array) -> tuple[Array, Value]:
    hint = _partial_shape(element_shape)
    return _concatenated(items, (0, *(hint or ())[1:]) if _length(items) == 0 else hint)


@op("TensorListSplit", static=["lengths"], maybe_static=["element_shape"])
def split(tensor: Array, element_shape: Value, lengths: np.ndarray) -> Value:
    return _split(tensor, lengths)


# A TensorArray's `flow`, which only orders its operations in TensorFlow, is here the list itself.


@op("TensorArrayV3", static=["size"])
def array(
    size: np.ndarray,
    *,
    dtype: np.dtype,
    element_shape: PartialShape = None,
    dynamic_size: bool = False,
) -> tuple[Unwritten, Value]:
    handle = Unwritten(scalar(size), element_shape, dtype, dynamic_size)
    return handle, handle.filled()


@op("TensorArrayReadV3", maybe_static=["index"])
def array_read(ctx: Context, handle: Unwritten, index: Value, flow: Value) -> Array:
    return _read(ctx, flow, index, None)


@op("TensorArrayGatherV3", maybe_static=["indices"])
def array_gather(
    ctx: Context,
    handle: Unwritten,
    indices: Value,
    flow: Value,
    *,
    element_shape: PartialShape = None,
) -> Array:
    return _read(ctx, flow, indices, element_shape)


@op("TensorArrayWriteV3", "TensorArrayScatterV3", maybe_static=["index"])
def array_write(ctx: Context, handle: Unwritten, index: Value, value: Array, flow: Value) -> Value:
    return _write(ctx, flow, index, value, handle.grows)


@op("TensorArraySizeV3", shape_only=True)
def array_size(handle: Unwritten, flow: Value) -> np.ndarray:
    return length(flow)


@op("TensorArrayConcatV3")
def array_concat(
    handle: Unwritten, flow: Value, *, element_shape_except0: PartialShape = None
) -> tuple[Array, Value]:
    is_empty = element_shape_except0 is not None and _length(flow) == 0
    return _concatenated(flow, (0, *(element_shape_except0 or ())) if is_empty else None)


@op("TensorArraySplitV3", static=["lengths"])
def array_split(handle: Unwritten, value: Array, lengths: np.ndarray, flow: Value) -> Value:
    return _split(value, lengths)
