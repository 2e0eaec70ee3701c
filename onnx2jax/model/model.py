"""`Model`: a converted model, as a function and as a pytree of weights."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnx2jax.errors import InputError, nearest, printable
from onnx2jax.graph.dtypes import STRING, Types, canonical
from onnx2jax.graph.graph import TensorSpec
from onnx2jax.graph.static import describe, is_traced
from onnx2jax.jax_support.alarms import own_alarms
from onnx2jax.jax_support.faults import is_collected, reported, watched
from onnx2jax.jax_support.settings import current_settings
from onnx2jax.model import arguments, graph_options, lora, names, storage
from onnx2jax.model.blueprint import Blueprint
from onnx2jax.model.executable import Executable, call, unwrapped
from onnx2jax.model.frozen import Frozen
from onnx2jax.model.options import as_names
from onnx2jax.model.released import all_at_hand, at_hand
from onnx2jax.model.summary import Summary, summarised
from onnx2jax.passes.float_types import check_x64
from onnx2jax.runtime.fault_policy import announced, spoilt


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A model as a JAX function. Make one with `onnx2jax.convert`.

    It is immutable, and a pytree whose leaves are its weights.
    """

    __slots__ = ("__weakref__", "_blueprint", "_kept", "_stacks", "_weights")

    def __init__(
        self, blueprint: Blueprint, weights: dict[str, Any], stacks: Mapping[str, Any] | None = None
    ) -> None:
        self._blueprint, self._weights = blueprint, weights  # Some may be `Released`.
        self._stacks = stacks  # The leaves that hold several weights, once they are known.
        # For JAX's settings, the prepared weights: as a call runs them, and as `frozen` gives them.
        self._kept: dict[Any, tuple[Executable, Frozen]] = {}

    def __call__(self, /, *args: Any, rng: Array | None = None, **kwargs: Any) -> Any:
        """Runs the model on inputs given by position, by keyword or as one mapping.

        Returns an array, or a tuple of them for several outputs. Random operators draw from `rng`.
        """
        feeds = arguments.by_name(self._blueprint.graph, args, kwargs)
        return unwrapped(self._executable()(feeds, rng))

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        rng: Array | None = None,
        taps: Sequence[str] | None = None,
        patches: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Runs the model on a mapping of inputs, and returns its outputs by name.

        Each tensor that `taps` names, or matches as in `find`, is one more entry. `patches` maps a
        tensor or a layer to a function from its value to another, or to that other value.
        """
        return self._executable().run(inputs, rng, taps, patches)

    def find(self, glob: str) -> names.Found:
        """The `weights` and `tensors` whose own name, node or layer matches a pattern."""
        return names.find(self._blueprint.graph, self._blueprint.weights, glob)

    def summary(self, /, *inputs: Any, depth: int | None = None, **named: Any) -> Summary:
        """A table of the layers, with their outputs, weights and operations. Nothing is compiled.

        An input is an array or its shape, and those left out are made up. The table has `depth`
        levels, or else fits a screen. Print it, or let a notebook show it as a tree.
        """
        return summarised(self._blueprint, inputs, named, depth)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each input."""
        return self._blueprint.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The `name`, `dtype` and `shape` of each output."""
        return self._blueprint.outputs

    @property
    def params(self) -> dict[str, Array]:
        """The trainable weights, under the source's names and in its layouts."""
        return {name: at_hand(self._weights[name]) for name in self._blueprint.params}

    @property
    def buffers(self) -> dict[str, Array]:
        """The other weights: running statistics, quantised tensors and their scales, tables."""
        return {name: at_hand(self._weights[name]) for name in self._blueprint.buffers}

    def frozen(self) -> Frozen:
        """A pytree of prepared weights that is called like the model, and has no `params`.

        The work on weights alone is done, so inside your `jax.jit` it is as quick as a plain call.
        """
        if kept := self._kept.get(current_settings()):
            return kept[1]
        blueprint = self._blueprint
        if blueprint.options.dtype == "float64":
            check_x64()
        self._weights = {name: _read_only(x) for name, x in self._weights.items()}
        prepared = blueprint.frozen.prepare(self._weights)
        frozen = Frozen(Executable(blueprint, prepared=prepared))
        if is_traced(self._weights):
            return frozen
        own = Executable(blueprint, self._weights, prepared)
        return self._kept.setdefault(current_settings(), (own, frozen))[1]

    def apply(
        self, params: Mapping[str, Any], /, *args: Any, rng: Array | None = None, **kwargs: Any
    ) -> Any:
        """Runs the model with other `params`. This is the function to differentiate in training."""
        model, found = watched(self.with_params)(params)
        feeds = arguments.by_name(self._blueprint.graph, args, kwargs)
        weights = all_at_hand(model._weights)
        return unwrapped(call(self._blueprint.program, weights, feeds, rng, found))

    def step(self, /, *args: Any, rng: Array | None = None, **kwargs: Any) -> tuple[Any, Model]:
        """Runs a graph that assigns its variables. Returns the outputs and the updated model."""
        if not (graph := self._blueprint.graph).updates:
            return self(*args, rng=rng, **kwargs), self
        feeds = arguments.by_name(graph, args, kwargs)
        results = call(self._blueprint.updating, all_at_hand(self._weights), feeds, rng)
        updates = dict(zip(graph.updates, results[len(graph.outputs) :], strict=True))
        model = Model(self._blueprint, self._weights | updates)
        return unwrapped(results[: len(graph.outputs)]), model

    def with_params(self, params: Mapping[str, Any]) -> Model:
        """A model with other trainable weights. It shares this one's compiled code."""
        return self._with("params", params, self._blueprint.params)

    def with_buffers(self, buffers: Mapping[str, Any]) -> Model:
        """A model with other running statistics and tables. It shares this one's compiled code."""
        return self._with("buffers", buffers, self._blueprint.buffers)

    def with_lora(
        self,
        weights: Sequence[str],
        rank: int = 8,
        rng: Array | None = None,
        alpha: float | None = None,
    ) -> Model:
        """The same function, with a low-rank adapter on each matrix among `weights`.

        A pattern or a layer's name stands for the weights that `find` gives.
        Its `params` are the adapters alone: `<weight>.lora_A`, drawn from `rng`, and
        `<weight>.lora_B`, which is zero. Their product is scaled by `alpha / rank`, by default 1.
        """
        base, earlier = self._blueprint.base or self._blueprint, self._blueprint.adapters
        rng, alpha = jax.random.key(0) if rng is None else rng, rank if alpha is None else alpha
        arguments.check_key(rng)
        if not isinstance(rank, int | np.integer) or rank < 1 or not isinstance(alpha, Real):
            raise InputError(f"rank must be 1 or more and alpha a number, not {rank!r}, {alpha!r}")
        free = dict.fromkeys(base.weights)
        for adapter in earlier:
            del free[adapter.weight]
        own = {key for adapter in earlier for key in adapter.keys}  # `find` gives these too.
        asked = [name for name in as_names("weights", weights) or () if name not in own]
        asked = names.chosen_weights(base.graph, "with_lora", asked, free)
        chosen = graph_options.resolve(base.graph, "with_lora", asked, free)
        new = lora.adapters_for(base.graph, base.weights, base.learnt, chosen, int(rank), alpha)
        blueprint = base.adapted((*earlier, *new))
        adapters = lora.initial(new, blueprint.params, rng)
        return Model(blueprint, self._weights | adapters, self._stacks)

    def save(self, path: str | os.PathLike[str], *, cut: bool = False) -> None:
        """Writes the source back with the current weights, and all else as it was.

        With `cut`, the file has only the graph between `inputs=` and `outputs=`, with `constants=`
        and `input_shapes=` applied.
        """
        storage.save(self._blueprint, self._weights, Path(path), cut)

    @own_alarms
    def _with(self, role: str, given: Mapping[str, Any], wanted: Types) -> Model:
        if not isinstance(given, Mapping):
            raise InputError(f"{role} must be a dict like model.{role}, not {type(given).__name__}")
        if given.keys() != wanted.keys():
            given, wanted = self._blueprint.history.updated(given, wanted, self._blueprint.weights)
        if given.keys() != wanted.keys():
            missing = [name for name in wanted if name not in given]
            unknown = [name for name in given if name not in wanted]
            close = f", which is close to {nearest(unknown[0], wanted)}" if unknown else ""
            raise InputError(
                f"{role} must have the keys of model.{role}: missing {missing[:5]}, unknown "
                f"{unknown[:5]}{close}. To change only some, pass model.{role} | changes"
            )
        checked = {n: _as_weight(f"{role}['{n}']", given[n], like) for n, like in wanted.items()}
        return Model(self._blueprint, self._weights | checked)

    def _executable(self) -> Executable:
        """The model as a call runs it. Its weights are prepared once, unless they are traced."""
        if kept := self._kept.get(current_settings()):
            return kept[0]
        if not self._weights or is_traced(self._weights):
            return Executable(self._blueprint, self._weights)
        self.frozen()
        return self._executable()

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Blueprint]:
        leaves, blueprint = self.tree_flatten()
        keys = map(jax.tree_util.DictKey, blueprint.leaves)
        return list(zip(keys, leaves, strict=True)), blueprint

    def tree_flatten(self) -> tuple[list[Any], Blueprint]:
        blueprint, leaves = self._blueprint, all_at_hand(self._weights)
        if blueprint.history.shares_leaves:
            if (stacks := self._stacks) is None:
                stacks = blueprint.history.stacked(leaves, jnp)
                self._stacks = None if is_traced(stacks) else stacks
            leaves = {**leaves, **stacks}
        return [leaves[key] for key in blueprint.leaves], blueprint

    @classmethod
    def tree_unflatten(cls, blueprint: Blueprint, leaves: Sequence[Any]) -> Model:
        by_key = dict(zip(blueprint.leaves, leaves, strict=True))
        if not blueprint.history.shares_leaves:
            return cls(blueprint, by_key)
        return cls(blueprint, *blueprint.history.unstacked(by_key, blueprint.weights))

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


def parts_of(model: Model) -> tuple[Blueprint, dict[str, Any]]:
    """A model's blueprint and weights, for the package's own code. Some may be `Released`."""
    return model._blueprint, model._weights


def _read_only(x: Any) -> Any:
    """The leaf, or a copy that nothing can write to, lest it differ from its prepared form."""
    if isinstance(x, np.ndarray) and x.flags.writeable:
        x = x.copy()
        x.flags.writeable = False
    return x


def _as_weight(label: str, x: Any, like: jax.ShapeDtypeStruct) -> Array:
    if not isinstance(x, jax.Array):
        x = np.asarray(x)
    is_number = x.dtype != STRING and jnp.issubdtype(x.dtype, jnp.number)
    if x.shape != like.shape or not (is_number or x.dtype == like.dtype):
        advice = "; convert takes other shapes in weights=" * (x.shape != like.shape)
        raise InputError(f"{label} must be {describe(like)}, but is {describe(x)}{advice}")
    if isinstance(x, jax.Array) and x.dtype == like.dtype:
        return x
    if not jnp.issubdtype(like.dtype, jnp.inexact):  # A cast must not round or wrap its values.
        x = arguments.as_declared(x, TensorSpec(label, like.dtype, like.shape))
    y, found = watched(arguments.checked_cast)(x, like.dtype, label)
    y = jnp.array(y, canonical(like.dtype))
    return reported((y, found)) if is_collected() else spoilt(y, announced(found))
