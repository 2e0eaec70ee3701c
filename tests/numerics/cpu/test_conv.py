"""Each CPU lowering of a convolution against XLA's own operation."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnx2jax.numerics.cpu.conv import methods, winograd
from onnx2jax.numerics.preparation import Prepared, for_platform
from onnx2jax.numerics.spatial.conv import (
    Filter,
    absorbing_conv,
    convolve,
    patch_product,
    plain_conv,
    plain_conv_transpose,
)
from onnx2jax.numerics.spatial.windows import Window

# The input's shape, the kernel's shape, and then stride, padding and dilation for every axis.
CASES = {
    "pointwise": ((2, 5, 6, 8), (1, 1, 8, 4), 1, (0, 0), 1),
    "pointwise with a stride": ((2, 5, 6, 8), (1, 1, 8, 4), 2, (1, 0), 1),
    "patches": ((2, 9, 7, 3), (3, 3, 3, 4), 3, (0, 1), 1),
    "narrow image": ((2, 7, 8, 5), (3, 2, 5, 4), 2, (1, 2), 1),
    "wide image": ((1, 4, 30, 3), (3, 3, 3, 8), 1, (1, 1), 1),
    "first layer": ((2, 9, 52, 3), (5, 4, 3, 6), 2, (1, 2), 2),
    "wide image with many channels": ((1, 4, 30, 9), (3, 3, 9, 8), 1, (1, 1), 1),
    "large pointwise kernel": ((2, 3, 2, 512), (1, 1, 512, 520), 1, (0, 0), 1),
    "large kernel": ((2, 9, 9, 128), (3, 3, 128, 260), 2, (1, 1), 1),
    "few outputs": ((2, 40, 16), (7, 16, 2), 1, (3, 3), 2),
    "depthwise": ((2, 9, 8, 6), (3, 3, 1, 6), 2, (0, 1), 1),
    "depthwise, dilated, with a multiplier": ((2, 11, 3), (4, 1, 6), 1, (2, 3), 2),
    "depthwise in 3-D": ((1, 4, 3, 5, 2), (2, 2, 3, 1, 2), 1, (1, 0), 1),
    "depthwise in pieces": ((2, 12, 13, 3), (10, 9, 1, 6), 2, (4, 5), 1),
    "one channel in dilated pieces": ((2, 150, 1), (67, 1, 1), 3, (9, 0), 2),
    "large window": ((1, 12, 11, 2), (9, 8, 2, 3), 1, (1, 2), 1),
    "groups in pieces": ((1, 70, 32), (66, 16, 4), 1, (1, 2), 1),
    "groups in 3-D": ((2, 6, 5, 4, 4), (3, 2, 2, 2, 6), 2, (1, 2), 2),
    "idle taps": ((2, 2, 9, 4), (5, 5, 1, 4), 1, (4, 5), 2),
    "idle taps with a stride": ((2, 1, 3, 4), (5, 6, 4, 3), 2, (2, 3), 1),
    "groups": ((2, 6, 5, 12), (3, 3, 2, 18), 2, (1, 1), 1),
    "long phases": ((2, 200, 16), (11, 16, 8), 4, (2, 3), 1),
    "Winograd": ((2, 21, 18, 96), (3, 3, 96, 64), 1, (1, 1), 1),
    "Winograd in groups": ((2, 16, 15, 64), (3, 3, 4, 64), 1, (1, 1), 1),
    "Winograd on one axis": ((1, 200, 1, 96), (5, 1, 96, 96), 1, (0, 0), 1),
    "Winograd in 3-D": ((1, 4, 12, 12, 32), (3, 3, 3, 32, 64), 1, (1, 1), 1),
    "Winograd in dilated pieces": ((2, 301, 96), (11, 96, 64), 1, (15, 14), 3),
    "Winograd on the phases of a stride": ((1, 2000, 64), (43, 64, 64), 4, (13, 9), 1),
}


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def pair(x_shape, w_shape, stride, padding, dilation, transposed=False):
    """Our function of `x` and `w`, and XLA's."""
    rank = len(x_shape) - 2
    at = {"strides": [stride] * rank, "padding": [padding] * rank, "dilations": [dilation] * rank}
    groups = x_shape[-1] // w_shape[-2]
    plain = plain_conv_transpose if transposed else plain_conv
    window = Window.of(w_shape[:-2], **at)

    def ours(x, w, prepared=False):
        filter = Filter(w, window.strides, window.dilations, groups, transposed)
        filter = for_platform(Prepared(filter), "cpu" if prepared else None, True).value
        return convolve(x, filter, window.padding)

    return ours, partial(plain, window=window, groups=groups)


def assert_near(got, want, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, float), np.asarray(b, float)
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())


def with_gradients(function, x, w):
    y, pull_back = jax.vjp(function, x, w)
    return y, pull_back(jnp.asarray(normal(y.shape, 2)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(8)
def test_values_and_gradients(name):
    ours, plain = pair(*CASES[name])
    x, w = normal(CASES[name][0]), normal(CASES[name][1], 1)
    want = jax.jit(partial(with_gradients, plain))(x, w)
    assert_near(jax.jit(partial(with_gradients, ours))(x, w), want)
    lowered = jax.jit(partial(ours, prepared=True)).lower(x, w)
    assert ("_input_at_points" in lowered.as_text()) == name.startswith("Winograd")
    assert_near(lowered.compile()(x, w), want[0])


@pytest.mark.parametrize(
    "name", ["narrow image", "groups in 3-D", "Winograd", "few outputs", "first layer"]
)
@pytest.mark.sampled(4)
def test_large_inputs_go_by_bands(name, monkeypatch):
    x, w = normal(CASES[name][0]), normal(CASES[name][1], 1)
    x = np.concatenate([x, -x[:, 1:]], 1)
    monkeypatch.setattr(methods, "MAX_SCRATCH", 0)
    monkeypatch.setattr(methods, "BAND", x.nbytes // 2)
    ours, plain = (jax.jit(partial(with_gradients, f)) for f in pair(*CASES[name]))
    lowered = ours.lower(x, w)
    assert "stablehlo.while" in lowered.as_text()
    assert_near(lowered.compile()(x, w), plain(x, w))


@pytest.mark.parametrize(
    ("w_shape", "groups", "stride", "dilation"),
    [
        ((150, 1, 6), 1, 70, 1),
        ((7, 2, 2, 4), 2, 3, 2),
        ((4, 5, 1, 3), 3, 3, 1),
        ((2, 3, 2), 1, 5, 7),
    ],
)
@pytest.mark.sampled(2)
def test_transposed_convolutions_with_long_strides(w_shape, groups, stride, dilation):
    sizes = 2, *[4] * (len(w_shape) - 2)
    ours, plain = pair((*sizes, groups * w_shape[-2]), w_shape, stride, (2, -1), dilation, True)
    x, w = normal((*sizes, w_shape[-1])), normal(w_shape, 1)
    want = jax.jit(partial(with_gradients, plain))(x, w)
    assert_near(jax.jit(partial(with_gradients, ours))(x, w), want)
    assert_near(jax.jit(partial(ours, prepared=True))(x, w), want[0])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled(2)
def test_transposed_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank, groups, stride = int(rng.integers(1, 3)), int(rng.integers(1, 3)), 1 + seed % 4
    w_shape = (*rng.integers(1, 6, rank).tolist(), 3, 2 * groups)
    padding = tuple(rng.integers(-1, 3, 2).tolist())
    settings = stride, padding, 1 + (seed in (0, 5))
    ours, plain = pair((2, *[5] * rank, 3 * groups), w_shape, *settings, transposed=True)
    x, w = normal((2, *[5] * rank, 2 * groups)), normal(w_shape, 1)
    assert_near(*(jax.jit(partial(with_gradients, f))(x, w) for f in (ours, plain)))
    assert_near(jax.jit(partial(ours, prepared=True))(x, w), plain(x, w))


@pytest.mark.parametrize("name", ["depthwise", "narrow image"])
@pytest.mark.long
def test_forward_mode_second_derivatives_and_batching(name):
    x, w = normal(CASES[name][0]), normal(CASES[name][1], 1)

    def transformed(function):
        gradient = jax.grad(lambda x, w: jnp.sum(jnp.sin(function(x, w))), (0, 1))
        twice = jax.grad(lambda x, w: sum(jnp.sum(g**2) for g in gradient(x, w)), (0, 1))
        batched = jax.vmap(gradient, (None, 0))(x, jnp.stack([w, -w]))
        return jax.jvp(gradient, (x, w), (x, w)), twice(x, w), batched

    assert_near(*(jax.jit(partial(transformed, f))() for f in pair(*CASES[name])), 1e-4)


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.bfloat16])
@pytest.mark.parametrize(
    "name", ["patches", "depthwise", "groups", "wide image", "groups in pieces"]
)
@pytest.mark.sampled(2)
def test_narrow_types(name, dtype):
    ours, plain = pair(*CASES[name])
    x, w = ((normal(shape) * 30).astype(dtype) for shape in CASES[name][:2])
    assert_near(jax.jit(ours)(x, w), jax.jit(plain)(x, w), 0 if dtype == jnp.int8 else 1e-2)


def by_definition(x, w, window, groups):
    """In float64, and with no term beyond the windows."""
    y, w = 0, np.float64(w).reshape(-1, w.shape[-2], groups, w.shape[-1] // groups)
    for tap, matrix in zip(window.taps(x), w, strict=True):
        tap = np.float64(tap).reshape(*tap.shape[:-1], groups, -1)
        y = y + np.einsum("...gc,cgm->...gm", tap, matrix)
    return y.reshape(*y.shape[:-2], -1)


@pytest.mark.parametrize(
    "name",
    ["Winograd", "groups", "Winograd in dilated pieces", "long phases", "Winograd in groups"],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_odd_entry_spoils_only_the_windows_that_hold_it(name):
    ours, plain = pair(*CASES[name])
    call = jax.jit(jax.vmap(ours, (0, None)))
    x, w = normal(CASES[name][0]), normal(CASES[name][1], 1)
    x[-1, : x.shape[1] // 2] = 0
    for fill, spot in itertools.product([np.nan, -np.inf, 1e20, 3e37, -99999, 1], [0, -1]):
        odd = x.copy()
        odd[spot, *[n // 3 + 1 for n in x.shape[1:]]] = fill
        got, want = call(odd[None], w)[0], by_definition(odd, w, **plain.keywords)
        np.testing.assert_allclose(got, want, 1e-3, 1e-3)
        np.testing.assert_array_equal(got == 0, want == 0)


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        *((name, "cpu") for name in ("pointwise", "depthwise", "groups", "first layer")),
        *((name, "cpu") for name in ("Winograd", "transposed", "transposed with long strides")),
        *((name, "other") for name in ("groups", "transposed")),
    ],
)
def test_an_odd_entry_reaches_a_gradient_only_if_its_results_are_used(name, platform):
    is_transposed = name.startswith("transposed")
    case = ((2, 5, 5, 3), (4, 4, 3, 3), 2 + ("long" in name), (1, 0), 1)
    case = case if is_transposed else CASES[name]
    ours, plain = pair(*case, is_transposed)
    if platform == "other":
        ours = partial(absorbing_conv, plain.func, is_transposed, *plain.keywords.values())
    x, w = normal(case[0]), normal(case[1], 1)
    spot = np.zeros(x.shape, np.float32)
    spot[0, 2:4, 2:4, 1] = 1
    is_unused = np.asarray(plain(spot, np.ones_like(w))) > 0
    dy = normal(is_unused.shape, 2)
    got, want = (jax.jit(lambda x, dy, f=f: jax.vjp(f, x, w)[1](dy)) for f in (ours, plain))
    for fill in (np.nan, np.inf, 1e20):
        odd = np.where(spot, np.float32(fill), x)
        assert_near(got(odd, dy * ~is_unused), want(x, dy * ~is_unused))
    assert np.isnan(got(np.where(spot, np.nan, x), dy)[1]).any()


def test_the_highest_precision_turns_winograd_off():
    x, w = normal((1, 32, 32, 64)), normal((3, 3, 64, 64))
    window = Window.of((3, 3), (1, 1), [(1, 1)] * 2, (1, 1))
    assert winograd.plan(x, w, window, 1, ())
    with jax.default_matmul_precision("highest"):
        assert winograd.plan(x, w, window, 1, ()) is None


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["depthwise", "Winograd"])
def test_other_platforms_get_the_plain_operation(name, platform):
    function = jax.jit(partial(with_gradients, pair(*CASES[name])[0]))
    text = jax.export.export(function, platforms=[platform])(
        *map(normal, CASES[name][:2])
    ).mlir_module()
    assert text.count("stablehlo.convolution") == 3
    assert not any(op in text for op in ("stablehlo.slice", "dot_general", "optimization_barrier"))


@pytest.mark.parametrize("name", ["groups in 3-D", "depthwise, dilated, with a multiplier"])
def test_a_gpu_convolves_integers_as_a_matrix_product(name):
    ours, plain = pair(*CASES[name])
    x, w = ((normal(shape) * 60).astype(np.int8) for shape in CASES[name][:2])
    text = jax.export.export(jax.jit(ours), platforms=["cuda"])(x, w).mlir_module()
    assert "dot_general" in text and "stablehlo.convolution" not in text
    assert_near(jax.jit(partial(patch_product, **plain.keywords))(x, w), plain(x, w), 0)
