"""Runs a TFLite file in LiteRT, to compare with."""

import dataclasses
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tflite import builder, flex, reader, schema, tensors, writer
from onnx2jax.frontends.tflite.editor import Editor

_ONLY_IN_XNNPACK = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")


def load(
    source: Source, outputs: Sequence[str], signature: str | None, tuned: bool, **_: Any
) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from the model's inputs to `outputs`."""
    litert = importlib.import_module("ai_edge_litert.interpreter")
    data, built = _with_runnable_codes(writer.file_bytes(source)), builder.built(source, signature)
    if names := sorted({x.op for x in _operators(source) if flex.is_flex(x)}):
        raise ValueError(
            f"LiteRT cannot run Flex operators, and the file has {', '.join(names)}. It converts "
            f"all the same; compare it with the TensorFlow model that it came from"
        )
    # Only XNNPACK runs MediaPipe's operators, and it keeps no inner tensors.
    is_fast = tuned or _needs_xnnpack(source)
    visible = built.graph.outputs if is_fast else built.indices
    if hidden := [name for name in outputs if name not in visible]:
        raise ValueError(f"it does not keep the tensors {hidden}")
    kernels = "AUTO" if is_fast else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"

    def interpreter() -> Any:
        return litert.Interpreter(
            model_content=data,
            num_threads=os.cpu_count() if tuned else 1,
            experimental_op_resolver_type=litert.OpResolverType[kernels],
            experimental_preserve_all_tensors=not is_fast,
        )

    kept = interpreter()

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        current = kept if tuned else interpreter()  # A call may change an interpreter's state.
        if current.get_signature_list():
            current.get_signature_runner(built.signature)(**feeds)
        else:
            _invoke(current, {built.indices[name]: x for name, x in feeds.items()})
        return [current.get_tensor(built.indices[name], built.subgraph) for name in outputs]

    return run


def visible_tensors(source: Source, signature: str | None) -> set[str]:
    """The outputs, and the inner tensors that LiteRT keeps. It may free any that no node reads."""
    built = builder.built(source, signature)
    nodes = () if _needs_xnnpack(source) else built.graph.nodes
    return {*built.graph.outputs, *(n for node in nodes for n in node.reads if n in built.indices)}


def _invoke(interpreter: Any, feeds: Mapping[int, Any]) -> None:
    for index, x in feeds.items():
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    for index, x in feeds.items():
        interpreter.set_tensor(index, x)
    interpreter.invoke()


def _with_runnable_codes(data: bytes) -> bytes:
    """The file with the same codes in more bits, where LiteRT has no kernel for 2 bits.

    It would read a convolution's as floats, and refuse a matrix with a mere block size.
    """
    file, wider = schema.parse(data), {}
    for number, graph in enumerate(file.subgraphs):
        for operator in graph.operators:
            for index in (i for i in operator.inputs[1:2] if graph.tensors[i].type == "INT2"):
                tensor = graph.tensors[index]
                blocks = tensor.quantization and tensor.quantization.blocks
                if "CONV" in operator.op or (blocks and len(blocks.shape) == 1):
                    wider[number, index] = tensor, "INT4" if blocks else "INT8"
    if not wider:
        return data
    editor = Editor(edited := bytearray(data))
    for place, (tensor, type) in wider.items():
        codes = tensors.decode(tensor, file.buffers[tensor.buffer]).astype(np.int8)
        contents = tensors.encode(dataclasses.replace(tensor, type=type), codes)
        editor.set_buffer(*place, editor.add_buffer(contents))
        editor.set_type(*place, type)
    return b"".join([editor.head(), edited])


def _needs_xnnpack(source: Source) -> bool:
    return any(operator.op in _ONLY_IN_XNNPACK for operator in _operators(source))


def _operators(source: Source) -> list[schema.Operator]:
    subgraphs = schema.parse(reader.blanked_file(source)).subgraphs
    return [operator for graph in subgraphs for operator in graph.operators]
