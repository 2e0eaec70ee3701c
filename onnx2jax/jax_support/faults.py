"""Faults at run time, such as an index out of range.

Compiled code cannot raise. So an operator states what it `require`s, the answers leave the program
beside its results, and the program's caller acts on them.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_LIMIT = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fault:
    """A condition that may have failed."""

    failed: Any  # One boolean.
    numbers: Any  # A vector of int32, one for each `{}` in the message.
    message: str = field(metadata={"static": True})
    # Plain text that goes before the message, such as the node's name.
    place: str = field(default="", metadata={"static": True})
    # The tensors that are wrong if the condition fails. With none, every result is wrong.
    tensors: tuple[Hashable, ...] = field(default=(), metadata={"static": True})
    error: type[Exception] | None = field(default=None, metadata={"static": True})

    @property
    def template(self) -> str:
        return f"{escaped(self.place)}: {self.message}" if self.place else self.message

    def raise_if_failed(self) -> None:
        if self.failed:
            numbers = np.asarray(self.numbers).tolist()
            shown = (f"{n} or beyond" if abs(n) == _LIMIT else n for n in numbers)
            raise (self.error or ValueError)(self.template.format(*shown))


_found: ContextVar[list[Fault] | None] = ContextVar("faults", default=None)


def require(ok: Any, message: str, *numbers: Any, **details: Any) -> None:
    """Reports a fault unless all of `ok` holds. `details` are further fields of `Fault`.

    Inside a `vmap`, a loop or another trace of its own, the caller must be `watched`.
    """
    if not isinstance(ok, jax.core.Tracer) and np.all(ok):
        return
    values = [jnp.clip(jnp.asarray(n), -_LIMIT, _LIMIT).astype(np.int32) for n in numbers]
    stacked = jnp.stack(values) if values else np.zeros(0, np.int32)
    report([Fault(~jnp.all(ok), stacked, message, **details)])


def report(faults: Iterable[Fault]) -> None:
    """Hands faults to the innermost `collected`. With none, one that has failed is raised."""
    found = _found.get()
    for fault in faults:
        fault.raise_if_failed() if found is None else found.append(fault)


class collected:
    """A context that gives the list of the faults reported inside it."""

    __slots__ = ("_token",)  # Every call enters one, and a generator would cost twice as much.

    def __enter__(self) -> list[Fault]:
        found: list[Fault] = []
        self._token = _found.set(found)
        return found

    def __exit__(self, *_: object) -> None:
        _found.reset(self._token)


def is_collected() -> bool:
    return _found.get() is not None


def so_far() -> Sequence[Fault]:
    """The faults reported so far inside the innermost `collected`."""
    return _found.get() or ()


def watched(function: Callable[..., Any]) -> Callable[..., tuple[Any, list[Fault]]]:
    """`function` with its faults returned beside its result, so that JAX can transform it."""

    def with_faults(*args: Any, **kwargs: Any) -> tuple[Any, list[Fault]]:
        with collected() as found:
            return function(*args, **kwargs), found

    return with_faults


def reported(outcome: tuple[Any, Iterable[Fault]]) -> Any:
    """The result of a `watched` function. Its faults, which may be batched, are reported."""
    result, found = outcome
    report(map(first_of_batch, found))
    return result


def first_of_batch(fault: Fault) -> Fault:
    """The first failure among the examples or trips that a fault's leading axes stand for."""
    if not jnp.ndim(fault.failed):
        return fault
    failed = fault.failed.ravel()
    is_first = failed & (jnp.cumsum(failed, dtype=np.int32) == 1)
    numbers = fault.numbers.reshape(failed.size, fault.numbers.shape[-1])
    chosen = jnp.where(is_first[:, None], numbers, 0).sum(0, np.int32)
    return replace(fault, failed=failed.any(), numbers=chosen)


def merged(earlier: Sequence[Fault], later: Sequence[Fault]) -> list[Fault]:
    """For two runs of the same code, the first failure of each condition."""
    return [
        replace(a, failed=a.failed | b.failed, numbers=jnp.where(a.failed, a.numbers, b.numbers))
        for a, b in zip(earlier, later, strict=True)
    ]


def unfailed(like: Sequence[Fault]) -> list[Fault]:
    """Faults with the types of `like` that have not failed, for code that has not run."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), list(like))


def any_failed(faults: Iterable[Fault]) -> Array:
    """Whether any of the faults has failed. There must be at least one."""
    return reduce(jnp.logical_or, (fault.failed for fault in faults))


def escaped(text: object) -> str:
    """Text from a model with its braces doubled, so that it can be part of a fault's message."""
    return str(text).replace("{", "{{").replace("}", "}}")
