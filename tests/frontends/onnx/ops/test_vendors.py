import jax
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from onnx2jax.frontends.onnx.domains import find_rule
from tests.helpers.onnx_models import assert_matches, normal, run_onnxruntime, single_node

OUTSIDE_THE_STANDARD = {
    "": """ATan ATen ConstantFill DynamicScale Erfc Erfinv Expm1 ImageScaler LayerNorm Log1p
        MXFixNeuron MXQuantizeDequantize SimplifiedLayerNormalization""",
    "com.microsoft": """Attention BiasAdd BiasGelu BiasSplitGelu DynamicQuantizeLSTM
        DynamicQuantizeMatMul EmbedLayerNormalization FastGelu FusedConv FusedGemm FusedMatMul
        GatherBlockQuantized Gelu GroupNorm GroupQueryAttention MatMulBnb4 MatMulIntegerToFloat
        MatMulNBits MultiHeadAttention NhwcConv QAttention QGemm QLinearAdd QLinearAveragePool
        QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QuickGelu
        RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    "com.amd.quark": "MXFixNeuron MXQuantizeDequantize",
    "org.pytorch.aten": "ATen",
}


@pytest.mark.parametrize("domain", OUTSIDE_THE_STANDARD)
def test_operators_that_exporters_add_have_rules(domain):
    names = OUTSIDE_THE_STANDARD[domain].split()
    assert [name for name in names if not find_rule(domain, name, 1)] == []


def test_image_scaler():
    x, bias = normal(2, 3, 4, 4), [0.5, 1.0, -2.0]
    proto, feeds = single_node("ImageScaler", [x], opset=7, scale=0.25, bias=bias)
    assert_matches(proto, feeds, want=[x / 4 + np.float32(bias)[:, None, None]])


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Affine", [], {"alpha": 2.0, "beta": 0.5}),
        ("Scale", [], {"scale": 3.0}),
        ("ScaledTanh", [], {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", [], {"alpha": 2.0, "beta": 0.5}),
        ("Crop", [], {"border": [2, 1, 0, 1]}),
        ("Crop", [], {"border": [2, 1, 0, 0], "scale": [2, 3]}),
        ("DynamicSlice", [[1], [-1], [3]], {}),
    ],
)
def test_experimental_operators_that_the_standard_dropped(op, operands, attributes):
    inputs = [normal(1, 2, 4, 6), *map(np.array, operands)]
    assert_matches(*single_node(op, inputs, opset=9, **attributes), jit=False)


def test_layer_norm():
    inputs = [normal(2, 3, 4), normal(4), normal(4, seed=1)]
    want = run_onnxruntime(*single_node("LayerNormalization", inputs, epsilon=0.1))
    assert_matches(*single_node("LayerNorm", inputs, epsilon=0.1), want=want)


def block_scales(x, max_exponent):
    largest = np.stack([np.abs(part).max(1) for part in np.split(x, [32], 1)], 1)
    return 2 ** (np.floor(np.log2(largest)) - max_exponent)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("fp4_e2m1", ml_dtypes.float4_e2m1fn),
        ("fp6_e2m3", ml_dtypes.float6_e2m3fn),
        ("fp6_e3m2", ml_dtypes.float6_e3m2fn),
        ("fp8_e4m3", ml_dtypes.float8_e4m3fn),
        ("fp8_e5m2", ml_dtypes.float8_e5m2),
    ],
)
def test_microscaling(name, dtype):
    x, info = normal(3, 40, 2) ** 3, ml_dtypes.finfo(dtype)
    scales = block_scales(x, info.maxexp - 1).repeat(32, 1)[:, :40]
    want = np.clip(x / scales, float(info.min), float(info.max)).astype(dtype).astype("f4") * scales
    proto, feeds = single_node(
        "MXQuantizeDequantize", [x], domain="com.amd.quark", opset=1, element_dtype=name
    )
    model = assert_matches(proto, feeds, want=[want], tolerance=0)
    np.testing.assert_array_equal(jax.grad(lambda x: model(x).sum())(x), np.ones_like(x))


@pytest.mark.parametrize(("mode", "ties"), [(0, [3, -3]), (1, [3, -2]), (2, [2, -2])])
def test_microscaled_integers(mode, ties):
    x = np.float32([[100, 2.5, -2.5], [0, 0, 0]])
    want = np.float32([[100, *ties], [0, 0, 0]])
    assert_matches(*single_node("MXFixNeuron", [x], rounding_mode=mode), want=[want], jit=False)


def test_dynamic_scale():
    x = normal(3, 40, 2) ** 3
    attributes = {"group_dim": -2, "group_size": 32, "output_dtype": TensorProto.FLOAT4E2M1}
    assert_matches(*single_node("DynamicScale", [x], **attributes), want=[block_scales(x, 2)])
