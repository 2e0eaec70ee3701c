"""The JAX settings that a derivative or a kernel needs when it is traced after its call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax


class Settings(NamedTuple):
    precision: Any
    x64: bool

    @classmethod
    def current(cls) -> "Settings":
        return cls(jax.default_matmul_precision.value, jax.enable_x64.value)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with jax.default_matmul_precision(self.precision), jax.enable_x64(self.x64), promotion():
            yield


@contextmanager
def promotion() -> Iterator[None]:
    """Operators broadcast by definition, however strict the caller is with their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def setting(name: str) -> Any:
    """The value of a JAX option, such as "jax_disable_jit", in this thread and context."""
    return getattr(jax.config, name)
