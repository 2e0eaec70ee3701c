"""Reads from a trace which tokens a model's attention can see.

Positions and masks are computed. Whatever depends on ids, weights or the cache is unknown, and
counts as 1 where it meets a mask. The first softmax over all tokens is then 0 for the hidden ones.
"""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, primitives

from onnx2jax.decoding.network import Arrays, Network, Row, exact_row
from onnx2jax.jax_support.equations import ELEMENTWISE, bind, is_call, repeat_p, result_type
from onnx2jax.jax_support.faults import watched
from onnx2jax.transforms.jaxprs import Closure, body_of, trace

LARGEST = 2**20
"""Larger arrays are weights, and are not worth computing."""

NEGLIGIBLE = 1e-9
"""A token is hidden if it gets less than this share of the attention."""


def seen_tokens(network: Network, others: Arrays, count: int) -> np.ndarray | None:
    """For `count` new tokens, whether each sees the first token of the cache and the last new one.

    The result's shape is `[count, 2]`. It is `None` if the model has no softmax over its tokens.
    """
    wiring, weights = network.wiring, network.model.weights
    taken = {n for x in jax.tree.leaves((weights, others)) for n in x.shape}
    taken.update(n for pair in wiring.pairs for n in pair.shape)
    total = wiring.places or next(n for n in itertools.count(count + 1) if n not in taken)
    leaves, structure = jax.tree.flatten(network)
    scalars = [x if x.size == 1 and not isinstance(x, jax.core.Tracer) else None for x in leaves]

    def call(unknown: list[Any], row: Row) -> Any:
        known = (
            x if scalar is None else scalar for x, scalar in zip(unknown, scalars, strict=True)
        )
        return jax.tree.unflatten(structure, known)(row, total)

    function = trace(watched(call), leaves, exact_row(network, others, count, total - count))
    softmaxes: list[np.ndarray] = []
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        _Search(total, softmaxes).run(function, [None] * len(function.code.inputs))
    if not softmaxes or softmaxes[0].size % (count * total):
        return None
    shares = softmaxes[0].reshape(-1, count, total)
    return (shares > NEGLIGIBLE * shares.max(-1, keepdims=True)).any(0)[:, [0, -1]]


@dataclasses.dataclass(frozen=True)
class _Search:
    """Evaluates a jaxpr in which `None` is unknown, up to its first softmax over `total` tokens."""

    total: int
    found: list[np.ndarray]

    def run(self, function: Closure, args: Any) -> list[Any]:
        return function.code.run([*[None] * len(function.captured), *args], self._apply)

    def _apply(self, eqn: JaxprEqn, *args: Any) -> Any:
        unknown = [None] * len(eqn.outvars) if eqn.primitive.multiple_results else None
        if self.found:
            return unknown
        if eqn.primitive is primitives.cond_p and args[0] is not None:
            return self.run(Closure.of(eqn.params["branches"][int(args[0])]), args[1:])
        if eqn.primitive is repeat_p:
            return eqn.params["trips"].unrolled(lambda *xs: self.run(body_of(eqn), xs), *args)
        if is_call(eqn):
            return self.run(body_of(eqn), args)
        if eqn.effects or any(getattr(x.aval, "size", 0) > LARGEST for x in eqn.outvars):
            return unknown
        is_softmax = eqn.primitive is primitives.exp_p and self._spans(result_type(eqn))
        if any(x is None for x in args):
            is_masking = eqn.primitive.name in ELEMENTWISE and any(map(self._spans, args))
            if not (is_masking or is_softmax):
                return unknown
            ones = (jnp.ones(var.aval.shape, var.aval.dtype) for var in eqn.invars)  # type: ignore[attr-defined]
            args = tuple(one if x is None else x for x, one in zip(args, ones, strict=True))
        result = bind(eqn, *args)
        if is_softmax:
            self.found.append(np.asarray(result, np.float64))
        return result

    def _spans(self, x: Any) -> bool:
        return getattr(x, "shape", ())[-1:] == (self.total,)
