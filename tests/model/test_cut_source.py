"""`save(path, cut=True)` writes only the graph that the options left."""

import jax
import numpy as np
import onnx
import pytest

from onnx2jax import Onnx2JaxError, convert
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network


@pytest.fixture
def saved(tmp_path):
    def saved(model, feeds):
        """The cut file, after checking it and its results."""
        model.save(tmp_path / "cut.onnx", cut=True)
        onnx.checker.check_model(tmp_path / "cut.onnx", full_check=True)
        assert_close(run_onnxruntime(tmp_path / "cut.onnx", feeds), model(feeds), 1e-4)
        return onnx.load(tmp_path / "cut.onnx")

    return saved


def names(items):
    return [item.name for item in items]


def test_the_parts_compose_to_the_tuned_whole(saved):
    x, whole = normal(5, 3), small_network(seed=1)
    body = convert(small_network(), outputs=["active"])
    head = convert(small_network(), inputs=["active"])
    body, head = (
        m.with_params({n: convert(whole).params[n] for n in m.params}) for m in (body, head)
    )
    parts = saved(body, {"x": x}), saved(head, {"active": body(x)})
    assert [names(part.graph.initializer) for part in parts] == [["w1", "b1"], ["w2", "b2"]]
    joined = onnx.compose.merge_models(*parts, [("active", "active")])
    assert_close(run_onnxruntime(joined, {"x": x}), run_onnxruntime(whole, {"x": x}))


@pytest.mark.parametrize("batch", [7, "rows"])
def test_input_shapes_reach_the_outputs(saved, batch):
    text = "g (float[1, 3] x) => (float[1, 2] y) { h = MatMul(x, w)  y = Relu(h) }"
    source = onnx.shape_inference.infer_shapes(parse(text, w=normal(3, 2)))
    model = convert(saved(convert(source, input_shapes={"x": [batch, 3]}), {"x": normal(7, 3)}))
    assert [spec.shape for spec in (*model.inputs, *model.outputs)] == [(batch, 3), (batch, 2)]


BRANCHES = """g (float[n, 3] x, bool wide, float k, float[n, 3] extra) => (float[n, 3] y) {
    y = If(wide) <then_branch = a () => (float[n, 3] y1) <float[3] w = {1, 2, 3}> {
            t = Mul(x, w)  y1 = local.twice(t) },
        else_branch = b () => (float[n, 3] y1) <float[3] w = {4, 5, 6}> {
            t = Add(extra, w)  y1 = Mul(t, k) }> }
    <domain: "local", opset_import: ["" : 21]> twice (a) => (b) { b = Add(a, a) }"""


@pytest.mark.parametrize(("wide", "given"), [(True, "x"), (False, "extra")])
def test_constants_leave_one_branch(saved, wide, given):
    model = convert(parse(BRANCHES), constants={"wide": wide, "k": 3})
    file = saved(jax.tree.map(lambda w: w + 1, model), {given: normal(2, 3)})
    assert names(file.graph.input) == [given] and len(file.functions) == wide
    assert "If" not in [node.op_type for node in file.graph.node]


def test_a_branch_keeps_what_it_captures(saved):
    feeds = {"x": normal(2, 3), "wide": np.array(False), "extra": normal(2, 3)}
    saved(convert(parse(BRANCHES), constants={"k": 3}), feeds)


def test_a_cut_after_operators_that_onnx_cannot_infer(saved):
    text = """g (float[n, 4] x) => (y) { g = com.microsoft.Gelu(x)  a, b = Split<axis = 1, num_outputs = 2>(g)
        s = Add(a, b)  t = com.microsoft.Gelu(s)  y = Unknown(t) }"""  # noqa: E501
    model = convert(parse(text), inputs=["g", "a"], outputs=["t"])
    file = saved(model, {"g": normal(3, 4), "a": normal(3, 2)})
    assert [spec.shape for spec in convert(file).inputs] == [("n", 4), ("n", 2)]


def test_ties_adapters_and_external_data(saved, tmp_path):
    text = "g (int64[n] i) => (z) { e = Gather(table, i)  y = MatMul(e, head)  z = Mul(y, rest) }"
    source = parse(text, table=normal(40, 8), head=normal(40, 8).T.copy(), rest=normal(40))
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model = convert(tmp_path / "m.onnx", outputs=["y"], tie=True).with_lora(["table"], rank=2)
    file = saved(model.with_params(jax.tree.map(lambda x: x + 0.1, model.params)), {"i": [3, 4]})
    assert names(file.graph.initializer) == ["table", "head"]


def test_a_cut_inside_a_function_is_refused(tmp_path):
    text = """g (float[n] x) => (y) { [call] y = local.f(x) }
        <domain: "local", opset_import: ["" : 21]> f (a) => (c) { b = Neg(a)  c = Exp(b) }"""
    with pytest.raises(Onnx2JaxError, match=r"'call/b'.*onnx\.inliner"):
        convert(parse(text), outputs=["call/b"]).save(tmp_path / "m.onnx", cut=True)
    assert not list(tmp_path.iterdir())
