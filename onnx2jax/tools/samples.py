"""Makes up inputs for a model, from what it declares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from onnx2jax.core.dtypes import STRING
from onnx2jax.core.graph import TensorSpec
from onnx2jax.errors import DynamicShapeError, InputError, summary

Result = TypeVar("Result")

SIZES = (32, 64, 224, 256, 512, 1)
"""Sizes to try for free dimensions: most networks take the first, and others one of the rest."""


def first_accepted(
    specs: Sequence[TensorSpec], given: Mapping[str, Any], run: Callable[[dict[str, Any]], Result]
) -> tuple[dict[str, Any], Result]:
    """The first inputs that `run` takes, and its result. Those not `given` are made up."""
    failure: Exception | None = None
    for feeds in _candidates(specs, given):
        try:
            return feeds, run(feeds)
        except DynamicShapeError:
            raise
        except Exception as error:  # `run` may be another runtime, with errors of its own.
            failure = failure or error
    assert failure is not None
    made_up = [spec.name for spec in specs if spec.name not in given]
    advice = f". The values of {made_up} were made up; give real inputs" if made_up else ""
    raise InputError(f"the model did not run: {summary(failure)}{advice}") from failure


def _candidates(specs: Sequence[TensorSpec], given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    missing = [spec for spec in specs if spec.name not in given and not spec.optional]
    for spec in missing:
        if spec.dtype is None or spec.kind == "map":
            raise InputError(f"cannot make up a value for the input {spec}; give one")
    named = {
        dim: size
        for spec in specs
        if spec.name in given and spec.shape and spec.kind == "tensor"
        for dim, size in zip(spec.shape, np.shape(given[spec.name]), strict=False)
        if isinstance(dim, str)
    }
    tried = []
    for only_last in (False, True):
        for size in SIZES:
            shapes = _shapes(missing, dict(named), size, only_last)
            if shapes not in tried:
                tried.append(shapes)
                rng = np.random.default_rng(0)
                pairs = zip(missing, shapes, strict=True)
                yield {**given, **{spec.name: _value(spec, shape, rng) for spec, shape in pairs}}


def _shapes(
    specs: Sequence[TensorSpec], named: dict[str, int], size: int, only_last: bool
) -> list[tuple[int, ...]]:
    """Gives `size` to free dimensions, or only to last ones. The others, and a batch, get 1."""

    def choose(dim: int | str | None, axis: int, rank: int) -> int:
        if isinstance(dim, int):
            return dim
        chosen = size if axis > 0 and (axis == rank - 1 or not only_last) else 1
        return chosen if dim is None else named.setdefault(dim, chosen)

    declared = [(1, size) if spec.shape is None else spec.shape for spec in specs]
    return [tuple(choose(d, a, len(shape)) for a, d in enumerate(shape)) for shape in declared]


def _value(spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
    x: Any
    assert spec.dtype is not None
    if spec.dtype == STRING:
        x = np.full(shape, "some text", object)
    elif len(shape) < 2 and np.prod(shape) <= 4:
        x = np.ones(shape, spec.dtype)  # A setting, such as a length or a speed.
    elif jnp.issubdtype(spec.dtype, jnp.inexact):
        x = rng.uniform(size=shape).astype(spec.dtype)
    else:
        # Zeros and ones are valid ids in any table, and a mask should hide nothing.
        x = rng.integers("mask" in spec.name.lower(), 2, shape).astype(spec.dtype)
    return [x] if spec.kind == "sequence" else x
