"""`Summary`: a table of a model's layers, as text and as HTML."""

import html
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from onnx2jax.errors import InputError, listed, printable
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import Graph, TensorSpec
from onnx2jax.graph.static import describe
from onnx2jax.model import arguments, layers, samples
from onnx2jax.model.blueprint import Blueprint
from onnx2jax.model.layers import Costs, Layer
from onnx2jax.model.node_costs import Measured, measured
from onnx2jax.sizes.padded import Padded

SCREEN = 40
"""The most lines in a table, unless a depth is asked for."""

NAME_WIDTH = 48

# Colours derive from the text's, so that they suit any notebook's theme.
_STYLE = """
.onnx2jax {font: 13px/1.7 ui-monospace, Menlo, Consolas, monospace; overflow-x: auto;
  --faint: color-mix(in srgb, currentColor 12%, transparent)}
.onnx2jax .line {display: flex; width: max-content; white-space: pre; list-style: none}
.onnx2jax .line:hover {background: var(--faint)}
.onnx2jax .line::before {content: ""; flex: none; width: 2ch; margin-left: var(--indent)}
.onnx2jax summary.line {cursor: pointer}
.onnx2jax summary.line::before {content: "\\25B8"}
.onnx2jax details[open] > summary.line::before {content: "\\25BE"}
.onnx2jax .edge {font-weight: bold; background: var(--faint)}
.onnx2jax p {margin: 0; opacity: 0.75}
"""


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's layers, with their outputs, weights and operations. `Model.summary` makes one."""

    root: Layer
    notes: tuple[str, ...]
    depth: int | None

    def __repr__(self) -> str:
        rows = [(0, None), *layers.rows(self._tree, self._shown), (0, self._total)]
        lines = aligned([self._cells(*row) for row in rows], left=2)
        return "\n".join([*map(str.rstrip, lines), *map(printable, self.notes)])

    def _repr_html_(self) -> str:
        rows = [(0, None), *layers.rows(self._tree, None), (0, self._total)]
        texts = aligned([self._cells(*row) for row in rows], left=2)
        lines = {layer: (level, text) for (level, layer), text in zip(rows, texts, strict=True)}

        def line(layer: Layer | None, tag: str = "div", kind: str = "line") -> str:
            level, text = lines[layer]
            title = f' title="{html.escape(printable(layer.name))}"' if layer else ""
            start = f'<{tag} class="{kind}" style="--indent: {2 * level}ch"{title}>'
            return f"{start}{html.escape(text[2 * level :])}</{tag}>"

        def tree(layer: Layer) -> str:
            if not layer.parts:
                return line(layer)
            state = " open" * (self._shown is None or layer in self._shown)
            parts = "".join(map(tree, layer.parts))
            return f"<details{state}>{line(layer, 'summary')}{parts}</details>"

        head, foot = (line(x, kind="line edge") for x in (None, self._total))
        notes = "".join(f"<p>{html.escape(printable(note))}</p>" for note in self.notes)
        body = "".join(map(tree, self._tree.parts))
        return f'<div class="onnx2jax"><style>{_STYLE}</style>{head}{body}{foot}{notes}</div>'

    @cached_property
    def _tree(self) -> Layer:
        return self.root if self.depth is None else layers.to_depth(self.root, self.depth)

    @cached_property
    def _total(self) -> Layer:
        return Layer("total", costs=self.root.costs)

    @cached_property
    def _shown(self) -> layers.Shown | None:
        def weight(costs: Costs) -> float:
            whole = self.root.costs
            return costs.bytes / (whole.bytes or 1) + costs.operations / (whole.operations or 1)

        room = SCREEN - 2 - len(self.notes)
        return None if self.depth else layers.shown_parts(self.root, room, weight)

    def _cells(self, level: int, layer: Layer | None) -> list[str]:
        cells = ["layer", "output", "parameters", "buffers", "bytes", "operations"]
        if layer:
            parameters, buffers, size, operations, _ = layer.costs
            figures = f"{parameters:,}", f"{buffers:,}", _short(size, "B"), _short(operations, "")
            shown = (text if x else "" for text, x in zip(figures, layer.costs, strict=False))
            cells = [title(level, layer), layer.output, *shown]
        return cells if self.root.costs.buffers else cells[:3] + cells[4:]


def title(level: int, layer: Layer) -> str:
    """A layer's first cell in a table. A long name loses its middle."""
    name, half = printable(layer.name), NAME_WIDTH // 2
    name = name if len(name) <= NAME_WIDTH else f"{name[: half - 3]}...{name[-half:]}"
    says_op = layer.op.replace("_", "").lower() in name.replace("_", "").lower()
    remarks = [printable(layer.op)] * (not says_op) + [f"x{layer.count}"] * (layer.count > 1)
    return "  " * level + name + f" ({', '.join(remarks)})" * bool(remarks)


def aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The lines of a table whose first `left` columns are text, and whose others are figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides: list[Callable[..., str]] = [str.ljust] * left + [str.rjust] * len(widths)
    return ["  ".join(f(*x) for f, *x in zip(sides, row, widths, strict=False)) for row in rows]


def _short(number: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T", "P"):
        if number < 999.5 or prefix == "P":
            break
        number /= 1000
    return f"{number:.3g} {prefix}{unit}".rstrip()


def summarised(
    blueprint: Blueprint,
    args: Sequence[Any],
    named: Mapping[str, Any],
    depth: int | None,
    copies: Collection[str] = (),
) -> Summary:
    """The summary for some of a model's inputs, or their shapes. The others are made up."""
    if depth is not None and (not isinstance(depth, int | np.integer) or depth < 1):
        raise InputError(f"depth must be 1 or more, or None to fit a screen, not {depth!r}")
    graph = blueprint.graph
    given = _given(graph, args, named)

    def measure(feeds: dict[str, Any]) -> Measured:
        return measured(blueprint, fed(graph, feeds), copies)

    if all(spec.name in given or spec.optional for spec in blueprint.inputs):
        feeds, found = given, measure(given)
    else:
        feeds, found = samples.first_accepted(blueprint.inputs, given, measure)
    inputs = [f"{name}: {describe(x)}" for name, x in feeds.items()]
    notes = [f"For {listed(inputs, 2)}."] * bool(inputs) + found.notes
    return Summary(layers.tree_of(found.entries), tuple(notes), depth)


def joined(summaries: Mapping[str, Summary], depth: int | None) -> Summary:
    """One summary that has each of several as a layer."""
    parts = tuple(replace(x.root, name=name) for name, x in summaries.items())
    notes = (f"{name}: {note}" for name, x in summaries.items() for note in x.notes)
    return Summary(Layer("", "", layers.total(x.costs for x in parts), parts), (*notes,), depth)


def _given(graph: Graph, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that the user gave, by name and checked. A shape becomes a type."""
    specs = {name: replace(graph.spec(name), optional=True) for name in graph.inputs}
    feeds = arguments.by_name(graph.replace(specs=specs), args, named)
    return {n: _checked(x, graph.spec(n)) for n, x in feeds.items() if x is not None and n in specs}


def _checked(x: Any, spec: TensorSpec) -> Any:
    x = x.array if isinstance(x, Padded) else x
    if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
        shape, dtype = x.shape, spec.dtype or x.dtype
    elif spec.kind == "tensor" and isinstance(x, tuple):
        shape, dtype = x, spec.dtype or np.dtype(np.float32)
    else:
        return arguments.as_declared(np.asarray(x) if isinstance(x, jax.Array) else x, spec)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise InputError(f"the shape for input '{spec.name}' must have fixed sizes, not {shape}")
    blank = arguments.as_declared(np.broadcast_to(np.zeros((), dtype), shape), spec)
    return blank if dtype == STRING else jax.ShapeDtypeStruct(blank.shape, dtype)


def fed(graph: Graph, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Each input in its declared type, as `measured` takes it."""
    return {name: _checked(feeds.get(name), graph.spec(name)) for name in graph.inputs}
