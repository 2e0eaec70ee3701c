"""Does the work that depends on weights alone once, and not in every call.

Rules re-lay, fold and decode weights freely. Here a stage's jaxpr is cut in two, and the results of
the first part are kept with the model. Stages for other input shapes share those that are equal.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import jax
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from onnx2jax.numerics.platforms import plain_call

MAX_GROWTH = 16
"""A value that is more times larger than the weight it comes from is not worth its memory."""

_FREE = (primitives.reshape_p, primitives.squeeze_p, primitives.broadcast_in_dim_p)


class FixedWeights(dict[str, Array]):
    """Concrete weights on one device, and the values that have been derived from them."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__(arrays)
        self.shardings = frozenset(x.sharding for x in arrays.values())
        self.derived: WeakKeyDictionary[_Recipe, Array] = WeakKeyDictionary()
        self.bound: WeakKeyDictionary[_Split, Bound] = WeakKeyDictionary()

    @classmethod
    def if_possible(cls, arrays: Mapping[str, Any]) -> Mapping[str, Any]:
        is_fixed = all(_is_concrete(x) and x.sharding.num_devices == 1 for x in arrays.values())
        return cls(arrays) if is_fixed else arrays


class Bound(NamedTuple):
    """A function of the leaves of a stage's other arguments, and the types of its results."""

    run: Callable[[Sequence[Any]], Any]
    results: Any


class Hoisted:
    """Like `jax.jit(stage)`, for a `stage(weights, *args)` that may be given `FixedWeights`."""

    def __init__(self, stage: Callable[..., Any]) -> None:
        # A rule may call another model, whose program must not inherit the plain call.
        self._stage, self._whole = stage, jax.jit(plain_call(None)(stage))
        self._splits: dict[Hashable, _Split | None] = {}

    def __call__(self, weights: Any, *args: Any) -> Any:
        if not isinstance(weights, FixedWeights):
            return self._whole(weights, *args)
        bound = self.bound(weights, *args)
        return bound.run(jax.tree.leaves(args)) if bound else self._whole(dict(weights), *args)

    def bound(self, weights: FixedWeights, *args: Any) -> Bound | None:
        """The stage for these weights and for arguments like these, if it can be cut."""
        leaves, structure = jax.tree.flatten(args)
        key = (structure, weights.shardings, *situation(leaves))
        if key not in self._splits:
            self._splits[key] = self._new_split(weights, args)
        if (split := self._splits[key]) is None:
            return None
        if split not in weights.bound:
            weights.bound[split] = Bound(partial(split.run, split.prepare(weights)), split.results)
        return weights.bound[split]

    def _new_split(self, weights: FixedWeights, args: Sequence[Any]) -> _Split | None:
        leaves = jax.tree.leaves(args)
        types = list(map(jax.typeof, leaves))
        meshes = [jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types)]
        if not all(mesh.empty for mesh in meshes) or not all(type(t.size) is int for t in types):
            return None
        shardings = [*weights.shardings, *(x.sharding for x in leaves if _is_concrete(x))]
        platforms = {device.platform for s in shardings for device in s.device_set}
        chosen = jax.default_device.value or jax.default_backend()
        platforms.add(getattr(chosen, "platform", chosen))
        is_plain = len(platforms) == 1 and not any(isinstance(x, jax.core.Tracer) for x in leaves)
        with plain_call(platforms.pop() if is_plain else None):
            # A new function, so that JAX does not reuse what it traced outside a plain call.
            trace = jax.make_jaxpr(lambda *args: self._stage(*args), return_shape=True)
            closed, results = trace(dict(weights), *args)
        return _Split(closed.jaxpr, closed.consts, sorted(weights), results)


@dataclass(frozen=True, eq=False)
class _Recipe:
    """How a value comes from weights and constants. Equal recipes are the same object."""

    steps: Hashable
    source_size: int  # Of the largest weight in it, or 0 for a constant.


_recipes: WeakValueDictionary[Hashable, _Recipe] = WeakValueDictionary()


def _recipe(*steps: Hashable, source_size: int = 0) -> _Recipe:
    return _recipes.setdefault(steps, _Recipe(steps, source_size))


class _Split:
    """A jaxpr whose first inputs are the weights `names`, cut where their own work ends."""

    def __init__(self, jaxpr: Any, consts: Sequence[Any], names: list[str], results: Any) -> None:
        weights, inputs = jaxpr.invars[: len(names)], jaxpr.invars[len(names) :]
        self._names = dict(zip(weights, names, strict=True))
        recipes = _find_recipes(jaxpr, consts, self._names)

        def is_kept(var: Var, eqn: JaxprEqn) -> bool:
            limit = MAX_GROWTH * recipes[var].source_size if var in recipes else 0
            return eqn.primitive not in _FREE and 0 < _size(var) <= limit

        eqns, needed = _equations_for(jaxpr, jaxpr.outvars, is_kept)
        made = {var for eqn in eqns for var in eqn.outvars}
        fixed = [v for v in needed if v in recipes and recipes[v].source_size and v not in made]
        self._fixed = {var: recipes[var] for var in fixed}
        rest = jaxpr.replace(invars=[*fixed, *inputs], eqns=eqns)
        self.results, structure = results, jax.tree.structure(results)

        def stage(fixed: list[Array], inputs: list[Array]) -> Any:
            return jax.tree.unflatten(structure, jax.core.eval_jaxpr(rest, consts, *fixed, *inputs))

        def derive(arrays: list[Array], wanted: tuple[Var, ...]) -> list[Array]:
            eqns = _equations_for(jaxpr, wanted, lambda *_: False)[0]
            part = jaxpr.replace(invars=weights, outvars=list(wanted), eqns=eqns, effects=set())
            return jax.core.eval_jaxpr(part, consts, *arrays)

        self.run, self._derive = jax.jit(stage), jax.jit(derive, static_argnums=1)

    def prepare(self, weights: FixedWeights) -> list[Array]:
        """The first argument of `run`."""
        values = {var: weights[name] for var, name in self._names.items()}
        known = weights.derived
        missing = tuple(v for v, r in self._fixed.items() if v not in values and r not in known)
        if missing:
            with jax.core.eval_context():  # It must run now, even under the caller's jit.
                derived = self._derive(list(values.values()), missing)
            known.update(zip((self._fixed[var] for var in missing), derived, strict=True))
        return [values[var] if var in values else known[r] for var, r in self._fixed.items()]


def _find_recipes(
    jaxpr: Any, consts: Sequence[Any], names: Mapping[Var, str]
) -> dict[Var, _Recipe]:
    """The recipe of each value that weights and constants decide."""

    def constant(x: Any) -> _Recipe | None:
        if isinstance(x, jax.core.Tracer) or jax.dtypes.issubdtype(
            jax.typeof(x).dtype, jax.dtypes.extended
        ):
            return None
        return _recipe(jax.typeof(x), np.asarray(x).tobytes())

    recipes = {v: _recipe(name, v.aval, source_size=_size(v)) for v, name in names.items()}
    recipes |= {v: r for v, x in zip(jaxpr.constvars, consts, strict=True) if (r := constant(x))}
    for eqn in jaxpr.eqns:
        if eqn.effects or not all(isinstance(v, Literal) or v in recipes for v in eqn.invars):
            continue
        parts: Any = [constant(v.val) if isinstance(v, Literal) else recipes[v] for v in eqn.invars]
        size = max((part.source_size for part in parts), default=0)
        for index, var in enumerate(eqn.outvars):
            recipes[var] = _recipe(
                eqn.primitive, index, *eqn.params.items(), *parts, source_size=size
            )
    return recipes


def _equations_for(
    jaxpr: Any, outputs: Sequence[Any], is_given: Callable[[Var, JaxprEqn], bool]
) -> tuple[list[JaxprEqn], list[Var]]:
    """The equations that compute `outputs` from given values, and all the values that they use."""
    needed = dict.fromkeys(v for v in outputs if isinstance(v, Var))
    eqns = []
    for eqn in reversed(jaxpr.eqns):
        is_effect = eqn.effects and outputs is jaxpr.outvars
        if is_effect or any(v in needed and not is_given(v, eqn) for v in eqn.outvars):
            eqns.append(eqn)
            needed.update(dict.fromkeys(v for v in eqn.invars if isinstance(v, Var)))
    return eqns[::-1], list(needed)


def _size(var: Any) -> int:
    return var.aval.size


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def situation(arrays: Sequence[Any]) -> list[Hashable]:
    """All that tracing depends on: the types and places of these arrays, and JAX's settings."""
    return [
        *map(_kind, arrays),
        jax.enable_x64.value,
        jax.default_matmul_precision.value,
        jax.default_device.value,
        jax.sharding.get_abstract_mesh(),
    ]


def _kind(x: Any) -> Hashable:
    if type(x) is np.ndarray:
        return x.shape, x.dtype
    return (x.shape, x.dtype, x.sharding) if _is_concrete(x) else jax.typeof(x)
