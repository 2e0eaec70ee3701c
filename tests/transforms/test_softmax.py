"""A softmax's gradient keeps only its result, and is the one that the chain rule gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax.numerics.reductions import softmax
from onnx2jax.numerics.sequences.attention import probabilities
from onnx2jax.transforms.jaxprs import trace
from onnx2jax.transforms.safe_gradients import guarded
from onnx2jax.transforms.softmax import with_softmax_slopes
from tests.helpers.onnx_models import assert_close, normal, parse


def replaced(p, fill=0.0):
    return jnp.where(jnp.isnan(p), fill, p)


def over(total):
    return lambda x: (weights := jnp.exp(x - 1)) * (1 / total(weights))


# A function, how many softmaxes it has, and how many of those are always finite.
FUNCTIONS = {
    "rows": (softmax, 1, 0),
    "columns": (lambda x: softmax(x, 0), 1, 0),
    "attention": (probabilities, 1, 0),
    "guarded": (lambda x: replaced(softmax(x)), 2, 1),
    "another_fill": (lambda x: replaced(softmax(x), np.inf), 1, 0),
    "another_test": (lambda x: jnp.where(jnp.isnan(x), 0.0, softmax(x)), 1, 0),
    "crossed": (over(lambda w: w.sum(1)[None]), 0, 0),
    "another_sum": (over(lambda w: (w * w).sum(1, keepdims=True)), 0, 0),
    "floor": (over(lambda w: jnp.where((t := w.sum(1, keepdims=True)) < 1, 1, t)), 0, 0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_are_those_of_the_chain_rule(name):
    (function, count, finite), x = FUNCTIONS[name], normal(3, 3)
    code = trace(function, x).code
    derived, found = with_softmax_slopes(code)
    assert (len(derived.eqns) - len(code.eqns), len(found)) == (count, finite)

    def derivatives(f):
        return jax.jacfwd(f)(x), jax.jacrev(f)(x), jax.hessian(lambda x: (f(x) ** 3).sum())(x)

    ours = jax.jit(lambda: derivatives(lambda x: guarded(trace(function, x), {}, x)))
    assert_close(ours(), jax.jit(lambda: derivatives(function))(), 1e-4)


EXPORTED = """g (float[1, 1, 48, 48] x, float[1, 1, 48, 2] v) => (y) <float[1] zero = {0}> {
    q = Softmax(x)  bad = IsNaN(q)  p = Where(bad, zero, q)  y = MatMul(p, v) }"""


def test_an_exporters_guarded_softmax_keeps_neither_scores_nor_mask():
    model, x, v = onnx2jax.convert(parse(EXPORTED)), normal(1, 1, 48, 48), normal(1, 1, 48, 2)
    kept = [a for a in jax.tree.leaves(jax.vjp(model, x, v)[1]) if a.size >= x.size]
    assert kept
    assert_close(kept, [jax.nn.softmax(x)] * len(kept))


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_a_row_that_the_guard_replaces_has_no_gradient(odd):
    model, x, v = onnx2jax.convert(parse(EXPORTED)), normal(1, 1, 48, 48), normal(1, 1, 48, 2)
    want = jax.grad(lambda x, v: ((jax.nn.softmax(x[..., 1:, :]) @ v) ** 2).sum(), (0, 1))(x, v)
    slopes = jax.grad(lambda x, v: ((model(x, v)) ** 2).sum(), (0, 1))
    x = np.where(np.arange(48)[:, None] == 0, np.float32(odd), x)
    for call in (slopes, jax.jit(slopes)):
        assert_close(call(x, v), want, 1e-4)
