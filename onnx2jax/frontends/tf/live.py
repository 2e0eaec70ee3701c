"""Takes the graph and the variables out of TensorFlow objects in memory."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx2jax.errors import InputError, UnsupportedError, summary
from onnx2jax.frontends.tf import protos, tensors
from onnx2jax.frontends.tf.handlers import lookup_tables
from onnx2jax.frontends.tf.marks import SOURCE_NAME, TRAINABLE, VARIABLES
from onnx2jax.frontends.tf.protos import Message

_TRACE_IT = "convert tf.function(f).get_concrete_function(tf.TensorSpec(shape, dtype), ...)"


class _Variable(NamedTuple):
    value: Any  # A variable of TensorFlow or of Keras.
    name: str
    is_trainable: bool


def graph_def(source: Any) -> Message | None:
    """A GraphDef or a `tf.Graph` as this package's GraphDef, or `None` for anything else."""
    # If the source is TensorFlow's, then its owner has imported TensorFlow.
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(source, tf.Graph):
        source = source.as_graph_def()
    if getattr(getattr(source, "DESCRIPTOR", None), "full_name", None) != "tensorflow.GraphDef":
        return None
    return protos.parse("GraphDef", source.SerializeToString())


def is_keras(source: Any) -> bool:
    return any(c.__name__ == "Model" and "keras" in c.__module__ for c in type(source).__mro__)


def traced(source: Any, training: bool = False) -> tuple[Message, dict[str, np.ndarray]] | None:
    """A function or a Keras model as a MetaGraphDef with one signature, and its tensors."""
    tf = sys.modules.get("tensorflow")
    if is_keras(source):
        return _meta_graph(*_keras_function(tf, source, training), _input_keys(source))
    if tf and isinstance(source, tf.types.experimental.ConcreteFunction):
        return _meta_graph(source, [])
    if tf and isinstance(source, tf.types.experimental.PolymorphicFunction):
        try:
            function = source.get_concrete_function()
        except TypeError as error:
            raise InputError(
                f"the tf.function cannot be traced without arguments ({summary(error)}). Give it "
                f"an input_signature, or {_TRACE_IT}"
            ) from error
        return _meta_graph(function, [])
    return None


def flat_call(model: Any, training: bool) -> Callable[..., Any]:
    """A Keras model as a function of its inputs, however those are nested."""
    nest = sys.modules["tensorflow"].nest

    def call(*inputs: Any) -> Any:
        is_sequential = any(c.__name__ == "Sequential" for c in type(model).__mro__)
        structure = inputs[0] if is_sequential and len(inputs) == 1 else model.input
        return model(nest.pack_sequence_as(structure, inputs), training=training)

    return call


def _keras_function(tf: Any, model: Any, training: bool) -> tuple[Any, list[_Variable]]:
    """One call of the model as a concrete function, and the model's variables."""
    is_keras_2 = tf and isinstance(model, tf.Module)
    if not is_keras_2 and sys.modules["keras"].backend.backend() != "tensorflow":
        raise InputError("this Keras model is not TensorFlow's; convert what model.export writes")
    if not getattr(model, "inputs", None):
        raise InputError(f"this Keras model does not declare its inputs, so {_TRACE_IT}")
    specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in model.inputs]
    call = tf.function(flat_call(model, training), autograph=False)
    function = call.get_concrete_function(*specs)
    trainable = set(map(id, model.trainable_variables))
    return function, [_Variable(v, _name_of(v), id(v) in trainable) for v in model.variables]


def _input_keys(model: Any) -> list[str]:
    """The keys of a Keras model's inputs in their order, if it takes a dict of tensors."""
    inputs = getattr(model, "input", None)
    is_flat = isinstance(inputs, Mapping) and len(inputs) == len(model.inputs)
    keys = {id(x): str(key) for key, x in inputs.items()} if is_flat else {}  # type: ignore[union-attr]
    return [keys[id(x)] for x in model.inputs if id(x) in keys]


def _name_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name.removesuffix(":0")


def _meta_graph(
    function: Any, listed: list[_Variable], input_keys: Sequence[str] = ()
) -> tuple[Message, dict[str, np.ndarray]]:
    tf, meta = sys.modules["tensorflow"], protos.parse("MetaGraphDef")
    graph = meta.graph_def
    graph.ParseFromString(function.graph.as_graph_def().SerializeToString())
    arrays = tensors.take_constants(graph)
    variables = {id(variable.value.handle): variable for variable in listed}
    for v in function.variables:
        variables.setdefault(id(v.handle), _Variable(v, _name_of(v), v.trainable))

    # The captured values follow the arguments. Each becomes a variable, a table or a constant.
    count = len(function.inputs) - len(function.captured_inputs)
    nodes, holders = {node.name: node for node in graph.node}, {}
    captures = zip(function.inputs[count:], function.captured_inputs, strict=True)
    for placeholder, captured in captures:
        node = nodes[placeholder.op.name]
        if id(captured) in variables:
            holders[id(captured)] = node
        elif captured.dtype == tf.resource:
            arrays |= _declare_table(graph, node, captured)
        elif captured.dtype != tf.variant:
            _declare(node, "Const", dtype={"type": captured.dtype.as_datatype_enum})
            arrays[tensors.constant_key("", node.name)] = _array(captured)
    for index, (key, variable) in enumerate(variables.items()):
        node = holders[key] if key in holders else graph.node.add(name=f"(unused {index})")
        x = arrays[tensors.variable_key(node.name)] = _array(variable.value)
        shape = {"shape": tensors.shape_message(x.shape)}
        _declare(node, "VarHandleOp", dtype={"type": tensors.code_of(x)}, shape=shape)
        node.attr[SOURCE_NAME].s = variable.name.encode()
        node.attr[TRAINABLE].b = variable.is_trainable
        meta.collection_def[VARIABLES].node_list.value.append(node.name)

    # Once it has been differentiated, a function also returns what its gradient needs.
    results = function.structured_outputs
    outputs = function.outputs[: sum(x is not None for x in tf.nest.flatten(results, True))]
    is_dict = isinstance(results, Mapping) and len(tf.nest.flatten(results)) == len(results)
    is_named = is_dict and len(results) == len(outputs)
    keys = map(str, sorted(results)) if is_named else (x.op.name for x in outputs)
    inputs = function.inputs[:count]
    names = input_keys if len(input_keys) == count else [x.op.name for x in inputs]
    _describe(meta, "inputs", dict(zip(names, inputs, strict=True)))
    _describe(meta, "outputs", dict(zip(keys, outputs, strict=True)))
    return meta, arrays


def _declare(node: Message, op: str, **attributes: Mapping[str, Any]) -> None:
    node.CopyFrom(protos.new("NodeDef", name=node.name, op=op, attr=attributes))


def _declare_table(graph: Message, node: Message, handle: Any) -> dict[str, np.ndarray]:
    """Makes `node` a table, and returns its entries. Any other resource stays a placeholder."""
    raw = sys.modules["tensorflow"].raw_ops
    library = {function.signature.name: function for function in graph.library.function}
    users = {user.op: user for user in _users(graph.node, node.name, library)}
    if not users.keys() & lookup_tables.READS:
        return {}
    size = int(raw.LookupTableSizeV2(table_handle=handle))
    keys = values = np.arange(size, dtype=np.int64)  # Enough for a table that is only counted.
    if find := users.get("LookupTableFindV2"):  # Asking for other types would abort the process.
        types = {"Tkeys": find.attr["Tin"].type, "Tvalues": find.attr["Tout"].type}
        keys, values = map(_array, raw.LookupTableExportV2(table_handle=handle, **types))
    if keys.shape != (size,):
        raise UnsupportedError("a DenseHashTable cannot be read; use a MutableHashTable")
    # The table is declared as mutable, so that a write is refused and not ignored.
    attributes: dict[str, Any] = {"key_dtype": {"type": tensors.code_of(keys)}}
    attributes["value_dtype"] = {"type": tensors.code_of(values)}
    if values.ndim > 1:
        attributes["value_shape"] = {"shape": tensors.shape_message(values.shape[1:])}
    _declare(node, f"MutableHashTable{'OfTensors' * (values.ndim > 1)}V2", **attributes)
    return dict(zip(tensors.table_keys(node.name), (keys, values), strict=True))


def _users(nodes: Sequence[Message], name: str, library: Mapping[str, Any]) -> Iterator[Message]:
    """The nodes that take a handle, also through copies, calls, branches and loops."""
    for node in nodes:
        inputs = [text.split(":")[0] for text in node.input if not text.startswith("^")]
        if name not in inputs:
            continue
        yield node
        if node.op == "Identity":
            yield from _users(nodes, node.name, library)
        named = (f.name for x in node.attr.values() for f in (x.func, *x.list.func))
        for function in (library[callee] for callee in (node.op, *named) if callee in library):
            # From the end, because a branch does not get the predicate.
            arguments = function.signature.input_arg[::-1]
            for text, argument in zip(inputs[::-1], arguments, strict=False):
                if text == name:
                    yield from _users(function.node_def, argument.name, library)


def _describe(meta: Message, side: str, named: Mapping[str, Any]) -> None:
    """Lists the signature's inputs or outputs, and records their order in a collection."""
    meta.collection_def[side].node_list.value.extend(named)
    for key, x in named.items():
        info = getattr(meta.signature_def["function"], side)[key]
        info.name, info.dtype = x.name, x.dtype.as_datatype_enum
        info.tensor_shape.ParseFromString(x.shape.as_proto().SerializeToString())


def _array(tensor: Any) -> np.ndarray:
    x = np.array(tensor.numpy())
    try:
        return tensors.as_text(x.flat).reshape(x.shape) if x.dtype.kind in "OS" else x
    except UnicodeDecodeError:
        raise UnsupportedError("the model holds strings that are not UTF-8") from None
