"""Finds where a graph repeats one block of nodes, as a transformer repeats its layer."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnx2jax.graph.graph import Graph, Node
from onnx2jax.graph.rewriter import internal, rule_of
from onnx2jax.graph.rule import FactTable

LEAST_BLOCKS = 8
"""Fewer blocks are soon compiled one by one, and XLA may then fuse across their borders."""

MOST_NODES = 2048
"""The most nodes in a block. With `MOST_FAILURES`, this bounds the time of a search."""

MOST_FAILURES = 16

ANONYMOUS: FactTable[bool] = {}
"""The rules with a context that use their node's name for nothing but a random key."""

Block = tuple[Node, ...]

Place = tuple[int, int]
"""A node's position in its block, and the position of one of its inputs or outputs."""

Column = tuple[str, ...]
"""The tensor at one place in each block."""


@dataclass(frozen=True)
class Run:
    """Blocks with the same operators, attributes and edges. Each may read the one before it."""

    blocks: tuple[Block, ...]
    exported: frozenset[str]  # The tensors that are needed beyond their own block and the next.

    def part(self, start: int, count: int) -> "Run":
        blocks = self.blocks[start : start + count]
        return self if count == len(self.blocks) else Run(blocks, self.exported)

    @cached_property
    def template(self) -> Block:
        """The first block, with the keys of `inputs` and `outputs` as its tensors."""
        keys = {column: key for key, column in self.inputs.items()}

        def general(instances: Sequence[Node]) -> Node:
            read = zip(*(node.inputs for node in instances), strict=True)
            inputs = tuple(keys.get(column, column[0]) for column in read)
            outputs = tuple(map(_first, _outputs_of(instances)))
            return dataclasses.replace(instances[0], inputs=inputs, outputs=outputs)

        return tuple(map(general, zip(*self.blocks, strict=True)))

    @cached_property
    def inputs(self) -> dict[str, Column]:
        """What the blocks read from outside themselves."""
        own = {"", *_places(self.blocks[0])}
        names = ([name for node in block for name in node.inputs] for block in self.blocks)
        columns = dict.fromkeys(c for c in zip(*names, strict=True) if c[0] not in own)
        return {internal(column[0], f"input {i}"): column for i, column in enumerate(columns)}

    @cached_property
    def outputs(self) -> dict[str, Column]:
        """All that the blocks compute. A block that omits an output has the empty name."""
        columns = (c for nodes in zip(*self.blocks, strict=True) for c in _outputs_of(nodes))
        return {_first(column): column for column in columns if any(column)}

    @cached_property
    def carried(self) -> dict[str, str]:
        """For each of the `inputs` that comes from the block before, its key in `outputs`."""
        made = {column[0]: key for key, column in self.outputs.items()}
        return {key: made[column[1]] for key, column in self.inputs.items() if column[1] in made}


def _outputs_of(instances: Sequence[Node]) -> Iterator[Column]:
    return itertools.zip_longest(*(node.outputs for node in instances), fillvalue="")


def _first(column: Column) -> str:
    return next(filter(None, column), "")


def with_runs(graph: Graph, label: Callable[[str], Hashable]) -> tuple[Node | Run, ...]:
    """The graph's nodes in an order in which they can run, with a `Run` for each repetition.

    Blocks are alike only if their tensors have equal labels.
    """
    if sum(rule_of(node).product for node in graph.nodes) < LEAST_BLOCKS:
        return graph.nodes
    nodes, numbers = _in_regular_order(graph), dict[Hashable, int]()
    kinds = np.array([numbers.setdefault(_kind(node, label), len(numbers)) for node in nodes])
    position = {name: i for i, node in enumerate(nodes) for name in node.writes}
    last_read = {name: i for i, node in enumerate(nodes) for name in node.reads}
    last_read |= dict.fromkeys(graph.results, len(nodes))

    steps: list[Node | Run | None] = list(nodes)
    is_taken, failures = np.zeros(len(nodes), bool), 0
    for start, stop, period in _repetitions(kinds):
        free = start + np.flatnonzero(~is_taken[start:stop])
        if len(free) < LEAST_BLOCKS * period or is_taken[free[0] : free[-1]].any():
            continue
        if not any(rule_of(node).product for node in nodes[start : start + period]):
            continue
        spans = list(_alike(nodes, position, _borders(nodes, free[0], free[-1] + 1, period)))
        for span in spans:
            blocks = tuple(tuple(nodes[at : at + period]) for at in span)
            ends = (min(at + 2 * period, span.stop) for at in span)
            written = ((n, e) for b, e in zip(blocks, ends, strict=True) for n in _places(b))
            run = Run(blocks, frozenset(n for n, end in written if last_read.get(n, 0) >= end))
            steps[span.start : span.stop] = [run, *[None] * (span.stop - span.start - 1)]
            is_taken[span.start : span.stop] = True
        if (failures := failures + (not spans)) == MOST_FAILURES:
            break
    return tuple(filter(None, steps)) if is_taken.any() else graph.nodes


def _kind(node: Node, label: Callable[[str], Hashable]) -> Hashable:
    """A key that two nodes share if one can stand for the other."""
    rule = rule_of(node)
    may_use_name = rule.takes_context and rule.key not in ANONYMOUS
    if may_use_name or rule.foreign or rule.sized or rule.on_host(node) or node.subgraphs:
        return node
    outputs = tuple(map(bool, node.outputs[: None if rule.takes_context else 1]))
    tensors = tuple(name and label(name) for name in (*node.inputs, *node.writes[:1]))
    return rule, contents(node.attributes), outputs, tensors, node.bound and node


def contents(x: Any) -> Any:
    """A key that attributes or static values share if they are equal in type and in each bit."""
    if isinstance(x, np.ndarray | np.generic):
        data = tuple(map(str, x.flat)) if x.dtype.kind in "OT" else x.tobytes()
        return x.dtype, str(x.dtype.metadata), x.shape, data
    if isinstance(x, Mapping):
        return frozenset((key, contents(value)) for key, value in x.items())
    if isinstance(x, tuple | list):
        return type(x), *map(contents, x)
    if isinstance(x, float):
        return float, x.hex()
    try:
        return type(x), hash(x), x
    except TypeError:
        return id(x)


def _in_regular_order(graph: Graph) -> list[Node]:
    """The nodes in an order that only the edges decide, so that equal blocks are in equal order.

    What many blocks share comes first. Then each node follows its inputs, the deepest one first.
    """
    sources = {
        node: list(dict.fromkeys(graph.producers[n] for n in node.reads if n in graph.producers))
        for node in graph.nodes
    }

    def depths(roots: Any) -> dict[Node, int]:
        depth: dict[Node, int] = {}
        for node, before in sources.items():
            depth[node] = 1 + max((depth[x] for x in before if x not in roots), default=0)
        return depth

    depth, read_at = depths(()), defaultdict(set)
    for node, before in sources.items():
        for source in before:
            read_at[source].add(depth[node])
    shared = {node: None for node in graph.nodes if len(read_at[node]) >= LEAST_BLOCKS}
    stack = [max(graph.nodes, key=depth.__getitem__), *sorted(shared, key=lambda x: -depth[x])]
    depth, place = depths(shared), dict[Node, int]()
    while stack:
        if missing := [x for x in sources[stack[-1]] if x not in place]:
            stack += sorted(missing, key=lambda x: -depth[x])[::-1]
        else:
            place.setdefault(stack.pop(), len(place))
    order = list(place)
    # A node on the way to another result stays in its block, unless it gathers from many.
    for node in (node for node in graph.nodes if node not in place):
        after = [place[x] for x in sources[node]]
        place[node] = max(after, default=-1) if len(after) < LEAST_BLOCKS else len(sources)
        order.append(node)
    return sorted(order, key=place.__getitem__)


def _repetitions(kinds: np.ndarray) -> list[tuple[int, int, int]]:
    """The start, stop and period of each stretch that repeats. Those that save most come first."""
    found = []
    for period in range(1, min(len(kinds) // LEAST_BLOCKS, MOST_NODES) + 1):
        repeats = kinds[period:] == kinds[:-period]
        edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2)
        long = edges[edges[:, 1] - edges[:, 0] >= (LEAST_BLOCKS - 1) * period]
        found += [(start, stop + period, period) for start, stop in long.tolist()]
    return sorted(found, key=lambda x: x[0] + x[2] - x[1])


def _borders(nodes: Sequence[Node], start: int, stop: int, period: int) -> range:
    """Where the most blocks begin, such that the fewest tensors pass from one to the next."""

    def crossing(at: int) -> int:
        read = (name for node in nodes[at + period : at + 2 * period] for name in node.inputs)
        return len(_places(nodes[at : at + period]).keys() & read)

    count, spare = divmod(stop - start, period)
    first = min(range(start, start + spare + 1), key=lambda at: crossing(at + period))
    return range(first, first + count * period, period)


def _places(block: Sequence[Node]) -> dict[str, Place]:
    return {n: (i, j) for i, node in enumerate(block) for j, n in enumerate(node.outputs) if n}


def _alike(nodes: Sequence[Node], position: Mapping[str, int], borders: range) -> Iterator[range]:
    """The long parts of `borders` whose blocks have equal edges, and read only from one before."""
    period = borders.step

    def reads(at: int) -> list[str]:
        return [name for node in nodes[at : at + period] for name in node.inputs]

    def edges(at: int, source: int) -> list[Place | None]:
        return list(map(_places(nodes[max(source, 0) : source + period]).get, reads(at)))

    def is_closed(span: range, carried: Sequence[Place | None]) -> bool:
        return not any(
            span.start <= position.get(name, -1) < at and not place
            for at in span[1:]
            for name, place in zip(reads(at), carried, strict=True)
        )

    free = borders.start
    groups = itertools.groupby(borders[1:], lambda at: (edges(at, at), edges(at, at - period)))
    for (inner, carried), group in groups:
        first, *_, last = list(group) * 2
        # What the first block takes in place of carried tensors may come from anywhere.
        starts = [first - period] * (first > free and edges(*[first - period] * 2) == inner)
        spans = (range(start, last + period, period) for start in [*starts, first])
        if span := next((s for s in spans if len(s) >= LEAST_BLOCKS and is_closed(s, carried)), ()):
            free = span.stop
            yield span
