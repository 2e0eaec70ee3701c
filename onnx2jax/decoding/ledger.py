"""Keeps each row's first fault as a few integers, which any branch or loop can return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnx2jax.graph.static import is_abstract, to_host
from onnx2jax.jax_support.faults import Fault, collected, first_of_batch
from onnx2jax.runtime.checkify import tell_checkify
from onnx2jax.runtime.fault_policy import spoilt, undecided

WIDTH = 8
"""An entry is the number of a kind of fault, or 0 for none, and the numbers for its message."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Verdict:
    """An entry for each row, and the kinds of fault that the entries can stand for."""

    entries: Array
    kinds: tuple[Fault, ...] = field(metadata={"static": True})


class Ledger:
    """Numbers the kinds of fault that are met while one program is traced."""

    def __init__(self) -> None:
        self._kinds: dict[Fault, int] = {}

    def watched(self, function: Callable[..., Any]) -> Callable[..., tuple[Any, Array]]:
        """A function that returns the entry for its first fault beside its result."""

        def with_entry(*args: Any) -> tuple[Any, Array]:
            with collected() as found:
                return function(*args), self._entry(found)

        return with_entry

    def verdict(self, entries: Array) -> Verdict:
        return Verdict(entries, tuple(self._kinds))

    def _entry(self, found: Sequence[Fault]) -> Array:
        """The entry for the first failed fault. It takes a few steps, however many there are."""
        blank = np.zeros(WIDTH, np.int32)
        if not found:
            return jnp.asarray(blank)
        kinds = (replace(fault, failed=False, numbers=(), tensors=()) for fault in found)
        codes = [self._kinds.setdefault(kind, len(self._kinds) + 1) for kind in kinds]
        starts = np.cumsum([0, *(len(fault.numbers) for fault in found)])
        first = jnp.stack([*(fault.failed for fault in found), np.True_]).argmax()
        code, start = jnp.asarray(np.array([[*codes, 0], starts], np.int32))[:, first]
        numbers = jnp.concatenate([*(fault.numbers for fault in found), blank])
        return jnp.append(code, lax.dynamic_slice(numbers, [start], [WIDTH - 1]))


def settled_by_row(results: Any, found: Sequence[Fault], verdicts: Sequence[Verdict]) -> Any:
    """The results, after raising the first fault that can be read, and telling `checkify` the rest.

    The `found` faults spoil all results. The verdicts' faults have spoilt their rows already.
    """
    found, traced = undecided(found), []
    for verdict in verdicts:
        if is_abstract(verdict.entries):
            traced += _as_faults(verdict)
            continue
        for kind, *numbers in to_host(verdict.entries).tolist():
            if kind:
                replace(verdict.kinds[kind - 1], failed=True, numbers=numbers).raise_if_failed()
    if found or traced:
        tell_checkify([*found, *traced])
    return spoilt(results, found)


def has_raised(verdict: Verdict, error: type[Exception]) -> bool:
    """Whether some row's fault is of that class. The verdict must be readable."""
    return any(n and verdict.kinds[n - 1].error is error for n in to_host(verdict.entries)[:, 0])


def no_entries(batch: int) -> Array:
    return jnp.zeros((batch, WIDTH), jnp.int32)


def has_failed(entries: Array) -> Array:
    return entries[..., 0] > 0


def earlier(first: Array, second: Array) -> Array:
    """Each row's entry from the `first` if that has a fault, and else from the `second`."""
    return jnp.where(has_failed(first)[..., None], first, second)


def spoilt_rows(tree: Any, failed: Array) -> Any:
    """The arrays, with NaN or the least integer in the rows that have `failed`."""
    return jax.vmap(lambda row, failed: spoilt(row, [Fault(failed, (), "")]))(tree, failed)


@jax.jit
def _as_faults(verdict: Verdict) -> list[Fault]:
    """The verdict as faults. `checkify` shows only one, so a node's come before their effects."""
    kinds, numbers = verdict.entries[:, 0], verdict.entries[:, 1:]
    order = sorted(enumerate(verdict.kinds, 1), key=lambda pair: not pair[1].place)
    return [
        first_of_batch(
            replace(kind, failed=kinds == n, numbers=numbers[:, : kind.message.count("{}")])
        )
        for n, kind in order
    ]
