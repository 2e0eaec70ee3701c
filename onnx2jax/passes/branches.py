"""Replaces a choice whose condition is fixed by the branch that it takes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnx2jax.graph.analysis import upstream
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.registry import alias
from onnx2jax.graph.static import Env, is_static
from onnx2jax.runtime.context import Context, Setup
from onnx2jax.runtime.interpreter import evaluate, interpret


def take_fixed_branches(graph: Graph, constants: Mapping[str, np.ndarray]) -> Graph:
    """The graph with each choice that `constants` decide replaced by its branch, but unpruned."""
    choices = (node for node in graph.walk() if node.rule and node.rule.chooses)
    conditions = (name for node in choices for name in node.inputs[:1])
    deciding = upstream(graph, conditions, lambda n: n.inputs if n.rule and n.rule.folds else ())
    env: Env = {name: x for name, x in constants.items() if name in deciding}

    def taken(nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            rule, is_known = node.rule, all(is_static(env.get(x)) for x in node.inputs if x)
            if rule and rule.chooses and is_known and env[node.inputs[0]].size == 1:
                branch = rule.chooses(env[node.inputs[0]], **node.attributes)
                pairs = zip(node.outputs, branch.outputs, strict=False)
                yield from taken([*branch.nodes, *(alias(*pair) for pair in pairs if pair[0])])
                continue
            if rule and rule.folds and is_known and not deciding.isdisjoint(node.writes):
                evaluate(Context(node, env, Setup(), interpret, between_stages=True))
            yield node

    return graph.replace(nodes=tuple(taken(graph.nodes))) if env else graph
