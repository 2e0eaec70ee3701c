from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import onnx2jax
from tests.helpers.onnx_models import assert_close, assert_matches, normal, single_node
from tests.helpers.quantized_models import assert_codes_match, codes, scales, weight_codes

node = partial(single_node, domain="com.microsoft")
X = [codes(2, 6, 5, 6), scales(), np.uint8(121)]
OTHER = [codes(2, 6, 5, 6, seed=1), scales(seed=1), np.uint8(90)]
RESULT = [scales(seed=2, size=0.03), np.uint8(110)]
UNIT = [np.float32(1 / 256), np.uint8(0)]
POOL = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 2]}
KERNEL = [weight_codes(4, 6, 2, 2), scales(4, size=0.002), np.zeros(4, np.int8)]
MATRIX = [weight_codes(7, 9), scales(7, size=0.004), np.zeros(7, np.int8)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("QLinearAdd", [*X, codes(6), *OTHER[1:], *RESULT], {}),
        ("QLinearMul", [*X, *OTHER, *RESULT], {}),
        ("QLinearSigmoid", [*X, *UNIT], {}),
        ("QLinearLeakyRelu", [*X, *RESULT], {"alpha": 0.3}),
        ("QLinearAveragePool", [*X, *RESULT], POOL),
        ("QLinearAveragePool", [*X, *RESULT], {**POOL, "channels_last": 1, "count_include_pad": 1}),
        ("QLinearGlobalAveragePool", [*X, *RESULT], {"channels_last": 1}),
        ("QLinearConcat", [*RESULT, *X, *OTHER], {"axis": -2}),
        ("QLinearWhere", [normal(5, 6) > 0, *X, *OTHER, *RESULT], {}),
        ("QLinearConv", [*X, *KERNEL, *RESULT], {"channels_last": 1}),
        ("QuantizeLinear", [normal(3, 4), scales(), np.int16(5)], {}),
        (
            "QGemm",
            [codes(9, 8), *X[1:], *MATRIX, np.arange(7, dtype=np.int32) * 999, *RESULT],
            {"transA": 1, "transB": 1, "alpha": 0.7},
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.sampled(3)
def test_results_in_codes(op, inputs, attributes):
    assert_codes_match(*node(op, inputs, **attributes))


@pytest.mark.parametrize("opset", [11, 13])
def test_qlinear_softmax(opset):
    proto, feeds = node("QLinearSoftmax", [*X, *UNIT], axis=2)
    proto.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    assert_codes_match(proto, feeds)


def test_products_with_float_results():
    a, b, zero = codes(2, 3, 9), weight_codes(9, 7), weight_codes(7) // 8
    assert_matches(*node("QGemm", [a[0], *X[1:], *MATRIX], transB=1))
    assert_matches(*node("MatMulIntegerToFloat", [a, b, X[1], scales(7), X[2], zero, normal(7)]))
    assert_matches(*node("DynamicQuantizeMatMul", [normal(2, 3, 9), b, scales(7), zero, normal(7)]))


def test_qattention():
    inputs = [codes(2, 3, 8), weight_codes(8, 24), normal(24), scales(), scales(24, size=0.005)]
    inputs += [np.int32([5, 4]), np.uint8(130), np.zeros(24, "i1"), normal(2, 2, 2, 2, 4)]
    assert_matches(*node("QAttention", inputs, outputs=2, num_heads=2, unidirectional=1))


def test_qembed_layer_normalization():
    ids = [np.int32([[1, 6, 2], [0, 3, 3]]), np.int32([[0, 1, 1], [0, 0, 1]])]
    tables = [codes(7, 8), codes(4, 8), codes(2, 8), codes(8), codes(8, seed=1)]
    inputs = [*ids, *tables, np.int32([[1, 1, 0], [1, 1, 1]]), *scales(5), *codes(5)]
    assert_matches(*node("QEmbedLayerNormalization", inputs, outputs=2))


@pytest.mark.parametrize(("direction", "shape"), [("forward", (1,)), ("bidirectional", (2, 16))])
@pytest.mark.long
def test_dynamic_quantize_lstm(direction, shape):
    sides, zero = shape[0], np.zeros(shape, np.int8)
    inputs = [normal(5, 1, 3), weight_codes(sides, 3, 16), weight_codes(sides, 4, 16)]
    inputs += [normal(sides, 32), None, normal(sides, 1, 4), normal(sides, 1, 4, seed=1)]
    inputs += [normal(sides, 12), scales(*shape), zero, scales(*shape, seed=1), zero]
    layer = {"direction": direction, "hidden_size": 4, "stored": range(1, 12)}
    model = assert_matches(*node("DynamicQuantizeLSTM", inputs, outputs=3, **layer))
    assert np.all(jax.grad(lambda x: model(x)[0].sum())(inputs[0]))


@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(4, None), (4, codes(5, 2)), (4, 7 + normal(5, 3)), (2, codes(5, 1)), (8, codes(5, 3))],
)
def test_matmul_nbits(bits, zero_points):
    inputs = [normal(2, 3, 40), codes(5, 3, 2 * bits), scales(5, 3), zero_points, None, normal(5)]
    layout = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    model = assert_matches(*node("MatMulNBits", inputs, stored=range(1, 6), **layout))
    assert list(model.params) == ["x5"]


def test_matmul_nbits_with_reordered_rows():
    """The zero points are floats, because onnxruntime ignores packed ones beside `g_idx`."""
    groups = np.random.default_rng(0).permutation(np.arange(32, dtype=np.int32) // 16)
    inputs = [normal(3, 32), codes(4, 2, 8), scales(8), normal(8) + 8, groups]
    assert_matches(*node("MatMulNBits", inputs, K=32, N=4, block_size=16))


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(quant_type):
    inputs = [normal(2, 3, 21), codes(74), scales(10, size=1)]
    layout = {"K": 21, "N": 7, "block_size": 16, "quant_type": quant_type}
    assert_matches(*node("MatMulBnb4", inputs, stored=[1, 2], **layout))


@pytest.mark.parametrize(
    ("dtype", "zero", "gather_axis", "quantize_axis"),
    [(ml_dtypes.int4, False, 0, 1), (ml_dtypes.uint4, True, 1, 1), (ml_dtypes.int4, True, 1, 0)],
)
def test_gather_from_4_bit_types(dtype, zero, gather_axis, quantize_axis):
    shape = (20, 3) if quantize_axis else (2, 40)
    inputs = [codes(20, 40).astype(dtype), np.array([[0, 19], [-2, 40]]), scales(*shape)]
    inputs += [codes(*shape).astype(dtype)] * zero
    layout = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    assert_matches(*node("GatherBlockQuantized", inputs, stored=[0, 2, 3], **layout))


@pytest.mark.parametrize(("bits", "zero_points"), [(4, None), (4, codes(6, 2)), (8, codes(6, 3))])
def test_gather_from_bytes(bits, zero_points):
    inputs = [codes(6, 6 * bits), np.array([5, -1, 2]), scales(6, 3), zero_points]
    assert_matches(*node("GatherBlockQuantized", inputs, bits=bits, block_size=16))


def test_4_bit_weights_pass_gradients_to_the_input():
    inputs = [np.eye(16, dtype=np.float32), codes(3, 1, 8), scales(3)]
    proto, _ = node("MatMulNBits", inputs, stored=[1, 2], K=16, N=3, block_size=16)
    model = onnx2jax.convert(proto)
    assert_close(jax.grad(lambda x: model(x).sum())(inputs[0])[0], model(inputs[0]).sum(1))
