"""The small immutable graph that every frontend produces.

A tensor's name is unique in the whole model, subgraphs included. All weights belong to the main
graph, and a subgraph captures them like any other outer value.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from onnx2jax.graph.layer_paths import Path, path_in_name
from onnx2jax.graph.rule import Rule

Shape = tuple[int | str | None, ...]


@dataclass(frozen=True)
class TensorSpec:
    """What a model declares about an input or output. `None` stands for unknown."""

    name: str
    dtype: np.dtype | None = None
    shape: Shape | None = None
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    optional: bool = False

    @property
    def type_name(self) -> str:
        if self.dtype is None:
            return "?"
        return "string" if self.dtype.kind == "T" else self.dtype.name

    def __str__(self) -> str:
        dims = ["..."] if self.shape is None else ["?" if d is None else d for d in self.shape]
        text = f"{self.type_name}[{', '.join(map(str, dims))}]"
        text = {"tensor": text, "sequence": f"sequence of {text}", "map": "map"}[self.kind]
        return f"{self.name}: {'optional ' * self.optional}{text}"


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an operator. An omitted input or output has the empty name."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    rule: Rule | None = None
    domain: str = ""
    version: int | None = None
    # If the user pads this node's results: their capacity, the tensor for their extent, and which.
    bound: int | None = None
    size_output: str = ""
    padded_outputs: tuple[str, ...] = ()
    # The node's place among the source's modules, if its name does not tell it.
    scopes: Path = ()

    @cached_property
    def path(self) -> Path:
        return self.scopes or path_in_name(self.name)

    @property
    def layer(self) -> str:
        """The dotted name of the module that the node belongs to, or the empty name."""
        return ".".join(self.path)

    @property
    def label(self) -> str:
        """The node's name in JAX's name stack, and so in profiles."""
        return "/".join([*self.scopes, self.name or self.writes[0]])

    @cached_property
    def subgraphs(self) -> tuple[Graph, ...]:
        return tuple(graph for value in self.attributes.values() for graph in _graphs_in(value))

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Every tensor that the node needs: its inputs, and what its subgraphs capture."""
        captures = [name for graph in self.subgraphs for name in graph.captures]
        return tuple(dict.fromkeys(name for name in (*self.inputs, *captures) if name))

    @cached_property
    def writes(self) -> tuple[str, ...]:
        return tuple(name for name in (*self.outputs, self.size_output) if name)

    @property
    def settings(self) -> Hashable:
        """A key that two nodes of one rule share if they do the same to their inputs."""
        values = (x if isinstance(x, Hashable) else id(x) for x in self.attributes.values())
        return *self.attributes, *values, *map(bool, self.outputs)

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    def with_subgraphs(self, change: Callable[[Graph], Graph]) -> Node:
        if not self.subgraphs:
            return self

        def changed(value: Any) -> Any:
            if isinstance(value, Graph):
                return change(value)
            return tuple(map(change, value)) if _graphs_in(value) else value

        attributes = {key: changed(value) for key, value in self.attributes.items()}
        return dataclasses.replace(self, attributes=attributes)

    def __str__(self) -> str:
        opset = "" if self.version is None else f", opset {self.version}"
        layer = f" in layer '{self.layer}'" if self.scopes else ""
        return f"node '{self.name or next(iter(self.writes), '')}' ({self.operator}{opset}){layer}"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes between named inputs and outputs. Only a main graph has the other fields."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    specs: Mapping[str, TensorSpec] = field(default_factory=dict)
    # Weights that a call may replace by name.
    overridable: frozenset[str] = frozenset()
    # Weights whose role the source states (True: a param, False: a buffer). Use decides the rest.
    trainable: Mapping[str, bool] = field(default_factory=dict)
    # For a weight that the graph assigns, the tensor that holds its next value.
    updates: Mapping[str, str] = field(default_factory=dict)
    # For a weight, its key in the source's `tensors`.
    origins: Mapping[str, str] = field(default_factory=dict)
    # The source's 64-bit values of the weights that the model holds in 32 bits.
    narrowed: Mapping[str, np.ndarray] = field(default_factory=dict)
    # The float32 weights that the source stores in float16.
    halves: frozenset[str] = frozenset()
    # For each of several weights that the source stores as one tensor, that tensor's name.
    merged: Mapping[str, str] = field(default_factory=dict)
    # For a tensor, the tokens of the assertions that it waits for (see `assertion_tokens.py`).
    waits: Mapping[str, Collection[str]] = field(default_factory=dict)
    # If dropped branches alone used some inputs: all the inputs that a call may give, in order.
    accepted: tuple[str, ...] = ()
    # The inputs as the model's author passed them, if the format gave them another order.
    authors_order: tuple[str, ...] = ()
    # For an input, the largest size of each axis that `max_dims=` bounds.
    max_dims: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    # Other spellings of tensor names that users may write.
    aliases: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The tensors that come from outside, other than the inputs."""
        own = {*self.inputs, *(name for node in self.nodes for name in node.writes)}
        used = [*(name for node in self.nodes for name in node.reads), *self.results]
        return tuple(name for name in dict.fromkeys(used) if name not in own)

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    @property
    def results(self) -> tuple[str, ...]:
        return (*self.outputs, *self.updates.values())

    def spec(self, name: str) -> TensorSpec:
        return self.specs.get(name) or TensorSpec(name)

    def walk(self) -> Iterator[Node]:
        """All nodes in order, each after the nodes of its subgraphs."""
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.walk()
            yield node

    def replace(self, **changes: Any) -> Graph:
        return dataclasses.replace(self, **changes)


def _graphs_in(value: Any) -> tuple[Graph, ...]:
    if isinstance(value, Graph):
        return (value,)
    return value if isinstance(value, tuple) and value and isinstance(value[0], Graph) else ()
