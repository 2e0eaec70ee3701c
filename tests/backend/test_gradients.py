"""Every differentiable operator of the onnx package's node suite, against finite differences.

Each case is rewritten to float64, and its inputs are moved a little, off any kinks and ties.
"""

import dataclasses

import jax
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import onnx2jax
from onnx2jax.errors import DynamicShapeError
from onnx2jax.model.model import parts_of
from tests.helpers.onnx_suite import Reason, is_float, marks_for, node_cases, sample
from tests.helpers.slopes import STEP, assert_slopes

FAILURES = {
    Reason("an input lies at or beyond the edge of the domain", AssertionError): [
        "acosh_example",
        "log1p_special_values_float16",
    ],
    Reason("it is defined in float32, which is too coarse for the differences", AssertionError): [
        "dequantizelinear*"
    ],
    Reason("as in quantisation-aware training, the range is not differentiated", AssertionError): [
        "dynamicquantizelinear*"
    ],
    Reason("its frequencies are rounded to whole bins, so it has no slope", AssertionError): [
        "melweightmatrix"
    ],
}

FLOATS = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "stash_type", "softmax_precision", "precision"}
KEY = np.zeros(2, np.uint32)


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
        if case.is_expanded or not all(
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
    by_value = parts_of(model)[0].by_value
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
    return spaced(np.where(np.abs(x) < 0.01, np.copysign(0.01 + noise, x), x * (1 - noise)))


def spaced(x):
    """Moves close values away from zero until no finite difference can change their order."""
    order = np.argsort(np.abs(x), axis=None)
    gaps = 10 * STEP * np.arange(x.size)
    sizes = np.maximum.accumulate(np.abs(x).ravel()[order] - gaps) + gaps
    return np.copysign(sizes[np.argsort(order)].reshape(x.shape), x)


def sweep():
    cases = operator_cases()
    usual = sample(cases)
    for index, case in enumerate(cases):
        speed = pytest.mark.long if case in usual or index % 8 == 0 else pytest.mark.slow
        marks = [*marks_for(case, FAILURES), speed]
        yield pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", list(sweep()))
def test_gradient(case, x64):
    rng, model = np.random.default_rng(0), onnx2jax.convert(case.model)
    moving = moving_inputs(case, model)
    point = jax.tree.map(lambda x: nudged(x, rng), {i: case.inputs[i] for i in moving})

    def call(point):
        return model(*(point.get(i, x) for i, x in enumerate(case.inputs)), rng=KEY)

    try:
        assert_slopes(call, point)
    except DynamicShapeError:  # A size that depends on data does not fit in jit.
        assert_slopes(call, point, jit=False)
