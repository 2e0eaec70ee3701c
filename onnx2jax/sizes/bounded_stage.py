"""Traces a stage with symbolic sizes, and turns it into one on arrays of fixed capacity."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import InputError, OperatorError
from onnx2jax.jax_support.equations import all_eqns, shapes_of
from onnx2jax.jax_support.faults import Fault
from onnx2jax.jax_support.settings import promotion
from onnx2jax.sizes import primitives  # noqa: F401
from onnx2jax.sizes.extents import Extents, Sized
from onnx2jax.sizes.padded import Padded
from onnx2jax.sizes.padder import Padder, Unbounded
from onnx2jax.sizes.symbols import Bound, Sizes, Sum, indices_in, is_bounded
from onnx2jax.transforms.jaxprs import Closure, trace
from onnx2jax.transforms.shared_indices import with_shared_indices

CHEAP = 2**16
"""Working on this many entries in vain costs less than ending a stage to read a size."""

Bounds = tuple[Bound, ...]
Stage = Callable[..., tuple[tuple[Any, list[Any]], list[Fault]]]
"""`stage(sizes, *inputs)` gives `((progress, results), faults)`."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a stage cannot work on bounded sizes."""

    cause: str


def bounded(
    stage: Stage,
    finish: Callable[..., Any],
    is_first: bool,
    inputs: Any,
    extents: Extents,
    least: int = 0,
    counts: bool = False,
) -> Closure | Refusal:
    """The stage as a function of the inputs and `extents`, which also gives the new extents.

    A first stage may assume more about the sizes than was stated.
    The results of `max_sizes=` are taken to have at `least` so many entries. With `counts`, the
    stage makes symbols of sizes that it could have read, and is refused unless that costs little.
    """
    scope = next((d.scope for d in _dims(inputs) if jax.export.is_symbolic_dim(d)), None)

    def symbolic(bounds: Bounds, may_guess: bool = False) -> tuple[Sizes, Closure] | Refusal:
        sizes = Sizes(bounds, scope, least, extents.bounds, may_guess)
        types = jax.tree.map(partial(_type_of, sizes), inputs, is_leaf=_is_sized)
        try:
            return sizes, with_shared_indices(trace(partial(stage, sizes), *types))
        except OperatorError as error:
            return Refusal(str(error))

    def padded(bounds: Bounds, may_guess: bool = False) -> Closure | Refusal:
        if isinstance(traced := symbolic(bounds, may_guess), Refusal):
            return traced
        if counts and not _is_cheap(*traced, len(bounds)):
            return Refusal("a size that depends on data is better read")
        try:
            fixed = trace(partial(_evaluate, *traced, finish), *inputs, extents)
        except Unbounded as error:
            return Refusal(str(error))
        return with_shared_indices(Closure(fixed.captured, fixed.code.pruned()))

    def chosen() -> tuple[Bounds, Closure | Refusal]:
        attempts: list[tuple[Bounds, Any]] = []
        for bounds in _assumptions(extents.bounds) if is_first else [extents.bounds]:
            attempts.append((bounds, attempt := padded(bounds)))
            if isinstance(attempt, Closure) and attempt.result_types[0][0] is None:
                return attempts[-1]
        if unfinished := [pair for pair in attempts if isinstance(pair[1], Closure)]:
            return unfinished[0]
        filled = _filled(extents.bounds) if is_first else bounds
        guessed = padded(filled, may_guess=True) if extents.guesses else attempt
        if isinstance(guessed, Closure) or not is_first:
            return filled, guessed
        valid = _from_least_valid(bounds, traces)
        return (valid, padded(valid, extents.guesses)) if valid != bounds else (filled, guessed)

    def traces(bounds: Bounds) -> bool:
        return not isinstance(symbolic(bounds), Refusal)

    if counts:
        return padded(extents.bounds, may_guess=True)
    bounds, result = chosen()
    for index, bound in enumerate(bounds if is_first else ()):
        apart = (*bounds[:index], bound._replace(equals=None), *bounds[index + 1 :])
        if bound.plain and (isinstance(result, Refusal) or traces(apart)):
            raise InputError(
                f"the graph does not show whether axis {bound.plain[1]} of '{bound.plain[0]}' is "
                f"padded, as another input's axis of that name is. Pass it as "
                f"Padded(array, {{{bound.plain[1]}: n}}), with its true size for n"
            )
    return result


def _is_cheap(sizes: Sizes, stage: Closure, given: int) -> bool:
    """Whether the sizes after the `given` ones stay in the stage, and meet only small arrays."""

    def has_new(dims: Any) -> bool:
        return any(index >= given for index in indices_in(dims))

    operands = (shapes_of([*eqn.invars, *eqn.outvars]) for eqn in all_eqns(stage.code.eqns))
    met = (shape for shapes in operands if has_new(shapes) for shape in shapes)
    is_small = all(math.prod(map(sizes.capacity, shape)) <= CHEAP for shape in met)
    progress, _ = stage.result_types[0]
    return is_small and not has_new([shapes_of(stage.code.outputs), progress and progress.known])


def _filled(bounds: Bounds) -> Bounds:
    return tuple(b._replace(low=max(b.low, min(b.high, 1))) for b in bounds)


def _assumptions(bounds: Bounds) -> Iterator[Bounds]:
    """The bounds to try: as stated, with no empty axis, and with equal sizes for equal ranges."""
    filled = _filled(bounds)
    firsts = [[other[:2] for other in filled].index(b[:2]) for b in filled]
    merged = (
        b if i == firsts[i] or b.equals else b._replace(equals=Sum((firsts[i],)))
        for i, b in enumerate(filled)
    )
    yield from dict.fromkeys([bounds, filled, tuple(merged)])


def are_valid(bounds: Sequence[Bound], true: Mapping[int, Any]) -> list[Any]:
    """The conditions under which the true sizes are as the bounds assume."""
    given = [(bounds[index], size) for index, size in true.items()]
    checks = [(b.low <= n) & (n <= b.high) for b, n in given]
    return checks + [n == b.equals.of(true) for b, n in given if b.equals is not None]


def _from_least_valid(bounds: Bounds, traces: Callable[[Bounds], bool]) -> Bounds:
    """The bounds without the sizes that the model cannot take anyway, as below a window's."""
    full = [b._replace(low=b.high) for b in bounds]

    def least(index: int) -> int:
        def is_valid(n: int) -> bool:
            return traces((*full[:index], Bound(n, n), *full[index + 1 :]))

        low, high = bounds[index][:2]
        if bounds[index].equals is not None or is_valid(low) or not is_valid(high - 1):
            return low
        return bisect.bisect_left(range(high), True, low, key=is_valid)

    return tuple(b._replace(low=least(index)) for index, b in enumerate(bounds))


def _is_sized(x: Any) -> bool:
    return isinstance(x, Sized)


def _dims(tree: Any) -> Iterator[Any]:
    return (dim for x in jax.tree.leaves(tree) for dim in jnp.shape(x))


def _type_of(sizes: Sizes, x: Any) -> Any:
    if not _is_sized(x):
        return jax.typeof(x)
    return jax.typeof(x.array).update(shape=tuple(map(sizes.given, x.shape)))


@promotion()
def _evaluate(sizes: Sizes, stage: Closure, finish: Callable[..., Any], *args: Any) -> Any:
    """Replays the symbolic `stage` on arrays of fixed capacity."""
    *inputs, extents = args
    given = {i: (sizes.bounds[i], jnp.asarray(n, jnp.int32)) for i, n in extents.true.items()}
    padder = Padder({i: jnp.clip(n, b.low, b.high) for i, (b, n) in given.items()}, sizes, finish)

    arrays = zip(jax.tree.leaves(inputs), stage.code.inputs, strict=True)
    flat = padder.run(stage, *(padder.fit(x, var.aval.shape) for x, var in arrays))  # type: ignore[attr-defined]
    checks = are_valid(sizes.bounds, extents.true) + [padder.size(n) == 0 for n in sizes.zeros]
    valid = reduce(jnp.logical_and, checks, extents.valid)
    progress, types = stage.result_types[0]
    (_, results), found = jax.tree.unflatten(stage.code.structure, flat)
    wrap = _between_stages if progress else partial(_as_result, padder)
    after = dataclasses.replace(extents, true=padder.true, bounds=tuple(sizes.bounds), valid=valid)
    results = jax.tree.map(lambda x, like: wrap(x, like.shape), results, types)
    return (progress, results), found, after


def _between_stages(x: Any, shape: Sequence[Any]) -> Any:
    texts = tuple(str(dim) if is_bounded(dim) else dim for dim in shape)
    return Sized(x, texts) if any(map(is_bounded, shape)) else x


def _as_result(padder: Padder, x: Any, shape: Sequence[Any]) -> Any:
    """The array as a model's result: `Padded`, with zeros for padding."""
    x = padder.masked(x, shape, range(len(shape)), 0)
    axes = [axis for axis, dim in enumerate(shape) if not padder.sizes.stays(dim)]
    sizes = {axis: padder.size(shape[axis]).astype(np.int32) for axis in axes}
    return Padded(x, sizes) if sizes else x
