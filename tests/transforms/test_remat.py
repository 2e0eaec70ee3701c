"""`remat=True` changes what a gradient keeps, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals

import onnx2jax
from onnx2jax import Padded
from tests.helpers.onnx_models import assert_close, normal, parse

WIDTH, WIDE = 8, 96
X = normal(40, WIDTH)


def block(x, y, i):
    return f"""a{i} = MatMul({x}, up{i}) b{i} = Tanh(a{i}) c{i} = Mul(a{i}, b{i})
        t{i} = Transpose(down{i}) d{i} = MatMul(c{i}, t{i}) {y} = Add({x}, d{i})"""


def weights(count):
    names = [f"{side}{i}" for i in range(count) for side in ("up", "down")]
    return {name: normal(WIDTH, WIDE, seed=i) / 12 for i, name in enumerate(names)}


def stack(count=6):
    blocks = " ".join(block(f"x{i}", f"x{i + 1}", i) for i in range(count))
    kind = f"float[n, {WIDTH}]"
    return parse(f"g ({kind} x0) => ({kind} x{count}) {{ {blocks} }}", **weights(count))


def loop(condition='""'):
    kind = f"float[n, {WIDTH}]"
    body = f"(int64 i, bool c, {kind} h) => (bool c2, {kind} h2) {{ c2 = Identity(c)"
    text = f"y = Loop(trips, {condition}, x) <body = b {body} {block('h', 'h2', 0)} }}>"
    return parse(f"g ({kind} x) => ({kind} y) {{ {text} }}", trips=np.int64(5), **weights(1))


def branch():
    kind, blocks = f"float[n, {WIDTH}]", f"{block('x', 'h', 0)} {block('h', 't', 1)}"
    text = f"""s = ReduceMax<keepdims = 0>(x) c = Greater(s, zero)
        y = If(c) <then_branch = a () => ({kind} t) {{ {blocks} }},
                   else_branch = b () => ({kind} e) {{ e = Neg(x) }}>"""
    return parse(f"g ({kind} x) => ({kind} y) {{ {text} }}", zero=np.float32(0), **weights(2))


def loss(params, x, model):
    y = model.apply(params, x)
    return (getattr(y, "array", y) ** 2).mean()


@pytest.mark.parametrize("build", [stack, loop, branch])
@pytest.mark.sampled(3)
def test_values_and_gradients_are_the_same_and_nothing_wide_is_kept(build, capsys):
    results, kept = [], []
    for remat in (False, True):
        model = onnx2jax.convert(build(), remat=remat)
        results.append(jax.jit(jax.value_and_grad(loss, (0, 1)))(model.params, X, model))
        print_saved_residuals(loss, model.params, X, model)
        kept.append(f"{len(X)},{WIDE}]" in capsys.readouterr().out)
    assert_close(*results)
    assert kept == [True, False]


@pytest.mark.long
def test_padding_and_second_derivatives():
    padded = Padded(np.where(np.arange(40)[:, None] < 7, X, np.nan), {0: 7})

    def curvature(model):
        gradient = jax.grad(lambda params: loss(params, padded, model))
        return jax.jvp(gradient, (model.params,), (model.params,))

    assert_close(*(curvature(onnx2jax.convert(stack(3), remat=r)) for r in (False, True)))


def test_a_value_that_is_not_selected_gives_no_nan_across_pieces():
    text = f"""g (float[n, {WIDTH}] x) => (float[n, {WIDTH}] y) {{
        x0 = Log(x) {block("x0", "x1", 0)} {block("x1", "x2", 1)}
        least = ReduceMin(x, axes) ok = Greater(least, zero) y = Where(ok, x2, zero)
    }}"""
    proto = parse(text, axes=np.int64([1]), zero=np.float32(0), **weights(2))
    x = np.abs(X) * np.where(np.arange(40)[:, None] % 2, 1, -1).astype(np.float32)
    models = [onnx2jax.convert(proto, remat=remat) for remat in (False, True)]
    want, got = (jax.grad(loss, (0, 1))(model.params, x, model) for model in models)
    assert all(jnp.isfinite(g).all() for g in jax.tree.leaves(got))
    assert_close(got, want)


@pytest.mark.optimised
def test_the_compiled_gradient_needs_less_memory():
    def scratch(remat):
        model = onnx2jax.convert(stack(12), remat=remat)
        lowered = jax.jit(jax.grad(loss)).lower(model.params, normal(2000, WIDTH), model)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(True) < 0.4 * scratch(False)
