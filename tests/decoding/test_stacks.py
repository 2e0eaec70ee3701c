"""Generation from deep models, whose layers share one trace and whose caches are stacked."""

import re

import jax
import numpy as np
import pytest
from onnx import helper

import onnx2jax
from onnx2jax import Decoder
from onnx2jax.decoding import generation
from onnx2jax.decoding.choice import choice_of
from onnx2jax.decoding.search import Search, Texts
from tests.helpers.deep_models import repetitions
from tests.helpers.language_models import deep, generate_in_onnxruntime
from tests.helpers.onnx_models import assert_close

PROMPTS = [[3, 1, 4, 1, 5], [9, 2]]
IDS, MASK = np.array([[3, 1, 4, 1, 5], [0, 9, 0, 2, 0]]), np.array([[1] * 5, [0, 1, 0, 1, 0]])


@pytest.mark.parametrize("kind", ["concat", "grouped"])
def test_rows_get_their_own_tokens_while_the_cache_grows(kind):
    proto = deep(kind)
    lm = Decoder(onnx2jax.convert(proto), 140)
    want = [generate_in_onnxruntime(proto, prompt, 130)[0] for prompt in PROMPTS]
    assert lm.generate(IDS, 130, attention_mask=MASK).tolist() == want
    assert lm.generate(IDS, 1, attention_mask=MASK).tolist() == [row[:1] for row in want]
    assert set(repetitions(lambda: lm.generate(IDS, 3))) == {8}


@pytest.mark.parametrize("kind", ["concat", "grouped"])
def test_steps_keep_a_cache_for_each_layer(kind):
    proto = deep(kind)
    lm = Decoder(onnx2jax.convert(proto), 16)
    tokens, want = generate_in_onnxruntime(proto, PROMPTS[0], 2)
    first, cache = lm(lm.cache(), IDS[:1])
    second, cache = lm(cache, np.array([tokens[:1]]))
    assert_close(np.concatenate([first[0], second[0]]), want, 1e-4)
    assert len(cache.past) == 16


def test_the_stacked_cache_is_updated_in_place():
    network = Decoder(onnx2jax.convert(deep("concat")), 256)._network.stacked()
    texts = Texts.of(np.ones((1, 1), np.int32), np.ones(1, np.int32), 257)
    search = Search.after(texts, np.zeros(1, bool), beams=1)

    def proceed(cache):
        return generation.proceed(network, cache, search, {}, choice_of(9), 9, capacity=256)

    lowered = jax.jit(proceed, donate_argnums=0).lower(generation.empty_cache(network, 1, 256))
    text = lowered.compile().as_text()
    assert "8,2,256,8]" in text
    assert not re.search(r"8,2,256,8\]\S* copy\(", text)


def test_weights_that_may_be_on_another_platform_get_no_stacks():
    proto = deep("grouped")
    model = onnx2jax.convert(proto)
    tokens = jax.jit(lambda model: Decoder(model, 16).generate(IDS[:1], 3))(model)
    assert tokens.tolist() == [generate_in_onnxruntime(proto, PROMPTS[0], 3)[0]]
    decoders = Decoder(model, 16), jax.eval_shape(lambda model: Decoder(model, 16), model)
    assert [len(lm._network.stacked().wiring.pairs) for lm in decoders] == [2, 16]


def test_a_patch_of_one_layer():
    proto = deep("grouped", 9)
    lm = Decoder(onnx2jax.convert(proto), 16)
    (node,) = (node for node in proto.graph.node if node.output[0] == "x1")
    node.op_type = "Sub"
    want = generate_in_onnxruntime(proto, PROMPTS[0], 8)[0]
    assert lm.generate(IDS[:1], 8, patches={"o0": jax.numpy.negative}).tolist() == [want]


def test_a_cache_that_drops_tokens_is_refused_as_it_is_without_stacks():
    proto = deep("concat")
    (node,) = (node for node in proto.graph.node if node.output[0] == "present.l3.key")
    node.input[1] = "twice"
    proto.graph.node.append(helper.make_node("Concat", ["k3", "k3"], ["twice"], axis=2))
    with pytest.raises(onnx2jax.Onnx2JaxError) as caught:
        Decoder(onnx2jax.convert(proto), 16).generate(IDS[:1], 3)
    assert "internal" not in str(caught.value)
    assert "NewTokens" not in str(caught.value)
