"""`Registry`, which finds an operator's rule at an opset, and the rule that changes nothing."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from onnx2jax.graph.graph import Node
from onnx2jax.graph.roles.weights import LEARNT
from onnx2jax.graph.rule import Fact, FactTable, Rule

Function = TypeVar("Function", bound=Callable[..., Any])


class Registry:
    """The rules of one operator domain. A call gives a decorator that adds a rule."""

    def __init__(self) -> None:
        self._rules: dict[str, dict[int, Rule]] = {}  # By operator and by first opset.

    def __call__(
        self, *ops: str, since: int = 1, learnt: Collection[str] = (), **fields: Any
    ) -> Callable[[Function], Function]:
        """`since` is the rule's first opset, `learnt` goes to `LEARNT`, and the rest to `Rule`."""

        def register(function: Function) -> Function:
            for op in ops:
                versions, rule = self._rules.setdefault(op, {}), Rule(function, **fields)
                assert since not in versions, f"{op} is registered twice"
                versions[since], LEARNT[rule.key] = rule, learnt
            return function

        return register

    def add_facts(self, ops: str, **fields: Any) -> None:
        """Sets fields of `Rule` for all versions of the operators that `ops` lists."""
        for versions in map(self._rules.__getitem__, ops.split()):
            versions |= {since: replace(rule, **fields) for since, rule in versions.items()}

    def add_to(self, table: FactTable[Fact], ops: str, fact: Fact) -> None:
        """Enters all versions of the operators that `ops` lists in a table."""
        table |= {rule.key: fact for op in ops.split() for rule in self._rules[op].values()}

    def find(self, op: str, version: int = 1) -> Rule | None:
        """The newest rule at or below `version`, else the earliest one."""
        if not (versions := self._rules.get(op)):
            return None
        return versions[max((n for n in versions if n <= version), default=min(versions))]

    def __iter__(self) -> Iterator[tuple[str, list[Rule]]]:
        """Each operator with its rules, the oldest first."""
        for op, versions in sorted(self._rules.items()):
            yield op, [versions[since] for since in sorted(versions)]


def _unchanged(x: Any) -> Any:
    return x


IDENTITY = Rule(_unchanged, folds=True, elementwise=True, kind="identity")


def alias(name: str, source: str) -> Node:
    """A node that gives the tensor `source` a second name."""
    return Node(name, "Identity", (source,), (name,), rule=IDENTITY)
