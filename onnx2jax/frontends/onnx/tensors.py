"""Finds and decodes the tensors that an ONNX model stores, and maps ONNX's element types."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from onnx2jax.frontends.onnx.functions import nodes_in
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.limits import element_count

Stored = TensorProto | SparseTensorProto | AttributeProto
"""A place that holds a tensor. For a listed Constant or `COEFFICIENTS`, that is an attribute."""

COEFFICIENTS: Mapping[str, Sequence[str]] = {
    "LinearClassifier": ("coefficients", "intercepts"),
    "LinearRegressor": ("coefficients", "intercepts"),
    "Scaler": ("offset", "scale"),
    "SVMClassifier": ("coefficients", "rho", "prob_a", "prob_b"),
    "SVMRegressor": ("coefficients", "rho"),
}
"""The attributes in ai.onnx.ml that are params, in the order in which their rules take them."""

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


def code_of(dtype: np.dtype) -> int:
    """ONNX's element type code for a NumPy type."""
    return TensorProto.STRING if dtype == STRING else helper.np_dtype_to_tensor_dtype(dtype)


def bits_of(dtype: np.dtype) -> int:
    """The width of an element in a file, which packs those of less than a byte."""
    return len(numpy_helper.from_array(np.zeros(8, dtype)).raw_data)


def stored_tensors(model: onnx.ModelProto) -> list[Stored]:
    """Every place that holds a tensor. The order must not change: a `Source`'s keys index it."""
    places = list(_in_graph(model.graph))
    for function in model.functions:
        places += _in_nodes(function.node)
        places += _in_attributes(function.attribute_proto)
    for body in (model.graph, *model.functions):
        places += (a for node in nodes_in(body) for a in coefficients_of(node) if a)
    return places


def arrays_of(places: Sequence[Stored], tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """A source's tensors in order. Format versions 1 and 2 had no keys for `COEFFICIENTS`."""
    return [tensors[str(i)] if str(i) in tensors else decode(x) for i, x in enumerate(places)]


def coefficients_of(node: onnx.NodeProto) -> list[AttributeProto | None]:
    """The node's `COEFFICIENTS`, or nothing if some are no plain list of floats."""
    names = COEFFICIENTS.get(node.op_type, ()) if node.domain == "ai.onnx.ml" else ()
    given = {a.name: a for a in (node.attribute if names else ()) if a.name in names}
    return [given.get(name) for name in names] if all(a.floats for a in given.values()) else []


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
        if place.floats:
            return np.array(place.floats, np.float32)
        return listed_value(place.name, helper.get_attribute_value(place))
    element_count(place.dims)
    if isinstance(place, SparseTensorProto):
        return _densified(place)
    if place.data_location == TensorProto.EXTERNAL:
        # The onnx package would look for the file in the working directory.
        raise ValueError("only initializers and constants may have external data")
    array = numpy_helper.to_array(place)
    return array.astype(STRING) if place.data_type == TensorProto.STRING else array


def holds(place: Stored, x: np.ndarray) -> bool:
    """Whether a place without raw data has that value."""
    return x.dtype == STRING or decode(place).tobytes() == x.tobytes()


def encode(place: Stored, x: np.ndarray) -> None:
    """Writes an array of the place's type into it."""
    if isinstance(place, AttributeProto):
        is_list = place.type not in (place.FLOAT, place.INT, place.STRING)
        value = x.ravel().tolist() if is_list else x.item()
        place.CopyFrom(helper.make_attribute(place.name, value, attr_type=place.type or None))
        return
    place.dims[:] = x.shape
    if isinstance(place, SparseTensorProto):
        indices = np.flatnonzero(x).astype(np.int64)
        place.values.CopyFrom(numpy_helper.from_array(x.reshape(-1)[indices], place.values.name))
        place.indices.CopyFrom(numpy_helper.from_array(indices, place.indices.name))
    elif x.dtype == STRING:
        place.string_data[:] = [text.encode() for text in x.ravel().tolist()]
    else:
        place.ClearField(helper.tensor_dtype_to_field(place.data_type))  # type: ignore[arg-type]
        place.raw_data = numpy_helper.from_array(x).raw_data


def _densified(sparse: SparseTensorProto) -> np.ndarray:
    values, indices = decode(sparse.values), decode(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
    dense.reshape(-1)[flat] = values
    return dense
