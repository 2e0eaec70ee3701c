"""`Frozen`: a model whose weights are prepared for calls, and the path that every call takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax import arguments
from onnx2jax.core.graph import Graph, TensorSpec
from onnx2jax.core.program import Program
from onnx2jax.core.static import Value
from onnx2jax.errors import InputError


class Function:
    """What can be called like a model."""

    __slots__ = ()

    @property
    def _graph(self) -> Graph:
        raise NotImplementedError

    def _results(self, feeds: Mapping[str, Any], rng: Array | None) -> Sequence[Value]:
        raise NotImplementedError

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each input."""
        return tuple(map(self._graph.spec, self._graph.inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each output."""
        return tuple(map(self._graph.spec, self._graph.outputs))

    def __call__(self, /, *args: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        """Runs the model on inputs given by position, by keyword or as one mapping.

        Returns an array, or a tuple of them for several outputs. Random operators draw from `rng`.
        """
        return unwrapped(self._results(arguments.by_name(self._graph, args, kwargs), rng))

    def run(self, inputs: Mapping[str, Any], *, rng: Array | None = None) -> dict[str, Any]:
        """Runs the model on a mapping of inputs, and returns its outputs by name."""
        results = self._results(arguments.by_name(self._graph, (inputs,), {}), rng)
        return dict(zip(self._graph.outputs, results, strict=True))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Frozen(Function):
    """A pytree of prepared weights that is called like a model. Make one with `Model.frozen`."""

    _program: Program = field(metadata={"static": True})
    _weights: dict[str, Any]

    @property
    def _graph(self) -> Graph:
        return self._program.graph

    def _results(self, feeds: Mapping[str, Any], rng: Array | None) -> Sequence[Value]:
        if len(feeds) > len(self._graph.inputs):
            name = list(feeds)[-1]
            raise InputError(f"a frozen model cannot replace its weight '{name}'; call the model")
        return call(self._program, self._weights, feeds, rng)

    def __reduce__(self) -> NoReturn:
        raise InputError("a frozen model cannot be stored; store the model, and freeze it again")

    def __copy__(self) -> "Frozen":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Frozen":
        return self

    def __repr__(self) -> str:
        return f"Frozen({len(jax.tree.leaves(self))} arrays)"


def call(program: Program, weights: Any, feeds: Mapping[str, Any], rng: Any) -> Sequence[Value]:
    if rng is not None:
        check_key(rng)
    return program(weights, *arguments.as_values(program.graph, program.by_value, feeds), rng)


def unwrapped(outputs: Sequence[Value]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def check_key(rng: Any) -> None:
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not is_typed and not (dtype == np.uint32 and shape is not None and len(shape) == 1):
        raise InputError("rng must be one JAX random key, such as jax.random.key(0)")
