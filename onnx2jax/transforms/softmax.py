"""Finds each softmax in a jaxpr, and takes its derivative from its result alone.

The chain rule would also keep the scores, and for an exporter's `Where(IsNaN(p), 0, p)` a mask as
large. A custom derivative from the start would hide the equations from long attention and padding.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var

from onnx2jax.jax_support.equations import CALLS, variables
from onnx2jax.transforms.jaxprs import Code, body_of, trace


def with_softmax_slopes(code: Code) -> tuple[Code, set[Var]]:
    """The code with a custom derivative after each softmax, and those that are always finite."""
    steps, eqns, finite = _Steps(code), [], set[Var]()
    for eqn in code.eqns:
        var = eqn.outvars[0] if len(eqn.outvars) == 1 else None
        guarded = steps.softmax(steps.under_guard(var))
        if not (softmax := guarded or steps.softmax(var)):
            eqns.append(eqn)
            continue
        scores, axes = softmax
        (call,) = trace(partial(_with_slope, axes), scores.aval, eqn.outvars[0].aval).code.eqns
        (value,) = variables(call.invars[1:])
        call = call.replace(invars=[scores, value], outvars=eqn.outvars)
        eqns += [eqn.replace(outvars=[value]), call.replace(source_info=eqn.source_info)]
        finite.update(eqn.outvars if guarded else ())
    return replace(code, eqns=eqns), finite


@partial(jax.custom_jvp, nondiff_argnums=[0])
def _with_slope(axes: Sequence[int], scores: Array, p: Array) -> Array:
    return p


@_with_slope.defjvp
def _(axes: Sequence[int], primals: Any, tangents: Any) -> tuple[Array, Array]:
    p, tangent = _with_slope(axes, *primals), tangents[0]
    weighed = p * tangent
    # This is `p * (tangent - sum)`. XLA makes one GPU kernel only of a value less its own sum.
    rest = tangent - weighed
    return p, p * (rest + (weighed - weighed.sum(axes, keepdims=True)))


class _Softmax(NamedTuple):
    scores: Var  # With their maximum taken off.
    axes: tuple[int, ...]


class _Steps:
    """Looks up how values of some code were computed. `None` stands for one that is not there."""

    def __init__(self, code: Code) -> None:
        self.known = code.known
        self.producers = {var: eqn for eqn in code.eqns for var in eqn.outvars}

    def softmax(self, p: Any) -> _Softmax | None:
        """What `p` is the softmax of, if it is `weights * (1 / total)` of such exponentials."""
        weights, inverse = self.operands(p, "mul", 2)
        (scores,), (one, divisor) = self.operands(weights, "exp"), self.operands(inverse, "div", 2)
        # Attention divides a row of zeros by 1.
        is_empty, unit, total = self.choice(divisor)
        tested, zero = self.operands(is_empty, "eq", 2)
        is_spared = tested is total and self.equals(zero, 0) and self.equals(unit, 1)
        spread = self.eqn(total if is_spared else divisor, "broadcast_in_dim")
        summed = spread and self.eqn(spread.invars[0], "reduce_sum")
        if not (spread and summed and summed.invars[0] is weights and self.equals(one, 1)):
            return None
        axes, kept = summed.params["axes"], spread.params["broadcast_dimensions"]
        is_aligned = sorted([*axes, *kept]) == list(range(p.aval.ndim)) and p.aval == weights.aval
        is_shifted = self.eqn(scores, "sub") and jnp.issubdtype(p.aval.dtype, jnp.floating)
        return _Softmax(scores, axes) if is_aligned and is_shifted else None

    def under_guard(self, y: Any) -> Any:
        """The `p` for which `y` is `where(isnan(p), 0, p)`."""
        is_nan, zero, p = self.choice(y)
        is_guard = all(x is p for x in self.operands(is_nan, "ne", 2)) and self.equals(zero, 0)
        return p if is_guard and p.aval == y.aval else None

    def choice(self, y: Any) -> Sequence[Any]:
        """The three operands of the `jnp.where` that gives `y`."""
        call = self.eqn(y, *(call.name for call in CALLS))
        if not (call and len(call.invars) == 3 and len(call.outvars) == 1):
            return [None] * 3
        body = body_of(call).code
        inner, given = _Steps(body), dict(zip(body.inputs, call.invars, strict=True))

        def origin(x: Any) -> Any:
            step = inner.eqn(x, "broadcast_in_dim", "convert_element_type")
            return origin(step.invars[0]) if step else given.get(x) if isinstance(x, Var) else None

        selected = inner.operands(body.outputs[0], "select_n", 3)
        condition, otherwise, chosen = map(origin, selected) if len(selected) == 3 else [None] * 3
        return condition, chosen, otherwise

    def eqn(self, y: Any, *names: str) -> JaxprEqn | None:
        """The equation that gives `y`, if its primitive has one of the names."""
        eqn = self.producers.get(y) if isinstance(y, Var) else None
        return eqn if eqn and eqn.primitive.name in names else None

    def operands(self, y: Any, name: str, count: int = 1) -> Sequence[Any]:
        return eqn.invars if (eqn := self.eqn(y, name)) else [None] * count

    def equals(self, x: Any, number: float) -> bool:
        """Whether `x` is a constant that holds just that number."""
        value = x.val if isinstance(x, Literal) else self.known.get(x)
        return value is not None and np.size(value) == 1 and np.asarray(value).item() == number
