"""What the caller asks for with `jax.debug_nans` and `jax.debug_infs`.

JAX checks the results of every jitted call and eager operation. That would include padding, masks,
prepared weights and what a gradient keeps. So the package works with JAX's checks off, and makes
its own.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad

from onnx2jax.errors import NonFiniteError
from onnx2jax.jax_support import compat

Function = TypeVar("Function", bound=Callable[..., Any])

_TRANSFORMS = re.compile(r"\w+\(+\)+/|\w+\(|\)")
"""What JAX adds to the names of scopes, as in `transpose(jvp(name))`."""


class Alarms(NamedTuple):
    """The caller's settings, while JAX's own checks are off."""

    nans: bool
    infs: bool
    # How the package runs a jitted function of its own that calls models, if it is inside one.
    within: Literal["compiled", "replayed"] | None = None


_asked: ContextVar[Alarms | None] = ContextVar("alarms", default=None)
asked = _asked.get


@contextmanager
def asking(alarms: Alarms | None) -> Iterator[None]:
    token = _asked.set(alarms)
    try:
        yield
    finally:
        _asked.reset(token)


def own_alarms(function: Function) -> Function:
    """Runs the function with JAX's checks off. Inside it, `asked` gives the caller's settings."""
    nans, infs = jax.debug_nans, jax.debug_infs

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (nans.value or infs.value):
            return function(*args, **kwargs)
        with asking(Alarms(nans.value, infs.value)), compat.without_value_checks():
            return function(*args, **kwargs)

    return cast(Function, call)


def naming_alarms(product: Function) -> Function:
    """For a product in a derivative: JAX's checks see only its result, and the error has a place.

    JAX runs a backward pass that has failed again, one primitive at a time, in the nodes' scopes.
    """

    @wraps(product)
    def call(*args: Any) -> Any:
        nans, infs = jax.debug_nans.value, jax.debug_infs.value
        y = own_alarms(product)(*args)
        for what, is_on, test in (("NaN", nans, np.isnan), ("inf", infs, np.isinf)):
            if is_on and test(np.asarray(y)).any():
                place = _TRANSFORMS.sub("", str(source_info_util.current_name_stack()))
                raise NonFiniteError(f"the derivative of '{place}' made {what}")
        return y

    return cast(Function, call)


def is_staged() -> bool:
    """Whether code is being traced to run later, or runs on each device of a `shard_map`."""
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(is_manual) or compat.is_staged_value(lax.iota("int32", 1))


def for_each_example(function: Callable[..., object], *args: Any) -> None:
    """Calls `function(*args)` on the values under `grad` and `vmap`. Nothing may be `is_staged`."""

    def is_plain(tree: Any) -> bool:  # Such a part is passed on as the object that it is.
        return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))

    leaves, structure = jax.tree.flatten(args, is_plain)
    traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}

    def call(*values: Any) -> None:
        given = dict(zip(traced, values, strict=True))
        function(*jax.tree.unflatten(structure, map(given.get, range(len(leaves)), leaves)))

    _examples_p.bind(*traced.values(), call=call)


def _call(*values: Any, call: Callable[..., object]) -> list[Any]:
    call(*values)
    return []


def _batch(args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> list[Any]:
    pairs = list(zip(args, axes, strict=True))
    for index in range(next(x.shape[axis] for x, axis in pairs if axis is not None)):
        with jax.enable_x64(True):
            example = [x if a is None else lax.index_in_dim(x, index, a, False) for x, a in pairs]
        _examples_p.bind(*example, **params)
    return []


_examples_p = Primitive("for_each_example")
_examples_p.multiple_results = True
_examples_p.def_impl(_call)
_examples_p.def_abstract_eval(lambda *_, **__: [])
ad.primitive_jvps[_examples_p] = lambda xs, _, **params: (_examples_p.bind(*xs, **params), [])
compat.define_batching(_examples_p, _batch)
