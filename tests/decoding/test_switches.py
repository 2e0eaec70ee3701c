"""A model that changes its tables at some length gives what one call on its whole text does."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Decoder
from onnx2jax.decoding.wiring import wiring_of
from onnx2jax.model.frozen import executable_of
from tests.helpers.language_models import IDS, greedy, one_layer, whole_logits
from tests.helpers.onnx_models import assert_close, normal

TEXT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


def switching(condition="is_long = Greater(length, limit)"):
    embed = f"""shape = Shape(attention_mask)  length = Gather(shape, step)  {condition}
        table = If(is_long) <then_branch = a () => (float[400, 16] y) {{ y = Identity(places) }},
            else_branch = b () => (float[8, 16] z) {{ z = Identity(short) }}>
        w = Gather(words, input_ids)  p = Gather(table, position_ids)  x = Add(w, p)"""
    inputs = f"{IDS}, int64[batch, total] attention_mask"
    return one_layer(inputs, embed, limit=np.int64(8), short=normal(8, 16))


@pytest.mark.parametrize(
    ("condition", "limit"),
    [
        ("is_long = Greater(length, limit)", 8),
        ("top = ReduceMax<keepdims = 0>(position_ids)  is_long = GreaterOrEqual(top, limit)", 8),
        ("is_long = Equal(length, limit)", None),
        ("rest = Mod(length, limit)  is_long = Greater(rest, step)", None),
        ("top = ReduceMax<keepdims = 0>(input_ids)  is_long = Greater(top, limit)", None),
    ],
)
def test_only_one_change_at_some_length_is_a_switch(condition, limit):
    switch = wiring_of(executable_of(onnx2jax.convert(switching(condition)).frozen())).switch
    assert (switch and switch.limit) == limit


def test_each_row_of_a_generation_passes_the_switch_in_its_own_step():
    proto, counts = switching(), np.array([[2], [7], [8], [10]])
    lm = Decoder(onnx2jax.convert(proto), 24)
    got = lm.generate([TEXT] * 4, 9, attention_mask=np.arange(12) < counts)
    assert got.tolist() == [greedy(proto, TEXT[:n], 9) for n in counts.ravel()]


@pytest.mark.long
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_steps_pass_the_switch(wrap):
    proto = switching()
    lm, step = Decoder(onnx2jax.convert(proto), 24), wrap(lambda lm, cache, ids: lm(cache, ids))
    cache = lm.cache()
    for end in (3, 6, 9, 12):
        logits, cache = step(lm, cache, np.int32([TEXT[end - 3 : end]]))
        assert_close(logits[0], whole_logits(proto, TEXT[:end])[-3:], 1e-4)


@pytest.mark.long
def test_a_decoder_that_is_made_inside_a_gradient():
    proto = switching("n = ReduceSum<keepdims = 0>(attention_mask)  is_long = Less(limit, n)")

    def last(model):
        lm = Decoder(model, 16)
        return lm(lm(lm.cache(), [TEXT[:6]])[1], [TEXT[6:]])[0][0, -1, 3]

    model = onnx2jax.convert(proto)
    value, slopes = jax.jit(jax.value_and_grad(last))(model)
    assert_close(value, whole_logits(proto, TEXT)[-1, 3], 1e-4)
    empty, ids = np.zeros((1, 2, 0, 8), "f"), np.array([TEXT])
    feeds = ids, np.arange(12)[None], np.ones_like(ids), empty, empty
    assert_close(slopes.params, jax.grad(lambda x: x(*feeds)[0][0, -1, 3])(model).params, 1e-4)
