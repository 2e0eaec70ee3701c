"""`Model.summary`, against figures that are worked out by hand."""

import html.parser

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import InputError, OperatorError
from onnx2jax.model.layers import rows
from tests.helpers.deep_models import named_stack
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import normal, parse, single_node


def table(summary):
    return {layer.name: layer for _, layer in rows(summary.root, None)}


@pytest.fixture(scope="module")
def model():
    return onnx2jax.convert(named_stack(3))


def test_repeated_blocks_stand_once_with_their_sums(model):
    assert [line.split() for line in str(model.summary((2, 8))).split("\n")] == [
        line.split()
        for line in [
            "layer output parameters bytes operations",
            "blocks.0-2 (x3) float32[2, 8] 384 1.54 kB 1.54 k",
            "up float32[2, 8] 192 768 B 768",
            "down float32[2, 8] 192 768 B 768",
            "head float32[2, 1] 8 32 B 32",
            "total 392 1.57 kB 1.57 k",
            "For h0: float32[2, 8].",
        ]
    ]
    assert "up" not in str(model.summary(depth=1))


def test_inputs_are_arrays_or_shapes_and_nothing_is_compiled(model, caplog):
    x = normal(5, 8)
    with jax.log_compiles():
        given = x, x.tolist(), x.shape, jax.ShapeDtypeStruct(x.shape, x.dtype), {"h0": x}
        texts = {str(model.summary(x)) for x in given} | {str(model.summary(h0=x))}
    assert len(texts) == 1 and "float32[5, 1]" in texts.pop()
    assert "Compiling" not in caplog.text


def test_bad_arguments_are_refused(model):
    for args, named in [([(2, 7)], {}), ([(None, 8)], {}), ([], {"x": (2, 8)}), ([], {"depth": 0})]:
        with pytest.raises(InputError):
            model.summary(*args, **named)
    with pytest.raises(OperatorError, match="0/up"):
        onnx2jax.convert(named_stack(1), input_shapes={"h0": None}).summary((2, 7))


PACKED = [normal(3, 32), np.ones((4, 1, 16), np.uint8), normal(4)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "terms"),
    [
        ("Conv", [normal(2, 4, 8), normal(6, 2, 3)], {"group": 2, "strides": [2]}, 2 * 3 * 36),
        ("ConvTranspose", [normal(2, 4, 5), normal(4, 6, 3)], {"strides": [2]}, 2 * 5 * 72),
        ("MatMul", [normal(2, 3, 4), normal(4, 5)], {}, 2 * 3 * 4 * 5),
        ("MatMulInteger", [np.ones((3, 4), np.uint8), np.ones((4, 5), np.int8)], {}, 60),
        ("ConvInteger", [np.ones((1, 2, 5), np.uint8), np.ones((3, 2, 2), np.uint8)], {}, 4 * 12),
        (
            "DynamicQuantizeMatMul",
            [normal(3, 4), np.ones((4, 5), np.int8), normal(1)],
            {"domain": "com.microsoft"},
            60,
        ),
        ("RNN", [normal(7, 2, 3), normal(1, 4, 3), normal(1, 4, 4)], {"hidden_size": 4}, 14 * 28),
        (
            "MatMulNBits",
            PACKED,
            {"domain": "com.microsoft", "K": 32, "N": 4, "block_size": 32},
            384,
        ),
    ],
)
def test_operations_are_two_for_each_term(op, inputs, attributes, terms):
    model = onnx2jax.convert(single_node(op, inputs, stored=[1, 2], **attributes)[0])
    costs = model.summary().root.costs
    assert (costs.operations, costs.bytes) == (2 * terms, sum(x.nbytes for x in inputs[1:]))
    assert costs.parameters == sum(x.size for x in model.params.values())


def test_a_shared_weight_counts_once_and_adapters_count_in_their_layer():
    text = """g (int64[n] x) => (y) {
        ["/embed/Gather"] h = Gather(w, x)  ["/head/MatMul"] y = MatMul(h, v) }"""
    w = normal(6, 4)
    model = onnx2jax.convert(parse(text, w=w, v=w.T), tie=True)
    assert {n: x.costs.parameters for n, x in table(model.summary()).items()} == {
        "embed": 24,
        "head": 0,
    }
    tuned = onnx2jax.convert(named_stack(1)).with_lora(["head", "*.up"], rank=2)
    assert table(tuned.summary())["up"].costs[:2] == (2 * 8 * 2, 64)


def test_subgraphs_count_as_they_run():
    text = """g (float[2, 4] x, bool c) => (y) <int64 five = {5}, bool yes = {1}> {
        h = If(c) <then_branch = a () => (t) { ["/big/MatMul"] t1 = MatMul(x, w)
                                               ["/big/MatMul_1"] t = MatMul(t1, w) },
                   else_branch = b () => (e) { ["/small/MatMul"] e = MatMul(x, v) }>
        ["/loop/Loop"] y = Loop(five, yes, h) <body = l (i, go, s) => (on, r) {
            on = Identity(go)  r = MatMul(s, u) }> }"""
    model = onnx2jax.convert(parse(text, **{n: normal(4, 4, seed=ord(n)) for n in "wvu"}))
    for c, wanted in [((), [128, 0, 320]), (False, [0, 64, 320])]:
        found = table(model.summary(c=c))
        assert [found[n].costs.operations for n in ("big", "small", "loop")] == wanted
        assert [found[n].costs.parameters for n in ("big", "small", "loop")] == [16] * 3


def test_a_size_that_depends_on_data_is_unknown():
    source = parse("g (float[n] x) => (y) { [where] at = NonZero(x)  [last] y = Neg(at) }")
    summary = onnx2jax.convert(source).summary()
    assert table(summary)["last"].output == "?" and "node 'where'" in str(summary)


def test_a_long_model_without_names_fits_a_screen_and_adds_up():
    text = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(60))
    weights = {f"w{i}": normal(i + 2, i + 3) for i in range(60)}
    model = onnx2jax.convert(parse(f"g (float[1, 2] h0) => (h60) {{ {text} }}", **weights))
    _, *lines, last, _ = str(model.summary()).split("\n")
    counts = [int(line.split()[-5 + (line[-1] != "k")].replace(",", "")) for line in (*lines, last)]
    assert len(lines) == 37 and lines[-1].startswith("(24 more)")
    assert sum(counts[:-1]) == counts[-1] == sum(x.size for x in weights.values())
    assert len(str(model.summary(depth=1)).split("\n")) == 63


def test_names_are_text_in_a_terminal_and_in_html():
    source, name, tags = named_stack(2), '"><script>\x1b[2J', set()
    for node in source.graph.node:
        node.name = f"/{name}{node.name}"
    source.graph.input[0].name = source.graph.node[0].input[0] = "<img>"
    summary = onnx2jax.convert(source).summary()
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(summary._repr_html_())
    assert tags == {"div", "style", "details", "summary", "p", "class", "title", "open"}
    assert "\x1b" not in str(summary) + summary._repr_html_() and "<script>" in str(summary)


@pytest.mark.long
def test_tensorflow_and_tflite_models_have_layers():
    tf = import_or_skip("tensorflow")
    from tests.helpers.tflite_files import from_function

    w = tf.constant(normal(4, 3))

    def function(x):
        with tf.name_scope("encoder"):
            return tf.tanh(tf.tanh(x @ w) * x[:, :3]) + 1

    x = normal(2, 4)
    concrete = tf.function(function).get_concrete_function(x)
    for source in (concrete, from_function(function, x)):
        summary = onnx2jax.convert(source).summary()
        (layer,) = (x for name, x in table(summary).items() if name.endswith("encoder"))
        assert layer.costs.operations == summary.root.costs.operations == 48


@pytest.mark.long
@pytest.mark.parametrize("mode", ["float32", "int8"])
def test_a_tflite_layer_that_becomes_several_nodes_has_its_operations(mode):
    tf = import_or_skip("tensorflow")
    from tests.helpers.tflite_files import from_function

    w, b = tf.constant(normal(4, 3)), tf.constant(normal(3))
    data = from_function(lambda x: tf.nn.relu(x @ w + b), normal(2, 4), mode=mode)
    assert onnx2jax.convert(data).summary().root.costs.operations == 2 * 2 * 4 * 3


def test_a_recurrent_layer_counts_in_full_among_nodes_of_its_name():
    text = """g (float[7, 2, 3] x) => (y) <float s = {0.1}> {
        [rnn] h = RNN<hidden_size = 4>(x, w, r)
        [rnn] q = QuantizeLinear(h, s)  [rnn] y = DequantizeLinear(q, s) }"""
    model = onnx2jax.convert(parse(text, w=normal(1, 4, 3), r=normal(1, 4, 4)))
    assert model.summary().root.costs.operations == 2 * 14 * 28


def test_a_dynamic_quantiser_belongs_to_the_layer_that_reads_it():
    text = """g (float[2, 4] x) => (y) { ["/body/Relu"] h = Relu(x)
        ["/body/Relu_output_0_QuantizeLinear"] q, s, z = DynamicQuantizeLinear(h)
        ["/head/MatMul_quant"] y = MatMulInteger(q, w, z) }"""
    found = table(onnx2jax.convert(parse(text, w=np.ones((4, 3), np.int8))).summary())
    assert (found["body"].output, found["head"].costs.operations) == ("float32[2, 4]", 48)
