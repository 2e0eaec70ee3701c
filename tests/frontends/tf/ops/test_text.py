"""Operators on text and ragged rows, alone and in Keras's layers."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.tf_operator_cases import apply, case, each, f32, tf, without_defaults

TEXTS = ["  The Cat, the HAT!\t", "", "Äpfel  und\u00a0Birnen", "a,,b,", "x"]
OF_EVERY_LENGTH = [("é" + "The quick brown fox" * 12)[:n] for n in range(200)]
TOKENS, SPLITS = list("abcdef"), [0, 4, 4, 5, 6]
GRAMS = {"separator": "-", "left_pad": "<", "right_pad": ">", "preserve_short_sequences": True}


def wide(x):
    return np.array(x, np.int64)


CASES = [
    *(
        case(name, TEXTS, encoding=e)
        for name in ("StringLower", "StringUpper")
        for e in ("", "utf-8")
    ),
    case("StringStrip", TEXTS),
    *(case("StringLength", TEXTS, unit=unit) for unit in ("BYTE", "UTF8_CHAR")),
    case("Substr", ["Äpfel", "cat"], [-4, 1], [2, -1], unit="UTF8_CHAR"),
    case("Substr", ["Äpfel", "cat"], [2, 2], [9, -1]),
    case("StringJoin", (TEXTS, "!", TEXTS), separator="+"),
    case("ReduceJoin", [["a", "b"], ["c", "d"]], [0, 1]),
    case("ReduceJoin", [["a", "b"], ["c", "d"]], -1, keep_dims=True, separator=" "),
    case("StaticRegexFullMatch", TEXTS, pattern=r"\pL*"),
    case("RegexFullMatch", TEXTS, ".*,.*"),
    case("StaticRegexReplace", TEXTS, pattern="[[:punct:]]*", rewrite="_"),
    case("RegexReplace", TEXTS, r"(\w)(,)?", r"\2\\\1\0", replace_global=False),
    *(case("StringSplitV2", TEXTS, mark, maxsplit=n) for mark in ("", ",") for n in (-1, 0, 1)),
    *(case("StringSplit", TEXTS, ", ", skip_empty=skip) for skip in (True, False)),
    *(
        case("StringNGrams", TOKENS, wide(SPLITS), ngram_widths=widths, pad_width=pads, **GRAMS)
        for widths, pads in [([1, 3], -1), ([2, 3], 0), ([5], 1)]
    ),
    case("UnicodeDecode", TEXTS, input_encoding="UTF-8", replace_control_characters=True),
    case("UnicodeEncode", [97, 228, 0xD800, 0x1F600, 9, 98], wide(SPLITS), output_encoding="UTF-8"),
    case("AsString", [-12, 7], width=4, fill="0"),
    case("AsString", [True, False]),
    case("AsString", f32([0.1, -1e7])),
    case("AsString", f32([0.1, -1e7]), precision=2, scientific=True),
    case("StringToNumber", ["1.5", " -2e3 "]),
    case("StringToNumber", ["15", "-2"], out_type=tf.int32),
    case("StringToHashBucketFast", OF_EVERY_LENGTH, num_buckets=2**31 - 1),
    case("StringToHashBucketStrong", OF_EVERY_LENGTH, num_buckets=2**31 - 1, key=[3, -5]),
    case(
        "RaggedTensorToTensor",
        wide([-1, 3]),
        TOKENS,
        "",
        (wide(SPLITS),),
        row_partition_types=["ROW_SPLITS"],
    ),
    case(
        "RaggedTensorToTensor",
        wide(-1),
        f32([[1, 2], [3, 4], [5, 6]]),
        f32(9),
        (wide(3), wide([0, 0, 2]), wide([0, 2, 2])),
        row_partition_types=["FIRST_DIM_SIZE", "VALUE_ROWIDS", "VALUE_ROWIDS"],
    ),
    case("RaggedBincount", wide(SPLITS), [1, 0, 1, 7, 2, 2], 3, f32([])),
]


def assert_equal(ours, theirs):
    for x, y in zip(ours, map(np.asarray, theirs), strict=True):
        y = np.array([t.decode() for t in y.flat]).reshape(y.shape) if y.dtype.kind in "OS" else y
        assert np.asarray(x).tolist() == y.tolist()


@each(CASES)
def test_matches_tensorflow(case):
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        outputs = apply(case.op, case.inputs, case.attributes)
        wanted = session.run(outputs)
    graph_def = without_defaults(graph).SerializeToString()
    assert_equal(
        onnx2jax.convert(graph_def, outputs=[y.name for y in outputs]).run({}).values(), wanted
    )


@pytest.mark.long
def test_keras_layers(tmp_path):
    import keras
    from keras import layers

    (tmp_path / "words.txt").write_text("x\nthe\ncat\n")
    adapted, known = layers.TextVectorization(ngrams=2), {"vocabulary": ["the", "a", "hat"]}
    adapted.adapt(TEXTS[:3])
    x = keras.Input([1], dtype="string")
    lookup = layers.StringLookup(vocabulary=str(tmp_path / "words.txt"), num_oov_indices=3)
    outputs = [
        adapted(x),
        layers.TextVectorization(split="character", output_sequence_length=4, **known)(x),
        layers.TextVectorization(output_mode="tf_idf", idf_weights=[1.0, 2, 3], **known)(x),
        layers.TextVectorization(output_mode="multi_hot", split=None, **known)(x),
        lookup(x),
        layers.StringLookup(invert=True, **known)(lookup(x)),
        layers.StringLookup(output_mode="one_hot", mask_token="", **known)(x),
        layers.Hashing(5, salt=3)(lookup(x)),
    ]
    network = keras.Model(x, outputs)
    network.export(str(tmp_path / "m"), verbose=False)
    model = onnx2jax.convert(tmp_path / "m")
    for texts in (TEXTS, [""]):
        assert_equal(model(np.array(texts)[:, None]), network(tf.constant(texts)[:, None]))


def converted(function, *specs):
    return onnx2jax.convert(tf.function(function, input_signature=specs, autograph=False))


@pytest.mark.parametrize("texts", [["Ash", "ELM"], []])
def test_a_loop_reads_and_writes_lists_of_text(texts):
    model = converted(lambda s: tf.map_fn(tf.strings.lower, s), tf.TensorSpec([None], tf.string))
    assert model(np.array(texts, str)).tolist() == [text.lower() for text in texts]


def test_text_that_cannot_be_taken_is_refused():
    model = converted(tf.strings.length, tf.TensorSpec([None], tf.string))
    for text in (b"\xff", "\udcff"):
        with pytest.raises(onnx2jax.Onnx2JaxError, match="must be UTF-8"):
            model([text])
    with pytest.raises(onnx2jax.Onnx2JaxError, match="close over the text"):
        jax.jit(model)(np.array(["ash"], np.dtypes.StringDType()))
    assert jax.jit(lambda: model(["ash"]))().tolist() == [3]


def test_a_variable_of_text_is_a_constant():
    names = tf.Variable(["ash", "pine"])
    model = converted(lambda n: n * tf.strings.length(names), tf.TensorSpec([], tf.int32))
    assert jax.jit(lambda model: model(2))(model).tolist() == [6, 8]
    with pytest.raises(onnx2jax.Onnx2JaxError, match="hold text"):
        converted(lambda s: names.assign(s), tf.TensorSpec([2], tf.string))


def test_a_stored_variable_that_is_not_utf_8_is_refused(tmp_path):
    module = tf.Module()
    module.raw = tf.Variable([b"\xff"])
    length = tf.function(lambda: tf.strings.length(module.raw), input_signature=[])
    tf.saved_model.save(module, tmp_path, length)
    with pytest.raises(onnx2jax.Onnx2JaxError, match=r"strings in '.*' are not UTF-8$"):
        onnx2jax.convert(tmp_path)
