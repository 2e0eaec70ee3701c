"""Keeps a custom derivative in a scan's body, which older JAX drops when it linearises the scan.

Without it, a second derivative would be that of the function's plain code.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from onnx2jax.jax_support.expansion import Expansion, define_by_expansion, jvp_of_some
from onnx2jax.jax_support.settings import Settings


def lasting(function: Expansion, *args: Array) -> list[Array]:
    """`function(*args)`, as one equation that is still there after any derivative."""
    return _lasting_p.bind(*args, function=jax.jit(Settings.current().restored()(function)))


def _run(*args: Array, function: Expansion) -> list[Array]:
    return list(function(*args))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, function: Expansion) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    slopes = jvp_of_some(partial(_run, function=function), primals, moving)[1]
    return _lasting_p.bind(*primals, function=function), slopes


_lasting_p = Primitive("lasting")
define_by_expansion(_lasting_p, _run, _run)
ad.primitive_jvps[_lasting_p] = _jvp
