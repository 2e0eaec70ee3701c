"""`Model`: a converted model, as a function and as a pytree of weights."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax import arguments
from onnx2jax.core.dtypes import STRING, canonical
from onnx2jax.core.graph import Graph, TensorSpec
from onnx2jax.core.hoisting import FixedWeights, situation
from onnx2jax.core.program import Program, Weights, is_traced
from onnx2jax.core.stages import Shortcut
from onnx2jax.core.static import Value, describe
from onnx2jax.errors import InputError, ModelError, printable
from onnx2jax.frontends.onnx import writing
from onnx2jax.frontends.source import Source
from onnx2jax.options import Options


@dataclass(frozen=True, eq=False)
class Blueprint:
    """What models that differ only in their weights share, compiled code included."""

    program: Program
    params: Mapping[str, jax.ShapeDtypeStruct]
    buffers: Mapping[str, jax.ShapeDtypeStruct]
    # With the weights, these two make the model again. The source lacks what the weights hold.
    source: Source
    options: Options


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A model as a JAX function. Make one with `onnx2jax.convert`.

    It is immutable, and a pytree whose leaves are its weights.
    """

    __slots__ = ("__weakref__", "_blueprint", "_fixed", "_last", "_weights")

    def __init__(self, blueprint: Blueprint, weights: Weights) -> None:
        self._blueprint, self._weights = blueprint, weights
        self._fixed: Weights | None = None
        self._last: tuple[list[Any], Shortcut] | None = None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each input."""
        return tuple(map(self._graph.spec, self._graph.inputs))

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each output."""
        return tuple(map(self._graph.spec, self._graph.outputs))

    @property
    def params(self) -> dict[str, Array]:
        """The trainable weights, under the source's names and in its layouts."""
        return {name: self._weights[name] for name in self._blueprint.params}

    @property
    def buffers(self) -> dict[str, Array]:
        """The other weights: running statistics, quantised tensors and their scales, tables."""
        return {name: self._weights[name] for name in self._blueprint.buffers}

    def __call__(self, /, *args: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        """Runs the model on inputs given by position, by keyword or as one mapping.

        Returns an array, or a tuple of them for several outputs. Random operators draw from `rng`.
        """
        return _unwrapped(self._run(args, kwargs, rng))

    def run(self, inputs: Mapping[str, Any], *, rng: Array | None = None) -> dict[str, Any]:
        """Runs the model on a mapping of inputs, and returns its outputs by name."""
        return dict(zip(self._graph.outputs, self._run((inputs,), {}, rng), strict=True))

    def apply(
        self, params: Mapping[str, Any], /, *args: Any, rng: Array | None = None, **kwargs: Any
    ) -> Any:
        """Runs the model with other `params`. This is the function to differentiate in training."""
        return _unwrapped(self.with_params(params)._run(args, kwargs, rng, prepare=False))

    def step(self, /, *args: Any, rng: Array | None = None, **kwargs: Any) -> tuple[Any, Model]:
        """Runs a graph that assigns its variables. Returns the outputs and the updated model."""
        graph = self._graph
        results = self._run(args, kwargs, rng, update=bool(graph.updates))
        updates = dict(zip(graph.updates, results[len(graph.outputs) :], strict=True))
        model = Model(self._blueprint, {**self._weights, **updates}) if updates else self
        return _unwrapped(results[: len(graph.outputs)]), model

    def with_params(self, params: Mapping[str, Any]) -> Model:
        """A model with other trainable weights. It shares this one's compiled code."""
        wanted = self._blueprint.params
        if not isinstance(params, Mapping):
            raise InputError(
                f"params must be a dict like model.params, not {type(params).__name__}"
            )
        if params.keys() != wanted.keys():
            missing = [name for name in wanted if name not in params]
            unknown = [name for name in params if name not in wanted]
            raise InputError(
                f"params must have the keys of model.params: missing {missing[:5]}, unknown "
                f"{unknown[:5]}. To change only some, pass model.params | changes"
            )
        checked = {name: _as_weight(name, params[name], like) for name, like in wanted.items()}
        return Model(self._blueprint, {**self._weights, **checked})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an ONNX source back with the current weights, and all else as it was."""
        if self._blueprint.source.format != "onnx":
            raise ModelError(
                "only a model from an ONNX source can be saved. Store model.params with Orbax or "
                "numpy.savez and restore them with with_params, or export the model with jax.export"
            )
        source, weights = self._as_source()
        if homeless := [name for name in weights if name not in self._graph.origins]:
            raise ModelError(f"the source has no place to store the weights {homeless}")
        writing.write(source, Path(path))

    def _as_source(self) -> tuple[Source, dict[str, np.ndarray]]:
        """The source with the current weights in it, and those weights."""
        if is_traced(self._weights):
            raise InputError("a model cannot be stored while a JAX transformation traces it")
        source, graph = self._blueprint.source, self._graph
        weights, tensors = jax.device_get(dict(self._weights)), dict(source.tensors)
        for name in weights.keys() & graph.origins.keys():
            # The source keeps a weight that was narrowed. If unchanged, it keeps all its bits.
            x, wide = np.asarray(weights[name]), tensors.get(graph.origins[name])
            if wide is None or not np.array_equal(wide.astype(x.dtype), x, equal_nan=True):
                tensors[graph.origins[name]] = x if wide is None else x.astype(wide.dtype)
        return Source(source.format, source.data, tensors), weights

    @property
    def _graph(self) -> Graph:
        return self._blueprint.program.graph

    def _run(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        rng: Array | None,
        prepare: bool = True,
        update: bool = False,
    ) -> Sequence[Value]:
        program = self._blueprint.program
        feeds = arguments.by_name(program.graph, args, kwargs)
        arrays = list(feeds.values())
        is_plain = rng is None and not update and all(map(_is_plain_array, arrays))
        if is_plain and (last := self._last) and last[0] == situation(arrays):
            return last[1](arrays)  # All the checks have been made for arguments like these.
        values, known = arguments.as_values(program, feeds)
        if rng is not None:
            _check_key(rng)
        if len(feeds) > len(program.graph.inputs):
            # A weight is overridden, and the tuned graph may have been rewritten for its value.
            graph, weights = program.graph, self._weights
            results = program.run(graph, weights, values, known, rng)
            return results if update else results[: len(graph.outputs)]
        if update or not prepare:  # These weights will not be used again.
            graph = program.tuned if update else program.pure
            return program.run(graph, self._weights, values, known, rng)
        weights = self._fixed = self._fixed or FixedWeights.if_possible(self._weights)
        results = program.run(program.pure, weights, values, known, rng)
        if is_plain and not known and all(map(operator.is_, arrays, values.values())):
            shortcut = program.shortcut(weights, values)
            self._last = (situation(arrays), shortcut) if shortcut else None
        return results

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Blueprint]:
        leaves, blueprint = self.tree_flatten()
        names = [*blueprint.params, *blueprint.buffers]
        return list(zip(map(jax.tree_util.DictKey, names), leaves, strict=True)), blueprint

    def tree_flatten(self) -> tuple[list[Any], Blueprint]:
        return [*self.params.values(), *self.buffers.values()], self._blueprint

    @classmethod
    def tree_unflatten(cls, blueprint: Blueprint, leaves: Sequence[Any]) -> Model:
        return cls(
            blueprint, dict(zip([*blueprint.params, *blueprint.buffers], leaves, strict=True))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle holds the source and the options, never our graph, so later releases can read it.
        from onnx2jax.conversion import restore

        source, weights = self._as_source()
        loose = {name: x for name, x in weights.items() if name not in self._graph.origins}
        options = dict(vars(self._blueprint.options))
        return restore, (source.format, source.data, dict(source.tensors), options, loose)

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return self

    def __repr__(self) -> str:
        def count(weights: Mapping[str, jax.ShapeDtypeStruct]) -> str:
            return f"{sum(x.size for x in weights.values()):,} in {len(weights)} arrays"

        lines = [
            *(f"input  {spec}" for spec in self.inputs),
            *(f"output {spec}" for spec in self.outputs),
            f"params: {count(self._blueprint.params)}; buffers: {count(self._blueprint.buffers)}",
        ]
        return "\n".join(["Model(", *(f"  {printable(line)}" for line in lines), ")"])


def program_of(model: Model) -> Program:
    """For the package's own tools. It is no part of `Model`'s public interface."""
    return model._blueprint.program


def _unwrapped(outputs: Sequence[Value]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_plain_array(x: Any) -> bool:
    if type(x) is np.ndarray:
        return x.dtype.kind in "biufc"
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _as_weight(name: str, x: Any, like: jax.ShapeDtypeStruct) -> Array:
    if not isinstance(x, jax.Array):
        x = np.asarray(x)
    if x.shape != like.shape or x.dtype == STRING or not jnp.issubdtype(x.dtype, jnp.number):
        raise InputError(f"params['{name}'] must be {describe(like)}, but is {describe(x)}")
    return (
        x
        if isinstance(x, jax.Array) and x.dtype == like.dtype
        else jnp.array(x, canonical(like.dtype))
    )


def _check_key(rng: Any) -> None:
    dtype, shape = getattr(rng, "dtype", None), getattr(rng, "shape", None)
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    if not is_typed and not (dtype == np.uint32 and shape is not None and len(shape) == 1):
        raise InputError("rng must be one JAX random key, such as jax.random.key(0)")
