"""Puts weights of other shapes into a TFLite source, and declares the shapes that follow."""

from typing import Any

from onnx2jax.errors import InputError
from onnx2jax.frontends.source import Arrays, Redeclare, Source
from onnx2jax.frontends.tflite import builder, schema, tensors
from onnx2jax.frontends.tflite.draft import Draft, declare_shape
from onnx2jax.graph.dtypes import is_float


def with_weights(source: Source, signature: str | None, replaced: Any, arrays: Arrays) -> Source:
    """The source with other weights. Floats may replace the codes of a layer that takes floats."""
    draft, graph = Draft(source), builder.build(source, signature, replaced, False)
    for name, x in arrays.items():
        key, old = graph.origins[name], graph.weights[name]
        if (x.shape, x.dtype) == (old.shape, old.dtype):
            draft.values[key] = x
            continue
        places = [
            at for at, tensor in tensors.constants(draft.file) if tensors.key_of(tensor) == key
        ]
        if not places or draft.file.subgraphs[places[0][0]].tensors[places[0][1]].sparsity:
            raise InputError(f"'{name}' is state or a sparse tensor, and must keep its shape")
        for number, index in places if is_float(x) and not is_float(old) else ():
            _unquantize(draft, number, index, name)
        draft.store(places, x)
    return draft.source()


def _unquantize(draft: Draft, number: int, index: int, name: str) -> None:
    subgraph, table = draft.file.subgraphs[number], draft.model.subgraphs[number].tensors[index]
    users = [operator for operator in subgraph.operators if index in operator.inputs]
    results = {subgraph.tensors[i].type for operator in users for i in operator.outputs}
    layers = {"BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED"}
    is_hybrid = results == {"FLOAT32"} and layers.issuperset(operator.op for operator in users)
    if not (is_hybrid and subgraph.tensors[index].quantization):
        raise InputError(
            f"weights['{name}'] holds floats, but its layer computes with integers, whose scales "
            f"were calibrated for the old values. Convert the model's float version"
        )
    table.type, table.quantization = schema.package().TensorType.FLOAT32, None


def with_shapes(source: Source, signature: str | None, redeclare: Redeclare) -> Source:
    """The source with other shapes for the computed tensors of a signature's subgraph."""
    draft, built = Draft(source), builder.built(source, signature)
    subgraph = draft.file.subgraphs[built.subgraph]
    # An output's tensor also has a name of its own. The signature's comes last, and so decides.
    for index, name in {index: name for name, index in built.indices.items()}.items():
        tensor = subgraph.tensors[index]
        old = tensors.spec_of(name, tensor).shape
        is_computed = not (tensor.buffer and draft.file.buffers[tensor.buffer].size)
        if is_computed and old is not None and (new := redeclare(name, old)) != old:
            declare_shape(draft.model.subgraphs[built.subgraph].tensors[index], new)
    return draft.source()
