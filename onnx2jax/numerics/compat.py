"""All that differs between the releases of JAX that are supported, or is about to."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Primitive, Var
from jax.interpreters import batching


def is_jaxpr(x: Any) -> bool:
    return isinstance(x, ClosedJaxpr)


def opened(closed: Any) -> tuple[Any, dict[Var, Any]]:
    """A jaxpr and its constants. Since 0.12 a jaxpr holds them itself."""
    jaxpr = getattr(closed, "jaxpr", closed)
    return jaxpr, dict(zip(jaxpr.constvars, closed.consts, strict=True))


def define_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(args, axes, **params)`, which batches all results along their first axis."""

    def batch(_: Any, args: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if all(axis is None for axis in axes):
            results = primitive.bind(*args, **params)
            return results, [None] * len(results)
        results = rule(args, axes, **params)
        return results, [0] * len(results)

    batching.fancy_primitive_batchers[primitive] = batch
