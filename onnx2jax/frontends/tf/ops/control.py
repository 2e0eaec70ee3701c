"""If, Case and While. Their subgraphs capture all that they do not carry."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from onnx2jax.frontends.shared.loops import run_while
from onnx2jax.frontends.tf.ops.lists import Unwritten
from onnx2jax.frontends.tf.ops.optionals import Optional
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.static import Value, is_static, namespace, scalar, to_device
from onnx2jax.runtime import control
from onnx2jax.runtime.context import Context
from onnx2jax.transforms.jaxprs import Closure


def _truth(x: Value) -> Value:
    """The condition as TensorFlow reads it: true for a scalar not 0, or a tensor not empty."""
    return np.asarray(x.size != 0) if x.ndim else x.astype(bool)


def _chosen_by_truth(cond: Value, *, then_branch: Graph, else_branch: Graph) -> Graph:
    return then_branch if _truth(cond) else else_branch


@op("If", "StatelessIf", maybe_static=["cond"], chooses=_chosen_by_truth)
def if_(ctx: Context, cond: Value, *, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    return _switch(ctx, _truth(cond), [else_branch, then_branch])


def _case_number(index: Value, branches: Sequence[Graph]) -> Value:
    index, last = index.astype(np.int32), len(branches) - 1
    return namespace(index).where((index < 0) | (index > last), last, index)


def _chosen_by_number(index: Value, *, branches: Sequence[Graph]) -> Graph:
    return branches[scalar(_case_number(index, branches))]


@op("Case", "StatelessCase", maybe_static=["index"], chooses=_chosen_by_number)
def case(ctx: Context, index: Value, *, branches: Sequence[Graph]) -> tuple[Value, ...]:
    return _switch(ctx, _case_number(index, branches), branches)


def _switch(ctx: Context, index: Value, branches: Sequence[Graph]) -> tuple[Value, ...]:
    has_blanks = any(isinstance(ctx.env[name], Unwritten | Optional) for name in ctx.node.reads)
    has_blanks |= any(n.op.startswith("Optional") for graph in branches for n in graph.walk())
    if has_blanks and not is_static(index):
        types: dict[int, Any] = {}
        for graph in branches:
            for i, x in _result_types(ctx, graph, []).items():
                types[i] = x.merged(types.get(i, x)) if isinstance(x, Optional) else x
        branches = [_filling(graph, types) for graph in branches]
    return tuple(control.switch(ctx, index, branches))


def _filling(graph: Graph, types: dict[int, Any]) -> Graph:
    """The branch with zeros for the lists and optionals that only other branches write."""
    names = tuple(f"{name} (result {index})" for index, name in enumerate(graph.outputs))
    rule = Rule(lambda *values: tuple(_filled(values, types)), maybe_static=["values"])
    fill = Node("fill", "IdentityN", graph.outputs, names, rule=rule)
    return dataclasses.replace(graph, nodes=(*graph.nodes, fill), outputs=names)


def _result_types(ctx: Context, graph: Graph, args: Sequence[Value]) -> dict[int, Any]:
    """The type of each array and optional that the subgraph returns, if it can be traced."""
    traced = control.attempt(ctx, lambda ctx, xs: ctx.call(graph, *xs), to_device(list(args)))
    types = traced.result_types[0] if isinstance(traced, Closure) else []
    return {i: x for i, x in enumerate(types) if isinstance(x, jax.core.ShapedArray | Optional)}


def _filled(values: Sequence[Value], types: dict[int, Any]) -> list[Value]:
    def filled(x: Value, like: Any) -> Value:
        if isinstance(x, Unwritten):
            return x.filled(like and like.shape[1:])
        return x.merged(like.zeros()) if like and isinstance(x, Optional) else x

    return [filled(x, types.get(i)) for i, x in enumerate(values)]


@op("While", "StatelessWhile", maybe_static=["inputs"])
def while_(
    ctx: Context, *inputs: Value, cond: Graph, body: Graph, counters: Sequence[int] = ()
) -> tuple[Value, ...]:
    init, extra = list(inputs[: len(body.inputs)]), inputs[len(body.inputs) :]
    if any(isinstance(x, Unwritten) for x in init):
        init = _filled(init, _result_types(ctx, body, init))
    return run_while(ctx, [*init, *extra], cond, body, counters, _truth)
