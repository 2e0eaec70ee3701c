"""Finds and decodes the tensors that an ONNX model stores, and maps ONNX's element types."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.limits import element_count

Stored = TensorProto | SparseTensorProto | AttributeProto
"""A place that holds a tensor. For a Constant that lists its value, that is an attribute."""

_LISTED: dict[str, DTypeLike] = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": STRING,
    "value_strings": STRING,
}


def dtype_of(code: int) -> np.dtype:
    """The NumPy type for one of ONNX's element type codes."""
    if code == TensorProto.STRING:
        return STRING
    if code not in helper.get_all_tensor_dtypes():
        raise ValueError(f"{code} is no ONNX element type")
    return helper.tensor_dtype_to_np_dtype(code)


def bits_of(dtype: np.dtype) -> int:
    """The width of an element in a file, which packs those of less than a byte."""
    return len(numpy_helper.from_array(np.zeros(8, dtype)).raw_data)


def stored_tensors(model: onnx.ModelProto) -> list[Stored]:
    """Every place that holds a tensor. The order must not change: a `Source`'s keys index it."""
    places = list(_in_graph(model.graph))
    for function in model.functions:
        places += _in_nodes(function.node)
        places += _in_attributes(function.attribute_proto)
    return places


def _in_graph(graph: onnx.GraphProto) -> Iterator[Stored]:
    yield from graph.initializer
    yield from graph.sparse_initializer
    yield from _in_nodes(graph.node)


def _in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[Stored]:
    for node in nodes:
        if node.op_type == "Constant":
            yield from (a for a in node.attribute if a.name in _LISTED and not a.ref_attr_name)
        yield from _in_attributes(node.attribute)


def _in_attributes(attributes: Iterable[AttributeProto]) -> Iterator[Stored]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield attribute.sparse_tensor
        if attribute.HasField("g"):
            yield from _in_graph(attribute.g)


def listed_value(name: str, value: Any) -> np.ndarray:
    """The tensor for a Constant's attribute such as `value_ints`."""
    return np.array(value, _LISTED[name])


def decode(place: Stored) -> np.ndarray:
    if isinstance(place, AttributeProto):
        return listed_value(place.name, helper.get_attribute_value(place))
    element_count(place.dims)
    if isinstance(place, SparseTensorProto):
        return _densified(place)
    if place.data_location == TensorProto.EXTERNAL:
        # The onnx package would look for the file in the working directory.
        raise ValueError("only initializers and constants may have external data")
    array = numpy_helper.to_array(place)
    return array.astype(STRING) if place.data_type == TensorProto.STRING else array


def _densified(sparse: SparseTensorProto) -> np.ndarray:
    values, indices = decode(sparse.values), decode(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
    dense.reshape(-1)[flat] = values
    return dense
