"""Layers' names: where they come from, and what takes them."""

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.errors import InputError, OperatorError
from onnx2jax.graph.layer_paths import path_in_name
from tests.helpers.onnx_models import assert_close, normal, parse

W, V, X = normal(4, 4), normal(4, 4, seed=1), normal(2, 4)


def scoped(source, *scopes):
    for node, value in zip(source.graph.node, scopes, strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(value))
    return source


def exported(exporter):
    """Two blocks, named as each of PyTorch's exporters does."""
    text = "g (float[n, 4] x) => (y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v) }"
    source = parse(text, w=W, v=V)
    names = "/blocks/blocks.0/fc/MatMul", "/blocks/blocks.0/Relu", "/blocks/blocks.1/fc/MatMul"
    for index, (node, name) in enumerate(zip(source.graph.node, names, strict=True)):
        node.name = name if exporter == "script" else f"node_{index}"
    if exporter == "script":
        return source
    return scoped(
        source,
        ["", "blocks", "blocks.0", "blocks.0.fc", "linear"],
        ["", "blocks", "blocks.0", "relu"],
        ["", "blocks", "blocks.1", "blocks.1.fc", "linear_1"],
    )


@pytest.fixture(params=["script", "dynamo"])
def model(request):
    return onnx2jax.convert(exported(request.param))


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("/model/layers.3/mlp/Mul_1", "model.layers.3.mlp"),
        ("/2/body/body.0/body.0.0/Conv", "2.body.0.0"),
        ("/Add", ""),
        ("Conv_12", ""),
        ("net/conv/Relu;net/bn/FusedBatchNormV3;net/conv/Conv2D", "net.conv"),
        ("__main__.Net/torch.nn.modules.linear.Linear_q_proj;3", "q_proj"),
        ("a.Net/a.Block_0/a.Norm_ln;;a.Net/a.Block_1;", "0.ln"),
    ],
)
def test_a_name_tells_the_layer(name, layer):
    assert ".".join(path_in_name(name)) == layer


def test_find_takes_layers(model):
    assert model.find("blocks.0") == (["w"], ["a", "b"])
    assert model.find("*.fc") == (["w", "v"], ["a", "y"])
    assert list(model.params) == ["w", "v"]
    with pytest.raises(InputError, match=r"blocks\.1\.fc"):
        model.find("blocks.2.fc")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_taps_take_patterns_and_layers(model, wrap):
    results = wrap(lambda x: model.run({"x": x}, taps=["*.0.fc", "blocks.0"]))(X)
    assert set(results) == {"y", "a", "b"}
    assert_close(results["a"], X @ W)
    assert_close(results["b"], np.maximum(X @ W, 0))
    with pytest.raises(InputError, match="finds no tensor"):
        model.run({"x": X}, taps=["*attn*"])


def test_a_tap_with_brackets_is_no_pattern_and_a_pattern_skips_one_sided_tensors():
    source = parse("""g (float[2, 4] x, bool c) => (y) { "h[0]" = Neg(x)
        y = If(c) <then_branch = a () => (t) { h1 = Abs("h[0]")  t = Neg(h1) },
                   else_branch = b () => (e) { e = Neg("h[0]") }> }""")
    for tap in ("h[0]", "h*"):
        assert set(onnx2jax.convert(source).run({"x": X, "c": True}, taps=[tap])) == {"y", "h[0]"}


def test_adapters_and_shardings_take_layers(model):
    assert list(model.with_lora(["blocks.1"]).params) == ["v.lora_A", "v.lora_B"]
    tuned = model.with_lora(["*.fc"])
    assert len(tuned.params) == 4 and "v.lora_A" in tuned.find("blocks.1").weights
    with pytest.raises(InputError, match="finds no weight"):
        model.with_lora(["*attn*"])
    mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
    rows = jax.sharding.NamedSharding(mesh, jax.P("d"))
    params = onnx2jax.convert(exported("dynamo"), shardings={"blocks.1": rows}).params
    assert (params["w"].sharding.spec, params["v"].sharding.spec) == (jax.P(), jax.P("d"))


def test_errors_and_the_name_stack_have_the_layer():
    text = jax.jit(onnx2jax.convert(exported("dynamo")).__call__).lower(X).as_text(debug_info=True)
    assert "blocks/1/fc/node_2" in text
    model = onnx2jax.convert(exported("dynamo"), input_shapes={"x": None})
    with pytest.raises(OperatorError, match=r"'node_0' \(MatMul.*\) in layer 'blocks.0.fc'"):
        model(normal(2, 5))


@pytest.mark.parametrize("value", ["", "[", "3", "[]", "['', 4, 'x']", "['hook', 'x']", "(" * 999])
def test_scopes_that_cannot_be_read_are_ignored(value):
    model = onnx2jax.convert(scoped(parse("g (float[n] x) => (y) { y = Neg(x) }"), value))
    assert model.find("?*").tensors == ["x", "y"] and model.find("[!xy]*").tensors == []


def test_a_call_of_a_function_is_a_layer():
    text = "g (float[2, 4] x) => (y) { [one] h = local.F(x, w)  [two] y = local.F(h, v) }"
    source = parse(text, w=W, v=V)
    body = '<domain: "local", opset_import: ["" : 21]> F (a, b) => (c) { c = MatMul(a, b) }'
    source.functions.append(onnx.parser.parse_function(body))
    assert onnx2jax.convert(source).find("two").weights == ["v"]


def test_a_layer_that_is_merged_with_its_batch_norm_keeps_its_name():
    source = parse(
        'g (float[2, 4] x) => (y) { y = Gemm(x, "a.0.fc.weight") }', **{"a.0.fc.weight": W}
    )
    node = scoped(source, ["", "a", "a.0", "a.0.bn", "batch_norm"]).graph.node[0]
    node.metadata_props.add(key="pkg.onnxscript.rewriter.rule_name", value="FuseBatchNormIntoGemm")
    assert onnx2jax.convert(source).find("*.fc") == (["a.0.fc.weight"], ["y"])


def called_twice(second, root="/"):
    text = f"""g (float[2, 4] x) => (y) {{ "fc_1.weight" = Identity(w)
        ["{root}fc/MatMul"] a = MatMul(x, w)  ["{root}act/Relu"] b = Relu(a)
        ["{root}fc_1/MatMul"] c = MatMul(b, "{second}")  ["{root}act_1/Relu"] y = Relu(c) }}"""
    return onnx2jax.convert(parse(text, w=W, v=V))


def test_a_module_has_all_its_calls_but_no_other_modules():
    model = called_twice("w")
    assert set(model.run({"x": X}, taps=["fc"])) == {"a", "c", "y"}
    assert (model.find("act").tensors, model.find("fc_1").tensors) == (["b", "y"], ["c"])
    for own in ("v", "fc_1.weight"):
        assert called_twice(own).find("fc").tensors == ["a"]
    keras = called_twice("w", "net/")
    assert (keras.find("net.fc").tensors, keras.find("net.act").tensors) == (["a", "c"], ["b"])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_patch_of_a_layer_acts_on_its_output_in_each_call(model, wrap):
    def patched(model, layer):
        return wrap(lambda x: model.run({"x": x}, patches={layer: lambda h: h + 1}))(X)["y"]

    assert_close(patched(model, "blocks.0"), (np.maximum(X @ W, 0) + 1) @ V)
    wanted = np.maximum(np.maximum(X @ W + 1, 0) @ W + 1, 0)
    assert_close(patched(called_twice("w"), "fc"), wanted)


def test_a_patch_of_a_layer_must_mean_one_tensor(model):
    with pytest.raises(InputError, match="'b' twice"):
        model.run({"x": X}, patches={"blocks.0": 0, "b": 1})
    text = 'g (float[2, 4] x) => (y) { ["/l/Neg"] a = Neg(x) ["/l/Abs"] b = Abs(a)  y = Add(a, b) }'
    with pytest.raises(InputError, match=r"2 outputs.*'a'.*'b'"):
        onnx2jax.convert(parse(text)).run({"x": X}, patches={"l": 0})


def test_a_sharding_for_a_layers_matrix_leaves_out_its_bias():
    source = parse('g (float[2, 4] x) => (y) { ["/fc/Gemm"] y = Gemm(x, w, b) }', w=W, b=V[0])
    columns = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P(None, "d"))
    params = onnx2jax.convert(source, shardings={"fc": columns}).params
    assert (params["w"].sharding.spec, params["b"].sharding.spec) == (columns.spec, jax.P())
    with pytest.raises(InputError, match="for 2 axes, and the weight has 1"):
        onnx2jax.convert(source, shardings={"b": columns})
