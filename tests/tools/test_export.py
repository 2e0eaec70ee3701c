import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.tools.export import export
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime
from tests.helpers.processes import ROOT

PLATFORMS = ["cpu", "cuda", "tpu"]

SETTLING = """g (float[?, 2] x) => (float[?, 2] y) <float top = {50}> {
    y = Loop("", "", x) <body = b (int64 i, bool c, float[?, 2] v) => (bool more, float[?, 2] u) {
        u = Add(v, v)
        largest = ReduceMax<keepdims = 0>(u)
        more = Less(largest, top)
    }>
}"""


def stored(exported):
    return jax.export.deserialize(exported.serialize(vjp_order=1))


@pytest.mark.long
def test_gradients_for_inputs_and_params_at_any_batch_size():
    path = ROOT / "examples/digits.onnx"
    model, shape = onnx2jax.convert(path), jax.export.symbolic_shape("batch, 1, 8, 8")
    types = model.params, jax.ShapeDtypeStruct(shape, np.float32)
    loaded = stored(jax.export.export(jax.jit(model.apply), platforms=PLATFORMS)(*types))

    def gradient(apply, x):
        return jax.jit(jax.grad(lambda *args: apply(*args).var(), (0, 1)))(model.params, x)

    for x in (normal(1, 1, 8, 8), normal(5, 1, 8, 8)):
        assert_close(loaded.call(model.params, x), run_onnxruntime(path, {"pixels": x}), 1e-4)
    assert_close(gradient(loaded.call, x), gradient(model.apply, x), 1e-3)


@pytest.mark.long
def test_gradient_through_an_open_ended_loop():
    loaded = stored(export(onnx2jax.convert(parse(SETTLING)), PLATFORMS, [], 0))
    for x, factor in [(np.float32([[1, 2]]), 32), (np.full((3, 2), 10, np.float32), 8)]:
        assert_close(jax.grad(lambda x: loaded.call(x).sum())(x), np.full_like(x, factor))


def test_any_name_of_a_dimension_becomes_a_symbol():
    proto = parse("g (float[a, b, ?] x) => (float[a, b, ?] y) { y = Neg(x) }")
    dims = proto.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_param, dims[1].dim_param = "past + 1", "2d"
    assert export(onnx2jax.convert(proto), ["cpu"], [], 0).call(normal(1, 2, 3)).shape == (1, 2, 3)


def test_constraints_are_checked_at_run_time():
    model = onnx2jax.convert(
        parse("g (float[1, 1, n] x) => (float[1, 1, ?] y) { y = MaxPool<kernel_shape = [8]>(x) }")
    )
    exported = export(model, PLATFORMS, ["n >= 8"], 0)
    assert exported.call(normal(1, 1, 9)).shape == (1, 1, 2)
    with pytest.raises(ValueError, match="n >= 8"):
        exported.call(normal(1, 1, 7))


def test_an_error_names_the_constraint_that_is_missing():
    model = onnx2jax.convert(
        parse("""g (float[n] x) => (float[?] y) <int64[1] three = {3}> {
            size = Shape(x)
            fewer = Sub(size, three)
            y = ConstantOfShape(fewer)
        }""")
    )
    with pytest.raises(onnx2jax.Onnx2JaxError, match="such as 'n - 3 >= 0'"):
        export(model, ["cpu"], [], 0)
    assert export(model, ["cpu"], ["n - 3 >= 0"], 0).call(normal(5)).shape == (2,)
