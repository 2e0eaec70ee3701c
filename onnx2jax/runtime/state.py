"""`State`: all that a call holds before one of its stages."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from onnx2jax.graph.dtypes import STRING
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import SMALL, Env, Value, from_dims, is_host_only, is_traced, type_of
from onnx2jax.jax_support.settings import setting
from onnx2jax.sizes.extents import Extents
from onnx2jax.sizes.symbols import is_bounded
from onnx2jax.transforms.x64 import put

Known = tuple[tuple[Hashable, np.dtype, tuple[int, ...], Hashable], ...]
"""Static values in a hashable form: for each its key, dtype, shape and contents."""


class Task(NamedTuple):
    """What a stage is compiled for, besides the keys and types of its arrays."""

    reference: weakref.ref[Graph]  # Weak, since JAX's caches outlive a model.
    known: Known = ()
    pads: bool = False  # See `Setup`.
    is_main: bool = True  # The graph is no subgraph, so its results leave the model.
    waiting: bytes | None = None  # A flag for each node that is still to do; `None` for all.
    can_read: bool = True  # A later stage can get this one's results as static values.
    has_runs: bool = True  # Equal blocks are traced once, and so share the names of their scopes.

    @property
    def graph(self) -> Graph:
        return cast(Graph, self.reference())


class State(NamedTuple):
    task: Task
    weights: Any
    values: Env
    ambient: tuple[Any, ...]  # The fields of an `Ambient`; a named tuple is slower to pass.
    extents: Extents | None

    def updated(self, values: Env, extents: Extents | None, **changes: Any) -> "State":
        """The state with other values and extents, and with `changes` to its task."""
        return State(self.task._replace(**changes), self.weights, values, self.ambient, extents)

    def arguments(self) -> tuple[Any, ...]:
        """The arguments of `run_stage`."""
        arrays = [_for_stage(self.task, key, x) for key, x in self.values.items()]
        # The generator is the one setting that `jax.jit` does not trace anew for.
        fixed = self.task, tuple(self.values), setting("jax_default_prng_impl")
        return fixed, self.weights, arrays, self.ambient, self.extents

    def with_small_inputs_known(self) -> "State":
        """The state for the caller's jit, where only concrete inputs can be read."""

        def is_small(x: Value) -> bool:
            is_array = isinstance(x, jax.Array | np.ndarray) and not is_host_only(x)
            return is_array and not is_traced(x) and x.size <= SMALL

        small = {key: np.asarray(x) for key, x in self.values.items() if is_small(x)}
        rest = {key: x for key, x in self.values.items() if key not in small}
        known = self.task.known + as_known(small)
        return self.updated(rest, self.extents, known=known, can_read=False)

    def at_fixed_shapes(
        self, extents: Extents, pads: bool, rest: Extents | None, padded: bool = False
    ) -> "State":
        """The state with the true shapes, or if `padded`, with the bounds of `max_sizes=`."""
        known = as_known(from_known(self.task.known, partial(extents.exact, padded=padded)))
        values = {key: extents.trimmed(x, padded) for key, x in self.values.items()}
        return self.updated(values, rest, known=known, pads=pads)


def _for_stage(task: Task, key: Hashable, x: Value) -> Value:
    """The value as `jax.jit` takes it. An empty map stands for one that stays on the host."""
    if (type(x) is np.ndarray and x.itemsize < 8) or isinstance(x, jax.Array):
        return x
    # A list that grows in a loop would compile the body for each of its lengths.
    is_carried = not task.is_main and task.graph.inputs and isinstance(key, str)
    return {} if is_host_only(x) or (is_carried and isinstance(x, list)) else jax.tree.map(put, x)


def as_known(values: Env) -> Known:
    """The values in hashable form. A bounded size becomes text: each stage has its own symbols."""

    def contents(x: np.ndarray) -> Hashable:
        if x.dtype == object:
            return tuple(str(dim) if is_bounded(dim) else dim for dim in x.flat)
        return tuple(x.flat) if x.dtype == STRING else x.tobytes()

    return tuple((key, type_of(x), x.shape, contents(x)) for key, x in values.items())


def from_known(known: Known, parse: Callable[[Any], Any] | None) -> Env:
    """The inverse of `as_known`. `parse` makes a size of each bounded size's text."""

    def array(data: Any, dtype: np.dtype) -> np.ndarray:
        if isinstance(data, bytes):
            return np.frombuffer(data, dtype)
        if dtype == STRING:
            return np.array(data, dtype)
        return from_dims(list(map(parse, data)) if parse else data, dtype)

    return {key: array(data, dtype).reshape(shape) for key, dtype, shape, data in known}
