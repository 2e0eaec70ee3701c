"""Chooses between lowerings by platform, so that a trick for CPUs reaches no other device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jax import lax

_platform: ContextVar[str | None] = ContextVar("platform", default=None)


@contextmanager
def plain_call(platform: str | None) -> Iterator[None]:
    """Says that what is traced here runs on `platform` and is never transformed.

    JAX's caches do not see this, so no function that is jitted once for all may depend on it.
    """
    token = _platform.set(platform)
    try:
        yield
    finally:
        _platform.reset(token)


def is_plain_call() -> bool:
    """Whether no derivative will be taken, and work on weights alone is done only once."""
    return _platform.get() is not None


def by_platform(*args: Any, cpu: Callable[..., Any], default: Callable[..., Any]) -> Any:
    """`lax.platform_dependent`, but a plain call traces only the branch that it will run."""
    if not is_plain_call():
        return lax.platform_dependent(*args, cpu=cpu, default=default)
    return (cpu if _platform.get() == "cpu" else default)(*args)


def materialized(x: Any) -> Any:
    """Has a CPU compute `x` once. XLA would copy elementwise work into each loop that uses it."""
    return by_platform(x, cpu=lax.optimization_barrier, default=lambda x: x)
