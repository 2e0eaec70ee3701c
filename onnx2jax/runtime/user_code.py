"""Calls the user's own code: a rule or a patch."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import jax
import numpy as np

from onnx2jax.graph.static import Value
from onnx2jax.jax_support.settings import NARROWER, is_wide
from onnx2jax.runtime.context import Setup
from onnx2jax.runtime.edges import strong
from onnx2jax.sizes.symbols import Sizes, is_bounded

_DECIDING = {"__eq__", "__ne__", "__hash__", "__mod__", "__rmod__", "__divmod__"}
"""Methods of a symbolic size that mislead: it equals no number, and its remainder is truthy."""


def call_foreign(setup: Setup, function: Callable[..., Any], args: Sequence[Value]) -> Any:
    """`function(*args)` under the caller's x64 setting, unless an input needs 64 bits."""
    given = [x for x in jax.tree.leaves(args) if is_wide(x)]
    with jax.enable_x64(setup.x64 or bool(given)), _refusing_guesses(setup.sizes):
        results = function(*args)
    results = jax.tree.map(strong, results)
    if setup.x64 or any(x.dtype.kind in "fc" for x in given):
        return results
    # x64 was on only for integers, so floats get the types that they would have without it.
    return jax.tree.map(_as_default_float, results)


def _as_default_float(x: Value) -> Value:
    return x.astype(NARROWER[x.dtype]) if is_wide(x) and x.dtype.kind in "fc" else x


@contextlib.contextmanager
def _refusing_guesses(sizes: Sizes | None) -> Iterator[None]:
    """Raises if the code in the block asks about a bounded size what only its value could tell.

    JAX answers such a question without an error, so this watches the calls that the code makes.
    """
    if sizes is None:
        yield
        return
    questions: list[str] = []

    def on_call(frame: FrameType, *_: Any) -> None:
        code, caller = frame.f_code, frame.f_back
        if code.co_name in _DECIDING and caller and not _is_library(caller):
            size, *other = (frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
            if jax.export.is_symbolic_dim(size) and is_bounded(size):
                is_settled = code.co_name in ("__eq__", "__ne__") and _is_settled(
                    sizes, size, *other
                )
                questions.extend([] if is_settled else [caller.f_code.co_name])

    outer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)
    if questions:
        raise ValueError(f"the function {questions[0]} looks at a size that varies")


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("jax", "onnx2jax")


def _is_settled(sizes: Sizes, size: Any, other: Any) -> bool:
    """Whether `size == other` has the same answer for all the values that they can have."""
    if not (isinstance(other, int | np.integer) or jax.export.is_symbolic_dim(other)):
        return not isinstance(other, float)
    low, high = sizes.range(size - other)
    return not is_bounded(size - other) or low > 0 or high < 0
