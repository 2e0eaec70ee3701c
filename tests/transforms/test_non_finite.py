"""The guard spares only products whose gradient shows a NaN that is used in any case."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from onnx2jax.numerics.elementwise import gelu, relu
from onnx2jax.numerics.normalization import layer_norm, rms_norm
from onnx2jax.numerics.sequences.attention import probabilities
from onnx2jax.transforms import non_finite, safe_gradients
from onnx2jax.transforms.jaxprs import trace
from tests.helpers.onnx_models import assert_close, normal

SIDE = 4


def spelled_out_norm(x):
    centred = x - x.mean(1, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(1, keepdims=True) + 1e-2)


def reshaped_norm(x, shape):
    return x * (1 / jnp.sqrt((x**2).mean(1).reshape(shape) + 1e-2))


def straight_through(x):
    function = jax.custom_jvp(jnp.tanh)
    function.defjvps(lambda dx, *_: dx)
    return function(x)


# Each step takes the two latest values and a matrix of weights, and treats each row alone.
TELLING = {
    "softmax": lambda x, *_: probabilities(x),
    "layer_norm": lambda x, _, w: layer_norm(x, w[0], w[1], 1, 1e-2),
    "rms_norm": lambda x, _, w: rms_norm(x, w[0], 1, 1e-2),
    "spelled_out_norm": lambda x, *_: spelled_out_norm(x),
    "reshaped_norm": lambda x, *_: reshaped_norm(x, (SIDE, 1)),
    "tanh": lambda x, *_: jnp.tanh(x),
    "normalised_sum": lambda x, y, _: spelled_out_norm(gelu(x, False) + y),
    "call": lambda x, *_: jax.jit(spelled_out_norm)(x),
}
SILENT = {
    "sum": lambda x, y, _: x + y,
    "gate": lambda x, y, _: x * jnp.tanh(y),
    "product": lambda x, _, w: x @ w,
    "choice": lambda x, y, _: jnp.where(np.arange(SIDE) % 2, x, y),
    "relu": lambda x, *_: relu(x),
    "gelu": lambda x, *_: gelu(x, False),
    "custom": lambda x, *_: straight_through(x),
    "beside_a_norm": lambda x, *_: x + spelled_out_norm(x),
    "by_another_norm": lambda x, y, _: x * lax.rsqrt((y**2).sum(1, keepdims=True) + 1),
    "by_one_entry": lambda x, *_: x * lax.rsqrt(x[:, :1] ** 2 + 1),
    "shifted_factor": lambda x, *_: x * (lax.rsqrt(x**2 + 1) + 1),
    "inverse_divisor": lambda x, *_: x / (1 / (x**2 + 1) + 1),
    "branch": lambda x, y, w: lax.cond(w[0, 0] > 0, jnp.tanh, jnp.negative, x),
    "exchange": lambda x, y, w: lax.scan(
        lambda s, _: ((jnp.tanh(s[1]), s[0] @ w), None), (x, y), length=3
    )[0][1],
}
MISALIGNED = {
    "reshaped_across": lambda x, *_: reshaped_norm(x, (1, SIDE)),
    "by_columns": lambda x, *_: x * lax.rsqrt((x**2).sum(0)[:, None] + 1),
}
STEPS = TELLING | SILENT


@pytest.mark.parametrize("name", STEPS | MISALIGNED)
def test_a_product_is_telling_before_a_norm_or_a_curve(name):
    step, x = (STEPS | MISALIGNED)[name], normal(SIDE, SIDE)
    code = trace(lambda x, w: step(x @ w, x, w), x, x).code
    assert (code.eqns[0].outvars[0] in non_finite.telling_in(code)) == (name in TELLING)


def test_a_body_is_read_once_however_often_it_is_called(monkeypatch):
    block, x, reads = jax.jit(lambda x, w: spelled_out_norm(x @ w)), normal(SIDE, SIDE), []
    for name in ("_are_silent", "variables"):
        function = getattr(non_finite, name)
        monkeypatch.setattr(non_finite, name, lambda *a, f=function: reads.append(f) or f(*a))

    def count(depth):
        code = trace(lambda x, w: [x := block(x, w) for _ in range(depth)][-1], x, x).code
        reads.clear()
        non_finite.data_in(code), non_finite.telling_in(code)
        return len(reads)

    assert count(50) - count(10) <= 40


def network(seed):
    """A function of weights and rows: products, each followed by some random steps."""
    rng = np.random.default_rng(seed)
    layers = [rng.choice(list(STEPS), rng.integers(1, 3)) for _ in range(3)]

    def run(weights, x):
        for w, names in zip(weights, layers, strict=True):
            x, y = x @ w, x
            for name in names:
                x, y = STEPS[name](x, y, w), x
        return x

    return run


def gradient_of(function):
    def guarded(weights, x):
        return safe_gradients.guarded(trace(lambda x: function(weights, x), x), {}, x)

    return jax.jit(lambda weights, x, dy: jax.vjp(guarded, weights, x)[1](dy))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sampled(6)
def test_random_networks_have_the_gradients_of_the_full_guard(seed, monkeypatch):
    function, rng = network(seed), np.random.default_rng(seed)
    weights, x, dy = list(normal(3, SIDE, SIDE, seed=seed)), *normal(2, SIDE, SIDE, seed=seed + 1)
    dy = dy * np.float32([[0], [0], [1], [1]])

    def spoilt(rows):
        odd = rng.choice(np.float32([np.nan, np.inf, -np.inf]), x.shape)
        return np.where((rng.random(x.shape) < 0.4) & np.isin(range(SIDE), rows)[:, None], odd, x)

    unused = [(spoilt([0, 1]), dy) for _ in range(4)]
    used = [(spoilt([1, 2]), dy * (rng.random(x.shape) < 0.5)) for _ in range(12)]
    ours = gradient_of(function)
    got = [ours(weights, *case) for case in unused + used]
    monkeypatch.setattr(safe_gradients, "telling_in", lambda code: set())
    full = gradient_of(function)

    def nan_for_infinity(tree):
        return jax.tree.map(lambda x: np.where(np.isfinite(x), x, np.nan), tree)

    want = [full(weights, *case) for case in unused + used]
    assert_close(nan_for_infinity(got), nan_for_infinity(want), 1e-4)
    plain = jax.jit(lambda: jax.vjp(function, weights, x)[1](dy))()
    assert_close(got[: len(unused)], [plain] * len(unused), 1e-4)
