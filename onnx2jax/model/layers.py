"""`Layer`: a model as a tree of its source's modules, with what each costs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from onnx2jax.graph.graph import Node

FEW_PARTS = 12
"""Among so few, equal layers that have no parts, such as `fc1` and `fc2`, each keep their row."""

FEW_NODES = 4
"""A layer with no layer inside it shows its nodes only if more than so many have a cost."""

LEAST_ROWS = 10
"""With fewer rows to spare, a layer shows all its parts or none."""

LEAST_SHARE = 0.01
"""A layer with less of the model's weight stays closed."""


class Costs(NamedTuple):
    parameters: int = 0
    buffers: int = 0
    bytes: int = 0
    operations: int = 0
    seconds: float = 0


def total(costs: Iterable[Costs]) -> Costs:
    return Costs(*map(sum, zip(*costs, strict=True)))


@dataclass(frozen=True, eq=False)
class Layer:
    """A module or a single node, or `count` equal ones. Its costs are those of all of them."""

    name: str
    output: str = ""
    costs: Costs = field(default_factory=Costs)
    parts: tuple["Layer", ...] = ()
    count: int = 1
    op: str = ""  # A single node's operator.

    @property
    def likeness(self) -> Hashable:
        """A key that the repeats of a block share."""
        return self.op or re.sub(r"\d+", "0", self.name), self.output, self.costs[:-1]

    def as_json(self, is_timed: bool = False) -> dict[str, Any]:
        costs = {key: x for key, x in self.costs._asdict().items() if is_timed or key != "seconds"}
        own = {
            "name": self.name,
            "operator": self.op or None,
            "count": self.count,
            "output": self.output or None,
        }
        return own | costs | {"layers": [part.as_json(is_timed) for part in self.parts]}


Shown = dict[Layer, tuple[Layer, ...]]
"""The parts to show of each layer that is open."""


class Entry(NamedTuple):
    """What is known of one node. The output is empty if it does not depend on the inputs' data."""

    node: Node
    output: str
    costs: Costs


def tree_of(entries: Iterable[Entry]) -> Layer:
    """The whole model as a layer. Repeated blocks stand once, and nodes that cost nothing go."""
    root = _folded(_grouped("", [x for x in entries if x.output or any(x.costs)], 0))
    return root if all(part.op for part in root.parts) else _pruned(root)


def _grouped(name: str, entries: Sequence[Entry], depth: int) -> Layer:
    groups: dict[tuple[bool, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        inner = entry.node.path[depth:]
        key = bool(inner), inner[0] if inner else entry.node.label
        # Layers stand in the order in which they end, since exporters start on some early.
        groups[key] = groups.pop(key, []) if entry.output else groups[key]
        groups[key].append(entry)
    parts = [
        _grouped(key, group, depth + 1) if is_layer else _of_nodes(group)
        for (is_layer, key), group in groups.items()
    ]
    if name and len(parts) == 1 and not parts[0].op:
        return replace(parts[0], name=f"{name}.{parts[0].name}")
    return Layer(name, _output(entries), total(x.costs for x in entries), tuple(parts))


def _of_nodes(entries: Sequence[Entry]) -> Layer:
    """The row for one node, or for those that a frontend made of one."""
    node = max(entries, key=lambda x: x.costs).node
    name = node.name.partition(";")[0].rpartition("/")[2] or node.label
    return Layer(name, _output(entries), total(x.costs for x in entries), op=node.op)


def _output(entries: Sequence[Entry]) -> str:
    return next((x.output for x in reversed(entries) if x.output), "")


def _folded(layer: Layer) -> Layer:
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    is_flat = all(part.op for part in layer.parts)
    is_crowded = sum(is_flat or not x.op or any(x.costs[:-1]) for x in layer.parts) > FEW_PARTS
    for part in layer.parts:
        is_block = is_crowded or _is_worth_opening(part, lambda costs: any(costs[:-1]))
        groups[part.likeness if is_block else part].append(part)
    repeats = (replace(_merged(x), name=_name_of(x), count=len(x)) for x in groups.values())
    return replace(layer, parts=tuple(map(_folded, repeats)))


def _merged(layers: Sequence[Layer]) -> Layer:
    """The first layer, with the costs of all added up part by part."""
    if len(layers) == 1:
        return layers[0]
    groups: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        seen: Counter[Hashable] = Counter()
        for part in layer.parts:
            seen[key := part.likeness] += 1
            groups[key, seen[key]].append(part)
    parts = tuple(map(_merged, groups.values()))
    return replace(layers[0], costs=total(x.costs for x in layers), parts=parts)


def _name_of(repeats: Sequence[Layer]) -> str:
    """One name for all, such as `layers.0-29`."""
    names = [layer.name for layer in repeats]
    for number in re.finditer(r"\d{1,9}", names[0]) if names[1:] else ():
        head, first, tail = names[0][: number.start()], int(number[0]), names[0][number.end() :]
        if all(name == f"{head}{first + i}{tail}" for i, name in enumerate(names)):
            return f"{head}{first}-{first + len(names) - 1}{tail}"
    return ", ".join(names) if len(names) < 3 else f"{names[0]}, {names[1]}, ..."


def _is_worth_opening(layer: Layer, counts: Callable[[Costs], bool] = any) -> bool:
    nodes = sum(counts(part.costs) for part in layer.parts)
    return nodes > FEW_NODES or not all(part.op for part in layer.parts)


def _pruned(layer: Layer) -> Layer:
    parts = (x for x in layer.parts if not x.op or any(x.costs))
    return replace(layer, parts=tuple(map(_pruned, parts)) if _is_worth_opening(layer) else ())


def to_depth(layer: Layer, depth: int) -> Layer:
    """The layer with only so many levels of parts."""
    return replace(layer, parts=tuple(to_depth(x, depth - 1) for x in layer.parts if depth))


def shown_parts(root: Layer, room: int, weight: Callable[[Costs], float]) -> Shown:
    """The parts to show of each layer that opens, in `room` rows: by level, the weightiest first.

    Where a layer has too many, one row stands for its lightest parts.
    """
    shown: Shown = {}
    level = [root]
    while level:
        opened: list[Layer] = []
        for layer in sorted(level, key=lambda x: -weight(x.costs)):
            parts = layer.parts
            if len(parts) > room >= LEAST_ROWS:
                light = set(sorted(parts, key=lambda x: -weight(x.costs))[room - 1 :])
                name = f"({sum(x.count for x in light)} more)"
                rest = Layer(name, costs=total(x.costs for x in light))
                parts = (*(x for x in parts if x not in light), rest)
            if 0 < len(parts) <= room and weight(layer.costs) >= LEAST_SHARE * weight(root.costs):
                shown[layer], room = parts, room - len(parts)
                opened += parts
        level = opened
    return shown


def rows(layer: Layer, shown: Shown | None) -> Iterator[tuple[int, Layer]]:
    """Each of the layer's `shown` parts, or all of them, with its level."""
    for part in layer.parts if shown is None else shown.get(layer, ()):
        yield 0, part
        yield from ((level + 1, inner) for level, inner in rows(part, shown))
