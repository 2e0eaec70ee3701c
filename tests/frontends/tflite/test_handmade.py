"""Operators and stored forms that today's converter does not write, against LiteRT."""

import struct

import jax
import ml_dtypes
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import onnx2jax
from benchmarks.tflite_files import litert
from tests.helpers.tflite_files import (
    PLAIN,
    Fed,
    Scaled,
    State,
    assert_close,
    assert_matches,
    normal,
    one_operator,
    packed,
    tensor_of,
)

FLOATS = np.zeros(1, np.float32)
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU, TANH = schema.ActivationFunctionType.RELU, schema.ActivationFunctionType.TANH


def codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min + 1, limits.max, shape, dtype)


def unsigned(*shape, scale=0.02, zero_point=120):
    return Scaled(codes(np.uint8, *shape), scale, zero_point)


def zeros(*shape):
    return np.zeros(shape, np.float32)


CASES = {
    "uint8 convolution": (
        "CONV_2D",
        [Fed(unsigned(1, 5, 5, 3)), unsigned(4, 3, 3, 3), Scaled(np.int32([9, -900, 0, 70]), 4e-4)],
        [unsigned(1, scale=0.1)],
        schema.Conv2DOptionsT(SAME, 2, 1, RELU),
    ),
    "uint8 concatenation that rescales": (
        "CONCATENATION",
        [Fed(unsigned(2, 3)), Fed(unsigned(2, 4, scale=0.05, zero_point=3))],
        [unsigned(1, scale=0.06, zero_point=40)],
        schema.ConcatenationOptionsT(-1),
    ),
    "uint8 weights of a hybrid layer": (
        "FULLY_CONNECTED",
        [Fed(normal(2, 6)), unsigned(5, 6, zero_point=0), normal(5)],
        [FLOATS],
        schema.FullyConnectedOptionsT(),
    ),
    "uint8 weights of a hybrid convolution": (
        "CONV_2D",
        [Fed(normal(1, 4, 4, 2)), unsigned(3, 2, 2, 2, zero_point=0), normal(3)],
        [FLOATS],
        schema.Conv2DOptionsT(SAME, 1, 1),
    ),
    "uint8 table of floats": (
        "EMBEDDING_LOOKUP",
        [Fed(np.int32([2, 0])), unsigned(3, 4, zero_point=0)],
        [FLOATS],
    ),
    "hybrid convolution in groups": (
        "CONV_2D",
        [Fed(normal(1, 4, 4, 4) + 2), Scaled(codes(np.int8, 4, 2, 2, 2), [0.01] * 4), normal(4)],
        [FLOATS],
        schema.Conv2DOptionsT(SAME, 1, 1),
    ),
    "PReLU": ("PRELU", [Fed(normal(2, 3, 4)), normal(1, 4)], [FLOATS]),
    "ReLU up to 1": ("RELU_0_TO_1", [Fed(normal(20))], [FLOATS]),
    "cast of codes": ("CAST", [Fed(unsigned(5))], [FLOATS]),
    "stale multiplier": (
        "DEPTHWISE_CONV_2D",
        [Fed(normal(1, 5, 4, 2)), normal(1, 2, 3, 6), normal(6)],
        [FLOATS],
        schema.DepthwiseConv2DOptionsT(VALID, 1, 2, 1),
    ),
    "rows of another length": (
        "FULLY_CONNECTED",
        [Fed(normal(2, 3, 4)), Scaled(codes(np.int8, 5, 6), 0.01), None],
        [FLOATS],
        schema.FullyConnectedOptionsT(),
    ),
    "transposed input with integer weights": (
        "BATCH_MATMUL",
        [Fed(normal(2, 4, 3)), Scaled(codes(np.int8, 2, 5, 4), 0.01)],
        [FLOATS],
        schema.BatchMatMulOptionsT(True, True, True),
    ),
    "shape as an option": (
        "RESHAPE",
        [Fed(normal(2, 6))],
        [FLOATS],
        schema.ReshapeOptionsT([-1, 4]),
    ),
    "scalar shape": ("RESHAPE", [Fed(normal(1, 1))], [FLOATS], schema.ReshapeOptionsT([0])),
    "squeeze": ("SQUEEZE", [Fed(normal(1, 3, 1))], [FLOATS], schema.SqueezeOptionsT([-1])),
    "rank": ("RANK", [Fed(normal(1, 3))], [np.int32([0])]),
    "broadcast shapes": (
        "BROADCAST_ARGS",
        [Fed(np.int32([3, 1])), np.int32([2, 1, 4])],
        [np.int32([0])],
    ),
    "softmax with a factor": (
        "SOFTMAX",
        [Fed(normal(2, 5))],
        [FLOATS],
        schema.SoftmaxOptionsT(0.3),
    ),
    "L2 pooling": (
        "L2_POOL_2D",
        [Fed(normal(1, 5, 6, 2))],
        [FLOATS],
        schema.Pool2DOptionsT(SAME, 2, 1, 3, 2),
    ),
    "fake quantisation": (
        "FAKE_QUANT",
        [Fed(normal(40))],
        [FLOATS],
        schema.FakeQuantOptionsT(-0.7, 1.3, 4),
    ),
    "embedding by row": (
        "EMBEDDING_LOOKUP",
        [Fed(np.int32([2, 0])), Scaled(codes(np.int8, 3, 4), [0.1, 0.2, 0.3])],
        [FLOATS],
    ),
    "update that sticks out": (
        "DYNAMIC_UPDATE_SLICE",
        [Fed(normal(4, 5)), Fed(normal(2, 2)), Fed(np.int32([-1, 4]))],
        [FLOATS],
    ),
    "ends as offsets": (
        "STRIDED_SLICE",
        [Fed(normal(5, 6)), np.int32([1, 2]), np.int32([2, 3]), np.int32([1, 1])],
        [FLOATS],
        schema.StridedSliceOptionsT(offset=True),
    ),
    "float16 input": ("DEQUANTIZE", [Fed(np.float16(normal(4)))], [FLOATS]),
    "float16 constant": (
        "GATHER",
        [np.float16(normal(4, 2)), Fed(np.int32([3]))],
        [np.float16([0])],
    ),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CASES)
def test_an_operator(name):
    model, args = one_operator(*CASES[name])
    assert_matches(packed(model), *args)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("padding", "size", "shape"), [(1, 2, (8, 12)), (1, 3, (8, 12)), (2, 3, (9, 13))]
)
def test_mediapipes_transposed_convolution(padding, size, shape):
    inputs = [Fed(normal(1, 4, 6, 3)), normal(2, size, size, 3), normal(2)]
    options = list(struct.pack("<3i", padding, 2, 2))
    model, args = one_operator(
        "Convolution2DTransposeBias", inputs, [zeros(1, *shape, 2)], None, options
    )
    assert_close(onnx2jax.convert(packed(model))(*args), litert(packed(model))(*args))


def weights(*shape, seed=0, hybrid=False):
    x = normal(*shape, seed=seed) / 2
    signed = np.int8(np.clip(60 * x, -127, 127))
    return Scaled(signed.view("u1" if hybrid == "uint8" else "i1"), 1 / 60) if hybrid else x


def lstm(op="UNIDIRECTIONAL_SEQUENCE_LSTM", extras=False, coupled=False, hybrid=False, **options):
    def four(*shape, **how):
        return [None if coupled and i == 0 else weights(*shape, seed=i, **how) for i in range(4)]

    size, is_step = 3 if extras else 5, op == "LSTM"
    x = normal(2, 4) if is_step else normal(*(6, 2) if options.get("timeMajor") else (2, 6), 4)
    inputs = [Fed(x), *four(5, 4, hybrid=hybrid), *four(5, size, hybrid=hybrid)]
    inputs += [*(four(5, hybrid=hybrid)[:3] if extras else [None] * 3), *four(5)]
    inputs += [weights(3, 5, hybrid=hybrid), normal(3)] if extras else [None, None]
    inputs += [State(zeros(2, size)), State(zeros(2, 5)), *(four(5) if extras else [])]
    kind = schema.LSTMOptionsT if is_step else schema.UnidirectionalSequenceLSTMOptionsT
    return op, inputs, [FLOATS], kind(TANH, **options)


def rnn(op, x, options, hybrid=False):
    matrices = [weights(5, n, hybrid=hybrid) for n in (4, 5)]
    return op, [Fed(x), *matrices, normal(5), State(zeros(2, 5))], [FLOATS], options


def svdf(hybrid):
    matrices = [weights(6, n, hybrid=hybrid) for n in (4, 2)]
    inputs = [Fed(normal(2, 4)), *matrices, normal(3), State(zeros(2, 12))]
    return "SVDF", inputs, [FLOATS], schema.SVDFOptionsT(2, RELU)


LAYERS = {
    "LSTM with all parts": lstm(extras=True, cellClip=0.8, projClip=0.9),
    "LSTM": lstm(),
    "coupled LSTM": lstm(coupled=True, timeMajor=True),
    "hybrid LSTM": lstm(hybrid=True, extras=True, asymmetricQuantizeInputs=True),
    "LSTM cell": lstm("LSTM", hybrid=True),
    "LSTM of uint8": lstm(hybrid="uint8", extras=True),
    "SVDF of uint8": svdf(hybrid="uint8"),
    "RNN of uint8": rnn("RNN", normal(2, 4), schema.RNNOptionsT(RELU), hybrid="uint8"),
    "RNN": rnn(
        "UNIDIRECTIONAL_SEQUENCE_RNN", normal(2, 6, 4), schema.SequenceRNNOptionsT(False, TANH)
    ),
    "RNN cell": rnn("RNN", normal(2, 4), schema.RNNOptionsT(RELU), hybrid=True),
    "SVDF": svdf(hybrid=False),
    "hybrid SVDF": svdf(hybrid=True),
}


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_keeps_its_state_from_step_to_step(name):
    file, (x,) = one_operator(*LAYERS[name])
    model, theirs = assert_matches(packed(file), x), litert(packed(file), **PLAIN)
    for factor in (1, -2, 3):
        y, model = model.step(factor * x)
        assert_close(y, theirs(factor * x))


def integer_lstm(op, normalised, projected, sums=8.0, hidden=1 / 128, **options):
    """Its gates' sums are stored within `sums`. The biases declare a scale that is not theirs."""

    def four(dtype, *shape, scale, bits=0):
        return [Scaled(codes(dtype, *shape, seed=i) >> bits, scale) for i in range(4)]

    size, x = 8 if projected else 16, codes(np.int8, *((2, 8) if op == "LSTM" else (2, 3, 8)))
    result, bits = Scaled(np.zeros((2, size), np.int8), 1 / 128, 5), 8 if normalised else 17
    inputs = [Fed(Scaled(x, 1 / 32, -3)), *four(np.int8, 16, 8, scale=0.01)]
    inputs += [*four(np.int8, 16, size, scale=0.01), None, None, None]
    inputs += four(np.int32, 16, scale=1.0, bits=bits)
    projection = [Scaled(codes(np.int8, 8, 16), 0.004), Scaled(codes(np.int32, 8) >> 19, 1.0)]
    inputs += projection if projected else [None, None]
    inputs += [State(result), State(Scaled(np.zeros((2, 16), np.int16), 2.0**-12))]
    inputs += four(np.int16, 16, scale=2.0**-15) if normalised else []
    kind = schema.LSTMOptionsT if op == "LSTM" else schema.UnidirectionalSequenceLSTMOptionsT
    file, args = one_operator(op, inputs, [result], kind(TANH, **options))
    inner = [Scaled(np.int16([]), sums / 32768)] * 4 + [Scaled(np.int8([]), hidden, 5)]
    graph = file.subgraphs[0]
    graph.operators[0].intermediates = list(range(len(graph.tensors), len(graph.tensors) + 5))
    graph.tensors += [tensor_of(f"inner{i}", x)[0] for i, x in enumerate(inner)]
    return file, args


@pytest.mark.parametrize(
    "layer",
    [
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", False, False, {}),
        ("LSTM", True, False, {"sums": 0.5, "hidden": 1 / 200}),
        ("LSTM", False, True, {"hidden": 1 / 512, "projClip": 0.3, "cellClip": 0.7}),
    ],
)
def test_an_integer_lstm_saturates_where_litert_does(layer):
    file, args = integer_lstm(*layer[:3], **layer[3])
    assert_matches(packed(file), *args)


@pytest.mark.long
def test_check_judges_an_integer_lstm_node_by_node():
    file, _ = integer_lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", False, False)
    file.subgraphs[0].tensors[0].shape = [2, 30, 8]
    report = onnx2jax.check(packed(file), {"x0": codes(np.int8, 2, 30, 8)}, tolerance=1e-4)
    assert report and report.errors["y0"] > 1e-4


def test_an_integer_lstm_with_8_bit_gates_is_refused():
    file, _ = integer_lstm("LSTM", True, True)
    operator = file.subgraphs[0].operators[0]
    operator.intermediates = (operator.intermediates * 3)[:12]
    with pytest.raises(onnx2jax.Onnx2JaxError, match="8-bit gates"):
        onnx2jax.convert(packed(file))


@pytest.mark.parametrize("stale", ["builtinCode", "deprecatedBuiltinCode"])
def test_the_larger_operator_code_counts(stale):
    file, args = one_operator("MUL", [Fed(normal(3)), normal(3, seed=1)], [FLOATS])
    setattr(file.operatorCodes[0], stale, 0)
    assert_matches(packed(file), *args)


@pytest.mark.parametrize(("overlap", "sigma"), [(0.5, None), (0, None), (0.5, 0), (0.5, 0.5)])
def test_suppression_drops_a_box_that_reaches_the_threshold(overlap, sigma):
    boxes = np.float32([[0, 0, 1, 2], [0, 0, 1, 1], [0, 1.5, 1, 3], [0, 0, 1, 1.9], [5, 5, 6, 6]])
    settings = [np.int32(5), *np.float32([overlap, 0, sigma or 0])]
    inputs = [Fed(boxes), Fed(np.float32([0.9, 0.8, 0.7, 0.6, 0.5])), *map(np.asarray, settings)]
    outputs = [np.zeros(5, np.int32), zeros(5), np.zeros((), np.int32)]
    if sigma is None:
        file, args = one_operator("NON_MAX_SUPPRESSION_V4", inputs[:-1], outputs[::2])
    else:
        file, args = one_operator("NON_MAX_SUPPRESSION_V5", inputs, outputs)
    assert_matches(packed(file), *args)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("shape", [(3, 6), (4, 32)])
def test_four_bit_weights(shape, tmp_path):
    values, x = codes(np.int8, *shape) >> 4, normal(2, shape[1])
    matrix = Scaled(values.astype(ml_dtypes.int4), np.linspace(0.1, 0.2, shape[0]))
    options = schema.FullyConnectedOptionsT(asymmetricQuantizeInputs=True)
    file, _ = one_operator("FULLY_CONNECTED", [Fed(x), matrix, normal(shape[0])], [FLOATS], options)
    assert_matches(packed(file), x).save(tmp_path / "saved.tflite")
    assert (tmp_path / "saved.tflite").read_bytes() == packed(file)


def sparse_layer(blocked):
    """A dense layer whose weights [4, 8] have two thirds of their entries or blocks left out."""
    width = 4 if blocked else 1
    kept = np.arange(32 // width).reshape(4, -1) % 3 == 0
    file, args = one_operator("FULLY_CONNECTED", [Fed(normal(2, 8)), normal(4, 8), None], [FLOATS])
    file.buffers[1].data = normal(kept.sum() * width).view(np.uint8)
    segments, indices = [0, *np.cumsum(kept.sum(1))], np.nonzero(kept)[1]
    vector = schema.SparseIndexVector.Int32Vector
    levels = [
        schema.DimensionMetadataT(0, 4),
        schema.DimensionMetadataT(
            1,
            0,
            vector,
            schema.Int32VectorT(segments),
            vector,
            schema.Int32VectorT(indices.tolist()),
        ),
        *[schema.DimensionMetadataT(0, 4)] * blocked,
    ]
    sparsity = schema.SparsityParametersT(list(range(len(levels))), [1] * blocked, levels)
    file.subgraphs[0].tensors[1].sparsity = sparsity
    return file, args


@pytest.mark.parametrize("blocked", [False, True])
def test_sparse_weights_are_tuned_in_their_places(blocked, tmp_path):
    file, (x,) = sparse_layer(blocked)
    model = assert_matches(packed(file), x)
    assert model.params["x1"].shape == ((12,) if blocked else (11,))
    gradient = jax.grad(lambda model: model(x).sum())(model)
    tuned = jax.tree.map(lambda w, g: w - g, model, gradient)
    tuned.save(tmp_path / "tuned.tflite")
    assert_close(tuned(x), litert((tmp_path / "tuned.tflite").read_bytes(), **PLAIN)(x))
    assert tuned(x).sum() < model(x).sum()
