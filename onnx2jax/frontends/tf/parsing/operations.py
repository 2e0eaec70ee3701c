"""TensorFlow's graphs and functions as plain records, before they are interpreted."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from onnx2jax.errors import ModelError
from onnx2jax.graph.limits import check_nesting, check_node_count

Ref = tuple[str, int]
"""A tensor: the name of an operation, and the index of one of its outputs."""

ARGUMENT = -1
"""The index in a reference to a function's argument."""


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    op: str
    inputs: tuple[Ref, ...] = ()
    # The operations that must run first, although this one reads none of their results.
    after: tuple[str, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def needs(self) -> tuple[str, ...]:
        return (*(name for name, index in self.inputs if index != ARGUMENT), *self.after)

    @property
    def functions(self) -> list[Function]:
        values = (v if isinstance(v, tuple) else (v,) for v in self.attributes.values())
        return [item for items in values for item in items if isinstance(item, Function)]

    def replace(self, **changes: Any) -> Operation:
        return dataclasses.replace(self, **changes)

    def __str__(self) -> str:
        return f"node '{self.name}' (tensorflow.{self.op})"


@dataclass(frozen=True, eq=False)
class Function:
    """Operations in an order in which they can run. The main graph is a `Function` too."""

    arguments: tuple[Ref, ...]
    operations: tuple[Operation, ...]
    results: tuple[Ref, ...]
    name: str = ""

    def __post_init__(self) -> None:
        check_nesting(self.depth)
        check_node_count(self.size)

    @cached_property
    def callees(self) -> list[Function]:
        return [function for operation in self.operations for function in operation.functions]

    @cached_property
    def by_name(self) -> Mapping[str, Operation]:
        return {operation.name: operation for operation in self.operations}

    @cached_property
    def depth(self) -> int:
        return 1 + max((function.depth for function in self.callees), default=0)

    @cached_property
    def size(self) -> int:
        return 1 + len(self.operations) + sum(function.size for function in self.callees)

    @cached_property
    def widths(self) -> Mapping[str, int]:
        """For each operation whose outputs are read, one more than the highest index read."""
        refs = [*self.results, *(ref for op in self.operations for ref in op.inputs)]
        return {name: index + 1 for name, index in sorted(refs) if index != ARGUMENT}


@dataclass(frozen=True, eq=False)
class Gradient:
    """A function that stands in for the gradient of an operation."""

    function: Function
    # The inputs of the operation whose gradients the function gives.
    slots: tuple[int, ...]
    # What the function takes before the gradients of the outputs: "inputs", "outputs" or nothing.
    first: str = ""
    # What it takes after those gradients: operations of the main graph, and tensors of running
    # functions, as (function, tensor). The operation's own function has the empty name.
    captures: tuple[Operation | tuple[str, str], ...] = ()


def ref_of(name: str) -> Ref:
    """Parses `node` or `node:index`."""
    node, colon, index = name.rpartition(":")
    return (node, int(index)) if colon and index.isdecimal() and len(index) < 20 else (name, 0)


def name_of(ref: Ref) -> str:
    return ref[0] if ref[1] <= 0 else f"{ref[0]}:{ref[1]}"


def ordered(operations: Sequence[Operation], late: Collection[str] = ()) -> list[Operation]:
    """The operations in a stable topological order. Nothing waits for the `late` ones."""
    by_name = {operation.name: operation for operation in operations}
    order: dict[str, Operation] = {}
    entered, stack = set(), list(reversed(operations))
    while stack:
        operation = stack[-1]
        missing = [n for n in operation.needs if n in by_name and n not in order and n not in late]
        if not missing:
            order[operation.name] = stack.pop()
        elif operation.name in entered:
            raise ModelError(f"the graph has a cycle: {operation} depends on its own output")
        else:
            entered.add(operation.name)
            stack += [by_name[name] for name in reversed(missing)]
    return list(order.values())
