"""The table that finds a rule for an operator at an opset."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from onnx2jax.graph.graph import Node
from onnx2jax.graph.rule import Rule

Function = TypeVar("Function", bound=Callable[..., Any])


class Registry:
    """The rules of one operator domain. Calling it gives a decorator that adds a rule."""

    def __init__(self) -> None:
        self._rules: dict[str, list[Rule]] = {}

    def __call__(self, *ops: str, **facts: Any) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            rule = Rule(function, **facts)
            for op in ops:
                rules = self._rules.setdefault(op, [])
                assert all(r.since != rule.since for r in rules), f"{op} is registered twice"
                rules.append(rule)
                rules.sort(key=lambda r: r.since)
            return function

        return register

    def add_facts(self, ops: str, **facts: Any) -> None:
        """States more about all versions of the operators that `ops` lists."""
        for op in ops.split():
            self._rules[op] = [dataclasses.replace(rule, **facts) for rule in self._rules[op]]

    def find(self, op: str, version: int = 1) -> Rule | None:
        """The newest rule at or below `version`, else the earliest one."""
        rules = self._rules.get(op)
        if not rules:
            return None
        return next((rule for rule in reversed(rules) if rule.since <= version), rules[0])

    def __iter__(self) -> Iterator[tuple[str, list[Rule]]]:
        return iter(sorted(self._rules.items()))


def _unchanged(x: Any) -> Any:
    return x


IDENTITY = Rule(_unchanged, folds=True, elementwise=True, kind="identity")


def alias(name: str, source: str) -> Node:
    """A node that gives the tensor `source` a second name."""
    return Node(name, "Identity", (source,), (name,), rule=IDENTITY)
