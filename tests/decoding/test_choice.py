import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from benchmarks.compiling import compilations
from onnx2jax import Decoder, Onnx2JaxError
from onnx2jax.decoding.choice import candidates
from tests.helpers import language_models
from tests.helpers.extras import import_or_skip
from tests.helpers.language_models import VOCABULARY, generate_in_onnxruntime
from tests.helpers.onnx_models import normal

PROMPTS = [[3, 1, 4, 1, 5], [9, 2]]
IDS, MASK = [PROMPTS[0], [7, 7, 7, *PROMPTS[1]]], [[1] * 5, [0, 0, 0, 1, 1]]
KEY = jax.random.key(0)


@functools.cache
def built():
    """A model whose tokens are near enough in probability for the options to matter."""
    proto = language_models.with_concat(sharpness=0.1)
    return proto, Decoder(onnx2jax.convert(proto), 160)


def in_transformers(prompt, count, stop, **options):
    """transformers' search over the logits that onnxruntime gives."""
    torch, transformers = import_or_skip("torch"), import_or_skip("transformers")
    session = language_models.onnxruntime_session(built()[0])

    class Wrapped(transformers.GPT2LMHeadModel):
        def forward(self, input_ids, **_):
            ids, past = input_ids.numpy(), np.zeros((len(input_ids), 2, 0, 8), "f")
            feeds = {f"past_key_values.0.{part}": past for part in ("key", "value")}
            places = np.indices(ids.shape)[1]
            feeds |= {"input_ids": ids, "attention_mask": 1 + 0 * ids, "position_ids": places}
            logits = torch.tensor(session.run(["logits"], feeds)[0])
            return transformers.modeling_outputs.CausalLMOutput(logits=logits)

    sizes = {"vocab_size": VOCABULARY, "n_layer": 0, "n_embd": 1, "n_head": 1}
    model = Wrapped(transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
    options |= {"max_new_tokens": count, "eos_token_id": stop or None, "use_cache": False}
    new = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    return new + new[-1:] * (count - len(new))


@pytest.mark.long
@pytest.mark.parametrize("beams", [1, 3])
def test_beams_and_the_penalty_give_transformers_tokens(beams):
    lm, different = built()[1], set()
    cases = [(n, stop, p) for n in (1, 12) for stop in ([], [4], [6, 11, 17]) for p in (1.0, 1.7)]
    for count, stop, penalty in [*cases, (140, [], 1.0)]:
        options = {"repetition_penalty": penalty}
        want = [in_transformers(x, count, stop, num_beams=beams, **options) for x in PROMPTS]
        got = lm.generate(IDS, count, stop=stop, beams=beams, attention_mask=MASK, **options)
        assert got.tolist() == want
        different.add(str(want))
    assert len(different) > 4

    @jax.jit
    def traced(lm, ids, mask, penalty):
        return lm.generate(ids, 9, beams=beams, attention_mask=mask, repetition_penalty=penalty)

    want = [in_transformers(x, 9, [], num_beams=beams, repetition_penalty=2.0) for x in PROMPTS]
    assert traced(lm, jnp.array(IDS), jnp.array(MASK), 2.0).tolist() == want


@pytest.mark.long
def test_candidates_are_those_of_transformers():
    torch, transformers = import_or_skip("torch"), import_or_skip("transformers")
    logits = normal(4, 1000) * np.float32([[0.1], [1], [3], [30]])
    for k, p in [(0, 0.9), (50, 1), (50, 0.5), (1, 0.3), (5000, 0.999), (0, 0)]:
        want = torch.tensor(logits)
        want = transformers.TopKLogitsWarper(k)(None, want) if k else want
        want = transformers.TopPLogitsWarper(p)(None, want) if p < 1 else want
        got = jax.jit(candidates)(logits, np.float32(k), np.float32(p))
        np.testing.assert_array_equal(got, want.isfinite())


@pytest.mark.parametrize(
    ("logits", "k", "p", "kept"),
    [
        ([2, 1, 1, -1], 2, 1, [0, 1, 2]),
        ([0, -0.0, 0, 0], 0, 0.45, [2, 3]),
        ([-np.inf, -3e38, 5, -np.inf], 2, 1, [1, 2]),
        ([1, 3, 3, 2], 0, 0, [2]),
        (np.log([0.4, 0.3, 0.2, 0.1]), 3, 0.75, [0, 1]),
    ],
)
def test_candidates_at_ties_and_extremes(logits, k, p, kept):
    got = jax.jit(candidates)(np.float32([logits]), np.float32(k), np.float32(p))
    assert np.flatnonzero(got).tolist() == kept


@pytest.mark.long
def test_draws_follow_the_softmax_of_the_candidates():
    proto, lm = built()
    shares = jax.nn.softmax(generate_in_onnxruntime(proto, PROMPTS[0], 1)[1][-1])
    shares = np.where(shares >= np.sort(shares)[-4], shares, 0)
    drawn = lm.generate([PROMPTS[0]] * 3000, 1, top_k=4, rng=KEY)
    got = np.bincount(drawn[:, 0], minlength=VOCABULARY) / len(drawn)
    np.testing.assert_array_equal(got > 0, shares > 0)
    np.testing.assert_allclose(got, shares / shares.sum(), atol=0.03)


def test_other_numbers_and_a_stream_compile_nothing():
    proto, lm = built()
    greedy = lm.generate(IDS, 8, attention_mask=MASK).tolist()
    assert greedy == [generate_in_onnxruntime(proto, x, 8)[0] for x in PROMPTS]
    options = {"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2, "temperature": 2, "rng": KEY}
    with compilations() as seen:
        drawn = lm.generate(IDS, 8, attention_mask=MASK, **options).tolist()
        streamed = list(lm.stream(IDS, 8, attention_mask=MASK, **options))
        stopped = list(lm.stream(IDS, 8, attention_mask=MASK, stop=[greedy[0][0], greedy[1][1]]))
        assert lm.generate(IDS, 8, attention_mask=MASK, top_k=1, rng=KEY).tolist() == greedy
    assert seen == [] and drawn != greedy
    assert np.transpose(streamed).tolist() == drawn
    assert np.transpose(stopped).tolist() == [[greedy[0][0]] * 2, greedy[1][:2]]


def test_process_sees_true_tokens_and_the_present_state_of_its_closure():
    lm, step = built()[1], np.ones(1, np.int32)

    def counting(logits, tokens, length):
        last = jnp.take_along_axis(tokens, length[:, None] - 1, 1)
        wanted = jax.lax.cond(step[0] > 0, lambda: last + step, lambda: last)
        return jnp.where(jnp.arange(VOCABULARY) == wanted, logits, -jnp.inf)

    def generate():
        return lm.generate(IDS, 3, attention_mask=MASK, process=counting).tolist()

    assert generate() == [[6, 7, 8], [3, 4, 5]]
    step += 1
    with compilations() as seen:
        assert generate() == [[7, 9, 11], [4, 6, 8]]
    assert seen == []
    step += 7
    with pytest.raises(Onnx2JaxError, match="process left no token"):
        generate()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topk": 3}, "no option or input 'topk'; did you mean top_k="),
        ({"num_beams": 3}, "did you mean beams="),
        ({"top_k": 3}, "rng must be given"),
        ({"top_k": 1.5, "rng": KEY}, "top_k must be a whole number"),
        ({"top_p": 1.5, "rng": KEY}, "top_p must be from 0 to 1"),
        ({"top_p": "high", "rng": KEY}, "top_p must be one number"),
        ({"repetition_penalty": 0}, "must be above 0"),
        ({"stop": [[2, 5]]}, "stop must be a token's id or a list"),
        ({"process": lambda ids, scores: scores}, "function of logits, tokens and length"),
        ({"beams": 0}, "beams must be a whole number"),
        ({"beams": 2, "temperature": 1, "rng": KEY}, "beams draw no tokens"),
        ({"process": lambda logits, *_: logits[0]}, "process must return logits"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(Onnx2JaxError, match=message):
        built()[1].generate(IDS, 3, **options)


def test_a_stream_is_checked_before_its_first_token():
    for options, message in [({"beams": 2}, "use generate"), ({"stops": 1}, "did you mean stop=")]:
        with pytest.raises(Onnx2JaxError, match=message):
            built()[1].stream(IDS, 3, **options)
