"""Exports whose inputs and caches differ from the usual ones, against onnxruntime."""

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import Decoder, Onnx2JaxError
from tests.helpers import language_models
from tests.helpers.language_models import EMBEDDED, IDS, PLACED, greedy, one_layer, whole_logits
from tests.helpers.onnx_models import assert_close, normal, parse

PROMPT, SHORT = [3, 1, 4, 1, 5], [9, 2]
PADDED, MASK = [PROMPT, [0, 0, 0, *SHORT]], [[1] * 5, [0, 0, 0, 1, 1]]
PLAIN = one_layer(IDS, EMBEDDED)
WORDS = onnx2jax.convert(PLAIN).params["words"]

SCATTERED = """at = Unsqueeze(position_ids, odd)  like = Shape(k)  spread = Expand(at, like)
    present.key = ScatterElements<axis = 2>(past.key, spread, k)
    present.value = ScatterElements<axis = 2>(past.value, spread, v)"""
SHIFTED = """ks = Concat<axis = 2>(past.key, k)  vs = Concat<axis = 2>(past.value, v)
    present.key = Slice(ks, back, end, two)  present.value = Slice(vs, back, end, two)"""
FIXED = {
    "scatter": {"inputs": IDS, "cache": SCATTERED},
    "tensor scatter": {
        "inputs": f"{IDS}, int64[batch] write_indices",
        "cache": """present.key = TensorScatter(past.key, k, write_indices)
            present.value = TensorScatter(past.value, v, write_indices)""",
    },
    "one token and a mask": {
        "inputs": f"{IDS.replace('new', '1')}, int64[batch, 12] attention_mask",
        "cache": SCATTERED,
        "sees": "wide = Unsqueeze(attention_mask, middle)  seen = Cast<to = 9>(wide)",
    },
    "additive mask": {
        "inputs": f"{IDS}, float[batch, 1, new, keys] attention_mask",
        "cache": SCATTERED,
        "sees": "seen = GreaterOrEqual(attention_mask, zero)  ",
    },
}


def decoder(proto, max_length=24):
    return Decoder(onnx2jax.convert(proto), max_length)


def assert_as_plain(lm):
    want = [greedy(PLAIN, prompt, 6) for prompt in (PROMPT, SHORT)]
    assert lm.generate(PADDED, 6, attention_mask=MASK).tolist() == want
    first, cache = lm(lm.cache(), [PROMPT[:3]])
    second = jax.jit(lambda lm, cache: lm(cache, [PROMPT[3:]])[0])(lm, cache)
    assert_close(np.concatenate([first[0], second[0]]), whole_logits(PLAIN, PROMPT), 1e-4)


@pytest.mark.parametrize("name", ["num_logits_to_keep", "logits_to_keep"])
@pytest.mark.sampled(2)
def test_the_number_of_logits_is_supplied(name):
    head = f"""minus = Neg({name})  start = Reshape(minus, one)  last = Slice(h, start, end, one)
        logits = MatMul(last, head)"""
    proto = one_layer(f"{IDS}, int64 {name}", EMBEDDED, head=head, end=np.int64([2**62]))
    assert_as_plain(decoder(proto))


@pytest.mark.parametrize("kind", FIXED)
@pytest.mark.sampled(4)
def test_a_cache_of_fixed_length_serves_until_it_is_full(kind):
    proto = one_layer(embed=EMBEDDED, past=12, **FIXED[kind])
    proto.opset_import[0].version = 24
    lm = decoder(proto)
    assert_as_plain(lm)
    with pytest.raises(Onnx2JaxError, match=r"the 12 positions|Scatter"):
        lm.generate(PADDED, 9, attention_mask=MASK)


@pytest.mark.long
def test_group_query_attention_with_a_cache_of_fixed_length():
    proto = language_models.with_group_query_attention()
    want = language_models.generate_in_onnxruntime(proto, PROMPT, 8)[0]
    shapes = {f"past_key_values.0.{x}": ["batch", 1, 12, 16] for x in ("key", "value")}
    lm = Decoder(onnx2jax.convert(proto, input_shapes=shapes), 24)
    assert lm.generate([PROMPT], 8).tolist() == [want]
    with pytest.raises(Onnx2JaxError, match="the 12 positions"):
        lm.generate([PROMPT], 9)


def test_a_cache_of_fixed_length_that_moves_its_tokens_is_refused():
    ends = {"back": np.int64([-12]), "end": np.int64([2**62])}
    with pytest.raises(Onnx2JaxError, match="does not write them into it in place"):
        decoder(one_layer(IDS, EMBEDDED, SHIFTED, past=12, **ends))


def test_embeddings_stand_for_ids():
    inputs = "float[batch, new, 16] inputs_embeds, int64[batch, new] position_ids"
    lm = decoder(one_layer(inputs, f"w = Identity(inputs_embeds)  {PLACED}"))
    x = np.where(np.array(MASK, bool)[..., None], WORDS[np.array(PADDED)], np.nan)
    logits, cache = lm(lm.cache(2), x, attention_mask=MASK)
    assert_close(logits[0], whole_logits(PLAIN, PROMPT), 1e-4)
    later = jax.jit(lambda lm, cache: lm(cache, WORDS[np.array([[7], [7]])])[0])(lm, cache)
    assert_close(later[1], whole_logits(PLAIN, [*SHORT, 7])[-1:], 1e-4)
    for call, message in [
        (lambda: lm(lm.cache(), [PROMPT]), r"\[batch, tokens, 16\]"),
        (lambda: lm(lm.cache(), x[:1, :, :8]), r"\[batch, tokens, 16\]"),
        (lambda: lm.generate(x[:1], 2), "embedding model"),
    ]:
        with pytest.raises(Onnx2JaxError, match=message):
            call()


@pytest.fixture
def embedded(tmp_path):
    """A folder for a model with an embedding model, which may give a second result for each id."""

    def load(second=False):
        more = ", float[batch, new, 16] half" * second
        inputs = f"float[batch, new, 16] inputs_embeds, int64[batch, new] position_ids{more}"
        embed = f"w = Sum(inputs_embeds{', half' * second})  {PLACED}"
        onnx.save(one_layer(inputs, embed), tmp_path / "model.onnx")
        text = f"""g (int64[batch, new] input_ids, float[images, 16] image_features)
            => (float[batch, new, 16] inputs_embeds{more}) {{
            table = Concat<axis = 0>(words, image_features)
            inputs_embeds = Gather(table, input_ids)  half = Identity(inputs_embeds) }}"""
        onnx.save(parse(text, words=np.array(WORDS) / (1 + second)), tmp_path / "embed_tokens.onnx")
        return Decoder.load(tmp_path, 24)

    return load


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.sampled(2)
def test_an_embedding_model_lets_ids_be_given(embedded, second):
    lm = embedded(second)
    assert_as_plain(lm)
    with pytest.raises(Onnx2JaxError, match="Gather"):
        lm.generate(np.array(PADDED) + 20, 6, attention_mask=MASK)


@pytest.mark.long
def test_a_prompt_of_embeddings_is_continued_and_scored(embedded):
    lm, plain, x = embedded(), decoder(PLAIN), WORDS[np.array(PADDED)]
    for options in ({"attention_mask": MASK}, {"attention_mask": MASK, "beams": 3}):
        assert (
            lm.generate(x, 5, **options).tolist() == plain.generate(PADDED, 5, **options).tolist()
        )
    want = jax.nn.log_softmax(whole_logits(PLAIN, PROMPT))[np.arange(4), np.array(PROMPT[1:])]
    assert_close(lm.score(x[:1], labels=[PROMPT])[0], want, 1e-4)
    slopes = jax.grad(lambda model: Decoder(model, 8).score([PROMPT]).sum())(lm.model).params
    whole = onnx2jax.convert(PLAIN)
    want = jax.grad(lambda model: Decoder(model, 8).score([PROMPT]).sum())(whole).params["words"]
    assert_close(slopes["embedding/words"], want, 1e-4)


@pytest.mark.long
def test_keys_for_cross_attention_that_have_no_present():
    head = """heard = com.microsoft.MultiHeadAttention<num_heads = 2>
        (h, past_key_cross_0, past_value_cross_0)  z = Add(h, heard)  logits = MatMul(z, head)"""
    given = {f"past_{x}_cross_0": normal(2, 2, 7, 8, seed=len(x)) for x in ("key", "value")}
    inputs = ", ".join([IDS, *(f"float[batch, 2, 7, 8] {name}" for name in given)])
    proto = one_layer(inputs, EMBEDDED, head=head)
    tokens = decoder(proto).generate([PROMPT] * 2, 4, **given).tolist()
    for row, made in enumerate(tokens):
        own = {name: x[row : row + 1] for name, x in given.items()}
        assert whole_logits(proto, PROMPT + made, **own)[4:-1].argmax(-1).tolist() == made
