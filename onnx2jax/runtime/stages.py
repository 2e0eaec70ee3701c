"""One stage of a graph: all that can be traced before a value must be read.

Most graphs finish in the first. A node that needs a value pauses, its dependants wait, and the
stage returns what the next one needs.
"""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import jax
import numpy as np

from onnx2jax.graph import static
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.static import Env, Value, is_host_only, is_static, is_traced
from onnx2jax.jax_support.faults import Fault, watched
from onnx2jax.jax_support.settings import setting
from onnx2jax.runtime import edges
from onnx2jax.runtime.attempts import attempt, attempt_counting, attempt_guessing, is_countable
from onnx2jax.runtime.blocks import single_nodes
from onnx2jax.runtime.context import Ambient, Context, Pause, Setup, unrounded
from onnx2jax.runtime.interpreter import halted, interpret
from onnx2jax.runtime.state import Known, Task, as_known, from_known
from onnx2jax.sizes.bounded_stage import Refusal, bounded
from onnx2jax.sizes.extents import Extents
from onnx2jax.sizes.symbols import Sizes
from onnx2jax.transforms.jaxprs import trace
from onnx2jax.transforms.x64 import with_own_types


@jax.tree_util.register_static
@dataclass(frozen=True)
class Progress:
    """What a stage leaves to do."""

    waiting: bytes
    known: Known
    computed: tuple[Hashable, ...]  # The keys of the arrays that the stage returns.
    reads: tuple[Hashable, ...]  # The keys of those that the next stage needs statically.
    needed: frozenset[Hashable]  # The keys of all that is used later.
    host_nodes: tuple[Node, ...]  # These run before the next stage.
    # For a caller who cannot read values: what paused first, and the option that would avoid it.
    cause: str
    option: str


Outcome = tuple[Progress | Refusal | None, list[Value], list[Fault], Any, dict[Hashable, None]]
"""What a stage gives. A named tuple would cost a small network 5% of each call.

1. What is left to do. With nothing, the results are the graph's.
2. The results.
3. The faults.
4. The new `Extents`, if it got any.
5. As keys, the inputs that came in 32 bits and that meet larger constants.
"""


def run_stage(
    setup: Setup,
    constants: Mapping[Any, np.ndarray],
    fixed: tuple[Task, tuple[Hashable, ...], str],  # See `State.arguments`.
    weights: Env,
    arrays: list[Value],
    ambient: tuple[Any, ...],
    extents: Extents | None,
) -> Outcome:
    """Computes each waiting node whose inputs are at hand. `Program` compiles this function."""
    task, keys, _ = fixed
    graph, finish = task.graph, setup.finish
    if setting("jax_disable_jit") and not (extents or is_traced((weights, arrays, ambient))):
        # Every node runs on the host, so that rules see values and not tracers.
        needed, why = frozenset([*weights, *keys]), Pause("jax.disable_jit is on")
        progress = Progress(b"", task.known, (), (), needed, graph.nodes, why.cause, why.option)
        return progress, [], [], None, {}
    setup = dataclasses.replace(
        setup, can_read=task.can_read, pads=task.pads, x64=jax.enable_x64.value
    )

    countable: list[Node] = []
    due = set(graph.nodes if task.waiting is None else compress(graph.nodes, task.waiting))

    def stage(
        sizes: Sizes | None, arrays: list[Value], ambient: Ambient, counts: bool = False
    ) -> Any:
        own = dataclasses.replace(setup, sizes=sizes)
        given = edges.widened(graph, {**weights, **dict(zip(keys, arrays, strict=True))})
        given = {**constants, **given}
        known = edges.widened(graph, from_known(task.known, sizes.given if sizes else None))
        try_node = partial(attempt_guessing, sizes) if sizes and sizes.may_guess else attempt
        env, later, pauses = given | known, [], {}

        def context(node: Node) -> Context:
            return Context(node, env, own, interpret, halted(graph, node, ambient))

        nodes = single_nodes(graph, env, own, context, due.__contains__)
        for node in nodes if task.has_runs else filter(due.__contains__, graph.nodes):
            if not all(name in env for name in node.reads):
                later.append(node)
                continue
            ctx = context(node)
            if (pause := try_node(ctx)) and sizes and is_countable(sizes, ctx):
                countable.append(node)
                pause = attempt_counting(sizes, ctx, pause) if counts else pause
            if pause:
                later.append(node)
                pauses[node] = pause
        if pauses or any(is_host_only(env[name]) for name in graph.results):
            return _hand_over(graph, env, given, later, pauses)
        return None, [as_result(env[name]) for name in graph.results]

    args: tuple[Any, ...] = arrays, Ambient(*ambient)
    compared: frozenset[Hashable] = frozenset()
    with jax.enable_x64(True):
        if extents is None:
            function = trace(partial(watched(stage), None), *args)
        else:
            rest = finish, task.waiting is None, args, extents
            padded = bounded(watched(stage), *rest)
            if countable and extents.counts:
                longer = bounded(watched(partial(stage, counts=True)), *rest, counts=True)
                padded = padded if isinstance(longer, Refusal) else longer
            if isinstance(padded, Refusal) and task.pads and not task.can_read:
                # With no exact size to fall back on, none may be 0.
                padded = bounded(watched(stage), *rest, least=1)
            if isinstance(padded, Refusal):
                return padded, [], [], None, {}
            function, args = padded, (*args, extents)
        if not setup.x64:
            function, compared = edges.for_32_bits(graph, keys, task.is_main, function, args)
    (progress, results), found, *after = with_own_types(finish, function, *args)
    return progress, results, found, after[0] if after else None, dict.fromkeys(compared)


def _hand_over(
    graph: Graph, env: Env, given: Env, later: list[Node], pauses: dict[Node, Pause]
) -> tuple[Progress, list[Value]]:
    """What an unfinished stage returns. Values that it was given are not copied out again."""
    reads: Env = {name: env[name] for name in _sizes_needed_later(later, env)}
    for pause in pauses.values():
        reads |= pause.reads
    inputs = {name for node in later for name in node.reads}
    owners = {*graph.results, *pauses, *inputs, *map(unrounded, inputs)}
    needed = [key for key in env if (key[0] if isinstance(key, tuple) else key) in owners]
    fresh = {key: env[key] for key in needed if env[key] is not given.get(key, ...)}
    known = {key: x for key, x in fresh.items() if is_static(x)}
    computed = {key: x for key, x in fresh.items() if key not in known} | reads
    host_nodes = tuple(node for node, pause in pauses.items() if not pause.reads)
    waiting = set(later) - set(host_nodes)
    first = next(iter(pauses.values()), Pause("a result holds strings or maps"))
    # Nodes such as ZipMap only dress up the results, whose numbers the caller can have instead.
    ends = (name for node in host_nodes for name in node.inputs)
    numbers = [n for n in dict.fromkeys([*graph.outputs, *ends]) if is_traced(env.get(n))]
    is_dressing = host_nodes and all(rule_of(node).on_host(node) for node in pauses)
    option = f"outputs={numbers} for the arrays before it" if is_dressing and numbers else None
    progress = Progress(
        waiting=bytes(node in waiting for node in graph.nodes),
        known=as_known(known),
        computed=tuple(computed),
        reads=tuple(reads),
        needed=frozenset(needed),
        host_nodes=host_nodes,
        cause=first.cause,
        option=option or first.option,
    )
    return progress, [static.to_device(x) for x in computed.values()]


def _sizes_needed_later(later: Sequence[Node], env: Env) -> Iterator[str]:
    """Integers at hand that waiting shape arithmetic needs. Reading them now saves a stage."""
    sources: dict[str, set[str]] = {}

    def sources_of(name: str) -> set[str] | None:
        x = env.get(name)
        if not name or is_static(x):
            return set()
        if isinstance(x, jax.Array) and not is_float(x) and static.namespace_for(x.shape) is np:
            return {name}
        return sources.get(name)

    for node in later:
        rule = rule_of(node)
        found = [] if rule.shape_only else list(map(sources_of, node.inputs))
        for index, names in enumerate(found):
            if names and rule.slot(index) in rule.static:
                yield from sorted(names)
        if rule.shape_only or (rule.folds and None not in found):
            sources.update(dict.fromkeys(node.writes, set().union(*filter(None, found))))


def as_result(x: Value) -> Value:
    return x if is_host_only(x) else static.to_device(x)
