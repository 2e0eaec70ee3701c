"""Traces a stage with symbolic sizes, and turns it into one on arrays of fixed capacity."""

import bisect
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp

from onnx2jax.core.dtypes import canonical, is_float, is_integer
from onnx2jax.core.extents import Extents, Sized
from onnx2jax.core.padded import Padded
from onnx2jax.errors import OperatorError
from onnx2jax.numerics.bounded.interpreter import Padder, Unbounded
from onnx2jax.numerics.bounded.sizes import Bound, Sizes, is_bounded
from onnx2jax.numerics.jaxprs import Closure, trace
from onnx2jax.numerics.settings import promotion

Bounds = tuple[Bound, ...]
Stage = Callable[..., tuple[Any, list[Any]]]
"""From `Sizes` and the inputs to what is left to do, or `None`, and the results."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a stage cannot work on bounded sizes."""

    cause: str


def bounded(
    stage: Stage, finish: Callable[..., Any], is_first: bool, inputs: Any, extents: Extents
) -> Closure | Refusal:
    """The stage as a function of the inputs and `extents`.

    It also returns the new extents. A first stage may assume more about the sizes than was stated.
    """
    scope = next((d.scope for d in _dims(inputs) if jax.export.is_symbolic_dim(d)), None)

    def symbolic(bounds: Bounds) -> tuple[Sizes, Closure] | Refusal:
        sizes = Sizes(bounds, scope)
        types = jax.tree.map(partial(_type_of, sizes), inputs, is_leaf=_is_sized)
        try:
            return sizes, trace(partial(stage, sizes), *types)
        except OperatorError as error:
            return Refusal(str(error))

    def padded(bounds: Bounds) -> Closure | Refusal:
        if isinstance(traced := symbolic(bounds), Refusal):
            return traced
        try:
            return trace(partial(_evaluate, *traced, finish), inputs, extents)
        except Unbounded as error:
            return Refusal(str(error))

    attempts = []
    for bounds in _assumptions(extents.bounds) if is_first else [extents.bounds]:
        attempts.append(padded(bounds))
        if isinstance(attempts[-1], Closure) and attempts[-1].result_types[0] is None:
            return attempts[-1]
    if unfinished := [attempt for attempt in attempts if isinstance(attempt, Closure)]:
        return unfinished[0]
    valid = _from_least_valid(bounds, lambda bounds: not isinstance(symbolic(bounds), Refusal))
    return padded(valid) if is_first and valid != bounds else attempts[-1]


def _assumptions(bounds: Bounds) -> Iterator[Bounds]:
    """As stated; then that no axis is empty; then that sizes with one capacity are equal."""
    filled = tuple(b._replace(low=max(b.low, min(b.high, 1))) for b in bounds)
    firsts = [[other[:2] for other in filled].index(b[:2]) for b in filled]
    merged = (b if i == firsts[i] else b._replace(equals=firsts[i]) for i, b in enumerate(filled))
    yield from dict.fromkeys([bounds, filled, tuple(merged)])


def _from_least_valid(bounds: Bounds, traces: Callable[[Bounds], bool]) -> Bounds:
    """Leaves out the sizes that are too small for the model anyway, as for a window."""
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
    return jax.typeof(x.array).update(shape=tuple(map(sizes.parse, x.shape)))


@promotion()
def _evaluate(
    sizes: Sizes, stage: Closure, finish: Callable[..., Any], inputs: Any, extents: Extents
) -> tuple[Any, list[Any], Extents]:
    given = {i: (sizes.bounds[i], jnp.asarray(n, jnp.int32)) for i, n in extents.true.items()}
    checks = [(b.low <= n) & (n <= b.high) for b, n in given.values()]
    checks += [n == given[b.equals][1] for b, n in given.values() if b.equals is not None]
    valid = reduce(jnp.logical_and, checks, extents.valid)
    padder = Padder({i: jnp.clip(n, b.low, b.high) for i, (b, n) in given.items()}, sizes, finish)

    arrays = zip(jax.tree.leaves(inputs), stage.code.inputs, strict=True)
    flat = padder.run(stage, *(padder.fit(x, var.aval.shape) for x, var in arrays))  # type: ignore[attr-defined]
    progress, types = stage.result_types
    results = jax.tree.unflatten(stage.code.structure, flat)[1]
    wrap = _between_stages if progress else partial(_as_result, padder, valid if checks else None)
    after = dataclasses.replace(extents, true=padder.true, bounds=tuple(sizes.bounds), valid=valid)
    return progress, jax.tree.map(lambda x, like: wrap(x, like.shape), results, types), after


def _between_stages(x: Any, shape: Sequence[Any]) -> Any:
    texts = tuple(str(dim) if is_bounded(dim) else dim for dim in shape)
    return Sized(x, texts) if any(map(is_bounded, shape)) else x


def _as_result(padder: Padder, valid: Any, x: Any, shape: Sequence[Any]) -> Any:
    """Its padding is zeros. If the sizes are not valid, it is NaN or the least integer."""
    if valid is not None and is_float(x):
        spoilt = jnp.where(valid, 1, jnp.nan).astype(x.dtype)
        # A product spoils gradients too, but XLA would flush the least float8 value in it.
        x = x * spoilt if x.dtype.itemsize > 1 else jnp.where(valid, x, spoilt)
    elif valid is not None and is_integer(x):
        x = jnp.where(valid, x, jnp.array(jnp.iinfo(x.dtype).min, x.dtype))
    x = padder.masked(x, shape, range(len(shape)), 0)
    axes = [axis for axis, dim in enumerate(shape) if not padder.sizes.stays(dim)]
    sizes = {axis: padder.size(shape[axis]).astype(canonical(int)) for axis in axes}
    return Padded(x, sizes) if sizes else x
