"""Pads the node suite's inputs with NaN. Values and gradients must be those of the plain call."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Padded
from onnx2jax.errors import DynamicShapeError
from onnx2jax.model.model import parts_of
from onnx2jax.sizes.padded import cut_or_padded
from tests.helpers.onnx_suite import is_float, node_cases, reason_for, sample

KEY = jax.random.key(0)
REFUSALS = DynamicShapeError, UserWarning

# Why the operators of these cases cannot be bounded along the axis that the test picks.
UNBOUNDED = {
    "the axis must have one size, or a multiple of one": [
        "affine_grid_*",
        "attention_local_window_gqa_rank4_mask",
        "basic_deform_conv_*",
        "col2im*",
        "deform_conv_*",
        "dequantizelinear_blocked",
        "dequantizepacked_*",
        "expand_dim_unchanged",
        "linear_attention_*_length_0",
        "lstm_bidirectional",
        "onehot_with_negative_axis",
        "quantizelinear_blocked_symmetric",
        "reshape_reordered_all_dims",
        "scatternd_*_indices",
        "split_2d_uneven_*",
        "split_equal_parts_1d_opset13",
        "unpack_uint32_axis",
    ],
    "a kernel, a transform or a decomposition works along it": [
        "convtranspose*",
        "det_*",
        "dft_opset19",
    ],
    "it decides the number of results or of sort keys": [
        "split_to_sequence_*",
        "unique_sorted_with_negative_axis",
    ],
    "it is scaled with rounding": ["resize_upsample_scales_linear_half_pixel_symmetric"],
    "it is computed on the host": ["image_decoder_*"],
}


def tensors(case):
    return [x for x in case.inputs if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"]


def padded_size(case):
    """One of the first input's sizes. Every axis of that size is padded."""
    sizes = sorted({n for x in tensors(case)[:1] for n in x.shape if n > 1})
    return sizes[zlib.crc32(case.name.encode()) % len(sizes)] if sizes else None


def cases():
    fitting = [c for c in node_cases() if padded_size(c) and len(tensors(c)) == len(c.inputs)]
    chosen = sample(fitting)
    for case in (c for c in fitting if c in chosen):
        reason = reason_for(case, UNBOUNDED)
        marks = [pytest.mark.xfail(reason=reason, raises=REFUSALS)] if reason else []
        yield pytest.param(case, id=case.name, marks=marks)


@pytest.mark.filterwarnings("error:a part of this model")
@pytest.mark.parametrize("case", list(cases()))
@pytest.mark.sampled(40)
def test_padding_reaches_no_value_and_no_gradient(case, x64):
    source = onnx2jax.convert(case.model)
    feeds = {spec.name: x for spec, x in zip(source.inputs, case.inputs, strict=True)}
    fixed = {name: feeds.pop(name) for name in parts_of(source)[0].by_value}
    model = onnx2jax.convert(case.model, constants=fixed, input_shapes=dict.fromkeys(feeds))
    size, floats = padded_size(case), {name: x for name, x in feeds.items() if is_float(x)}

    def grown(x):
        widths = [(0, 3 * (n == size)) for n in x.shape]
        return np.pad(x, widths, constant_values=np.nan if is_float(x) else 99) if widths else x

    def loss(floats, others, n):
        """Each output is weighted by position, so that a misplaced gradient shows."""
        given = {
            name: Padded(x, axes)
            if (axes := {a: n for a, m in enumerate(feeds[name].shape) if m == size})
            and n is not None
            else x
            for name, x in (others | floats).items()
        }
        results, total = model.run(given, rng=KEY), 0.0
        for y in filter(lambda y: jnp.issubdtype(y.dtype, jnp.floating), jax.tree.leaves(results)):
            weights = jnp.cos(sum((a + 1) * i for a, i in enumerate(jnp.indices(y.shape))))
            total += jnp.sum(jnp.where(jnp.isfinite(y), y, 0).astype(float) * weights)
        return total, results

    gradient = jax.grad(loss, has_aux=True)
    if not any(node.rule.sized for node in parts_of(model)[0].graph.nodes):
        gradient = jax.jit(gradient)
    slopes, got = gradient(*jax.tree.map(grown, (floats, feeds)), size)
    want_slopes, want = gradient(floats, feeds, None)
    is_padded = lambda y: isinstance(y, Padded)  # noqa: E731
    for y in filter(is_padded, jax.tree.leaves(got, is_padded)):
        zeros = cut_or_padded(np.asarray(y.trim()), y.array.shape).astype(complex)
        assert y.array.dtype.itemsize == 1 or np.array_equal(y.array, zeros, equal_nan=True)
    got = jax.tree.map(lambda y: y.trim() if is_padded(y) else y, got, is_leaf=is_padded)
    want_slopes = {name: cut_or_padded(x, slopes[name].shape) for name, x in want_slopes.items()}
    for a, b in zip(*map(jax.tree.leaves, ((got, slopes), (want, want_slopes))), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        tolerance = 1e-4 if a.dtype.itemsize > 2 else 2e-2
        np.testing.assert_allclose(
            *(np.asarray(x).astype(complex) for x in (a, b)), tolerance, tolerance
        )
