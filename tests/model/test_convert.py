import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Onnx2JaxError
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network

X = normal(4, 3)
CUSTOM = """g (float[N] x) => (float[N] y) {
    a = Neg(x)
    [mine] b = local.Scale<factor = 3.0>(a)
    c = Mystery(b)
    y = Abs(c)
}"""


def test_every_kind_of_source_is_left_unchanged(tmp_path):
    proto, path = small_network(), tmp_path / "model.onnx"
    data = proto.SerializeToString()
    path.write_bytes(data)
    with path.open("rb") as file:
        for source in (proto, data, bytearray(data), io.BytesIO(data), file, path, str(path)):
            assert_close(onnx2jax.convert(source)(X), run_onnxruntime(proto, {"x": X}))
    assert proto.SerializeToString() == path.read_bytes() == data


def test_unknown_operators_are_reported_together():
    with pytest.raises(Onnx2JaxError, match=r"Mystery \(1 node\), local.Scale \(1 node\).*rules="):
        onnx2jax.convert(parse(CUSTOM))


def test_cutting_drops_unknown_operators():
    assert_close(onnx2jax.convert(parse(CUSTOM), outputs=["a", "x"])(X[0]), (-X[0], X[0]))
    assert_close(onnx2jax.convert(parse(CUSTOM), inputs=["c"])(c=X[0]), abs(X[0]))


def test_cut_has_inferred_types_and_only_its_weights():
    model = onnx2jax.convert(small_network(), inputs=["active"])
    assert str(model.inputs[0]) == "active: float32[batch, 8]"
    assert set(model.params) == {"w2", "b2"}


def test_own_rules_serve_one_model():
    rules = {("local", "Scale"): lambda x, factor: x * factor, ("ai.onnx", "Mystery"): jnp.sin}
    model = onnx2jax.convert(parse(CUSTOM), rules=rules | {("", "Abs"): lambda x: x})
    assert_close(model(X[0]), np.sin(-3 * X[0]))
    assert_close(jax.grad(lambda x: model(x).sum())(X[0]), -3 * np.cos(3 * X[0]))
    assert_close(onnx2jax.convert(parse(CUSTOM), rules=rules)(X[0]), abs(np.sin(3 * X[0])))


def test_constants_fix_an_input():
    proto = parse("g (float[N] x, int64[2] dims) => (float[?, ?] y) { y = Reshape(x, dims) }")
    model = onnx2jax.convert(proto, constants={"dims": [2, -1]})
    assert [spec.name for spec in model.inputs] == ["x"]
    assert jax.jit(model)(normal(6)).shape == (2, 3)


def test_input_shapes_free_a_dimension():
    proto = parse("g (float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }")
    assert_close(onnx2jax.convert(proto, input_shapes={"x": (None, 3)})(X), -X)


def test_error_names_the_node_and_its_inputs():
    proto = parse(
        "g (float[N, M] x) => (float[N, 2] y) { [dense] y = MatMul(x, w) }", w=normal(5, 2)
    )
    message = r"node 'dense' \(MatMul, opset 21\) with inputs \(float32\[4, 3\], float32\[5, 2\]\)"
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(proto)(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["activ"]}, "closest.*'active'"),
        ({"outputs": [3]}, "list of tensor names"),
        ({"outputs": []}, "no outputs"),
        ({"inputs": ["w2"]}, "also depend on 'x'"),
        ({"constants": {"y": 1}}, "constants cannot name 'y'"),
        ({"constants": ["x"]}, "takes a dict"),
        ({"input_shapes": {"x": 3}}, "must list ints"),
        ({"max_loop_iterations": -1}, "zero or more"),
        ({"rules": {"Relu": abs}}, r"\(domain, op\)"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"signature": "serve"}, "only to a TensorFlow SavedModel"),
        ({"output": ["y"]}, "no option output"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(small_network(), **options)
