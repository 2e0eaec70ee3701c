"""Sequences: positions that are known only at run time, and shapes that pass through."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_models import assert_close, assert_matches, normal, parse

PICK = """g (float[n] a, float[m] b, int64 i) => (float[k] y) {
    s = SequenceConstruct(a, b)
    y = SequenceAt(s, i)
}"""


def test_a_traced_position_picks_among_equal_shapes():
    a, b, model = normal(2), normal(2, seed=1), onnx2jax.convert(parse(PICK))
    got = jax.jit(jax.vmap(model, (None, None, 0)))(a, b, np.array([1, -2, 2]))
    assert_close(got, np.stack([b, a, a * np.nan]))


def test_a_plain_call_picks_among_different_shapes():
    feeds = {"a": normal(2), "b": normal(3), "i": np.array(-1)}
    model = assert_matches(parse(PICK), feeds, jit=False)
    with pytest.raises(onnx2jax.Onnx2JaxError, match="position 2 is out of range"):
        model(feeds | {"i": 2})


def test_editing_a_sequence():
    text = """g (float[5, 2] x) => (float[n, 2] y, int64 count)
        <int64 two = {2}, int64 back = {-1}> {
        parts = SplitToSequence(x, two)
        longer = SequenceInsert(parts, x, back)
        shorter = SequenceErase(longer)
        count = SequenceLength(shorter)
        y = ConcatFromSequence<axis=0>(shorter)
    }"""
    assert_matches(parse(text), {"x": normal(5, 2)})


def test_a_shape_stays_static_inside_a_sequence():
    text = """g (float[a, b] x) => (float[b, a] y) <int64 zero = {0}> {
        shape = Shape(x)
        sizes = SplitToSequence(shape)
        first = SequenceAt(sizes, zero)
        rest = SequenceErase(sizes, zero)
        turned = SequenceInsert(rest, first)
        target = ConcatFromSequence<axis=0>(turned)
        y = Reshape(x, target)
    }"""
    assert_matches(parse(text), {"x": normal(2, 3)})
