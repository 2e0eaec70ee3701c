"""Element types, and the checked narrowing of 64-bit values."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.errors import InputError, UnsupportedError

Types = Mapping[str, jax.ShapeDtypeStruct]
"""The shape and type of each weight."""

STRING: np.dtype = np.dtypes.StringDType()
X64_ADVICE = "turn on x64 with JAX_ENABLE_X64=1 or jax.config.update('jax_enable_x64', True)"


def canonical(dtype: DTypeLike) -> np.dtype:
    """The type that JAX computes `dtype` in: 32 bits wide unless x64 is on."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    check_supported(dtype)
    return dtype


def check_supported(dtype: np.dtype | None) -> None:
    if dtype is not None and dtype.type.__name__.startswith("float6_"):
        raise UnsupportedError(f"the element type {dtype} is not supported, as XLA fails on it")


def is_float(x: Any) -> bool:
    return x.dtype != STRING and jnp.issubdtype(x.dtype, jnp.floating)


def is_integer(x: Any) -> bool:
    """True for integers, and for an array of symbolic dimensions."""
    return x.dtype == object or (x.dtype != STRING and jnp.issubdtype(x.dtype, jnp.integer))


def extremes(x: np.ndarray) -> np.ndarray:
    """A few entries of a float array. Its least and largest are among them, and a NaN if any."""
    if x.itemsize != 2:
        return np.array([x.min(), x.max()])
    # NumPy compares 16-bit floats a hundred times more slowly than their bits.
    bits = [end for view in (x.view("u2"), x.view("i2")) for end in (view.min(), view.max())]
    return np.array(bits).astype("u2").view(x.dtype)


def fits(x: np.ndarray, dtype: DTypeLike | None = None) -> bool:
    """Whether every element survives a cast to `dtype`, by default the canonical one."""
    if x.dtype.kind not in "iuf" or x.size == 0:
        return True
    dtype = np.dtype(dtype or canonical(x.dtype))
    if dtype == x.dtype:
        return True
    if x.dtype.kind == "f":
        x = ends if np.isfinite(ends := extremes(x)).all() else x
        return bool(np.abs(x[np.isfinite(x)]).max(initial=0) <= jnp.finfo(dtype).max)
    return jnp.iinfo(dtype).min <= int(x.min()) and int(x.max()) <= jnp.iinfo(dtype).max


def narrow(x: np.ndarray) -> np.ndarray:
    """`x` in its canonical type. A value that does not fit is refused, where JAX would wrap it."""
    if not fits(x):
        worst = max(x.min(), x.max(), key=lambda v: abs(float(v)))
        raise InputError(f"the {x.dtype} value {worst} does not fit in 32 bits; {X64_ADVICE}")
    return x.astype(canonical(x.dtype), copy=False)


def is_fill(x: np.ndarray) -> bool:
    """Whether an array has entries, which are all equal."""
    return bool(x.size and x.flat[0] == x.flat[-1] and (x == x.flat[0]).all())
