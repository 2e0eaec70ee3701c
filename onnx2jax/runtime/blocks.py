"""Computes a run of equal blocks of nodes from one trace of the block.

Whatever stands against that, such as an error or a type that changes, leaves the nodes to be
computed one by one. So this module words no error, and makes no stage end.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from onnx2jax.errors import Onnx2JaxError, printable
from onnx2jax.graph.dtypes import is_float
from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.rule import Rule
from onnx2jax.graph.runs import LEAST_BLOCKS, Run, contents, with_runs
from onnx2jax.graph.static import Env, Value, is_host_only, is_static, is_symbolic, to_device
from onnx2jax.jax_support.faults import Fault, report, watched
from onnx2jax.numerics.preparation import HALVES
from onnx2jax.runtime.attempts import attempt
from onnx2jax.runtime.context import Context, Pause, Setup, collector, unrounded
from onnx2jax.runtime.interpreter import stays_static
from onnx2jax.transforms.jaxprs import trace
from onnx2jax.transforms.repetition import repeated

TRIES = 3
"""The first blocks may differ from the rest in their types. After so many, no more are tried."""

Entry = dict[Hashable, Value]
"""All that an `Env` holds about one tensor, by what its key has besides the tensor's name."""

_STEPS: weakref.WeakKeyDictionary[Graph, tuple[Node | Run, ...]] = weakref.WeakKeyDictionary()


class _InBlock(Context):
    def key(self, seed: float | None = None) -> NoReturn:
        raise Pause("each block has random numbers of its own")


def single_nodes(
    graph: Graph,
    env: Env,
    setup: Setup,
    context: Callable[[Node], Context],
    is_due: Callable[[Node], Any],
) -> Iterator[Node]:
    """The nodes that the caller must compute into `env`, each before it asks for the next.

    Meanwhile this computes the repeated blocks, as far as all their nodes are due.
    """

    def label(name: str) -> Hashable:
        if name in graph.weights and name in setup.wanted:
            return contents(graph.weights[name])
        leaves = jax.tree.leaves(env.get(name) if name in weights else None)
        return name in setup.wanted, *(getattr(x, "shape", None) for x in leaves)

    if graph not in _STEPS:
        weights = set(graph.captures)
        _STEPS[graph] = with_runs(graph, label)
    for step in _STEPS[graph]:
        rest = [step] if isinstance(step, Node) else _left_over(step, context, is_due)
        yield from filter(is_due, rest)


def runs_in(graph: Graph) -> list[Run]:
    """The runs that tracing the graph has found."""
    return [step for step in _STEPS.get(graph, ()) if isinstance(step, Run)]


def _left_over(
    run: Run, context: Callable[[Node], Context], is_due: Callable[[Node], Any]
) -> Iterator[Node]:
    done = failures = 0
    while blocks := run.blocks[done:]:
        due = len(list(itertools.takewhile(lambda block: all(map(is_due, block)), blocks)))
        is_worth_trying = due >= LEAST_BLOCKS and failures < TRIES
        count = _compute(run.part(done, due), context(blocks[0][0])) if is_worth_trying else 0
        if not count:
            failures += 1
            yield from blocks[0]
        done += count or 1


def _compute(run: Run, ctx: Context) -> int:
    """Computes the first blocks that take equal types, if those are enough. Gives their number."""
    env, labels = ctx.env, _labels(ctx.env)
    if not all(column[0] in env for column in run.inputs.values()):
        return 0
    by_value = {  # Other constants that differ between the blocks are traced.
        name
        for node in run.template
        for index, name in enumerate(node.inputs)
        if name in run.inputs and _may_decide(rule_of(node), index, env[run.inputs[name][0]])
    }
    count = len(run.blocks)
    for key, column in run.inputs.items():
        if key not in run.carried and len(set(column)) > 1:
            is_known = key in by_value or any(name in ctx.setup.wanted for name in column)
            types = (name in env and _type(_entry(env, name, labels), is_known) for name in column)
            count = min(count, len(list(next(itertools.groupby(types))[1])))
    if count < LEAST_BLOCKS:
        return 0
    try:
        _repeat(run.part(0, count), ctx, labels)
    except (Pause, Onnx2JaxError):
        return 0
    return count


def _may_decide(rule: Rule, index: int, x: Value) -> bool:
    """Whether an input's value may decide how this node or a later one is traced."""
    return is_static(x) and (stays_static(rule, index, x) or (rule.folds and not is_float(x)))


def _repeat(run: Run, ctx: Context, labels: Sequence[Hashable]) -> None:
    """Computes all the blocks, or raises and leaves `ctx.env` without any of their results."""
    env, own = ctx.env, {key: x for key, x in run.inputs.items() if key not in run.carried}
    for column in own.values():
        for name in dict.fromkeys(column) if len(set(column)) < len(column) else ():
            _collect_gradient(env, name)
    first = {key: _entry(env, run.inputs[key][0], labels) for key in run.carried}
    carry, with_carry = _arrays_of(first)
    entries = [
        jax.tree.flatten({key: _entry(env, column[i], labels) for key, column in own.items()})
        for i in range(len(run.blocks))
    ]
    if len({structure for _, structure in entries}) > 1:
        raise Pause("only some blocks share a 16-bit tensor")
    leaves, structure = entries[0]
    columns = list(zip(*(leaves for leaves, _ in entries), strict=True))
    varying = [i for i, column in enumerate(columns) if not _are_same(column)]
    rows = [[to_device(row[i]) for i in varying] for row, _ in entries]
    kept = [key for key, column in run.outputs.items() if _is_exported(run, key, column)]
    with_results: list[Callable[..., Any]] = []

    def body(carry: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        given = dict(zip(varying, row, strict=True))
        taken = jax.tree.unflatten(structure, itertools.starmap(given.get, enumerate(leaves)))
        inner: Env = {}
        for key, entry in (taken | with_carry(carry)).items():
            _store(inner, key, entry)
        found = [
            _faults_of(_InBlock(n, inner, ctx.setup, ctx.run, ctx.ambient)) for n in run.template
        ]
        labels = _labels(inner)
        last = {key: _entry(inner, source, labels) for key, source in run.carried.items()}
        if _type(last, by_value=True) != _type(first, by_value=True):
            raise Pause("the block gives other types than it takes")
        results, rebuilt = _arrays_of(({key: _entry(inner, key, labels) for key in kept}, found))
        with_results.append(rebuilt)
        return _arrays_of(last)[0], results

    function = trace(body, carry, rows[0])
    if any(eqn.effects for eqn in function.code.eqns):
        raise Pause("the block has side effects")
    carry, results = repeated(function, carry, rows)
    outcomes = list(map(with_results[0], results))
    for key in kept:
        for name, (entries_of_block, _) in zip(run.outputs[key], outcomes, strict=True):
            _store(env, name, entries_of_block[key])
    for key, entry in with_carry(carry).items():
        _store(env, run.outputs[run.carried[key]][-1], entry)
    report(_placed(run, [found for _, found in outcomes]))


def _collect_gradient(env: Env, name: str) -> None:
    """Has the blocks that share a 16-bit tensor sum their gradients for it in float32."""
    x = env[name]
    if isinstance(x, jax.core.Tracer) and x.dtype in HALVES and unrounded(name) not in env:
        env.setdefault(collector(name), x.astype(np.float32))


def _is_exported(run: Run, key: str, column: Sequence[str]) -> bool:
    """Whether a tensor is needed of other blocks than the last, or else is not carried."""
    return not run.exported.isdisjoint(column[: -1 if key in run.carried.values() else None])


def _faults_of(ctx: Context) -> list[Fault]:
    pause, found = watched(attempt)(ctx)
    if pause:
        raise pause
    return found


def _placed(run: Run, found: Sequence[Sequence[Sequence[Fault]]]) -> list[Fault]:
    """The faults of each block's nodes, with that block's names in place of the template's."""
    placed: dict[Hashable, Fault] = {}
    for index, block in enumerate(run.blocks):
        for node, like, faults in zip(block, run.template, found[index], strict=True):
            for number, fault in enumerate(faults):
                names = (run.outputs[x][index] if x in run.outputs else x for x in fault.tensors)
                place = printable(node) if fault.place == printable(like) else fault.place
                # What fails in all blocks alike is one fault: that of the first.
                key = like, number, id(fault.failed)
                first = placed.get(key, dataclasses.replace(fault, place=place, tensors=()))
                tensors = *first.tensors, *filter(None, names)
                placed[key] = dataclasses.replace(first, tensors=tensors)
    return list(placed.values())


def _labels(env: Env) -> list[Hashable]:
    """What the keys in `env` have besides a tensor's name."""
    pairs = (key for key in env if isinstance(key, tuple) and isinstance(key[0], str))
    return list(dict.fromkeys(label for _, label in pairs))


def _key(name: str, label: Hashable) -> Hashable:
    return _SUFFIXED[label](name) if label in _SUFFIXED else (name, label)


_SUFFIXED: dict[Hashable, Callable[[str], str]] = {
    "": str,
    "unrounded": unrounded,
    "collector": collector,
}


def _entry(env: Env, name: str, labels: Sequence[Hashable]) -> Entry:
    return {label: env[key] for label in (*_SUFFIXED, *labels) if (key := _key(name, label)) in env}


def _store(env: Env, name: str, entry: Entry) -> None:
    env.update((_key(name, label), x) for label, x in entry.items() if name)


def _type(tree: Any, by_value: bool) -> Hashable:
    """A key that values share if one trace serves them. Unless `by_value`, numbers may differ."""

    def of_leaf(x: Value) -> Hashable:
        if isinstance(x, jax.Array):
            return jax.typeof(x)
        is_numeric = is_static(x) and not (is_symbolic(x) or is_host_only(x))
        return (x.dtype, x.shape) if is_numeric and not by_value else contents(x)

    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(of_leaf, leaves)


def _are_same(values: Sequence[Value]) -> bool:
    first = values[0]
    if isinstance(first, jax.Array) or all(x is first for x in values):
        return all(x is first for x in values)
    return all(contents(x) == contents(first) for x in values)


def _arrays_of(tree: Any) -> tuple[list[Value], Callable[[Sequence[Value]], Any]]:
    """The JAX arrays in a tree, and a function that gives the tree with others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    static = [None if isinstance(x, jax.Array) else x for x in leaves]
    if not all(x is None or is_static(x) or isinstance(x, int | float) for x in static):
        raise Pause("an object may hide a traced value")

    def rebuilt(arrays: Sequence[Value]) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(structure, (next(given) if x is None else x for x in static))

    return [x for x in leaves if isinstance(x, jax.Array)], rebuilt
