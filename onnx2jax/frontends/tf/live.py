"""Takes the graph and the variables out of TensorFlow objects in memory."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx2jax.errors import InputError, summary
from onnx2jax.frontends.tf import protos, tensors
from onnx2jax.frontends.tf.parsing import SOURCE_NAME, TRAINABLE
from onnx2jax.frontends.tf.protos import Message

_TRACE_IT = "convert tf.function(f).get_concrete_function(tf.TensorSpec(shape, dtype), ...)"


def graph_def(source: Any) -> Message | None:
    """Our own copy of a GraphDef, or of the one that describes a `tf.Graph`."""
    # If the source is TensorFlow's, then its owner has imported TensorFlow.
    tf = sys.modules.get("tensorflow")
    if tf and isinstance(source, tf.Graph):
        source = source.as_graph_def()
    if getattr(getattr(source, "DESCRIPTOR", None), "full_name", None) != "tensorflow.GraphDef":
        return None
    return protos.parse("GraphDef", source.SerializeToString())


def traced(source: Any) -> tuple[Message, dict[str, np.ndarray]] | None:
    """A function or a Keras model as a MetaGraphDef with one signature, and its tensors."""
    tf = sys.modules.get("tensorflow")
    is_keras = any(c.__name__ == "Model" and "keras" in c.__module__ for c in type(source).__mro__)
    if is_keras:
        return _meta_graph(*_keras_function(tf, source))
    if tf and isinstance(source, tf.types.experimental.ConcreteFunction):
        return _meta_graph(source, {})
    if tf and isinstance(source, tf.types.experimental.PolymorphicFunction):
        try:
            function = source.get_concrete_function()
        except TypeError as error:
            raise InputError(
                f"the tf.function cannot be traced without arguments ({summary(error)}). Give it "
                f"an input_signature, or {_TRACE_IT}"
            ) from error
        return _meta_graph(function, {})
    return None


def _keras_function(tf: Any, model: Any) -> tuple[Any, dict[int, tuple[str, bool]]]:
    """The model's inference as a concrete function, and each variable's name and flag by id."""
    keras = sys.modules["keras"]
    if keras.backend.backend() != "tensorflow":
        raise InputError("this Keras model is not TensorFlow's; convert what model.export writes")
    if not getattr(model, "inputs", None):
        raise InputError(f"this Keras model does not declare its inputs, so {_TRACE_IT}")

    def call(*inputs: Any) -> Any:
        structure = inputs[0] if isinstance(model, keras.Sequential) else model.input
        return model(tf.nest.pack_sequence_as(structure, inputs), training=False)

    specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in model.inputs]
    function = tf.function(call, autograph=False).get_concrete_function(*specs)
    trainable = set(map(id, model.trainable_variables))
    return function, {id(v.handle): (v.path, id(v) in trainable) for v in model.variables}


def _meta_graph(
    function: Any, described: Mapping[int, tuple[str, bool]]
) -> tuple[Message, dict[str, np.ndarray]]:
    tf, meta = sys.modules["tensorflow"], protos.parse("MetaGraphDef")
    meta.graph_def.ParseFromString(function.graph.as_graph_def().SerializeToString())
    arrays = tensors.take_constants(meta.graph_def)
    nodes = {node.name: node for node in meta.graph_def.node}
    variables = {id(variable.handle): variable for variable in function.variables}

    # The captured values follow the arguments. Their placeholders become variables or constants.
    count = len(function.inputs) - len(function.captured_inputs)
    for placeholder, captured in zip(
        function.inputs[count:], function.captured_inputs, strict=True
    ):
        node, variable = nodes[placeholder.op.name], variables.get(id(captured))
        if variable is not None:
            own = variable.name.removesuffix(":0"), variable.trainable
            name, node.attr[TRAINABLE].b = described.get(id(captured), own)
            node.op, node.attr[SOURCE_NAME].s = "VarHandleOp", name.encode()
            arrays[tensors.variable_key(node.name)] = _array(variable)
        elif captured.dtype not in (tf.resource, tf.variant):
            node.op = "Const"
            arrays[tensors.constant_key("", node.name)] = _array(captured)

    results = function.structured_outputs
    is_dict = isinstance(results, Mapping) and len(tf.nest.flatten(results)) == len(results)
    is_named = is_dict and len(results) == len(function.outputs)
    keys = map(str, sorted(results)) if is_named else (x.op.name for x in function.outputs)
    _describe(meta, "inputs", {x.op.name: x for x in function.inputs[:count]})
    _describe(meta, "outputs", dict(zip(keys, function.outputs, strict=True)))
    return meta, arrays


def _describe(meta: Message, side: str, named: Mapping[str, Any]) -> None:
    meta.collection_def[side].node_list.value.extend(named)
    for key, x in named.items():
        info = getattr(meta.signature_def["function"], side)[key]
        info.name, info.dtype = x.name, x.dtype.as_datatype_enum
        info.tensor_shape.ParseFromString(x.shape.as_proto().SerializeToString())


def _array(tensor: Any) -> np.ndarray:
    x = np.array(tensor.numpy())
    return tensors.as_text(x.flat).reshape(x.shape) if x.dtype.kind in "OS" else x
