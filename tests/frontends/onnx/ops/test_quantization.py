import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import onnx2jax
from tests.helpers.onnx_models import assert_matches, normal, parse, single_node
from tests.helpers.quantized_models import assert_codes_match, codes, scales, weight_codes

GRANULARITIES = [((), {}), ((5,), {"axis": -2}), ((2, 2, 7), {"axis": 1, "block_size": 3})]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
@pytest.mark.parametrize(("shape", "attributes"), GRANULARITIES)
def test_quantize_and_dequantize(dtype, shape, attributes):
    scale, zero = scales(*shape), codes(*shape, dtype=dtype)
    assert_matches(*single_node("QuantizeLinear", [normal(2, 5, 7), scale, zero], **attributes))
    x = codes(2, 5, 7, dtype=dtype)
    assert_matches(*single_node("DequantizeLinear", [x, scale, zero], **attributes))


@pytest.mark.parametrize("name", ["INT2", "UINT4", "INT4", "FLOAT4E2M1", "FLOAT8E4M3FN"])
def test_narrow_types_saturate(name):
    proto = parse(
        f"""g (float[4, 6] x) => (float[4, 6] y) {{
            q = QuantizeLinear<output_dtype = {getattr(TensorProto, name)}, axis = 0>(x, scale)
            y = DequantizeLinear<axis = 0>(q, scale)
        }}""",
        opset=25,
        scale=np.float32([1, 0.3, 0.1, 0.001]),
    )
    feeds = {"x": normal(4, 6)}
    assert_matches(proto, feeds, want=ReferenceEvaluator(proto).run(None, feeds))


def test_ties_round_to_even_when_the_scale_is_baked_in():
    scale = np.float32(0.3)
    x = np.arange(-100, 100, dtype=np.float32) * scale + scale / 2
    proto, _ = single_node("QuantizeLinear", [x, scale, np.int8(1)], stored=[1, 2])
    np.testing.assert_array_equal(jax.jit(onnx2jax.convert(proto))(x), np.rint(x / scale) + 1)


def test_huge_values_saturate():
    x = np.float32([np.inf, -np.inf, 1e20, -1e20])
    proto, feeds = single_node("QuantizeLinear", [x, np.float32(0.5), np.int8(3)])
    assert_matches(proto, feeds, want=[np.int8([127, -128, 127, -128])])


@pytest.mark.parametrize("x", [normal(3, 9), np.abs(normal(3, 9)), np.zeros((3, 9), np.float32)])
def test_dynamic_quantize(x):
    assert_matches(*single_node("DynamicQuantizeLinear", [x], outputs=3))


@pytest.mark.parametrize(("left", "right"), [("u1", "u1"), ("i1", "u1"), ("i1", "i1")])
@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        ((2, 3, 5), (5, 4), (), (4,)),
        ((4, 5), (5, 4), (4,), None),
        ((2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4)),
        ((5,), (2, 5, 4), None, (1,)),
        ((3, 5), (5,), (1,), ()),
    ],
)
def test_matmul_integer(left, right, a, b, a_zero, b_zero):
    shapes = zip([a, b, a_zero, b_zero], [left, right] * 2, strict=True)
    inputs = [None if s is None else codes(*s, dtype=t, seed=i) for i, (s, t) in enumerate(shapes)]
    x, w, x_zero, w_zero = (0 if x is None else x.astype(np.int32) for x in inputs)
    want = (x - (x_zero[:, None] if a_zero and len(a_zero) == 1 else x_zero)) @ (w - w_zero)
    assert_matches(*single_node("MatMulInteger", inputs), want=[want], jit=False)


WINDOWS = [
    ((6, 4, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ((6, 2, 2, 3), {"group": 2, "dilations": [2, 1], "pads": [1, 1, 1, 1]}),
    ((4, 1, 3, 3), {"group": 4, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ((3, 4, 1, 1), {}),
]


@pytest.mark.parametrize(("kernel", "window"), WINDOWS)
@pytest.mark.sampled(3)
def test_integer_convolutions(kernel, window):
    x, w, rows = codes(2, 4, 6, 7), codes(*kernel), kernel[0]
    assert_matches(*single_node("ConvInteger", [x, w, np.uint8(7), np.uint8(90)], **window))
    inputs = [x, scales(), np.uint8(120), weight_codes(*kernel), scales(rows), np.zeros(rows, "i1")]
    inputs += [scales(size=0.1), np.uint8(101), 20 * codes(rows, dtype="i1").astype(np.int32)]
    assert_codes_match(*single_node("QLinearConv", inputs, **window))


def test_a_kernel_may_have_a_zero_point_for_each_channel():
    x, w, zero = codes(1, 4, 5, dtype="i1"), codes(6, 2, 3), codes(6)
    window = {"group": 2, "pads": [1, 2]}
    floats = [x.astype("f4") - 3, w.astype("f4") - zero[:, None, None]]
    proto, feeds = single_node("Conv", floats, **window)
    want = ReferenceEvaluator(proto).run(None, feeds)[0].astype(np.int32)
    assert_matches(*single_node("ConvInteger", [x, w, np.int8(3), zero], **window), want=[want])


def test_qlinear_matmul():
    inputs = [codes(2, 6, 9), scales(), np.uint8(131), weight_codes(9, 5), scales(5)]
    inputs += [np.zeros(5, "i1"), scales(size=0.1), np.uint8(77)]
    assert_codes_match(*single_node("QLinearMatMul", inputs))


def test_qlinear_matmul_in_float8():
    a, b = (normal(*shape).astype(ml_dtypes.float8_e4m3fn) for shape in [(3, 4), (4, 2)])
    zero, half = np.zeros((), a.dtype), np.float32(0.5)
    want = (a.astype("f4") @ b.astype("f4") / 2).astype(a.dtype)
    proto, feeds = single_node("QLinearMatMul", [a, half, zero, b, half, zero, half, zero])
    assert_matches(proto, feeds, want=[want])


def test_products_are_done_in_8_bits():
    proto = parse(
        """g (float[2, 3, 4] x) => (int32[2, 5, 6] y) {
            q, scale, zero = DynamicQuantizeLinear(x)
            sums = ConvInteger<pads = [1, 1]>(q, kernel, zero)
            h = Cast<to = 1>(sums)
            r, r_scale, r_zero = DynamicQuantizeLinear(h)
            y = MatMulInteger(r, w, r_zero)
        }""",
        kernel=weight_codes(5, 3, 3),
        w=codes(4, 6),
    )
    text = jax.jit(onnx2jax.convert(proto)).lower(normal(2, 3, 4)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line or ".convol" in line]
    assert len(products) >= 2
    assert all(line.count("xi8>") == 2 and "xi32>" in line for line in products)


def test_batch_size_may_be_symbolic():
    proto = parse(
        """g (float[n, 3, 4] x) => (int32[n, 5, 2] y) {
            q, scale, zero = DynamicQuantizeLinear(x)
            y = ConvInteger(q, kernel, zero)
        }""",
        kernel=codes(5, 3, 3),
    )
    model, x = onnx2jax.convert(proto), normal(2, 3, 4)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3, 4"), jnp.float32)
    np.testing.assert_array_equal(jax.export.export(jax.jit(model))(spec).call(x), model(x))


@pytest.mark.parametrize(
    ("scale", "attributes", "message"),
    [
        (scales(4), {}, "suits neither axis 1"),
        (scales(2, 4), {"block_size": 2}, "6 elements in blocks of 2"),
        (scales(6), {"axis": 2}, "axis 2 is out of bounds"),
    ],
)
def test_scales_that_do_not_fit_are_refused(scale, attributes, message):
    proto, feeds = single_node("QuantizeLinear", [normal(2, 6), scale], **attributes)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        onnx2jax.convert(proto)(feeds)
