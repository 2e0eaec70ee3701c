"""Shape operators, and shape arithmetic on the symbolic dimensions of `jax.export`."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import (
    assert_close,
    assert_matches,
    normal,
    parse,
    run_onnxruntime,
    single_node,
)
from tests.helpers.random_nodes import assert_nodes_match

CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "two": np.array(2),
    "zeros": np.array([0]),
    "ones": np.array([1]),
    "twos": np.array([2]),
    "last": np.array([-1]),
    "end": np.array([2**63 - 1]),
    "front": np.array([-(2**63)]),
    "pair": np.array([1, 2]),
    "free": np.array([-1, -1, -1]),
    "pads": np.array([1, 2, 0, 0, 1, 1]),
}

SYMBOLIC = {
    "reshape": "r = Concat<axis=0>(bs, last) y = Reshape(x, r)",
    "product": "p = ReduceProd(s) q = Div(p, two) r = Concat<axis=0>(q, twos) y = Reshape(x, r)",
    "size": "m = Size(x) r = Unsqueeze(m, zeros) y = Reshape(x, r)",
    "expand": "e = Equal(s, free) r = Where(e, free, s) m = ReduceMax(x, ones) y = Expand(m, r)",
    "range": "r = Range(one, n, two) y = Cast<to=1>(r)",
    "halves": "h = Div(n, two) m = Mod(n, two) k = Add(h, m) r = Range(zero, k, one) "
    "y = Cast<to=1>(r)",
    "extremes": "a = Min(n, two) c = Max(a, b) d = Clip(c, one, n) r = Range(zero, d, one) "
    "y = Cast<to=1>(r)",
    "largest": "m = ReduceMax(s) y = ConstantOfShape(m)",
    "scale": "f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)",
    "power": "p = Pow(n, two) a = Neg(p) m = Abs(a) r = Unsqueeze(m, zeros) y = ConstantOfShape(r)",
    "undecided": "e = Equal(n, two) m = Neg(x) y = Where(e, x, m)",
    "slice": "y = Slice(x, ones, end, ones, twos)",
    "reverse": "y = Slice(x, last, front, ones, last)",
    "reverse_by_two": "m = Neg(twos) y = Slice(x, end, front, ones, m)",
    "slice_to_size": "t = Concat<axis=0>(x, x) y = Slice(t, zeros, bs, zeros)",
    "last_step": "m = Neg(one) y = Gather<axis=1>(x, m)",
    "computed_step": "m = Sub(n, one) y = Gather<axis=1>(x, m)",
    "pad": 'a = Pad(x, pads) y = Pad<mode="edge">(a, pads)',
    "pad_by_size": "p = Concat<axis=0>(bs, zeros) y = Pad(x, p, , zeros)",
    "tile": "r = Concat<axis=0>(pair, bs) y = Tile(x, r)",
    "split": "t = Concat<axis=1>(x, x) u, v = Split<axis=1, num_outputs=2>(t) y = Add(u, v)",
    "mask": "r = Shape<end=2>(x) m = ConstantOfShape<value=float[1]{1}>(r) t = Trilu(m) "
    "e = EyeLike(m) y = Add(t, e)",
    "scatter": "i = ArgMax<axis=1>(x) u = GatherElements<axis=1>(x, i) "
    'a = ScatterElements<axis=1>(x, i, u) y = ScatterElements<axis=1, reduction="mul">(a, i, u)',
    "reduce": "a = ReduceMean(x, zeros) c = CumSum<exclusive=1>(a, one) l = LogSoftmax<axis=1>(c) "
    "y = Flatten<axis=2>(l)",
    "one_hot": "i = ArgMax<axis=1>(x) h = OneHot(i, n, pair) y = Cast<to=1>(h)",
}


@pytest.mark.parametrize("body", SYMBOLIC.values(), ids=SYMBOLIC)
@pytest.mark.sampled(3)
def test_symbolic_dimensions(body):
    sizes = "s = Shape(x) b = Gather(s, zero) n = Gather(s, one) bs = Slice(s, zeros, ones)"
    proto = parse(f"g (float[b, n, 4] x) => (float[] y) {{ {sizes} {body} }}", **CONSTANTS)
    model = onnx2jax.convert(proto)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n, 4"), np.float32)
    exported = jax.export.export(jax.jit(model))(spec)
    for x in (normal(3, 2, 4), normal(1, 5, 4)):
        assert_close(exported.call(x), run_onnxruntime(proto, {"x": x}))


def test_empty_tensors_and_scalars():
    empty, x = normal(2, 0, 3), normal(2, 1, 3)
    nodes = [
        ("Reshape", [empty, np.array([-1, 6])], {}),
        ("Reshape", [empty, np.array([0, 5])], {"allowzero": 1}),
        ("Reshape", [normal(1, 1), np.array([], np.int64)], {}),
        ("Flatten", [empty], {"axis": 2}),
        ("Concat", [empty, x, empty], {"axis": -2}),
        ("Concat", [empty, x[:, :0]], {"axis": 0}),
        ("Expand", [x, np.array([4, 1, 0, 1])], {}),
        ("Tile", [x, np.array([2, 0, 1])], {}),
        ("Tile", [x, np.array([2, 3, 2])], {}),
        ("Squeeze", [x], {}),
        ("Unsqueeze", [normal(), np.array([-1, 0])], {}),
        ("Transpose", [normal()], {}),
        ("Softmax", [empty], {"axis": 1}),
        ("MatMul", [normal(2, 0), normal(0, 3)], {}),
        ("ConstantOfShape", [np.array([], np.int64)], {}),
        ("Range", [np.array(5), np.array(1), np.array(2)], {}),
        ("Range", [np.array(5), np.array(-900), np.array(-2)], {}),
        ("Range", [np.float32(0), np.float32(0.3), np.float32(0.1)], {}),
        ("OneHot", [np.array([-4, -1, 3]), np.array(3), np.float32([2, 5])], {"axis": 0}),
    ]
    assert_nodes_match(nodes, 21)


def test_early_opsets_spell_operands_as_attributes():
    x = normal(2, 1, 3)
    nodes = [("Squeeze", [x], {"axes": [1]}), ("Unsqueeze", [x], {"axes": [0, 4]})]
    assert_nodes_match(nodes, 9)
    assert_matches(*single_node("Split", [x], opset=9, outputs=2, axis=2, split=[1, 2]))
    assert_matches(*single_node("TopK", [x], opset=9, outputs=2, k=2))
    assert_matches(*single_node("Reshape", [x], opset=4, shape=[0, -1]), want=[x[:, 0]])
    tiled = single_node("Tile", [x, np.float32(2), np.float32(1)], opset=1)
    assert_matches(*tiled, want=[np.tile(x, (1, 2, 1))], jit=False)


def test_constant_fill():
    by_input = single_node("ConstantFill", [np.array([2])], input_as_shape=1, extra_shape=[3])
    assert_matches(*by_input, want=[np.zeros((2, 3), np.float32)])
    by_attribute = single_node("ConstantFill", [], shape=[2], value=3.0, dtype=6)
    assert_matches(*by_attribute, want=[np.int32([3, 3])])


def test_strings_are_rearranged():
    words = np.array([["a", "b"], ["c", ""]], object)
    assert_matches(*single_node("Concat", [words, words], axis=1), jit=False)
    assert_matches(*single_node("Tile", [words, np.array([200, 1])]), jit=False)
    assert_matches(*single_node("Where", [np.array([True, False]), words, words.T]), jit=False)
    want = np.array([["a", "b"], ["", ""]])
    assert_matches(*single_node("Trilu", [words]), want=[want], jit=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_length_of_a_range_whose_limit_is_nearly_reached(x64, dtype):
    steps = [(start, step) for start in (0.1, -1.3, 2.7) for step in (0.1, -0.3, 0.7)]
    bounds = [(start, start + n * step, step) for start, step in steps for n in (3, 7, 10)]
    assert_nodes_match([("Range", list(map(dtype, three)), {}) for three in bounds], 21)


def test_a_range_beyond_32_bits_names_x64():
    model, feeds = single_node("Range", [np.array(0), np.array(2**32), np.array(2**20)])
    with jax.enable_x64(False), pytest.raises(onnx2jax.Onnx2JaxError, match="x64"):
        onnx2jax.convert(model)(feeds)


@pytest.mark.parametrize(
    ("op", "operand", "message"),
    [
        ("Reshape", [-2, 3], "below -1"),
        ("Reshape", [2, 3, 0], "dimension that the input lacks"),
        ("Tile", [2], "1 repeats for 2 dimensions"),
        ("Tile", [-1, -1], "negative size"),
        ("Unsqueeze", [0, 0], "repeated axis"),
        ("Split", [3], "do not make up"),
    ],
)
def test_bad_operands_are_refused(op, operand, message):
    model, feeds = single_node(op, [normal(2, 3), np.array(operand)])
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        onnx2jax.convert(model)(feeds)
