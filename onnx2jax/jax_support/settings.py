"""The JAX settings that a derivative or a kernel needs when it is traced after its call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from onnx2jax.jax_support.compat import complete_scans

NARROWER: dict[Any, np.dtype] = {
    np.dtype(wide): np.dtype(narrow)
    for wide, narrow in {"i8": "i4", "u8": "u4", "f8": "f4", "c16": "c8"}.items()
}
"""For each 64-bit type, the one that JAX puts in its place with x64 off."""


def is_wide(x: Any) -> bool:
    """Whether an array, or its type, is one that JAX narrows with x64 off."""
    return getattr(x, "dtype", None) in NARROWER


def is_highest(precision: Any) -> bool:
    """Whether a value of `jax.default_matmul_precision` asks for all digits."""
    return precision in ("highest", "float32")


def current_settings() -> tuple[Any, bool]:
    """The fields of `Settings.current()`, which are quicker to get."""
    return jax.default_matmul_precision.value, jax.enable_x64.value


class Settings(NamedTuple):
    """The matmul precision and the x64 setting at the time of a call."""

    precision: Any
    x64: bool

    @classmethod
    def current(cls) -> "Settings":
        return cls(*current_settings())

    @contextmanager
    def restored(self) -> Iterator[None]:
        precision = jax.default_matmul_precision(self.precision)
        with precision, jax.enable_x64(self.x64), promotion(), complete_scans():
            yield


@contextmanager
def promotion() -> Iterator[None]:
    """Allows the promotion of ranks and types, which operators need however strict the caller."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def setting(name: str) -> Any:
    """The value of a JAX option, such as "jax_disable_jit", in this thread and context."""
    return getattr(jax.config, name)
