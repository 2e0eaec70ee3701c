from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax.errors import InputError, Onnx2JaxError
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, parse
from tests.helpers.processes import ROOT

MODEL = onnx2jax.convert(
    parse("""g (float[N, 2] x, int32[N] ids, float scale) => (float[N, 2] y) {
        picked = Gather(x, ids)
        y = Mul(picked, scale)
    }""")
)
X, IDS = np.float32([[1, 2], [3, 4]]), np.int32([1, 0])
WANT = np.float32([[6, 8], [2, 4]])


@pytest.mark.parametrize(
    "args",
    [
        ([[1, 2], [3, 4]], [1, 0], 2),
        (X.astype(np.float64), IDS.astype(np.int64), 2.0),
        (np.asfortranarray(X), np.int32([0, 1])[::-1], np.float64(2)),
        (X.astype(">f4"), IDS.astype(np.uint8), jnp.array(2)),
        (UserDict(x=X, ids=IDS, scale=2),),
    ],
)
def test_ordinary_arguments(args):
    assert_close(MODEL(*args), WANT)


def test_list_of_tracers():
    assert_close(jax.jit(lambda a, b: MODEL([a, b], IDS, 2))(*X), WANT)


def test_pytorch_tensors():
    torch = import_or_skip("torch")
    assert_close(MODEL(torch.tensor(X.T).T, torch.tensor([1, 0]), torch.tensor(2.0)), WANT)
    assert_close(MODEL(torch.tensor(X, requires_grad=True), IDS, 2), WANT)
    assert_close(MODEL(torch.tensor(X).bfloat16(), IDS, 2), WANT)


@pytest.mark.parametrize("tensors", [None, "np"])
def test_a_tokenizers_mapping(tensors):
    transformers = import_or_skip("transformers")
    model = onnx2jax.convert(
        parse("""g (int64[B, S] input_ids, int64[B, S] attention_mask) => (int64[B, S] y) {
            y = Mul(input_ids, attention_mask)
        }""")
    )
    fields = {"attention_mask": [[1, 0]], "input_ids": [[7, 9]]}
    assert model(transformers.BatchEncoding(fields, tensor_type=tensors)).tolist() == [[7, 0]]


def test_empty_batch():
    assert MODEL(np.zeros((0, 2)), [], 2).shape == (0, 2)
    assert onnx2jax.convert(ROOT / "examples/digits.onnx")(np.zeros((0, 1, 8, 8))).shape == (0, 10)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X, IDS), {}, r"missing input 'scale'.*x: float32\[N, 2\]"),
        ((X, IDS, 2, 3), {}, "too many"),
        ((X, IDS), {"scal": 2}, "no input 'scal'"),
        (({"x": X, "ids": IDS, "scale": 2, "mask": 1},), {}, "no input 'mask'"),
        (({"x": X}, IDS), {}, "only positional argument"),
        ((X, IDS, 2), {"x": X}, "given twice"),
        ((X[None], IDS, 2), {}, r"jax\.vmap.*input_shapes"),
        ((normal(2, 3), IDS, 2), {}, r"got shape \(2, 3\)"),
        ((X, [0.5, 1.0], 2), {}, "float64 values that it cannot hold"),
        ((X, [2**40, 0], 2), {}, "int64 values that it cannot hold"),
        ((X, IDS, "two"), {}, "expected scale"),
        ((X, IDS, None), {}, "NoneType"),
        (([[1, 2], [3]], IDS, 2), {}, "is no array"),
    ],
)
def test_wrong_arguments(args, kwargs, message):
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        MODEL(*args, **kwargs)


def test_optional_and_sequence_inputs():
    model = onnx2jax.convert(
        parse("""g (seq(float[?]) xs, optional(float[2]) extra) => (float[?] y, bool given) {
            y = ConcatFromSequence<axis = 0>(xs)
            given = OptionalHasElement(extra)
        }""")
    )
    assert_close(model([[1], [2, 3]], None), (np.float32([1, 2, 3]), np.False_))
    assert_close(model([[1]], [0, 0]), (np.float32([1]), np.True_))
    assert not model(xs=[[1]])[1]


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_an_unsigned_input_must_fit_the_type_that_it_is_computed_in(array):
    model = onnx2jax.convert(parse("g (int64[1] x) => (int64[1] y) { y = Identity(x) }"))
    assert model(array([7], "uint32")) == 7
    with pytest.raises(onnx2jax.Onnx2JaxError, match="x64"):
        model(array([3_000_000_000], "uint32"))


def test_a_repeated_call_still_checks_what_it_gets():
    model = onnx2jax.convert(parse("g (float[n, 2] x) => (y) { y = Log(x) }"))
    x = np.ones((3, 2), np.float32)
    for _ in range(2):
        assert model(x).tolist() == model(jnp.asarray(x)).tolist() == [[0, 0]] * 3

    with pytest.raises(InputError, match="shape"):
        model(x.reshape(2, 3))
    with pytest.raises(InputError, match="rng"):
        model(x, rng=0)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="Log"):
        model(-x)
    with jax.disable_jit():
        np.testing.assert_allclose(model(x * np.e), x, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda: model(x * np.e))(), x, rtol=1e-6)


def test_a_repeated_call_still_raises_a_fault():
    model = onnx2jax.convert(parse("g (float[3] x, int32[1] i) => (y) { y = Gather(x, i) }"))
    x = np.float32([4, 5, 6])
    for _ in range(2):
        assert model(x, np.int32([1])).tolist() == [5]

    with pytest.raises(Onnx2JaxError, match="Gather"):
        model(x, np.int32([3]))
