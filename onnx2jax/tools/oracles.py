"""Runs a model in the runtime that it came from, to compare with."""

import dataclasses
import importlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf import message, text_format

from onnx2jax.errors import InputError, ModelError, summary
from onnx2jax.frontends import formats
from onnx2jax.frontends.locations import model_file
from onnx2jax.frontends.onnx import writer
from onnx2jax.frontends.onnx.functions import subgraphs_of
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tf import keras_files, live
from onnx2jax.graph.graph import Graph, Node, TensorSpec
from onnx2jax.tools import litert

Oracle = Callable[[Mapping[str, Any]], dict[str, Any]]
_Runner = Callable[[dict[str, Any]], Sequence[Any]]


class Runtime(NamedTuple):
    """How to compare with one runtime, such as onnxruntime."""

    load: Callable[..., _Runner]
    # The inner tensors that the runtime can return.
    visible_tensors: Callable[[Source, str | None], set[str]] = lambda source, signature: set()
    # For the other tensors: the results of one node on its own, if it can run so.
    run_node: Callable[[Node, Sequence[Any]], list[np.ndarray] | None] = lambda node, inputs: None
    # The model with a choice replaced by the branch that a condition takes, to look inside it.
    opened: Callable[[Source, Node, bool], Any] | None = None
    # Its integer arithmetic is approximate, so its codes may be one step from the right ones.
    approximates: bool = False


def runtime_of(source: Source) -> Runtime:
    return _RUNTIMES[formats.frontend_of(source).runtime]


def load(
    origin: Any,
    source: Source,
    graph: Graph,
    outputs: Sequence[str],
    signature: str | None,
    tuned: bool,
) -> Oracle:
    """A function from the graph's inputs to `outputs`. Unless `tuned`, it is as exact as can be."""
    name = formats.frontend_of(source).runtime
    try:
        package = importlib.import_module(name)
    except ImportError:
        raise InputError(f"comparing needs {name}; install onnx2jax's [{name}] extra") from None
    try:
        settings = {"package": package, "origin": origin, "signature": signature, "tuned": tuned}
        run = _RUNTIMES[name].load(source, outputs, **settings)
    except Exception as error:  # The runtimes' errors share no base class.
        raise ModelError(f"{name} cannot run the model: {summary(error)}") from error

    def oracle(feeds: Mapping[str, Any]) -> dict[str, Any]:
        typed = {name: _typed(x, graph.spec(name)) for name, x in feeds.items()}
        return dict(zip(outputs, run(typed), strict=True))

    return oracle


def _typed(x: Any, spec: TensorSpec) -> Any:
    """`x` as the other runtimes take it: in its declared type, and strings as objects."""
    if spec.kind != "tensor" or spec.dtype is None or x is None:
        return x
    return np.asarray(x, object if spec.dtype.kind == "T" else spec.dtype)


def _onnxruntime(
    source: Source, outputs: Sequence[str], package: Any, tuned: bool, **_: Any
) -> _Runner:
    model = onnx.ModelProto.FromString(source.data)
    declared = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in outputs if n not in declared)
    options = package.SessionOptions()
    options.log_severity_level = 4
    if not tuned:
        options.graph_optimization_level = package.GraphOptimizationLevel.ORT_DISABLE_ALL
        _ask_for_exact_products(model.graph)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        writer.write(dataclasses.replace(source, data=model.SerializeToString()), path)
        session = package.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(list(outputs), feeds)


def _ask_for_exact_products(graph: onnx.GraphProto) -> None:
    """Clears MatMulNBits's `accuracy_level`, which lets onnxruntime round the activations."""
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0
        for subgraph in subgraphs_of(node):
            _ask_for_exact_products(subgraph)


def _main_tensors(source: Source, _: str | None) -> set[str]:
    """The tensors outside functions and subgraphs."""
    return {x for node in onnx.ModelProto.FromString(source.data).graph.node for x in node.output}


def _with_branch(source: Source, choice: Node, condition: bool) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as folder:
        writer.write(source, Path(folder, "model.onnx"))
        model = onnx.load(Path(folder, "model.onnx"))
    nodes = list(model.graph.node)
    at = next(i for i, node in enumerate(nodes) if choice.writes[0] in node.output)
    side = "then_branch" if condition else "else_branch"
    branch = onnx.helper.get_node_attr_value(nodes[at], side)
    pairs = zip((value.name for value in branch.output), nodes[at].output, strict=True)
    copies = [onnx.helper.make_node("Identity", [a], [b]) for a, b in pairs if a != b]
    nodes[at : at + 1] = [*branch.node, *copies]
    model.graph.initializer.extend(branch.initializer)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def _tensorflow(
    source: Source, outputs: Sequence[str], package: Any, origin: Any, signature: Any, **_: Any
) -> _Runner:
    if (path := formats.path_of(origin)) is None:
        raise ValueError("it needs a file; write a SavedModel, and pass its folder")
    path = model_file(path)
    if source.format == "graph_def":
        return _frozen_graph(package, path, outputs)
    if source.format == "function":
        return _keras_file(package, path, source, outputs)
    return _saved_model(package, path, signature, outputs)


def _keras_file(tf: Any, path: Path, source: Source, outputs: Sequence[str]) -> _Runner:
    network = keras_files.load(path.read_bytes(), path)
    whole = formats.frontend_of(source).build(source, None, {}, False)
    if hidden := [name for name in outputs if name not in whole.outputs]:
        raise ValueError(f"Keras returns only the model's outputs, not {hidden}")
    function = tf.function(live.flat_call(network, training=False))

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        results = function(*(tf.constant(feeds[name]) for name in whole.inputs))
        given = [x for x in tf.nest.flatten(results) if x is not None]
        return [given[whole.outputs.index(name)].numpy() for name in outputs]

    return run


def _frozen_graph(tf: Any, path: Path, outputs: Sequence[str]) -> _Runner:
    def tensor(name: str) -> str:
        return name if ":" in name else f"{name}:0"

    try:
        graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    except message.DecodeError:
        graph = text_format.Parse(formats.decoded(path.read_bytes()), tf.compat.v1.GraphDef())
    with tf.Graph().as_default():
        tf.graph_util.import_graph_def(graph, name="")
        session = tf.compat.v1.Session()
    fetches = list(map(tensor, outputs))
    return lambda feeds: session.run(fetches, {tensor(name): x for name, x in feeds.items()})


def _saved_model(tf: Any, path: Path, signature: str | None, outputs: Sequence[str]) -> _Runner:
    loaded = tf.saved_model.load(str(path.parent))
    default = "serving_default" if "serving_default" in loaded.signatures else None
    key = signature or default or next(iter(loaded.signatures))
    if hidden := [n for n in outputs if n not in loaded.signatures[key].structured_outputs]:
        raise ValueError(f"it returns only a signature's outputs, not {hidden}")

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        results = loaded.signatures[key](**{name: tf.constant(x) for name, x in feeds.items()})
        return [results[name].numpy() for name in outputs]

    return run


def _tensorflow_node(node: Node, inputs: Sequence[Any]) -> list[np.ndarray] | None:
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


_RUNTIMES = {
    "ai_edge_litert": Runtime(litert.load, litert.visible_tensors, approximates=True),
    "onnxruntime": Runtime(_onnxruntime, visible_tensors=_main_tensors, opened=_with_branch),
    "tensorflow": Runtime(_tensorflow, run_node=_tensorflow_node),
}
