"""Rules, and the table that finds one for an operator at an opset."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from onnx2jax.core.graph import Node

Function = TypeVar("Function", bound=Callable[..., Any])
Parameter = inspect.Parameter


@dataclass(frozen=True, eq=False)
class Rule:
    """How to compute an operator: `function(*inputs, **attributes)`, and facts about it.

    An omitted input is `None`. Several outputs are a tuple, and a sequence is a list. A function
    whose first parameter is `ctx` also gets the tracer's `Context`. Inputs are JAX arrays, except
    as the fields below say; they name inputs by the function's parameters.
    """

    function: Callable[..., Any]
    since: int = 1
    # Inputs that arrive as NumPy values, read between stages if need be.
    static: Collection[str] = ()
    # Inputs that arrive as NumPy values when they happen to be known, still 64 bits wide.
    maybe_static: Collection[str] = ()
    # Inputs whose weights no optimiser may move, such as statistics and quantisation scales.
    buffers: Collection[str] = ()
    # Inputs whose weights are learnt even when they have a single element.
    learnt: Collection[str] = ()
    # Shape arithmetic: given only NumPy inputs, the function computes with NumPy.
    folds: bool = False
    # The function looks only at its inputs' shapes.
    shape_only: bool = False
    # Each output element depends only on the same element of the broadcast inputs.
    elementwise: bool = False
    # The function keeps the rank, and treats all axes alike but the one that `axis` names.
    along_axis: bool = False
    # It takes and gives [N, C, *S] arrays, but computes with the channels last.
    spatial: bool = False
    # A matrix product or convolution: its weights are learnt, and `dtype=` narrows it.
    product: bool = False
    # The function runs between stages, on NumPy values, strings and maps. A function of the node
    # may decide this, where an attribute asks for strings.
    host: bool | Callable[[Node], bool] = False
    # The outputs whose size depends on data (see `Context.trim`): their indices, or a function
    # from the node and the names of the tensors that shapes alone decide to those indices.
    sized: Sequence[int] | Callable[[Node, Collection[str]], Sequence[int]] = ()

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def takes_context(self) -> bool:
        return next(iter(self.signature.parameters), None) == "ctx"

    @cached_property
    def attributes(self) -> frozenset[str]:
        parameters = self.signature.parameters.values()
        return frozenset(p.name for p in parameters if p.kind is Parameter.KEYWORD_ONLY)

    @cached_property
    def _positional(self) -> tuple[str, ...]:
        keywords = (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
        names = tuple(p.name for p in self.signature.parameters.values() if p.kind not in keywords)
        return names[self.takes_context :] or ("",)

    def on_host(self, node: Node) -> bool:
        return self.host(node) if callable(self.host) else self.host

    def slot(self, index: int) -> str:
        """The parameter that receives an input."""
        return self._positional[min(index, len(self._positional) - 1)]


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


IDENTITY = Rule(_unchanged, folds=True, elementwise=True)


def alias(name: str, source: str) -> Node:
    """A node that gives the tensor `source` a second name."""
    return Node(name, "Identity", (source,), (name,), rule=IDENTITY)
