"""Builds a `Graph` from one signature of a TFLite source, and names its inputs and outputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onnx2jax.errors import InputError
from onnx2jax.frontends.shared.control_cleanup import simplified
from onnx2jax.frontends.shared.signatures import chosen_signature
from onnx2jax.frontends.shared.slice_widths import with_widths
from onnx2jax.frontends.source import Source
from onnx2jax.frontends.tflite import call_graph, reader, schema, subgraphs, tensors
from onnx2jax.frontends.tflite.schema import Signature
from onnx2jax.frontends.tflite.scope import Scope
from onnx2jax.frontends.tflite.store import Store
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.registry import alias


class Built(NamedTuple):
    graph: Graph
    signature: str | None
    # Where the file has the graph's tensors: a subgraph, and their indices in it.
    subgraph: int
    indices: Mapping[str, int]


def build(source: Source, signature: str | None, replaced: Collection, _: bool) -> Graph:
    """The graph of a source. No types are inferred, since the file states them all."""
    return built(source, signature, replaced).graph


def built(source: Source, signature: str | None, replaced: Collection = ()) -> Built:
    file = schema.parse(reader.blanked_file(source))
    if signature is not None and not file.signatures:
        raise InputError("this file has no signatures; leave out signature=")
    signature = chosen_signature(file.signatures, signature) if file.signatures else None
    entry = Signature(0, {}, {}) if signature is None else file.signatures[signature]
    call_graph.check_size(file, entry.subgraph)
    store = Store(file, source.tensors, replaced)
    scope = Scope(store, entry.subgraph)
    inputs = _keyed(store, scope.subgraph.inputs, entry.inputs)
    outputs = _keyed(store, scope.subgraph.outputs, entry.outputs)
    scope.names = {index: key for key, index in inputs if key}
    # The main graph's tensors come first in the choice of names.
    kept = (i for i, tensor in enumerate(scope.tensors) if tensor.type != "RESOURCE")
    own = {scope.name(index): index for index in kept}
    fed = tuple(map(scope.define, dict.fromkeys(scope.subgraph.inputs)))
    subgraphs.run(scope)

    results = [(key or scope.name(index), index) for key, index in outputs]
    for name, index in dict(results).items():
        if (value := scope.read(index)) != name:
            scope.nodes.append(alias(name, value))
    indices = own | dict(results)
    ends = {
        name: scope.variables[key] if isinstance(key, tuple) else scope.read(key)
        for key, name in scope.starts.items()
    }
    spellings = {
        spelling: value
        for index, value in scope.values.items()
        for spelling in (scope.tensors[index].name, scope.name(index))
        if isinstance(value, str)
    }
    graph = Graph(
        tuple(scope.nodes),
        fed,
        tuple(name for name, _ in results),
        weights=store.weights,
        specs={name: tensors.spec_of(name, scope.tensors[i]) for name, i in indices.items()},
        trainable=dict.fromkeys(ends, False),
        updates={name: end for name, end in ends.items() if end != name},
        origins=store.origins,
        halves=frozenset(store.halves),
        merged=store.merged(reader.copied_fills(source)),
    )
    present = {*fed, *graph.producers, *graph.weights}
    graph = graph.replace(aliases={x: name for x, name in spellings.items() if x not in present})
    graph = with_widths(simplified(graph, own), {op for _, op in replaced})
    return Built(graph, signature, entry.subgraph, indices)


def _keyed(store: Store, indices: Sequence[int], keys: Mapping[str, int]) -> list[tuple[str, int]]:
    """A subgraph's inputs or outputs in order, each with its key in the signature, if any."""
    unused: dict[int, list[str]] = {}
    for key, index in reversed(list(keys.items())):
        unused.setdefault(index, []).append(key)
    return [(store.claim(unused[i].pop()) if unused.get(i) else "", i) for i in indices]
