"""Decodes and encodes TensorFlow's types, shapes and tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import ModelError, summary
from onnx2jax.frontends.buffers import aligned_copy
from onnx2jax.frontends.tf.protos import REFERENCE, TYPE_NAMES, Message, new
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.limits import check_expansion, check_node_count, element_count

Content = Callable[[np.ndarray], bytes]
"""Gives the bytes of an array, or a key that is replaced by them later."""

_RENAMED = {"FLOAT": "float32", "DOUBLE": "float64", "HALF": "float16"}
_OPAQUE = ("INVALID", "RESOURCE", "VARIANT", "INT4", "UINT4", "INT2", "UINT2", "FLOAT4_E2M1FN")
_DTYPES = {
    code: STRING if name == "STRING" else jnp.dtype(_RENAMED.get(name, name.lstrip("Q").lower()))
    for code, name in enumerate(TYPE_NAMES)
    if name not in _OPAQUE
}
_CODES = {dtype: code for code, dtype in reversed(_DTYPES.items())}  # Plain types beat quantised.
_VALUE_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
}


def dtype_of(code: int) -> np.dtype | None:
    """The NumPy type for a DataType, or `None` for an opaque one such as a resource."""
    return _DTYPES.get(code % REFERENCE)


def code_of(x: np.ndarray) -> int:
    return _CODES[STRING if x.dtype == object else x.dtype]


def shape_message(shape: Iterable[int]) -> Message:
    return new("TensorShapeProto", dim=[{"size": size} for size in shape])


def shape_of(shape: Message) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple(d.size if d.size >= 0 else None for d in shape.dim)


def full_shape(shape: Message) -> tuple[int, ...]:
    """The shape of a stored tensor."""
    dims = tuple(d.size for d in shape.dim)
    element_count(dims)
    return dims


def as_text(items: Iterable[bytes]) -> np.ndarray:
    return np.array([item.decode() for item in items], STRING)


def decode(tensor: Message) -> np.ndarray | None:
    """A TensorProto as an array, or `None` for opaque types and strings that are not UTF-8."""
    dtype, shape = dtype_of(tensor.dtype), full_shape(tensor.tensor_shape)
    if dtype is None:
        return None
    if dtype != STRING and (content := tensor.tensor_content):
        array = np.frombuffer(content, np.uint8 if dtype.kind == "b" else dtype)
        return aligned_copy(array, dtype).reshape(shape)
    try:
        values = _listed_values(tensor, dtype)
    except UnicodeDecodeError:
        return None
    size = element_count(shape)
    if len(values) >= size:
        return values[:size].reshape(shape)
    # The last value fills the rest.
    filler = values[-1:] if len(values) else np.zeros(1, dtype)
    return np.concatenate([values, np.broadcast_to(filler, size - len(values))]).reshape(shape)


def _listed_values(tensor: Message, dtype: np.dtype) -> np.ndarray:
    if dtype == STRING:
        return as_text(tensor.string_val)
    if dtype.name in ("float16", "bfloat16"):
        return np.array(tensor.half_val, np.int32).astype(np.uint16).view(dtype)
    if dtype.name.startswith("float8"):
        return np.frombuffer(tensor.float8_val, dtype)
    values = getattr(tensor, _VALUE_FIELDS.get(dtype.name, "int_val"))
    if dtype.kind == "c":
        return np.array(values, np.finfo(dtype).dtype).view(dtype)
    return np.array(values).astype(dtype) if dtype.itemsize < 4 else np.array(values, dtype)


def encode(x: np.ndarray, code: int = 0, content: Content = np.ndarray.tobytes) -> Message:
    """An array as a TensorProto. `code` is needed for a quantised type, held as integers."""
    tensor = new("TensorProto", dtype=code or code_of(x), tensor_shape=shape_message(x.shape))
    if x.dtype == STRING:
        tensor.string_val.extend(text.encode() for text in x.flat)
    elif x.size > 1 and x.dtype.name in _VALUE_FIELDS and x.dtype.kind != "c" and _is_filled(x):
        getattr(tensor, _VALUE_FIELDS[x.dtype.name]).append(x.flat[0].item())
    else:
        tensor.tensor_content = content(x)
    return tensor


def _is_filled(x: np.ndarray) -> bool:
    bits = x.view(f"u{x.itemsize}")
    return bool(bits.flat[0] == bits.flat[-1] and bits.min() == bits.max())


def constant_key(function: str, node: str) -> str:
    """Where a source's `tensors` hold the value of a Const node."""
    return f"constant:{function}:{node}"


def variable_key(node: str) -> str:
    return f"variable:{node}"


def default_key(node: str) -> str:
    """The key of a placeholder's default, which is tuned apart from its constant."""
    return f"default:{node}"


def defaults(graph: Message) -> Iterator[tuple[Message, str]]:
    """Each placeholder with a default, and the key that the default has if it is a constant."""
    for node in graph.node:
        if node.op == "PlaceholderWithDefault" and node.input:
            yield node, constant_key("", node.input[0].removesuffix(":0"))


def table_keys(node: str) -> tuple[str, str]:
    """Where a source's `tensors` hold the keys and the values of a lookup table."""
    return f"table:{node}:keys", f"table:{node}:values"


def with_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays whose keys start with `prefix`, under the rest of their keys."""
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


def take_constants(graph: Message) -> dict[str, np.ndarray]:
    """The values of a GraphDef's Const nodes, which move out of it so as to be held once."""
    check_node_count(len(graph.node) + sum(len(f.node_def) for f in graph.library.function))
    arrays, expanded = {}, 0
    for key, node in constants(graph):
        try:
            expanded += _filled_size(node.attr["value"].tensor)
            check_expansion(expanded)
            array = decode(node.attr["value"].tensor)
        except ValueError as error:
            raise ModelError(
                f"the data of constant '{node.name}' does not match its type and shape: "
                f"{summary(error)}"
            ) from None
        if array is not None:
            arrays[key] = array
            node.attr["dtype"].type = node.attr["value"].tensor.dtype
            del node.attr["value"]
    return arrays


def put_constants(
    graph: Message, arrays: Mapping[str, np.ndarray], content: Content = np.ndarray.tobytes
) -> None:
    """Gives Const nodes the values that `arrays` has for them."""
    for key, node in constants(graph):
        if key in arrays:
            node.attr["value"].tensor.CopyFrom(
                encode(arrays[key], node.attr["dtype"].type, content)
            )


def _filled_size(tensor: Message) -> int:
    """How many elements may repeat the last listed value. A string counts by its bytes."""
    size = element_count(full_shape(tensor.tensor_shape))
    if dtype_of(tensor.dtype) == STRING:
        last = tensor.string_val[-1] if tensor.string_val else b""
        return max(size - len(tensor.string_val), 0) * (STRING.itemsize + len(last))
    return 0 if tensor.tensor_content else size


def constants(graph: Message) -> Iterator[tuple[str, Message]]:
    bodies = [(f.signature.name, f.node_def) for f in graph.library.function]
    for function, nodes in [("", graph.node), *bodies]:
        for node in nodes:
            if node.op in ("Const", "HostConst"):
                yield constant_key(function, node.name), node
