"""Symbolic sizes with bounds, and the value and range of an expression of them.

JAX has no public way to look into or evaluate a symbolic size, so this reads its text, which is
the notation that `jax.export.symbolic_shape` documents.
"""

import ast
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import max_dim, min_dim

Dim = Any
"""An int, or a symbolic dimension of JAX."""

MAX_GRID = 2**17
"""Up to this many combinations of sizes, an expression's range is found by trying them all."""

_OURS = re.compile(r"\bbounded\d+\b")


class Bound(NamedTuple):
    """The range of one size. Arrays may come with more room than it needs."""

    low: int
    high: int
    capacity: int = 0
    equals: "Sum | None" = None  # The sum of earlier sizes that this size is assumed to equal.
    stays: bool = False  # Results keep the padding, as `max_sizes=` promises.
    # The input and axis of a plain array, where only the name suggests that it is padded.
    plain: tuple[Any, int] | None = None


@dataclass(frozen=True)
class Sum:
    """Some sizes, by their numbers, plus a constant."""

    indices: tuple[int, ...]
    constant: int = 0

    def of(self, sizes: Any) -> Any:
        return sum((sizes[index] for index in self.indices), self.constant)


class Sizes:
    """The symbols of one trace.

    JAX takes a symbol to be at least 1, so size number i is `bounded{i} + low - 1`.
    """

    def __init__(
        self,
        bounds: Iterable[Bound],
        scope: Any = None,
        least: int = 0,
        stated: Sequence[Bound] = (),
        may_guess: bool = False,
    ) -> None:
        self.may_guess = may_guess  # Whether a node that fails may add to `zeros`, and try again.
        self._stated = stated  # The bounds before the trace assumed more.
        self.least = least  # The least value that is assumed for a size that the stage computes.
        self.bounds = list(bounds)
        limits = [f"{_name(i)} <= {b.high - b.low + 1}" for i, b in enumerate(self.bounds)]
        self.scope = scope or jax.export.SymbolicScope(limits)
        self.zeros: list[Dim] = []  # What is assumed to be 0, and must be checked at run time.
        self._ranges: dict[str, tuple[Dim, Dim]] = {}
        self._capacities: dict[str, Dim] = {}

    def dim(self, index: int) -> Dim:
        low, high, _, equals, *_ = self.bounds[index]
        if equals is not None:
            return self.parse(equals)
        return low if low == high else self.parse(_name(index)) + (low - 1)

    def add(self, bound: Bound) -> int:
        """Numbers a size that the stage computes, such as the count of a NonZero."""
        self.bounds.append(bound)
        return len(self.bounds) - 1

    def parse(self, dim: Dim | str | Sum) -> Dim:
        if isinstance(dim, Sum):
            return dim.of({index: self.dim(index) for index in dim.indices})
        return jax.export.symbolic_shape(dim, scope=self.scope)[0] if isinstance(dim, str) else dim

    def given(self, dim: Dim | str | Sum) -> Dim:
        """`parse` for a size from before the trace, whose text refers to the stated bounds."""
        if not isinstance(dim, str) or list(self._stated) == self.bounds[: len(self._stated)]:
            return self.parse(dim)

        def variable(name: str) -> Dim:
            if not _OURS.fullmatch(name):
                return self.parse(name)
            return self.dim(_index(name)) - (self._stated[_index(name)].low - 1)

        return _evaluate(_parsed(dim), variable, int, {**_EXACT, "max": max_dim, "min": min_dim})

    def value(self, dim: Dim, sizes: Mapping[int, Any], xp: Any) -> Any:
        """The value of `dim` for the given `sizes`, computed by `numpy` or `jax.numpy`."""

        def variable(name: str) -> Any:
            if not _OURS.fullmatch(name):
                return xp.asarray(self.parse(name))  # The caller's symbol, under `jax.export`.
            return sizes[_index(name)] - (self.bounds[_index(name)].low - 1)

        extremes = {"max": xp.maximum, "min": xp.minimum}
        return _evaluate(_parsed(_text(dim)), variable, int, {**_EXACT, **extremes})

    def range(self, dim: Dim) -> tuple[Dim, Dim]:
        """The least and the most that `dim` can be."""
        if not is_bounded(dim):
            return dim, dim
        if (text := _text(dim)) not in self._ranges:
            self._ranges[text] = self._find_range(text)
        return self._ranges[text]

    def capacity(self, dim: Dim) -> Dim:
        if not is_bounded(dim):
            return dim
        if (text := _text(dim)) not in self._capacities:
            own = (b.capacity for i, b in enumerate(self.bounds) if b.capacity and self._is(dim, i))
            self._capacities[text] = max_dim(self.range(dim)[1], max([1, *own]))
        return self._capacities[text]

    def factor(self, dim: Dim) -> int:
        """A number that divides every value of `dim`."""
        values = self._values(str(dim))
        return 1 if values is None else int(np.gcd.reduce(values, None))

    def stays(self, dim: Dim) -> bool:
        """Whether only `max_sizes=` decides the size, so that a result keeps its padding."""
        return all(self.bounds[index].stays for index in indices_in(dim))

    def _is(self, dim: Dim, index: int) -> bool:
        return _name(index) in str(dim) and dim == self.dim(index)

    def _values(self, text: str) -> np.ndarray | None:
        """All the values of a size, unless those are too many."""
        names = {node.id for node in ast.walk(_parsed(text)) if isinstance(node, ast.Name)}
        bounds = {index: self.bounds[index] for index in indices_in(text)}
        count = math.prod(b.high - b.low + 1 for b in bounds.values())
        is_ours = isinstance(count, int) and len(names - _INTERVALS.keys()) == len(bounds)
        if not is_ours or count > MAX_GRID:
            return None
        grid = np.ix_(*(np.arange(b.low, b.high + 1) for b in bounds.values()))
        with np.errstate(all="ignore"):
            return self.value(text, dict(zip(bounds, grid, strict=True)), np)

    def _find_range(self, text: str) -> tuple[Dim, Dim]:
        if (values := self._values(text)) is not None:
            return int(values.min()), int(values.max())

        def variable(name: str) -> tuple[Dim, Dim]:
            if not _OURS.fullmatch(name):
                return (self.parse(name),) * 2
            return 1, self.bounds[_index(name)].high - self.bounds[_index(name)].low + 1

        return _evaluate(_parsed(text), variable, lambda n: (n, n), _INTERVALS)


def is_bounded(dim: Dim | str) -> bool:
    """Whether a size depends on a bounded one."""
    if type(dim) is int:
        return False
    is_symbolic = isinstance(dim, str) or jax.export.is_symbolic_dim(dim)
    return is_symbolic and bool(_OURS.search(_text(dim)))


def _text(dim: Dim | str) -> str:
    """`str(dim)`, which JAX works out anew each time."""
    return _text_of(id(dim), dim)


@functools.lru_cache(maxsize=4096)
def _text_of(identity: int, dim: Dim | str) -> str:
    return str(dim)  # With the identity in the key, the cache never asks JAX to compare sizes.


def indices_in(dims: Any) -> list[int]:
    """The numbers of the bounded sizes that occur in a size, or in a collection of sizes."""
    if isinstance(dims, list | tuple):
        return [index for dim in dims if type(dim) is not int for index in indices_in(dim)]
    text = _text(dims) if jax.export.is_symbolic_dim(dims) else str(dims)
    return list(map(_index, _OURS.findall(text)))


def _name(index: int) -> str:
    return f"bounded{index}"


def _index(name: str) -> int:
    return int(name.removeprefix("bounded"))


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body


def _evaluate(
    node: ast.expr, variable: Callable[[str], Any], number: Callable[[Any], Any], operations: Any
) -> Any:
    inner = functools.partial(_evaluate, variable=variable, number=number, operations=operations)
    match node:
        case ast.Name(name):
            return variable(name)
        case ast.Constant(value):
            return number(value)
        case ast.UnaryOp(ast.USub(), operand):
            return operations["Sub"](number(0), inner(operand))
        case ast.BinOp(left, op, right):
            return operations[type(op).__name__](inner(left), inner(right))
        case ast.Call(ast.Name(name), args):
            return operations[name](*map(inner, args))
    raise ValueError(f"cannot evaluate the size {ast.unparse(node)}")


def _at_corners(operation: Callable[[Dim, Dim], Dim]) -> Callable[..., tuple[Dim, Dim]]:
    """The operation on ranges, for one that is monotonic in each operand."""

    def of_ranges(a: tuple[Dim, Dim], b: tuple[Dim, Dim]) -> tuple[Dim, Dim]:
        corners = list(itertools.starmap(operation, itertools.product(a, b)))
        return functools.reduce(min_dim, corners), functools.reduce(max_dim, corners)

    return of_ranges


_EXACT: dict[str, Any] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Pow": operator.pow,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
}
_INTERVALS = {
    **{name: _at_corners(f) for name, f in {**_EXACT, "max": max_dim, "min": min_dim}.items()},
    "floordiv": _at_corners(lambda a, b: a // (b if b != 0 else 1)),
    "mod": lambda _, b: (min_dim(b[0] + 1, 0), max_dim(b[1] - 1, 0)),
}
