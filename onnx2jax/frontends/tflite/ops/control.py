"""Branches and loops. Their subgraphs capture all that they do not carry."""

from onnx2jax.frontends.shared.loops import run_while
from onnx2jax.frontends.tflite.registry import op
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Value
from onnx2jax.runtime import control
from onnx2jax.runtime.context import Context


def _truth(x: Value) -> Value:
    return x.reshape(()).astype(bool)


def _chosen(cond: Value, *, then_branch: Graph, else_branch: Graph) -> Graph:
    return then_branch if _truth(cond) else else_branch


@op("IF", maybe_static=["cond"], chooses=_chosen)
def if_(ctx: Context, cond: Value, *, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    return tuple(control.switch(ctx, _truth(cond), [else_branch, then_branch]))


@op("WHILE", maybe_static=["inputs"])
def while_(
    ctx: Context, *inputs: Value, cond: Graph, body: Graph, counters: tuple[int, ...]
) -> tuple[Value, ...]:
    return run_while(ctx, inputs, cond, body, counters, _truth)
