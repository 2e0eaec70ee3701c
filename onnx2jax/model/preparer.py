"""`Preparer`: does the work on a model's weights alone, on the devices that hold them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

from onnx2jax.frontends.buffers import return_freed_memory
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.rewriter import rule_of
from onnx2jax.graph.static import Env, is_traced, to_device
from onnx2jax.jax_support.alarms import own_alarms
from onnx2jax.jax_support.faults import watched
from onnx2jax.jax_support.shard_map import outside_traces
from onnx2jax.model.released import Released, at_hand, may_release
from onnx2jax.numerics.preparation import HALVES, WIDENING_PLATFORMS, Prepared, for_platform
from onnx2jax.runtime import edges
from onnx2jax.runtime.context import Context, Setup, values_of
from onnx2jax.runtime.fault_policy import announced, spoilt
from onnx2jax.runtime.interpreter import evaluate, interpret
from onnx2jax.runtime.status_line import StatusLine
from onnx2jax.transforms.inverses import Inverse, inverses
from onnx2jax.transforms.jaxprs import Closure, Code, trace
from onnx2jax.transforms.parts import part_of, separate_parts, signature
from onnx2jax.transforms.x64 import with_own_types

Weights = Mapping[str, Any]

MAX_COPIED = 2**28
"""With more bytes of weights, a model's memory matters more than the layout of its matrices."""

PARTS_PER_PROGRAM, MIN_SAVED = 8, 64
"""A further program takes as long to compile as this many parts of one. A small model is prepared
by a single program, unless compiling equal parts once saves the time of `MIN_SAVED` of them."""


class Preparer:
    """From a model's weights to the outputs of `early`, the part of its graph that they decide."""

    def __init__(self, early: Graph, setup: Setup) -> None:
        # This is only ever traced. JAX then keeps a plan for each type of weights and its settings.
        self._plan = jax.jit(partial(_plan, early, setup), static_argnums=(1, 2)).eval_shape
        self._halves = early.halves

    @own_alarms
    def __call__(self, weights: dict[str, Any]) -> dict[str, Any]:
        """The prepared weights. Those of `weights` that they hold in full become `Released`."""
        weights.update({name: at_hand(x) for name, x in weights.items()})
        if is_traced(weights):
            return self._prepare(dict(weights), None, {})
        with outside_traces(), StatusLine("preparing weights").start():
            arrays = {name: jnp.asarray(x) for name, x in weights.items()}
            platform = next((d.platform for x in arrays.values() for d in x.devices()), None)
            return self._prepare(arrays, platform, weights)

    def _prepare(self, arrays: dict[str, Any], platform: str | None, held: dict[str, Any]) -> Any:
        """Empties `arrays` step by step, so that a weight and its new form meet only briefly."""
        # No rule states how it shards its result, so XLA chooses that.
        mesh = _explicit_mesh(arrays) if platform else None
        automatic = mesh and mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        is_frugal = platform in WIDENING_PLATFORMS and is_large(arrays)
        halves = frozenset(
            n for n in self._halves & {*arrays} if is_frugal and _is_exact_in_float16(arrays[n])
        )
        plan = self._plan(_moved(arrays, automatic), platform, halves)
        made: dict[int, Any] = {}
        for program, names, keys in plan.steps:
            results = _moved(program.run(*_moved([arrays[n] for n in names], automatic)), mesh)
            made.update(zip(keys, results, strict=True))
            for index, name in enumerate(names):
                if name in plan.outputs or not may_release(held.get(name)):
                    continue
                if inverse := program.inverses[index]:
                    del arrays[name]
                    compute = partial(inverse, jax.block_until_ready(results))
                    held[name] = Released(held[name], compute)
            if is_frugal:
                return_freed_memory()

        def assembled(made: dict[int, Any]) -> Any:
            return jax.tree.unflatten(plan.structure, map((arrays | made).get, plan.outputs))

        return assembled(spoilt(made, announced(assembled(made)[1])))[0]


class _Program:
    """Computes a part of the prepared weights, and all parts that are like it."""

    def __init__(self, setup: Setup, code: Code, types: Sequence[np.dtype]) -> None:
        self._types = types  # For each input, a type that holds all its entries.
        self._code, closed = code, replace(code, captured=code.inputs, inputs=[])
        self.run: Callable[..., list[jax.Array]] = jax.jit(partial(_derive, setup, closed))

    @cached_property
    def inverses(self) -> list[Inverse | None]:
        with jax.enable_x64(True):
            return inverses(Closure([], self._code), self._types)


def _derive(setup: Setup, code: Code, *weights: jax.Array) -> list[jax.Array]:
    return with_own_types(setup.finish, Closure(list(weights), code))


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Plan:
    """How the prepared weights and their faults are made. `jax.jit` would copy unchanged ones."""

    steps: Sequence[tuple[_Program, Sequence[str], Sequence[int]]]  # From weights to new arrays.
    structure: Any
    outputs: Sequence[str | int]  # For each leaf, a weight's name or a new array's key.


def is_large(weights: Weights) -> bool:
    """Whether a model has too many bytes of weights for further copies of them."""
    return sum(x.nbytes for x in weights.values()) > MAX_COPIED


def _is_exact_in_float16(x: jax.Array) -> bool:
    """Whether float16 holds all the entries of a float32 array."""
    if x.dtype != np.float32 or not x.is_fully_addressable:
        return False
    with np.errstate(over="ignore"):
        pieces = np.array_split(np.asarray(x).ravel(), 1 + x.size // 2**16)
        return all((piece.astype(np.float16) == piece).all() for piece in pieces)


def _plan(
    early: Graph, setup: Setup, weights: Weights, platform: str | None, halves: Collection[str]
) -> _Plan:
    """The plan for a platform. float16 holds the entries of the float32 weights among `halves`."""
    may_copy = not is_large(weights)
    origins = {n: np.dtype(np.float16) if n in halves else x.dtype for n, x in weights.items()}
    with jax.enable_x64(True):
        run = partial(_results, early, setup, platform, may_copy, origins)
        code = trace(watched(run), weights).code.pruned()
    names = {id(var): name for var, name in zip(code.inputs, sorted(weights), strict=True)}
    new = {id(atom): atom for atom in code.outputs if id(atom) not in names}
    whole = part_of(code, code.eqns, list(new.values()))

    def types_of(part: Code) -> tuple[np.dtype, ...]:
        return tuple(origins[names[id(var)]] for var in part.inputs)

    separate = separate_parts(whole) if platform else [whole]
    parts: list[tuple[Any, Code]] = [((signature(x), types_of(x)), x) for x in separate]
    if may_copy and len(parts) - PARTS_PER_PROGRAM * len(dict(parts)) < MIN_SAVED:
        parts = [(None, whole)]
    programs = {key: _Program(setup, part, types_of(part)) for key, part in dict(parts).items()}
    steps = [
        (programs[key], [names[id(var)] for var in part.inputs], list(map(id, part.outputs)))
        for key, part in parts
        if part.outputs
    ]
    return _Plan(steps, code.structure, [names.get(id(atom), id(atom)) for atom in code.outputs])


def _results(
    early: Graph,
    setup: Setup,
    platform: str | None,
    may_copy: bool,
    types: Mapping[str, Any],
    weights: Weights,
) -> Env:
    """The outputs of `early` in the platform's forms. `types` hold all of the weights' entries."""
    env: Env = {**early.weights, **edges.widened(early, weights)}  # type: ignore[dict-item]
    origins: Env = {name: dtype for name, dtype in types.items() if dtype in HALVES}
    for node in early.nodes:
        evaluate(Context(node, env, setup, interpret))
        rule, name = rule_of(node), node.writes[0]
        widens = rule.casts_to and rule.casts_to(node.attributes) == jnp.float32
        moves = rule.kind in ("identity", "transpose") or isinstance(env[name], Prepared)
        if (widens or moves) and node.inputs[0] in origins:
            origins[name] = origins[node.inputs[0]]
    return {
        key: for_platform(to_device(x), platform, may_copy, origins.get(key))
        for key, x in values_of(early.outputs, env).items()
    }


def _explicit_mesh(weights: Weights) -> Any:
    meshes = (x.sharding.mesh for x in weights.values() if isinstance(x.sharding, NamedSharding))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _moved(arrays: Any, mesh: Any) -> Any:
    """The same shards on a mesh whose axes have other types. With no mesh, the arrays."""

    def move(x: jax.Array) -> jax.Array:
        if not isinstance(x.sharding, NamedSharding):
            return x
        sharding, shards = x.sharding.update(mesh=mesh), [s.data for s in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, sharding, shards)

    return arrays if mesh is None else jax.tree.map(move, arrays)
