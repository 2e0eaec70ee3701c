"""The one traversal of jaxprs: it replays a traced function, with some primitives replaced.

A transformation is a table of `Rules`. `Code.run` is the loop over equations, and `bind_through`
carries a replay into the jaxprs that an equation holds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives
from jax.tree_util import Partial

from onnx2jax.jax_support import compat
from onnx2jax.jax_support.equations import CALLS, all_eqns, bind, inner_jaxprs, variables
from onnx2jax.jax_support.expansion import jvp_of_some
from onnx2jax.numerics.loops import is_open_loop

Rules = Mapping[Primitive, Callable[..., Any]]
"""For a primitive, `rule(eqn, *args)` computes what `bind(eqn, *args)` would, in the same types.

Rules also meet the tangents of custom derivatives, so a rule is linear where its primitive is.
"""

Replay = Callable[..., Any]
"""`replay(closure, *args)` computes a traced function from flat arguments.

One that needs traced values of its own is a `jax.tree_util.Partial` of them.
"""


@dataclass(frozen=True, eq=False)
class Code:
    """A jaxpr, with the structure of its results."""

    known: Mapping[Var, Any]  # The constants.
    captured: Sequence[Var]  # These stand for the traced values that the function closed over.
    inputs: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outputs: Sequence[Any]
    structure: Any

    def run(self, args: Sequence[Any], apply: Callable[..., Any]) -> list[Any]:
        """Computes each equation as `apply(eqn, *args)`. Captured values come first in `args`."""
        env = {**self.known, **dict(zip([*self.captured, *self.inputs], args, strict=True))}

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else env[atom]

        for eqn in self.eqns:
            origin = eqn.source_info
            names = source_info_util.current_name_stack() + origin.name_stack
            with source_info_util.user_context(origin.traceback, name_stack=names):
                results = apply(eqn, *map(read, eqn.invars))
            results = results if eqn.primitive.multiple_results else [results]
            env.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, self.outputs))

    def pruned(self) -> "Code":
        """The code without the equations that no result needs."""
        needed, eqns = set(variables(self.outputs)), []
        for eqn in reversed(self.eqns):
            if eqn.effects or not needed.isdisjoint(eqn.outvars):
                needed.update(variables(eqn.invars))
                eqns.append(eqn)
        return replace(self, eqns=eqns[::-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Closure:
    """A traced function. Its leaves are the traced values that it closed over."""

    captured: Sequence[Any]
    code: Code = field(metadata={"static": True})

    @classmethod
    def of(cls, closed: Any, structure: Any = None) -> "Closure":
        """The function of a jaxpr. By default its results are a list."""
        jaxpr, consts = compat.opened(closed)
        captured = {var: x for var, x in consts.items() if isinstance(x, jax.core.Tracer)}
        known = {var: x for var, x in consts.items() if var not in captured}
        structure = structure or jax.tree.structure([0] * len(jaxpr.outvars))
        code = Code(known, list(captured), jaxpr.invars, jaxpr.eqns, jaxpr.outvars, structure)
        return cls(list(captured.values()), code)

    @property
    def result_types(self) -> Any:
        return jax.tree.unflatten(self.code.structure, [atom.aval for atom in self.code.outputs])

    def opened(self) -> tuple["Closure", Sequence[Any]]:
        """The function with its captured values as its first arguments, and those values."""
        inputs = [*self.code.captured, *self.code.inputs]
        return Closure([], replace(self.code, captured=[], inputs=inputs)), self.captured

    def without_unread(self, *args: Any) -> tuple["Closure", list[Any]]:
        """The function taking only the leaves of `args` that it reads, and those leaves."""
        code = self.code
        read = set(variables([*code.outputs, *(x for eqn in code.eqns for x in eqn.invars)]))
        captured = {v: x for v, x in zip(code.captured, self.captured, strict=True) if v in read}
        given = {v: x for v, x in zip(code.inputs, jax.tree.leaves(args), strict=True) if v in read}
        code = replace(code, captured=list(captured), inputs=list(given))
        return Closure(list(captured.values()), code), list(given.values())

    def run(self, apply: Callable[..., Any], *args: Any) -> Any:
        """The function's results, with each equation computed as `apply(eqn, *args)`."""
        results = self.code.run([*self.captured, *jax.tree.leaves(args)], apply)
        return jax.tree.unflatten(self.code.structure, results)

    def __call__(self, *args: Any, rules: Rules | None = None) -> Any:
        return self.run(partial(_apply, rules) if rules else bind, *args)


@compat.complete_scans()
def trace(function: Callable[..., Any], *args: Any) -> Closure:
    """The function, traced for `args`, which may be arrays or their types."""
    closed, results = jax.make_jaxpr(function, return_shape=True)(*args)
    return Closure.of(closed, jax.tree.structure(results))


def body_of(eqn: JaxprEqn) -> Closure:
    """The function of the only jaxpr that an equation holds."""
    (jaxpr,) = inner_jaxprs(eqn)
    return Closure.of(jaxpr)


def _apply(rules: Rules, eqn: JaxprEqn, *args: Any) -> Any:
    rule = rules.get(compat.primitive_of(eqn))
    return rule(eqn, *args) if rule else bind_inner(rules, eqn, *args)


def bind_inner(rules: Rules, eqn: JaxprEqn, *args: Any) -> Any:
    """`bind`, with the rules applied inside the equation, but not to the equation itself."""
    jaxprs = inner_jaxprs(eqn)
    inner = (compat.primitive_of(x) for jaxpr in jaxprs for x in all_eqns(jaxpr.eqns))
    # An open loop's body was transformed before the loop got its derivative.
    if not jaxprs or is_open_loop(jaxprs[0]) or rules.keys().isdisjoint(inner):
        return bind(eqn, *args)
    return bind_through(with_rules(rules), eqn, *args)


def with_rules(rules: Rules) -> Replay:
    """The replay that applies the rules."""
    return lambda function, *args: function(*args, rules=rules)


def bind_through(replay: Replay, eqn: JaxprEqn, *args: Any) -> Any:
    """`bind`, with each jaxpr of the equation replayed. A call is inlined."""
    primitive = compat.primitive_of(eqn)
    if primitive in CALLS:
        return replay(body_of(eqn), *args)
    return _WRAPPERS.get(primitive.name, _with_new_jaxprs)(replay, eqn, *args)


def _with_new_jaxprs(replay: Replay, eqn: JaxprEqn, *args: Any) -> Any:
    """`bind_through` for branches, loops and every other primitive that is not in `_WRAPPERS`."""

    def retraced(value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
            return jax.tree.map(retraced, value)
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        body = Closure.of(value)
        closed = jax.make_jaxpr(partial(replay, body))(*(var.aval for var in body.code.inputs))
        return closed if isinstance(value, ClosedJaxpr) else closed.jaxpr

    if _is_device_program(eqn):
        return bind(eqn, *args)
    return bind(eqn, *args, **{name: retraced(value) for name, value in eqn.params.items()})


def _is_device_program(eqn: JaxprEqn) -> bool:
    """Whether an equation is like a Pallas kernel, which cannot lower the package's primitives."""

    def has_reference(atoms: Sequence[Any]) -> bool:
        return any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in atoms)

    inputs = [var for jaxpr in inner_jaxprs(eqn) for var in Closure.of(jaxpr).code.inputs]
    return has_reference(inputs) and not has_reference(eqn.invars)


def _checkpoint(replay: Replay, eqn: JaxprEqn, *args: Any) -> Any:
    options = {name: compat.params_of(eqn)[name] for name in ("policy", "prevent_cse")}
    return jax.checkpoint(lambda *xs: replay(body_of(eqn), *xs), **options)(*args)


def _shard_map(replay: Replay, eqn: JaxprEqn, *args: Any) -> Any:
    options = compat.shard_map_options(eqn)
    return jax.shard_map(lambda *xs: tuple(replay(body_of(eqn), *xs)), **options)(*args)


def _custom_jvp(replay: Replay, eqn: JaxprEqn, *args: Any) -> Any:
    """`bind_through` for a `jax.custom_jvp`. It keeps its derivative, which is replayed too."""
    function = jax.custom_jvp(lambda replay, args: replay(body_of(eqn), *args))

    @partial(function.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        (replay, args), types = primals, [atom.aval for atom in eqn.invars]
        moving = {i: t for i, t in enumerate(tangents[1]) if not isinstance(t, SymbolicZero)}
        jvp = trace(partial(jvp_of_some, partial(bind, eqn)), types, {i: types[i] for i in moving})
        return replay(jvp, *args, *moving.values())

    return function(_as_tree(replay), list(args))


def through_custom_vjp(
    replay: Replay, eqn: JaxprEqn, *args: Any, backward: Replay | None = None
) -> Any:
    """`bind_through` for a `jax.custom_vjp`, whose backward pass may have a replay of its own."""

    def forward(replays: Any, args: Sequence[Any]) -> Any:
        replay, backward = jax.tree.map(lambda x: x.value, replays)
        moving = [i for i, x in enumerate(args) if x.perturbed]
        vjp = partial(linearized, partial(bind, eqn), moving, transposed=True)
        traced = trace(vjp, *(atom.aval for atom in eqn.invars))
        results, pull_back = replay(traced, *(x.value for x in args))
        return results, (backward, pull_back)

    def pull(residuals: tuple[Replay, Closure], cotangents: Sequence[Any]) -> Any:
        backward, pull_back = residuals
        floats = filter(is_inexact, cotangents)
        given = (jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in floats)
        (found,) = backward(pull_back, *given)
        return None, [found.get(i) for i in range(len(args))]

    function = jax.custom_vjp(lambda replays, args: replays[0](body_of(eqn), *args))
    function.defvjp(forward, pull, symbolic_zeros=True)
    return function((_as_tree(replay), _as_tree(backward or replay)), list(args))


def _as_tree(replay: Replay) -> Partial:
    """The replay as an argument, since a custom derivative may close over no traced value."""
    return replay if isinstance(replay, Partial) else Partial(replay)


_WRAPPERS: dict[str, Callable[..., Any]] = {
    primitives.custom_jvp_call_p.name: _custom_jvp,
    primitives.custom_vjp_call_p.name: through_custom_vjp,
    primitives.remat_p.name: _checkpoint,
    "shard_map": _shard_map,
}
"""The primitives that are made anew by their public functions."""


def linearized(
    function: Callable[..., Any], moving: Sequence[int], *args: Any, transposed: bool = False
) -> tuple[list[Any], Closure]:
    """The results of a flat function, and its linear part for the arguments at `moving`.

    The linear part takes their tangents to those of the inexact results, as dicts by position.
    If `transposed`, it takes cotangents the other way.
    """

    def of_moving(moved: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
        results = function(*(moved.get(i, x) for i, x in enumerate(args)))
        return {i: y for i, y in enumerate(results) if is_inexact(y)}, results

    moved = {i: args[i] for i in moving}
    differentiate = jax.vjp if transposed else jax.linearize
    floats, linear, results = differentiate(of_moving, moved, has_aux=True)  # type: ignore[operator]
    return results, trace(linear, floats if transposed else moved)


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
