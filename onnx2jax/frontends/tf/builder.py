"""Builds a `Graph` from a TensorFlow source, and chooses and names its inputs and outputs."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError, UnsupportedError, summary
from onnx2jax.frontends.shared.control_cleanup import simplified
from onnx2jax.frontends.shared.reachability import reachable
from onnx2jax.frontends.shared.signatures import chosen_signature
from onnx2jax.frontends.shared.slice_widths import with_widths
from onnx2jax.frontends.source import Source, refuse_signature
from onnx2jax.frontends.tf import inliner, protos, tensors
from onnx2jax.frontends.tf.handlers import lookup_tables, variables
from onnx2jax.frontends.tf.parsing.operations import Function, Operation, Ref, name_of, ref_of
from onnx2jax.frontends.tf.parsing.operator_outputs import BATCH_NORMS
from onnx2jax.frontends.tf.parsing.parser import Parser
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.frontends.tf.rewrites.lookup_counts import with_fixed_bins, with_plain_counts
from onnx2jax.frontends.tf.rewrites.seeds import with_seeds_marked
from onnx2jax.frontends.tf.scope import Scope, Store
from onnx2jax.graph.dtypes import STRING, is_float
from onnx2jax.graph.graph import Graph, TensorSpec
from onnx2jax.graph.registry import alias
from onnx2jax.graph.roles.statistics import batch_statistics

_PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
_STATE = (*variables.DECLARATIONS, *lookup_tables.DECLARATIONS)
_SOURCES = (*_PLACEHOLDERS, "PlaceholderWithDefault", "Const", "HostConst", *_STATE)
# Only the first result of these matters. A Merge has become a RefIdentity.
_WITH_SIDE_RESULTS = (*BATCH_NORMS, "RefIdentity")
_WRAPPER = "__inference_signature_wrapper"


def build(
    source: Source,
    signature: str | None,
    replaced: Mapping[tuple[str, str], Callable[..., Any]],
    infer_types: bool,
) -> Graph:
    """The graph of a source. `infer_types` is ignored: only TensorFlow could infer its types."""
    if source.format != "saved_model":
        refuse_signature(signature)
    meta = protos.parse("MetaGraphDef", source.data)
    scope, parser = Scope(Store(source.tensors, replaced)), Parser(meta, source.tensors)
    try:
        if source.format == "graph_def":
            graph = _whole_graph(scope, parser)
        else:
            key = chosen_signature(meta.signature_def, signature)
            graph = _signature_graph(scope, parser, meta, meta.signature_def[key])
    except (ValueError, TypeError) as error:
        raise ModelError(f"the graph is malformed: {summary(error)}") from None
    store = scope.store
    graph = graph.replace(
        nodes=tuple(scope.nodes),
        weights=store.weights,
        waits={x: waits for x, waits in store.waits.items() if isinstance(x, str) and scope.tokens},
        origins={name: key for key, name in store.stored_as.items()},
        updates={
            variable.name: name
            for variable, name in scope.assigned.items()
            if variable.name in store.weights and name != variable.name
        },
    )
    texts = {name for name, x in store.weights.items() if x.dtype == STRING}  # These are constants.
    if assigned := sorted(texts & graph.updates.keys()):
        raise UnsupportedError(f"the variables {assigned} hold text, so a call cannot assign them")
    trainable = {name: flag for name, flag in store.trainable.items() if name not in texts}
    spellings = {f"{name}:0": name for name in store.taken} | dict(graph.aliases)
    graph = graph.replace(
        aliases={other: name for other, name in spellings.items() if other not in store.taken},
        trainable={**dict.fromkeys(batch_statistics(graph), False), **trainable},
    )
    # In a bare graph, the user may ask for any tensor.
    graph = simplified(graph, graph.producers if source.format == "graph_def" else scope.tokens)
    graph, users = with_fixed_bins(with_seeds_marked(graph)), {op for _, op in replaced}
    return with_widths(graph if users & {"Size", "Where"} else with_plain_counts(graph), users)


def _signature_graph(scope: Scope, parser: Parser, meta: Message, signature: Message) -> Graph:
    def entries(side: str) -> dict[str, Message]:
        """The inputs or outputs: in a live function's own order, or else sorted by key."""
        infos = getattr(signature, side)
        keys = meta.collection_def[side].node_list.value or sorted(infos)
        if odd := [key for key in keys if not key or not infos[key].name]:
            raise ModelError(f"the signature's {side} {odd} are sparse, ragged or unnamed")
        return {scope.store.claim(key): infos[key] for key in keys}

    inputs, outputs = entries("inputs"), entries("outputs")
    fed, fetched = ([ref_of(info.name) for info in side.values()] for side in (inputs, outputs))
    function = parser.part(fed, fetched)
    operations = [
        o for o in function.operations if o.op not in _PLACEHOLDERS or (o.name, 0) not in fed
    ]
    store = scope.store
    store.reserved = {operation.name for operation in operations}
    store.trainable_is_stated = any(o.op in variables.DECLARATIONS for o in operations)
    values = inliner.run(scope, Function(tuple(fed), tuple(operations), tuple(fetched)), [*inputs])
    for name, ref in zip(outputs, fetched, strict=True):
        value = inliner.lookup(values, ref)
        scope.nodes.append(alias(name, scope.read(value)))
        store.waits[name] = store.waits.get(value, frozenset())
    specs = {
        name: TensorSpec(name, tensors.dtype_of(info.dtype), tensors.shape_of(info.tensor_shape))
        for name, info in (inputs | outputs).items()
    }
    aliases = {
        spelling: name
        for name, info in (outputs | inputs).items()
        for spelling in (info.name, name_of(ref_of(info.name)))
    }
    order = _authors_order(parser.graph, function, dict(zip(fed, inputs, strict=True)))
    return Graph(
        (), tuple(inputs), tuple(outputs), specs=specs, aliases=aliases, authors_order=order
    )


def _whole_graph(scope: Scope, parser: Parser) -> Graph:
    """The graph of a bare GraphDef: placeholders are inputs, and unconsumed results outputs."""
    store, operations = scope.store, _without_idle_assignments(parser.whole().operations)
    store.reserved = {operation.name for operation in operations}
    constants = {(o.name, 0): o.attributes["value"] for o in operations if o.op == "Const"}
    defaults = {
        o.name: constants[o.inputs[0]]
        for o in operations
        if o.op == "PlaceholderWithDefault" and o.inputs and constants.get(o.inputs[0]) is not None
    }
    fed = {o.name: o for o in operations if _is_input(o) or o.name in defaults}
    for name, x in defaults.items():
        key = tensors.default_key(name)
        scope.weight(name, store.arrays.get(key, x), key)
        if x.ndim and is_float(x):
            store.trainable[name] = False
    rest = tuple(operation for operation in operations if operation.name not in fed)
    body = Function(tuple((name, 0) for name in fed), rest, ())
    values = inliner.run(scope, body, [store.claim(name) for name in fed])

    last = _unconsumed(parser.graph)
    ends = {operation.name: operation for operation in operations if operation.name in last}
    outputs = {
        scope.read(value): ends[name]
        for (name, index), value in values.items()
        if name in ends and (index == 0 or ends[name].op not in _WITH_SIDE_RESULTS)
    }
    specs = {name: _output_spec(name, operation) for name, operation in outputs.items()}
    for name, operation in fed.items():
        specs[name] = _spec(name, *map(operation.attributes.get, ("dtype", "shape")))
    inputs = tuple(name for name in fed if name not in defaults)
    return Graph((), inputs, tuple(outputs), specs=specs, overridable=frozenset(defaults))


def _is_input(operation: Operation) -> bool:
    # Freezing leaves placeholders of that name for the arguments that a loop ignores.
    is_stand_in = operation.name.startswith("unused_control_flow_input")
    return operation.op in _PLACEHOLDERS and not is_stand_in


def _without_idle_assignments(operations: Collection[Operation]) -> list[Operation]:
    """The operations without the assignments that no tensor waits for, such as initialisers."""
    effects = {"NoOp", *variables.ASSIGNMENTS, *lookup_tables.WRITES}
    roots = [operation.name for operation in operations if operation.op not in effects]
    needed = reachable(roots, {operation.name: operation.needs for operation in operations})
    return [operation for operation in operations if operation.name in needed]


def _unconsumed(graph: Message) -> set[str]:
    """The nodes that nothing reads. Inputs and constants count only if no other node does."""
    consumed = {ref_of(text.lstrip("^"))[0] for node in graph.node for text in node.input}
    # Every tf.cond makes a `pred_id`, whether or not its branches need one.
    ends = [n for n in graph.node if n.name not in consumed and not n.name.endswith("/pred_id")]
    return {node.name for node in [n for n in ends if n.op not in _SOURCES] or ends}


def _output_spec(name: str, operation: Operation) -> TensorSpec:
    shapes = operation.attributes.get("_output_shapes")
    dtype = operation.attributes.get("T") if operation.op == "Identity" else None
    return _spec(name, dtype, shapes[0] if isinstance(shapes, tuple) and len(shapes) == 1 else None)


def _spec(name: str, dtype: Any, shape: Any) -> TensorSpec:
    is_shape = isinstance(shape, tuple) and all(isinstance(d, int | None) for d in shape)
    if not isinstance(dtype, np.dtype | None) or not (is_shape or shape is None):
        raise ModelError(f"the type or shape that '{name}' declares is malformed")
    return TensorSpec(name, dtype, shape)


def _authors_order(graph: Message, main: Function, inputs: Mapping[Ref, str]) -> tuple[str, ...]:
    """The inputs' names in the author's order, or nothing if the signature has kept that order."""
    # In TensorFlow 1, it is the order in which the placeholders were made.
    positions = {node.name: index for index, node in enumerate(graph.node)}
    order = sorted(inputs, key=lambda ref: (positions.get(ref[0], 0), ref[1]))
    # TensorFlow 2 wraps the author's function in one that takes sorted keywords.
    for call in main.operations:
        wrapper = call.attributes.get("f")
        if isinstance(wrapper, Function) and wrapper.name.startswith(_WRAPPER):
            outer = dict(zip(wrapper.arguments, call.inputs, strict=False))
            passed = [outer[x] for inner in wrapper.operations for x in inner.inputs if x in outer]
            order = [ref for ref in dict.fromkeys([*passed, *order]) if ref in inputs]
    names = tuple(inputs[ref] for ref in order)
    return () if names == tuple(inputs.values()) else names
