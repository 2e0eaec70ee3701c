"""The graph under construction: its names, weights and nodes, and its variables' values."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.shared.lookups import Table
from onnx2jax.frontends.tf import facts as _  # noqa: F401  Importing it registers the rules.
from onnx2jax.frontends.tf.parsing.operations import Operation, Ref, name_of
from onnx2jax.frontends.tf.registry import op as rules
from onnx2jax.graph.assertion_tokens import joined, token_name
from onnx2jax.graph.graph import Node
from onnx2jax.graph.limits import MAX_NODES
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import absent, internal

DOMAIN = "tensorflow"


@dataclass(frozen=True)
class Variable:
    """A handle to a variable. It exists only while the graph is built."""

    name: str  # The tensor with its value before the graph runs.
    node: str
    # Whether it is TensorFlow 1's older kind of variable, which any operator may read.
    is_reference: bool
    # A copy of a reference variable shares its memory, and so sees later assignments. This is the
    # name of such a copy, and the tensor that the variable held when the copy was made.
    copy: tuple[str, str] | None = field(default=None, compare=False)


Value = str | Variable


@dataclass
class Store:
    """What all scopes of one model share."""

    arrays: Mapping[str, np.ndarray]
    replaced: Mapping[tuple[str, str], Callable[..., Any]]
    # The names of the main graph's nodes, which nothing in a function may take.
    reserved: Collection[str] = ()
    trainable_is_stated: bool = False
    # Whether the graph restores or initialises the model, as opposed to one that users call.
    is_loading: bool = False
    named: set[Ref] = field(default_factory=set)  # The main graph's tensors that have a name.
    taken: Counter[str] = field(default_factory=Counter)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    stored_as: dict[str, str] = field(default_factory=dict)  # From a key of `arrays` to a weight.
    trainable: dict[str, bool] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)  # By the name of their node.
    tables: dict[Value, Table] = field(default_factory=dict)
    table_writes: list[tuple[Variable, Operation, list[str]]] = field(default_factory=list)
    # For a tensor, the tokens of the assertions that TensorFlow runs before it.
    waits: dict[Value, frozenset[str]] = field(default_factory=dict)

    def claim(self, name: str) -> str:
        """A name that no other tensor has."""
        if len(self.taken) > 2 * MAX_NODES:
            raise ModelError(f"the model has over {2 * MAX_NODES:,} tensors")
        unique = name
        while unique in self.taken:
            unique = f"{name}_{self.taken[name]}"
            self.taken[name] += 1
        self.taken[unique] = 1
        return unique


@dataclass
class Scope:
    """Where the nodes of one function go. The main graph has the empty prefix."""

    store: Store
    prefix: str = ""
    nodes: list[Node] = field(default_factory=list)
    # For each variable that was assigned, the tensor that holds its value by now.
    assigned: dict[Variable, str] = field(default_factory=dict)
    # The tensors so far of each function that is running, by its name. The innermost is also "".
    running: Mapping[str, Mapping[Ref, Value]] = field(default_factory=dict)
    # Whether the nodes compute a custom gradient, and so must not take names or add weights.
    is_private: bool = False
    branch: int = 0  # The number of the innermost branch around the nodes.
    tokens: list[str] = field(default_factory=list)  # The tokens of the assertions in `nodes`.
    waits: frozenset[str] = frozenset()  # The tokens that the running operation waits for.

    def inlined(self, owner: str) -> Scope:
        return dataclasses.replace(self, prefix=f"{owner}/")

    def subgraph(self, owner: str) -> Scope:
        return dataclasses.replace(
            self.inlined(owner), nodes=[], assigned=dict(self.assigned), tokens=[]
        )

    def name(self, node: str, index: int = 0) -> str:
        """Names an output. In a function, a name that clashes gets the scope's prefix."""
        name = name_of((node, index))
        if self.is_private:
            return self.store.claim(f"{self.prefix}{name} (gradient)")
        if not self.prefix:
            self.store.named.add((node, index))
        clashes = node in self.store.reserved or name in self.store.taken
        return self.store.claim(self.prefix + name if clashes else name)

    def current(self, variable: Variable) -> str:
        return self.assigned.get(variable, variable.name)

    def read(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        now = self.current(value)
        return value.copy[0] if value.copy and value.copy[1] == now else now

    def add(self, name: str, op: str, args: Sequence[Value], count: int, /, **given: Any) -> list:
        """Adds a node with the given attributes that its rule takes. Returns its outputs."""
        rule = rules.find(op)
        if rule and (DOMAIN, op) not in self.store.replaced:
            given = {key: x for key, x in given.items() if key in rule.attributes}
        outputs = tuple(self.name(name, index) for index in range(count))
        self.nodes.append(Node(name, op, tuple(map(self.read, args)), outputs, given, rule, DOMAIN))
        return list(outputs)

    def token(self, owner: str) -> str:
        """The name for a new token."""
        unique = self.store.claim(internal(self.prefix + owner, "assertion"))
        return token_name(unique)

    def join(self, owner: str, tensors: Iterable[str]) -> str:
        """Adds a node whose token stands for the faults of the tensors."""
        self.nodes.append(joined(token := self.token(owner), tensors))
        return token

    def weight(self, name: str, x: np.ndarray, key: str | None = None) -> str:
        self.store.weights[name] = x
        if key is not None:
            self.store.stored_as[key] = name
        return name

    def missing(self, name: str, reason: str) -> str:
        """A tensor without a value. It is an error only if the outputs turn out to need it."""
        self.nodes.append(alias(name, absent(name, reason)))
        return name
