"""Runs what TensorFlow runs once, as it loads a model: the main op, and tables' initialisers."""

from collections.abc import Collection, Iterable, Mapping

import jax
import numpy as np

from onnx2jax.errors import Onnx2JaxError, summary
from onnx2jax.frontends.tf import inliner, tensors
from onnx2jax.frontends.tf.handlers import lookup_tables
from onnx2jax.frontends.tf.loading import assets
from onnx2jax.frontends.tf.marks import STARTED, UNSET
from onnx2jax.frontends.tf.parsing.parser import Parser
from onnx2jax.frontends.tf.protos import Message
from onnx2jax.frontends.tf.scope import Scope, Store
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.order import prune
from onnx2jax.graph.static import Env, to_host
from onnx2jax.graph.validation import unsupported_operators
from onnx2jax.runtime.context import Context, Pause, Setup
from onnx2jax.runtime.interpreter import evaluate, interpret

_FAILURES = (Onnx2JaxError, Pause, ValueError, TypeError, LookupError, OverflowError)


def started(
    meta: Message, arrays: Mapping[str, np.ndarray], targets: Iterable[str], needed: Collection[str]
) -> dict[str, np.ndarray]:
    """`arrays`, with the `needed` variables and tables as they are once `targets` have run.

    A variable or table that cannot be computed loses its value, and its node records the reason.
    """
    arrays, paths = dict(arrays), assets.declared(meta)
    parser, scope = Parser(meta, arrays), Scope(Store(arrays, {}, is_loading=True))
    fed = [scope.weight(scope.name("asset"), np.array(path, STRING)) for path in paths.values()]
    inliner.run(scope, parser.part(list(paths), (), targets), fed)
    assigned = {handle.node: name for handle, name in scope.assigned.items()}

    for node in (node for node in meta.graph_def.node if node.name in needed):
        is_table = node.op in lookup_tables.DECLARATIONS
        keys = tensors.table_keys(node.name) if is_table else [tensors.variable_key(node.name)]
        try:
            if node.name in assigned:
                node.attr[STARTED].b = True
                x = _computed(scope, assigned[node.name])
                arrays[keys[0]] = x.astype(tensors.dtype_of(node.attr["dtype"].type), copy=False)
            elif is_table:
                arrays.update(zip(keys, _entries(scope, parser, node), strict=False))
        except _FAILURES as error:
            cause = summary(error)
            node.attr[UNSET].s = f"unset, as loading the model fails to set it: {cause}".encode()
            for key in keys:
                arrays.pop(key, None)
    return arrays


def _entries(scope: Scope, parser: Parser, node: Message) -> list[np.ndarray]:
    """A table's keys and values, or nothing if it was never filled."""
    store, declaration = scope.store, parser.attributes(node, "")
    entries = [store.arrays[key] for key in tensors.table_keys(node.name) if key in store.arrays]
    if not entries and node.op.startswith("Mutable"):
        entries = lookup_tables.typed(declaration, [], [])
    for handle, operation, names in store.table_writes:
        if handle.node == node.name:
            args = [_computed(scope, name) for name in names]
            entries = lookup_tables.written(declaration, entries, operation, args, store.arrays)
    return entries


def _computed(scope: Scope, name: str) -> np.ndarray:
    """The value of a tensor that depends only on weights."""
    if name in scope.store.weights:
        return scope.store.weights[name]
    graph = prune(Graph(tuple(scope.nodes), (), (name,), scope.store.weights))
    if unknown := unsupported_operators(graph):
        raise ValueError(f"there is no rule for {', '.join(unknown)}")
    if missing := [name for name in graph.captures if name not in graph.weights]:
        raise ValueError(f"it needs {missing[0]}")
    env: Env = {**graph.weights}  # type: ignore[dict-item]
    with jax.core.eval_context():
        for node in graph.nodes:
            evaluate(Context(node, env, Setup(), interpret, between_stages=True))
        return to_host(env[name])
