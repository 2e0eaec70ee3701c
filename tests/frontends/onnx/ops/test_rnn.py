import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_cases import (
    Case,
    assert_case_gradients,
    assert_cases,
    assert_exports,
    draw,
    floats,
    pick,
    run_case,
)
from tests.helpers.onnx_models import assert_close

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WITH_ALPHA = ["LeakyRelu", "ThresholdedRelu", "Elu"]
WITH_BOTH = ["Affine", "ScaledTanh", "HardSigmoid"]
ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", *WITH_ALPHA, *WITH_BOTH]


def layer(rng, op, direction="bidirectional", steps=4, batch=3, hidden=2, **attributes):
    sides, rows = 1 + (direction == "bidirectional"), GATES[op] * hidden
    shapes = [(steps, batch, 3), (sides, rows, 3), (sides, rows, hidden), (sides, 2 * rows)]
    inputs = [0.5 * floats(rng, *shape) for shape in shapes]
    inputs += [np.int32(draw(rng, 0, steps, batch)), floats(rng, sides, batch, hidden)]
    if op == "LSTM":
        inputs += [floats(rng, sides, batch, hidden), floats(rng, sides, 3 * hidden)]
    attributes |= {"direction": direction, "hidden_size": hidden}
    return Case(op, inputs, attributes, outputs=2 + (op == "LSTM"))


def random_layer(rng, op):
    direction = pick(rng, "forward", "reverse", "bidirectional")
    case = layer(rng, op, direction, *draw(rng, 1, 4, 3))
    case.inputs[3:] = [pick(rng, x, None) for x in case.inputs[3:]]
    if rng.random() < 0.4:
        case.attributes["clip"] = 0.6
    if op != "RNN":
        case.attributes["input_forget" if op == "LSTM" else "linear_before_reset"] = pick(rng, 0, 1)
    if rng.random() < 0.6:
        count = len(case.inputs[1]) * max(GATES[op] - 1, 1)
        # onnxruntime's RNN takes an alpha and a beta for every direction, needed or not.
        names = rng.choice(WITH_BOTH if op == "RNN" else ACTIVATIONS, count).tolist()
        case.attributes["activations"] = names
        for key, users in (
            ("activation_alpha", WITH_ALPHA + WITH_BOTH),
            ("activation_beta", WITH_BOTH),
        ):
            if values := [rng.uniform(0.2, 0.8) for name in names if name in users]:
                case.attributes[key] = values
    return case


@pytest.mark.parametrize("opset", [7, 22])
@pytest.mark.parametrize("op", GATES)
@pytest.mark.sampled(3)
def test_random_layers(op, opset):
    rng = np.random.default_rng(opset)
    assert_cases([random_layer(rng, op) for _ in range(6)], opset)


def test_batch_first_layout():
    case = layer(np.random.default_rng(0), "LSTM")
    y, *states = run_case(case)
    inputs = [x.swapaxes(0, 1) if i in (0, 5, 6) else x for i, x in enumerate(case.inputs)]
    got = run_case(case._replace(inputs=inputs, attributes=case.attributes | {"layout": 1}))
    assert_close(got, [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)])


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_empty_inputs(steps, batch):
    y, h = run_case(layer(np.random.default_rng(0), "GRU", steps=steps, batch=batch))
    assert (y.shape, h.shape) == ((steps, 2, batch, 2), (2, batch, 2))
    assert not h.any()


def test_half_precision():
    case = layer(np.random.default_rng(0), "LSTM", "forward")
    halves = [x.astype(np.float16) if x.dtype == np.float32 else x for x in case.inputs]
    assert_cases([case._replace(inputs=halves)], tolerance=3e-3)


@pytest.mark.long
def test_gradients(x64):
    rng = np.random.default_rng(0)
    assert_case_gradients([layer(rng, op, "reverse") for op in GATES])


def test_what_follows_a_sequence_reaches_no_gradient():
    case = layer(np.random.default_rng(0), "GRU", "reverse")
    case.inputs[0][2:], case.inputs[4][:] = np.nan, 2
    proto, feeds = case.model(22, stored=range(1, 6))
    model = onnx2jax.convert(proto)
    gradients = jax.grad(lambda params: model.apply(params, feeds)[0].sum())(model.params)
    assert all(np.isfinite(g).all() and g.any() for g in gradients.values())


def test_symbolic_sizes():
    case = layer(np.random.default_rng(0), "LSTM")
    assert_exports(case._replace(inputs=case.inputs[:5]), {0: "t, b, 3", 4: "b"})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "up"}, "direction must be one of"),
        ({"direction": "forward"}, "weights do not suit"),
        ({"activations": ["Tanh", "Swish"]}, "activation must be one of"),
        ({"activations": ["Tanh"]}, "needs 4 activations"),
    ],
)
def test_bad_attributes(attributes, message):
    case = layer(np.random.default_rng(0), "GRU")
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        run_case(case._replace(attributes=case.attributes | attributes))
