"""Makes up inputs for a model, from what it declares."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.errors import DynamicShapeError, InputError, summary
from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import TensorSpec

Result = TypeVar("Result")

SIZES = (32, 64, 224, 256, 512, 8, 1)
"""Sizes to try for free dimensions: most networks take the first, and others one of the rest."""

HEAD_SIZES = (64, 128, 256, 96, 80, 32, 16, 8, 4, 48, 112, 160, 192)
"""Sizes to try for the last dimension of a language model's cache, if the file leaves it free."""

PAST = 5
"""How many tokens a made-up cache holds."""


def first_accepted(
    specs: Sequence[TensorSpec], given: Mapping[str, Any], run: Callable[[dict[str, Any]], Result]
) -> tuple[dict[str, Any], Result]:
    """The first inputs that `run` takes, and its result. Inputs not `given` are made up."""
    failure: Exception | None = None
    for feeds in candidates(specs, given):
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


def candidates(
    specs: Sequence[TensorSpec], given: Mapping[str, Any], max_size: float = math.inf
) -> Iterator[dict[str, Any]]:
    """Inputs of several sizes, the likeliest first. Arrays above `max_size` get no values."""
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
    for only_last, size, head in itertools.product((False, True), SIZES, HEAD_SIZES):
        sizes = dict(named)
        for spec in missing:
            if _is_cache(spec) and spec.shape and isinstance(spec.shape[-1], str):
                sizes.setdefault(spec.shape[-1], head)
        shapes, past, new = _shapes(specs, sizes, size, only_last)
        if shapes not in tried:
            tried.append(shapes)
            rng = np.random.default_rng(0)
            feeds = dict(given)
            for s, shape in ((s, shapes[s.name]) for s in missing):
                if math.prod(shape) > max_size and s.kind == "tensor" and s.dtype != STRING:
                    feeds[s.name] = jax.ShapeDtypeStruct(shape, s.dtype)
                else:
                    feeds[s.name] = _value(s, shape, rng, past, new)
            yield feeds


def _is_cache(spec: TensorSpec) -> bool:
    return "past" in spec.name.lower() and len(spec.shape or ()) > 3


def _shapes(
    specs: Sequence[TensorSpec], named: dict[str, int], size: int, only_last: bool
) -> tuple[dict[str, tuple[int, ...]], int, int]:
    """The inputs' shapes, and a language model's numbers of cached and of new tokens.

    Free dimensions get `size`, or with `only_last` just the last axes do. The others and a batch
    get 1.
    """

    def choose(dim: int | str | None, axis: int, rank: int) -> int:
        if isinstance(dim, int):
            return dim
        chosen = size if axis > 0 and (axis == rank - 1 or not only_last) else 1
        return chosen if dim is None else named.setdefault(dim, PAST if "past" in dim else chosen)

    def shape_of(spec: TensorSpec) -> tuple[int, ...]:
        declared = (1, size) if spec.shape is None else spec.shape
        return tuple(choose(dim, axis, len(declared)) for axis, dim in enumerate(declared))

    caches = [spec for spec in specs if _is_cache(spec)]
    tokens = [shape_of(spec) for spec in specs if re.search("input_ids|embeds", spec.name)]
    past = shape_of(caches[0])[-2] if caches else 0
    new = next((shape[1] for shape in tokens if shape[1:]), 1)
    for dim in {dim for spec in specs for dim in spec.shape or () if isinstance(dim, str)}:
        # Exporters write "past + 1" where they mean all the new tokens.
        if caches and re.search(r"total|past.*\+|\+.*past", dim):
            named.setdefault(dim, past + new)
    if caches and (caches[0].shape or ())[-2] == past:  # A static cache needs room to write.
        past = max(min(PAST, past - new), 0)
    return {spec.name: shape_of(spec) for spec in specs}, past, new


def _value(
    spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator, past: int, new: int
) -> Any:
    assert spec.dtype is not None
    name, x = spec.name.lower(), np.ones(shape, spec.dtype)
    lengths = {"total_seq": past + new, "seqlens_k": past + new - 1, "past_seq": past}
    length = next((n for part, n in lengths.items() if part in name), None)
    if spec.dtype == STRING:
        x = np.full(shape, "some text", object)
    elif spec.dtype.kind in "iu" and "position" in name and shape:
        x *= np.arange(past, past + shape[-1]).astype(spec.dtype)
    elif len(shape) < 2 and np.prod(shape) <= 4:
        x *= spec.dtype.type(1 if length is None else length)  # A setting, such as a speed.
    elif jnp.issubdtype(spec.dtype, jnp.inexact):
        x = rng.uniform(size=shape).astype(spec.dtype)
    else:
        # Zeros and ones are valid ids in any table, and a mask should hide nothing.
        x = rng.integers("mask" in name, 2, shape).astype(spec.dtype)
    return [x] if spec.kind == "sequence" else x
