"""`weights=`: stored weights are replaced, and the shapes that follow are inferred again."""

import pickle

import jax
import numpy as np
import onnx
import pytest

from onnx2jax import Onnx2JaxError, convert
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

X = normal(5, 4)
HEADS = {
    "Gemm": "y = Gemm(h, head, bias)",
    "MatMul": "p = MatMul(h, head)  s = Add(p, bias)  y = Softmax(s)",
    "function": "y = local.dense(h, head, bias)",
    "branch": """m = ReduceMax<keepdims = 0>(h)  c = Cast<to = 9>(m)  y = If(c) <
        then_branch = a () => (float[n, {n}] p) {{ p = Gemm(h, head, bias) }},
        else_branch = b () => (float[n, {n}] q) {{ r = MatMul(h, head)  q = Sub(r, bias) }}>""",
    "loop": """trips = Constant<value_int = 1>()  p = MatMul(h, head)  y = Loop(trips, , p) <
        body = l (int64 i, bool go, float[n, {n}] a) => (bool go, float[n, {n}] z) {{
            z = Add(a, bias) }}>""",
    "Reshape": "p = Gemm(h, head, bias)  y = Reshape(p, shape)",
}


def head(classes):
    return {"head": normal(6, classes), "bias": normal(classes)}


def classifier(kind="Gemm", classes=10, features=4):
    text = f"""g (float[n, {features}] x) => (float[n, {classes}] y) {{
            h = MatMul(x, w)  {HEADS[kind].format(n=classes)} }}
        <domain: "local", opset_import: ["" : 21]> dense (a, b, c) => (d) {{ d = Gemm(a, b, c) }}"""
    shape = {"shape": np.int64([-1, classes])} if kind == "Reshape" else {}
    source = parse(text, w=normal(features, 6), **head(classes), **shape)
    return onnx.shape_inference.infer_shapes(source)


def assert_same_model(model, want, feeds, folder, tolerance=1e-5):
    """Compares the model, its pickle and its saved file with onnxruntime on the source `want`."""
    results = run_onnxruntime(want, feeds)
    model.save(folder / "saved.onnx")
    onnx.checker.check_model(folder / "saved.onnx", full_check=True)
    assert_close(run_onnxruntime(folder / "saved.onnx", feeds), results, tolerance)
    for copy in (model, pickle.loads(pickle.dumps(model)), convert(folder / "saved.onnx")):
        assert (copy.inputs, copy.outputs) == (convert(want).inputs, convert(want).outputs)
    assert_close([copy(feeds), jax.jit(model)(feeds)], results * 2, tolerance)


@pytest.mark.parametrize("kind", HEADS)
def test_a_new_head(kind, tmp_path):
    shape = {"shape": [-1, 3]} if kind == "Reshape" else {}
    model = convert(classifier(kind), weights=head(3) | shape)
    assert_same_model(model, classifier(kind, 3), {"x": X}, tmp_path)


@pytest.mark.parametrize("storage", ["external", "typed", "constant", "sparse", "input", "alias"])
def test_each_place_that_stores_a_weight(storage, tmp_path):
    source, make = classifier(), onnx.helper
    graph, old = source.graph, normal(10)
    if storage == "input":
        graph.input.append(make.make_tensor_value_info("bias", 1, [10]))
    elif storage != "external":
        del graph.initializer[-1]
    if storage == "typed":
        graph.initializer.append(make.make_tensor("bias", 1, [10], old.tolist()))
    if storage == "constant":
        graph.node.insert(0, make.make_node("Constant", [], ["bias"], value_floats=old.tolist()))
    if storage == "sparse":
        parts = map(onnx.numpy_helper.from_array, [old, np.arange(10)])
        sparse = make.make_sparse_tensor(*parts, [10])
        graph.node.insert(0, make.make_node("Constant", [], ["bias"], sparse_value=sparse))
    if storage == "alias":
        graph.initializer.append(onnx.numpy_helper.from_array(old, "equal"))
        graph.node.insert(0, make.make_node("Identity", ["equal"], ["bias"]))
    path = tmp_path / "m.onnx"
    onnx.save(source, path, save_as_external_data=storage == "external", size_threshold=0)
    model = convert(path, weights={name: np.float64(x) for name, x in head(3).items()})
    assert model.params["bias"].shape == (3,)
    assert_same_model(model, classifier(classes=3), {"x": X}, tmp_path)


def convolution(channels, size=3, side=3):
    text = f"""g (float[n, {channels}, {side}, {side}] x) => (float[n, 3, {side + 1 - size},
        {side + 1 - size}] y) {{ y = Conv<kernel_shape = [{size}, {size}]>(x, w) }}"""
    return parse(text, w=normal(3, channels, size, size))


@pytest.mark.parametrize("options", [{}, {"input_shapes": {"x": ["n", 1, 3, 3]}}], ids=str)
def test_other_input_channels(options, tmp_path):
    model = convert(convolution(3), weights={"w": normal(3, 1, 3, 3)}, **options)
    model.save(tmp_path / "m.onnx")
    feeds = {"x": normal(2, 1, 3, 3)}
    assert model.inputs[0].shape == ("n", 1, 3, 3)
    assert_same_model(convert(tmp_path / "m.onnx"), convolution(1), feeds, tmp_path)


def test_an_input_whose_axes_are_all_free():
    text = """g (float[n, c, h, w] x) => (float[n, 10] y) {
        a = Conv(x, k)  p = GlobalAveragePool(a)  f = Flatten(p)  y = Gemm(f, head, bias) }"""
    source = parse(text, k=normal(6, 3, 2, 2), **head(10))
    model = convert(source, weights=head(3) | {"k": normal(6, 5, 2, 2)})
    assert model.outputs[0].shape == ("n", 3) and model(normal(2, 5, 4, 4)).shape == (2, 3)
    with pytest.raises(Onnx2JaxError, match="Gemm"):
        convert(source, weights={"head": normal(6, 3)})


def test_a_shorter_table_of_positions():
    text = """g (float[b, s, 4] x) => (float[b, s, 4] y) <int64[1] zero = {0}> {
        s = Shape<start = 1, end = 2>(x)  p = Slice(table, zero, s)  y = Add(x, p) }"""
    model = convert(parse(text, table=normal(64, 4)), weights={"table": normal(8, 4)})
    assert_close(model(X[None]), X[None] + normal(8, 4)[:5])


def test_another_kernel_size(tmp_path):
    model = convert(convolution(2, side=5), weights={"w": normal(3, 2, 2, 2)})
    assert_same_model(model, convolution(2, 2, 5), {"x": normal(2, 2, 5, 5)}, tmp_path)


@pytest.mark.parametrize("name", ["table", "head"])
def test_more_tokens_reach_every_tied_copy(name, tmp_path):
    def network(tokens):
        text = f"g (int64[n] ids) => (float[n, {tokens}] y) {{ e = Gather(table, ids)  y = MatMul(e, head) }}"  # noqa: E501
        return parse(text, table=normal(tokens, 4), head=normal(tokens, 4).T.copy())

    new = normal(12, 4) if name == "table" else normal(12, 4).T
    model = convert(network(9), weights={name: new}, tie=True)
    assert list(model.params) == ["table"]
    assert_same_model(model, network(12), {"ids": np.int64([0, 11])}, tmp_path)


def test_quantised_weights(tmp_path):
    def weights(n):
        codes = np.random.default_rng(0).integers(0, 256, (n, 1, 16), np.uint8)
        return {"codes": codes, "scales": normal(n) / 8}

    def network(n):
        node = f"com.microsoft.MatMulNBits<K = 32, N = {n}, bits = 4, block_size = 32>"
        text = f"g (float[b, 32] x) => (float[b, {n}] y) {{ y = {node}(x, codes, scales) }}"
        return parse(text, **weights(n))

    model = convert(network(10), weights=weights(3))
    assert_same_model(model, network(3), {"x": normal(2, 32)}, tmp_path, 1e-4)
    with pytest.raises(Onnx2JaxError, match="holds floats, but the file stores uint8"):
        convert(network(10), weights={"codes": normal(3, 32)})


def test_an_adapter_on_a_new_head(tmp_path):
    adapted = convert(classifier(), weights=head(3)).with_lora(["head"], rank=2)
    tuned = adapted.with_params(jax.tree.map(lambda x: x + 1, adapted.params))
    pickle.loads(pickle.dumps(tuned)).save(tmp_path / "m.onnx")
    assert_close(run_onnxruntime(tmp_path / "m.onnx", {"x": X}), tuned(X), 1e-4)


@pytest.mark.parametrize(
    ("kind", "weights", "message"),
    [
        ("Gemm", {"head": normal(6, 3)}, r"node 'y' \(Gemm.*Replace 'bias' too"),
        ("Gemm", head(3) | {"head": normal(5, 3)}, r"node 'y' \(Gemm"),
        ("MatMul", {"head": normal(6, 1)}, r"node 's' \(Add.*Replace 'bias' too"),
        ("Reshape", head(3), r"node 'y' \(Reshape.*Replace 'shape' too"),
        ("Reshape", head(20), r"node 'y' \(Reshape.*Replace 'shape' too"),
        ("Reshape", {"shape": [7, 7]}, r"node 'y' \(Reshape"),
        ("branch", {"head": normal(6, 3)}, r"node '.' \((Gemm|Sub)"),
        ("loop", {"head": normal(6, 3)}, r"node '.' \((Loop|Add)"),
        ("function", {"head": normal(6, 3)}, r"node 'y/d' \(Gemm"),
        ("Gemm", {"haed": normal(6, 3)}, "cannot name 'haed'.*'head'"),
        ("Gemm", {"head": "text"}, r"weights\['head'\]"),
        ("Gemm", [normal(6, 3)], "takes a dict"),
    ],
)
def test_what_does_not_fit_is_refused_at_conversion(kind, weights, message):
    with pytest.raises(Onnx2JaxError, match=message):
        convert(classifier(kind), weights=weights)


def test_a_misfit_that_is_cut_away_can_only_be_saved_cut(tmp_path):
    model = convert(classifier(), weights={"w": normal(4, 2)}, outputs=["h"])
    model = pickle.loads(pickle.dumps(model))
    assert model.outputs[0].shape == ("n", 2)
    with pytest.raises(Onnx2JaxError, match=r"cut=True.*Gemm"):
        model.save(tmp_path / "m.onnx")
    model.save(tmp_path / "m.onnx", cut=True)
    assert_close(run_onnxruntime(tmp_path / "m.onnx", {"x": X}), X @ normal(4, 2))


def test_ties_are_those_of_the_file_whatever_the_new_values():
    text = "g (float[n, 4] x) => (y) { h = MatMul(x, a)  k = MatMul(h, b)  y = MatMul(k, c) }"
    source, zeros, ramp = (
        parse(text, a=normal(4, 4), b=normal(4, 4).T, c=X[1:]),
        0 * X[1:],
        np.tri(4),
    )
    for weights, params in [
        ({"a": zeros}, "ac"),
        ({"a": ramp, "c": ramp}, "ac"),
        ({"a": ramp, "b": zeros}, "abc"),
    ]:
        assert list(convert(source, tie=True, weights=weights).params) == list(params)


def test_master_weights_keep_the_digits_that_they_are_given():
    source = parse("g (float16[n, 4] x) => (y) { y = MatMul(x, w) }", w=np.ones((4, 2), "e"))
    model = convert(source, dtype="float32", weights={"w": normal(4, 3)})
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).params["w"], normal(4, 3))


@pytest.mark.parametrize("name", ["bias", "scale", "mean"])
def test_one_entry_for_several_channels_does_not_fit(name):
    text = """g (float[n, 2, 5] x) => (y) {
        h = Conv(x, w, bias)  y = BatchNormalization(h, scale, shift, mean, var) }"""
    vectors = {
        n: np.exp(normal(3, seed=i))
        for i, n in enumerate(["bias", "scale", "shift", "mean", "var"])
    }
    with pytest.raises(Onnx2JaxError, match=r"do not fit.* 1 entr"):
        convert(parse(text, w=normal(3, 2, 1), **vectors), weights={name: np.ones(1)})


def test_a_weight_that_is_read_only_through_aliases_changes_in_all():
    text = """g (float[n, 4] x) => (y) {
        a = Identity(b)  c = Identity(b)  h = Gemm(x, w, a)  y = Gemm(h, w, c) }"""
    old, new = (parse(text, w=normal(4, 4), b=b) for b in (np.ones(4, "f"), normal(4)))
    assert_close([convert(old, weights={"b": normal(4)})(X)], run_onnxruntime(new, {"x": X}))
