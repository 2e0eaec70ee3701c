"""Batches of products with few rows, as in one token's attention."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse

TURNED = "t = Transpose<perm = [0, 1, 3, 2]>(b)  y = MatMul(a, t)"
CASES = {
    "scores": (TURNED, (2, 3, 1, 16), (2, 3, 50, 16)),
    "scaled keys": (
        "t = Transpose<perm = [0, 2, 3, 1]>(b)  s = Add(t, t)  y = MatMul(a, s)",
        (1, 4, 3, 24),
        (1, 45, 4, 24),
    ),
    "values": ("y = MatMul(a, b)", (2, 3, 2, 64), (2, 3, 64, 20)),
    "values in fours": ("y = MatMul(a, b)", (6, 1, 60), (6, 60, 16)),
    "einsum": ('y = Einsum<equation = "hgqd,khd->hgqk">(a, b)', (3, 2, 2, 32), (50, 3, 32)),
}
LEFT_TO_XLA = {
    "an odd depth": (TURNED, (2, 3, 1, 15), (2, 3, 50, 15)),
    "an odd length": ("y = MatMul(a, b)", (2, 3, 2, 63), (2, 3, 63, 20)),
    "many rows": (TURNED, (2, 3, 9, 16), (2, 3, 50, 16)),
}


def example(body, *shapes):
    a, b = (",".join(map(str, shape)) for shape in shapes)
    proto = parse(f"g (float[{a}] a, float[{b}] b) => (y) {{ {body} }}")
    return proto, {name: normal(*shape) / 2 for name, shape in zip("ab", shapes, strict=True)}


def has_product(function, *args, platform="cpu"):
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))
    return "stablehlo.dot_general" in lowered.as_text()


@pytest.mark.parametrize("case", CASES | LEFT_TO_XLA)
def test_values(case):
    proto, feeds = example(*(CASES | LEFT_TO_XLA)[case])
    assert_matches(proto, feeds)
    assert has_product(onnx2jax.convert(proto).__call__, feeds) == (case in LEFT_TO_XLA)


@pytest.mark.parametrize("case", CASES)
def test_transformations_agree_with_the_plain_product(case):
    proto, feeds = example(*CASES[case])
    (a, b), plain = feeds.values(), onnx2jax.convert(proto, optimise=False)
    both = np.stack([a, -a], 1), np.stack([b, 2 * b])

    def results(model):
        mapped = [((1, 0), both), ((1, None), (both[0], b)), ((None, 0), (a, both[1]))]
        slopes = jax.grad(lambda a, b: (model(a, b) ** 2).mean(), (0, 1))(a, b)
        return [*slopes, *(jax.vmap(model, axes)(*args) for axes, args in mapped)]

    model = onnx2jax.convert(proto)
    for got, want in zip(jax.jit(results)(model), results(plain), strict=True):
        assert_close(got, want)
    assert not has_product(jax.vmap(model, (1, 0)), *both)
    assert has_product(jax.vmap(model, (1, 0)), *both, platform="cuda")


def test_keys_that_pass_reshapes_are_read_along_their_rows():
    body = """flat = Constant<value_ints = [6, 48, 16]>()
        back = Constant<value_ints = [2, 3, 16, 48]>()
        r = Reshape(b, flat)  t = Transpose<perm = [0, 2, 1]>(r)  s = Reshape(t, back)
        y = MatMul(a, s)"""
    proto, feeds = example(body, (2, 3, 1, 16), (2, 3, 48, 16))
    assert_matches(proto, feeds)
    assert "2x3x48x1x2x8xf32" in jax.jit(onnx2jax.convert(proto).__call__).lower(feeds).as_text()
