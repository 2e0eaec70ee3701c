"""Finding, reading and replacing the tensors inside a model."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax.tree_util import Partial

import onnx2jax
from benchmarks.compiling import compilations
from onnx2jax import Decoder, Onnx2JaxError, Padded
from tests.helpers import language_models
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime, small_network

X = normal(4, 3)


def by_hand(params, x, patch):
    return jnp.tanh(patch(x @ params["w1"] + params["b1"])) @ params["w2"] + params["b2"]


def convolutional():
    return parse(
        """g (float[1, 3, 6, 6] x) => (float[1, 2, 4, 4] y) {
            first = Conv(x, w1)
            normalised = BatchNormalization(first, scale, bias, mean, variance)
            active = Relu(normalised)
            flipped = Neg(w2)
            y = Conv(active, flipped)
        }""",
        w1=normal(5, 3, 3, 3),
        w2=normal(2, 5, 1, 1),
        variance=np.abs(normal(5)),
        **{name: normal(5, seed=i) for i, name in enumerate(["scale", "bias", "mean"])},
    )


def test_find_goes_by_a_name_or_its_nodes():
    model = onnx2jax.convert(small_network())
    assert model.find("sec*") == (["w2", "b2"], ["y"])
    assert model.find("*") == (["w1", "b1", "w2", "b2"], ["x", "hidden", "active", "y"])
    assert model.find("w?").weights == ["w1", "w2"]
    assert model.frozen().find("activation").tensors == ["active"]
    assert model.find("third*") == ([], [])
    with pytest.raises(Onnx2JaxError, match=r"'hiden'.*\['hidden'"):
        model.find("hiden")


def test_find_sees_through_the_nodes_that_only_prepare_a_weight():
    text = "g (float[2, 3] x) => (y) { t = Transpose(w) [layer] y = MatMul(x, t) }"
    proto = parse(text.replace("(y)", "(float[2, 4] y)"), w=normal(4, 3))
    assert onnx2jax.convert(proto).find("layer").weights == ["w"]


@pytest.mark.parametrize("name", ["x", "w1", "first", "normalised", "active", "flipped", "y"])
@pytest.mark.sampled(2)
def test_a_tap_has_onnxruntimes_value_whatever_was_folded(name):
    proto, feeds = convolutional(), {"x": normal(1, 3, 6, 6)}
    model = onnx2jax.convert(proto)
    proto.graph.output.append(onnx.ValueInfoProto(name=name))
    want = dict(zip(["y", name], run_onnxruntime(proto, feeds), strict=True))
    assert_close(model.run(feeds, taps=[name]), want, 1e-4)
    assert_close(jax.jit(lambda m: m.run(feeds, taps=name))(model), want, 1e-4)


@pytest.mark.parametrize("name", ["x", "w1", "first", "active", "flipped", "y"])
@pytest.mark.sampled(2)
def test_a_patch_is_like_a_node_in_the_file(name):
    proto, feeds = convolutional(), {"x": normal(1, 3, 6, 6)}
    model, nodes = onnx2jax.convert(proto), proto.graph.node
    for node in nodes:
        node.input[:] = ["new" if x == name else x for x in node.input]
    place = next((i + 1 for i, node in enumerate(nodes) if name in node.output), 0)
    nodes.insert(place, onnx.helper.make_node("Softmax", [name], ["new"], axis=1))
    proto.graph.output[0].name = "new" if name == "y" else "y"
    want, patches = run_onnxruntime(proto, feeds), {name: lambda h: jax.nn.softmax(h, 1)}
    assert_close(model.run(feeds, patches=patches), want, 1e-4)
    assert_close(jax.jit(lambda m: m.run(feeds, patches=patches))(model), want, 1e-4)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
@pytest.mark.parametrize("form", [lambda v: lambda h: h + v, lambda v: Partial(jnp.add, v)])
def test_gradients_reach_what_a_patch_closes_over(outer, form):
    model, v = onnx2jax.convert(small_network()), normal(8)
    got = outer(jax.grad(lambda v: model.run({"x": X}, patches={"hidden": form(v)})["y"].sum()))
    assert_close(got(v), jax.grad(lambda v: by_hand(model.params, X, form(v)).sum())(v))


def test_a_patch_is_read_anew_in_each_call_and_compiles_once():
    model, state = onnx2jax.convert(small_network()), {}

    def patch(h):
        return h * state["factor"]

    for factor in (1.0, 2.0, 3.0):
        state["factor"] = factor
        want = by_hand(model.params, X, patch)
        with compilations() as count:
            result = model.run({"x": X}, patches={"hidden": patch}, taps=["hidden"])
        assert factor == 1 or not count
        assert_close(result["y"], want)
        assert_close(result["hidden"], patch(X @ model.params["w1"] + model.params["b1"]))


def test_values_stand_for_themselves():
    model = onnx2jax.convert(small_network()).frozen()
    other = model.run({"x": 2 * X}, taps=["active"])
    assert_close(model.run({"x": X}, patches={"active": other["active"]})["y"], other["y"])
    assert_close(model.run({"x": X}, patches={"active": 0})["y"][0], normal(2))


def test_a_subgraph_sees_the_patch():
    proto = parse("""g (float[3] x, bool c) => (float[3] y) {
        h = Exp(x)
        y = If(c) <then_branch = a () => (float[3] t) { t = Neg(h) },
                   else_branch = b () => (float[3] e) { e = Identity(h) }>
    }""")
    result = onnx2jax.convert(proto).run({"x": X[0], "c": True}, patches={"h": jnp.log})
    assert_close(result["y"], -X[0])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("chosen", [True, False])
def test_one_name_reaches_a_tensor_in_each_branch(wrap, chosen):
    model = onnx2jax.convert(
        parse("""g (float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = a () => (float[3] t) { h = Exp(x)  own = Neg(h)  t = Tanh(own) },
                   else_branch = b () => (float[3] e) { h = Sin(x)  e = Abs(h) }> }""")
    )
    patches = {"h": lambda h: h + 1, "own": lambda x: x / 4}
    run = wrap(lambda c: model.run({"x": X[0], "c": c}, taps=["h"], patches=patches))
    h = 1 + (np.exp if chosen else np.sin)(X[0])
    assert_close(run(np.array(chosen)), {"y": np.tanh(-h / 4) if chosen else abs(h), "h": h})
    assert model.find("h").tensors == ["h"]
    with pytest.raises(Onnx2JaxError, match="only one branch"):
        model.run({"x": X[0], "c": True}, taps=["own"])


def test_a_decoder_reaches_the_layers_of_both_branches():
    proto, given = language_models.merged(), {"encoder_hidden_states": normal(1, 7, 16)}
    model, patches = onnx2jax.convert(proto), {"h": Partial(jnp.negative)}
    for branch in (attribute.g for attribute in proto.graph.node[-1].attribute):
        branch.node[-1].input[0] = "negated"
        branch.node.insert(len(branch.node) - 1, onnx.helper.make_node("Neg", ["h"], ["negated"]))
    tokens, want = language_models.generate_in_onnxruntime(proto, [3, 1], 4, **given)
    lm = Decoder(model, 8)
    assert lm.generate([[3, 1]], 4, patches=patches, **given).tolist() == [tokens]
    _, cache, first = lm(lm.cache(), [[3, 1]], taps=["h"], patches=patches, **given)
    *_, later = lm(cache, [tokens[:1]], taps=["h"], patches=patches, **given)
    assert_close(np.hstack([first["h"], later["h"]])[0] @ model.params["head"], want[:3], 1e-4)


@pytest.mark.parametrize("options", [{}, {"max_dims": {"batch": 8}}])
def test_a_patch_never_sees_padding(options):
    model = onnx2jax.convert(small_network(), **options)

    def patch(h):
        return h - h.mean(0)

    def run(x):
        return model.run({"x": x}, patches={"hidden": patch}, taps=["active"])

    want = by_hand(model.params, X[:3], patch)
    assert_close(run(X[:3])["y"], want)
    result = jax.jit(run)(Padded(np.where(np.arange(4)[:, None] < 3, X, np.nan), {0: 3}))
    assert_close(result["y"].trim(), want)
    assert result["active"].trim().shape == (3, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"taps": ["activ"]}, r"taps cannot name 'activ'.*\['active'"),
        ({"patches": {"hiden": 0}}, r"patches cannot name 'hiden'.*\['hidden'"),
        ({"patches": ["hidden"]}, "patches takes a dict"),
        ({"patches": {"hidden": lambda h: h[0]}}, r"'hidden'.*must return float32\[4, 8\]"),
        ({"patches": {"hidden": lambda h: None}}, "must return an array"),
        ({"patches": {"hidden": "zero"}}, "a function or an array"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(small_network()).run({"x": X}, **arguments)


def test_a_frozen_model_refuses_what_it_has_merged():
    frozen = onnx2jax.convert(convolutional()).frozen()
    with pytest.raises(Onnx2JaxError, match="freezing has merged"):
        frozen.run({"x": normal(1, 3, 6, 6)}, taps=["first"])


def test_a_decoder_patches_each_rows_true_tokens():
    proto, prompt, v = language_models.with_concat(), [3, 1, 4, 1, 5], 3 * normal(16)
    model = onnx2jax.convert(proto)
    lm, name = Decoder(model, max_length=32), proto.graph.node[0].output[0]
    patches = {name: lambda h: h.at[:, -1].add(v)}
    cache, ids, tokens = lm.cache(), np.int64([prompt]), []
    plain = lm(cache, ids, taps=[name])[2][name]
    assert_close(lm(cache, ids, taps=[name], patches=patches)[2][name], plain.at[:, -1].add(v))
    step = jax.jit(lambda lm, cache, ids: lm(cache, ids, patches=patches))
    for _ in range(6):
        logits, cache = step(lm, cache, ids)
        ids = np.int64(logits[:, -1:].argmax(-1))
        tokens.append(ids.item())
    assert lm.generate([prompt], 6, patches=patches).tolist() == [tokens]
    assert lm.generate([prompt], 6).tolist() != [tokens]


def test_buffers_are_set_with_the_checks_of_params():
    proto, x = convolutional(), normal(1, 3, 6, 6)
    model = onnx2jax.convert(proto)
    (mean,) = (tensor for tensor in proto.graph.initializer if tensor.name == "mean")
    mean.raw_data = np.ones(5, np.float32).tobytes()
    changed = model.with_buffers(model.buffers | {"mean": np.ones(5)})
    assert_close(changed(x), run_onnxruntime(proto, {"x": x}), 1e-4)
    with pytest.raises(Onnx2JaxError, match=r"missing \['variance'\]"):
        model.with_buffers({"mean": np.ones(5)})
    with pytest.raises(Onnx2JaxError, match=r"buffers\['mean'\] must be float32\[5\]"):
        model.with_buffers(model.buffers | {"mean": np.ones(4)})


@pytest.mark.parametrize("value", [0.5, 300])
def test_a_table_of_integers_is_neither_rounded_nor_wrapped(value):
    text = "g (int64[2] i) => (uint8[2] y) { y = Gather(table, i) }"
    model = onnx2jax.convert(parse(text, table=np.ones(1000, np.uint8)))
    assert model.with_buffers({"table": np.full(1000, 7)})([0, 1]).tolist() == [7, 7]
    with pytest.raises(Onnx2JaxError, match="cannot hold"):
        model.with_buffers({"table": np.full(1000, value)})


def test_a_larger_batch_is_told_the_line_that_maps_it():
    text = "g (float[1, 3] a, float[3] b) => (float[1, 3] y) { y = Add(a, b) }"
    names = {"model": onnx2jax.convert(parse(text)), "a": X, "b": X[0], "jax": jax}
    with pytest.raises(Onnx2JaxError, match="a batch of 1") as error:
        names["model"](X, X[0])
    assert_close(eval(str(error.value).rpartition(": ")[2], names), (X + X[0])[:, None])


def test_a_padded_tap_serves_as_a_patch():
    model = onnx2jax.convert(small_network())

    @jax.jit
    def swapped(n):
        other = model.run({"x": Padded(2 * X, {0: n})}, taps=["hidden"])["hidden"]
        return model.run({"x": Padded(X, {0: n})}, patches={"hidden": other})["y"]

    assert_close(swapped(3).trim(), model(2 * X[:3]))


@pytest.mark.parametrize("patch", [lambda h: h, Partial(jnp.positive)])
def test_a_patch_keeps_what_overflows_float16_only_between_nodes(patch):
    proto = parse("g (float16[1] x) => (float16[1] y) { h = Mul(x, x) y = Sqrt(h) }")
    assert onnx2jax.convert(proto).run({"x": [300.0]}, patches={"h": patch})["y"] == 300


def test_a_patch_of_codes_gives_no_wrong_gradient_or_value():
    text = """g (float[3] x) => (float[3] y) {
        q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Mul(d, w) }"""
    model, x = onnx2jax.convert(parse(text, s=np.float32(0.5), w=np.ones(3, "f"))), np.ones(3, "f")

    def total(x, params, patch):
        return model.with_params(params).run({"x": x}, patches={"q": patch})["y"].sum()

    assert total(x, model.params, 3) == 4.5
    assert not jax.grad(total)(x, model.params, 3).any()
    assert jax.grad(total, 1)(x, model.params, lambda q: q + 1)["w"].tolist() == [1.5] * 3
    with pytest.raises(Onnx2JaxError, match="no gradient can pass"):
        jax.grad(total)(x, model.params, lambda q: q + 1)
    with pytest.raises(Onnx2JaxError, match="does not fit in uint8"):
        total(x, model.params, 300)


def test_a_decoder_refuses_a_patch_of_its_cache():
    lm = Decoder(onnx2jax.convert(language_models.with_concat()), 8)
    with pytest.raises(Onnx2JaxError, match="old tokens again"):
        lm.generate([[1]], 2, patches={"present.0.key": jnp.negative})
    with pytest.raises(Onnx2JaxError, match="batch_size"):
        lm.cache(batch_size=4)


@pytest.mark.parametrize("x", [normal(4, 3), onnx2jax.Padded(normal(4, 3), {0: 2})])
def test_a_model_keeps_no_plain_function(x):
    model, shift = onnx2jax.convert(small_network()), np.ones(2, np.float32)
    model.run({"x": x}, patches={"y": lambda y, shift=shift: y + shift})
    held = weakref.ref(shift)
    del shift
    gc.collect()
    assert held() is None
