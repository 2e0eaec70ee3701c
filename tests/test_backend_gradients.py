"""Every differentiable operator of the onnx package's node suite, against finite differences.

Each case is rewritten to float64, and its inputs are moved a little, off any kinks and ties.
"""

import dataclasses
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import onnx2jax
from onnx2jax.errors import DynamicShapeError
from onnx2jax.model import program_of
from tests.onnx_suite import is_float, node_cases, parameters

FAILURES = {
}

FLOATS = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "stash_type", "softmax_precision", "precision"}
STEP, TOLERANCE = 1e-6, 1e-5


def is_wide_float(x):
    return is_float(x) and x.itemsize > 1


def make_double(message):
    """Turns each float of 16 bits or more in a protobuf message into float64."""
    if isinstance(message, TensorProto):
        if message.data_type in FLOATS:
            wide = numpy_helper.to_array(message).astype(np.float64)
            message.CopyFrom(numpy_helper.from_array(wide, message.name))
    elif isinstance(message, onnx.TypeProto.Tensor):
        message.elem_type = TensorProto.DOUBLE if message.elem_type in FLOATS else message.elem_type
    elif isinstance(message, onnx.AttributeProto) and message.name in TYPE_ATTRIBUTES:
        message.i = TensorProto.DOUBLE if message.i in FLOATS else message.i
    else:
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    make_double(part)


def operator_cases():
    """The cases from floats to floats, less those that differ only in their values or widths."""
    cases = {}
    for case in node_cases():
        ends = [jax.tree.leaves(case.inputs), jax.tree.leaves(case.outputs)]
        if "_expanded" in case.name or not all(
            any(is_wide_float(x) and x.size for x in arrays) for arrays in ends
        ):
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        make_double(model)
        model.graph.name = "double"
        others = [x.tolist() for x in ends[0] if isinstance(x, np.ndarray) and not is_float(x)]
        key = model.SerializeToString(), repr(others)
        cases.setdefault(key, dataclasses.replace(case, model=model))
    return list(cases.values())


def moving_inputs(case, model):
    """The positions of the float inputs, less any that decide a size."""
    by_value = program_of(model).by_value
    return [
        i
        for i, (spec, x) in enumerate(zip(model.inputs, case.inputs, strict=True))
        if spec.name not in by_value and any(map(is_wide_float, jax.tree.leaves(x)))
    ]


def nudged(x, rng):
    """An ordinary point near `x`: finite, of moderate size, and without zeros or ties."""
    x = x.astype(np.float64)
    x = np.where(np.abs(x) < 1e3, x, np.where(x < 0, -3, 3))
    noise = rng.uniform(0.002, 0.01, x.shape)
    return np.where(np.abs(x) < 0.01, np.copysign(0.01 + noise, x), x * (1 - noise))


@pytest.mark.parametrize("case", parameters(operator_cases(), FAILURES))
def test_gradient(case, x64):
    rng, model = np.random.default_rng(0), onnx2jax.convert(case.model)
    moving = moving_inputs(case, model)
    point = jax.tree.map(lambda x: nudged(x, rng), {i: case.inputs[i] for i in moving})
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)

    def score(point):
        inputs = (point.get(i, x) for i, x in enumerate(case.inputs))
        outputs = jax.tree.leaves(model(*inputs, rng=jax.random.key(0)))
        floats = [y for y in outputs if isinstance(y, jax.Array) and y.dtype == np.float64]
        assert floats
        weights = np.random.default_rng(1)
        # Masked attention scores and empty reductions are infinite wherever the inputs are.
        return sum(jnp.vdot(weights.normal(size=y.shape), jnp.where(jnp.isinf(y), 0, y)) for y in floats)

    def slopes(point):
        value, forward = jax.jvp(score, [point], [direction])
        pairs = jax.tree.map(jnp.vdot, jax.grad(score)(point), direction)
        return value, forward, sum(jax.tree.leaves(pairs))

    def moved(step):
        return jax.tree.map(lambda x, d: x + step * d, point, direction)

    results = None
    with suppress(DynamicShapeError):  # A size that depends on data does not fit in jit.
        results = list(map(jax.jit(slopes), [point, moved(STEP), moved(-STEP)]))
    results = results or list(map(slopes, [point, moved(STEP), moved(-STEP)]))
    (_, forward, reverse), (after, *_), (before, *_) = results
    slope = (after - before) / (2 * STEP)
    assert np.isfinite(slope)
    np.testing.assert_allclose([forward, reverse], slope, TOLERANCE, TOLERANCE)
