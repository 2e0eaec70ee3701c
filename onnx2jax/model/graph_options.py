"""Applies the options of `convert` that edit a graph."""

import dataclasses
import operator
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError, ModelError, nearest
from onnx2jax.graph.dtypes import STRING, is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.order import prune
from onnx2jax.graph.rewriter import is_absent, rewrite
from onnx2jax.graph.roles.weights import Role
from onnx2jax.graph.rule import Rule
from onnx2jax.model.arguments import as_declared
from onnx2jax.model.options import Trainable
from onnx2jax.passes.assertions import with_assertions, without_assertions
from onnx2jax.passes.branches import take_fixed_branches


def resolve(
    graph: Graph, option: str, names: str | Iterable[str], among: Collection[str]
) -> list[str]:
    """The tensors that an option names, which must be `among` the given ones."""
    found = [
        graph.aliases.get(name, name) for name in ([names] if isinstance(names, str) else names)
    ]
    for name in found:
        if name not in among:
            close = nearest(name, among)
            raise InputError(f"{option} cannot name '{name}'. The closest that it can are {close}")
    return found


def cut(
    graph: Graph,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Any],
) -> Graph:
    """The part of the graph between `inputs` and `outputs`, with `constants` fixed."""
    whole, named = graph, [*(inputs or ()), *(outputs or ())]
    if any(graph.aliases.get(name, name) not in tensors_of(graph) for name in named):
        # The name may be that of a tensor in the branch that the constants choose.
        given = _fixed(graph, constants, inputs or ())
        scalars = {n: x for n, x in graph.weights.items() if x.size == 1 or not is_float(x)}
        unchanging = scalars.keys() - graph.overridable - graph.trainable.keys()
        graph = take_fixed_branches(graph, {n: scalars[n] for n in unchanging} | given)
    tensors = tensors_of(graph)
    if outputs is not None:
        graph = graph.replace(outputs=tuple(resolve(graph, "outputs", outputs, tensors)))
    if not graph.outputs:
        raise ModelError("the graph has no outputs; name some with outputs=[...]")
    if inputs is not None:
        graph = _with_inputs(graph, resolve(graph, "inputs", inputs, tensors))

    fixed = _fixed(graph, constants, whole.inputs)
    graph = graph.replace(
        inputs=tuple(name for name in graph.inputs if name not in fixed),
        weights={**graph.weights, **fixed},
        overridable=graph.overridable - fixed.keys(),
        origins={name: key for name, key in graph.origins.items() if name not in fixed},
    )
    if outputs is not None and inputs is None:
        used = _used(prune(without_assertions(graph)))
        graph = graph.replace(inputs=tuple(name for name in graph.inputs if name in used))
    return _without_unused_rows(prune(with_assertions(graph)))


def without_dead_branches(graph: Graph, constants: Mapping[str, np.ndarray]) -> Graph:
    """The graph less the branches that constants rule out. A call may still give their inputs."""
    fixed = {name: x for name, x in constants.items() if name not in graph.overridable}
    taken = take_fixed_branches(graph, fixed)
    if taken.nodes == graph.nodes:
        return graph
    taken = _without_unused_rows(prune(taken))
    dropped = _used(graph) - _used(taken)
    inputs = tuple(name for name in graph.inputs if name not in dropped)
    return taken.replace(inputs=inputs, accepted=graph.inputs if inputs != graph.inputs else ())


def check_complete(graph: Graph, source_inputs: Collection[str]) -> None:
    if missing := [name for name in graph.captures if name not in graph.weights]:
        if missing[0] in source_inputs:
            raise InputError(f"the outputs also depend on '{missing[0]}'; add it to inputs=")
        if is_absent(missing[0]):
            raise ModelError(f"the outputs need {missing[0]}")
        user = next((str(node) for node in graph.walk() if missing[0] in node.reads), "an output")
        raise ModelError(f"{user} needs the tensor '{missing[0]}', which nothing produces")


def tensors_of(graph: Graph, weights: Iterable[str] = ()) -> Collection[str]:
    """The names of the main graph's tensors, and of the `weights` that were taken out of it."""
    given = dict.fromkeys([*graph.inputs, *weights])
    return ChainMap(graph.producers, graph.weights, given)  # type: ignore[arg-type]


def _used(graph: Graph) -> set[str]:
    return set(graph.replace(inputs=()).captures)


def _fixed(graph: Graph, constants: Mapping[str, Any], others: Iterable[str]) -> dict[str, Any]:
    names = resolve(graph, "constants", constants, [*graph.inputs, *others, *graph.overridable])
    pairs = zip(names, constants.values(), strict=True)
    return {name: np.array(as_declared(value, graph.spec(name))) for name, value in pairs}


def _without_unused_rows(graph: Graph) -> Graph:
    """Omits the unused outputs of loops, since an unknown number of rows does not fit in a jit."""

    def omitted(node: Node, used: Collection[str]) -> Node:
        if not node.subgraphs:
            return node
        node = node.with_subgraphs(_without_unused_rows)
        outputs = tuple(name if name in used else "" for name in node.outputs)
        has_rows = node.rule and node.rule.sized and any(outputs)
        return dataclasses.replace(node, outputs=outputs) if has_rows else node

    used = {*graph.results, *(name for node in graph.nodes for name in node.reads)}
    return graph.replace(nodes=tuple(omitted(node, used) for node in graph.nodes))


def _with_inputs(graph: Graph, inputs: Sequence[str]) -> Graph:
    def without_inputs(node: Node) -> Node:
        # The node may still be needed for another output, and must not overwrite the input.
        outputs = tuple(f"{name}.replaced" if name in inputs else name for name in node.outputs)
        return node if outputs == node.outputs else dataclasses.replace(node, outputs=outputs)

    return graph.replace(
        inputs=tuple(inputs),
        authors_order=(),
        nodes=tuple(map(without_inputs, graph.nodes)),
        weights={name: x for name, x in graph.weights.items() if name not in inputs},
        overridable=graph.overridable - set(inputs),
    )


def with_input_shapes(graph: Graph, shapes: Mapping[str, Any]) -> Graph:
    specs = dict(graph.specs)
    names = resolve(graph, "input_shapes", shapes, graph.inputs)
    for name, shape in zip(names, shapes.values(), strict=True):
        try:
            dims = None if shape is None else tuple(map(_dimension, shape))
        except TypeError:
            raise InputError(f"input_shapes['{name}'] must list ints, names and None") from None
        specs[name] = dataclasses.replace(graph.spec(name), shape=dims)
    # What was declared about the outputs' sizes followed from the old shapes.
    for spec in map(graph.spec, graph.outputs if shapes else ()):
        if spec.shape and spec.name not in graph.inputs:
            specs[spec.name] = dataclasses.replace(spec, shape=(None,) * len(spec.shape))
    return graph.replace(specs=specs)


def _dimension(size: Any) -> int | str | None:
    if size is None or isinstance(size, str):
        return size
    return operator.index(size) if operator.index(size) >= 0 else None


def with_max_dims(graph: Graph, max_dims: Mapping[Any, int]) -> Graph:
    """The graph with a bound for every input axis that has the name of a bounded dimension."""
    dims = {
        (name, axis): (name, axis) if dim is None else dim
        for name in graph.inputs
        for axis, dim in enumerate(graph.spec(name).shape or ())
        if not isinstance(dim, int)
    }
    limits: dict[str, dict[int, int]] = {}
    for key, limit in max_dims.items():
        if isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], int):
            (name,) = resolve(graph, "max_dims", key[0], graph.inputs)
            shape = graph.spec(name).shape
            key = name, key[1] + len(shape or ()) * (key[1] < 0)
            key = dims.setdefault(key, key) if shape is None and key[1] >= 0 else dims.get(key, key)
        if key not in dims.values():
            raise InputError(
                f"max_dims cannot name {key!r}. The free dimensions are "
                f"{list(dict.fromkeys(dims.values()))}; input_shapes= frees others"
            )
        for name, axis in (place for place, dim in dims.items() if dim == key):
            limits.setdefault(name, {})[axis] = limit
    for (name, axis), dim in dims.items():  # Such as "past_length + length".
        terms = [term.strip() for term in str(dim).split("+")]
        if len(terms) > 1 and all(term in max_dims or term.isdigit() for term in terms):
            total = sum(max_dims[term] if term in max_dims else int(term) for term in terms)
            limits.setdefault(name, {}).setdefault(axis, total)
    return graph.replace(max_dims=limits)


def with_rules(graph: Graph, rules: Mapping[tuple[str, str], Callable[..., Any]]) -> Graph:
    """Gives the user's own lowerings to the nodes that they name."""

    def adapted(function: Callable[..., Any]) -> Rule:
        def call(*inputs: Any, **attributes: Any) -> Any:
            results = function(*inputs, **attributes)
            return tuple(results) if isinstance(results, list) else results

        return Rule(call, foreign=True)

    table = {key: adapted(function) for key, function in rules.items()}

    def replaced(node: Node) -> list[Node]:
        return [dataclasses.replace(node, rule=table.get((node.domain, node.op), node.rule))]

    return rewrite(graph, replaced) if rules else graph


def with_trainable(
    graph: Graph, roles: Mapping[str, Role], trainable: Trainable
) -> dict[str, Role]:
    """The roles with the chosen weights as params, and the other params as fixed."""
    floats = [
        name
        for name, x in graph.weights.items()
        if x.dtype != STRING and jnp.issubdtype(x.dtype, jnp.inexact)
    ]
    if callable(trainable):
        # A predicate such as `name.startswith("layer4")` means no epsilons or statistics.
        chosen = {name for name in floats if roles[name] == "param" and trainable(name)}
    else:
        chosen = set(resolve(graph, "trainable", trainable, floats))
    return {
        name: "param" if name in chosen else "fixed" if role == "param" else role
        for name, role in roles.items()
    }
