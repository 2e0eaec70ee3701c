"""Runs a model in the runtime that it came from, to compare with. Nothing else imports those."""

import dataclasses
import importlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf import message, text_format

from onnx2jax.core.graph import Graph, Node, TensorSpec
from onnx2jax.errors import InputError, ModelError, summary
from onnx2jax.frontends import loading
from onnx2jax.frontends.onnx import writing
from onnx2jax.frontends.source import Source

Oracle = Callable[[Mapping[str, Any]], dict[str, Any]]
_Runner = Callable[[dict[str, Any]], Sequence[Any]]


def runtime_of(source: Source) -> str:
    return "onnxruntime" if source.format == "onnx" else "tensorflow"


def visible_tensors(source: Source) -> set[str]:
    """The inner tensors that onnxruntime can return: those outside functions and subgraphs."""
    nodes = onnx.ModelProto.FromString(source.data).graph.node if source.format == "onnx" else ()
    return {name for node in nodes for name in node.output}


def load(
    origin: Any,
    source: Source,
    graph: Graph,
    outputs: Sequence[str],
    signature: str | None,
    tuned: bool,
) -> Oracle:
    """A function from the graph's inputs to `outputs`. Unless `tuned`, no nodes are fused."""
    name = runtime_of(source)
    try:
        runtime = importlib.import_module(name)
    except ImportError:
        raise InputError(f"comparing needs {name}; install onnx2jax's [{name}] extra") from None
    try:
        if source.format == "onnx":
            run = _onnxruntime(runtime, source, outputs, tuned)
        elif (path := loading.path_of(origin)) is None:
            raise ValueError("it needs a file; write a SavedModel, and pass its folder")
        elif source.format == "graph_def":
            run = _frozen_graph(runtime, path, outputs)
        else:
            run = _saved_model(runtime, path, signature, outputs)
    except Exception as error:  # Their errors share no base class.
        raise ModelError(f"{name} cannot run the model: {summary(error)}") from error

    def oracle(feeds: Mapping[str, Any]) -> dict[str, Any]:
        typed = {name: _typed(x, graph.spec(name)) for name, x in feeds.items()}
        return dict(zip(outputs, run(typed), strict=True))

    return oracle


def _typed(x: Any, spec: TensorSpec) -> Any:
    """The other runtimes take only the declared types, and strings as objects."""
    if spec.kind != "tensor" or spec.dtype is None or x is None:
        return x
    return np.asarray(x, object if spec.dtype.kind == "T" else spec.dtype)


def _onnxruntime(runtime: Any, source: Source, outputs: Sequence[str], tuned: bool) -> _Runner:
    model = onnx.ModelProto.FromString(source.data)
    declared = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in outputs if n not in declared)
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    if not tuned:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        writing.write(dataclasses.replace(source, data=model.SerializeToString()), path)
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(list(outputs), feeds)


def _frozen_graph(tf: Any, path: Path, outputs: Sequence[str]) -> _Runner:
    def tensor(name: str) -> str:
        return name if ":" in name else f"{name}:0"

    try:
        graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    except message.DecodeError:
        graph = text_format.Parse(path.read_text("utf-8-sig"), tf.compat.v1.GraphDef())
    with tf.Graph().as_default():
        tf.graph_util.import_graph_def(graph, name="")
        session = tf.compat.v1.Session()
    fetches = list(map(tensor, outputs))
    return lambda feeds: session.run(fetches, {tensor(name): x for name, x in feeds.items()})


def _saved_model(tf: Any, path: Path, signature: str | None, outputs: Sequence[str]) -> _Runner:
    loaded = tf.saved_model.load(str(path if path.is_dir() else path.parent))
    default = "serving_default" if "serving_default" in loaded.signatures else None
    key = signature or default or next(iter(loaded.signatures))
    if hidden := [n for n in outputs if n not in loaded.signatures[key].structured_outputs]:
        raise ValueError(f"it returns only a signature's outputs, not {hidden}")

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        results = loaded.signatures[key](**{name: tf.constant(x) for name, x in feeds.items()})
        return [results[name].numpy() for name in outputs]

    return run


def tensorflow_node(node: Node, inputs: Sequence[Any]) -> list[np.ndarray] | None:
    """What TensorFlow computes for one node, or `None` if the node cannot run on its own."""
    tf = importlib.import_module("tensorflow")
    if node.domain != "tensorflow" or node.subgraphs or not hasattr(tf.raw_ops, node.op):
        return None
    definition = tf.Graph().op_def_for_type(node.op)
    if definition.is_stateful:
        return None
    listed, rest, arguments = len(inputs) - len(definition.input_arg) + 1, list(inputs), {}
    for argument in definition.input_arg:
        is_list = bool(argument.number_attr or argument.type_list_attr)
        count = listed if is_list else 1
        arguments[argument.name], rest = rest[:count] if is_list else rest[0], rest[count:]
    inferred = {name for a in definition.input_arg for name in (a.type_attr, a.number_attr)}
    attributes = {key: value for key, value in node.attributes.items() if key not in inferred}
    try:
        results = getattr(tf.raw_ops, node.op)(**arguments, **attributes)
    except (TypeError, ValueError, tf.errors.OpError):
        return None
    return [x.numpy() for x in tf.nest.flatten(results)]
