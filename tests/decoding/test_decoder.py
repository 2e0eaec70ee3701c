import copy
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from benchmarks import published
from benchmarks.compiling import compilations
from onnx2jax import Decoder, Onnx2JaxError
from tests.helpers import language_models
from tests.helpers.language_models import generate_in_onnxruntime
from tests.helpers.onnx_models import assert_close, normal, small_network

KINDS = ["with_concat", "with_group_query_attention", "merged"]
PROMPTS = [[3, 1, 4, 1, 5], [9, 2]]
ENCODED = normal(2, 7, 16)


@functools.cache
def built(kind):
    proto = getattr(language_models, kind)()
    return proto, onnx2jax.convert(proto)


def others(kind, rows=slice(1)):
    return {"encoder_hidden_states": ENCODED[rows]} if kind == "merged" else {}


def wanted(kind, count, row=0):
    return generate_in_onnxruntime(built(kind)[0], PROMPTS[row], count, **others(kind, [row]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_greedy_tokens_across_capacities(kind):
    lm = Decoder(built(kind)[1], max_length=200)
    assert lm.generate([PROMPTS[0]], 150, **others(kind)).tolist() == [wanted(kind, 150)[0]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_steps_give_onnxruntimes_logits_also_in_a_scan(kind):
    lm, (tokens, want) = Decoder(built(kind)[1], max_length=140), wanted(kind, 131)
    ids, given = np.int64([PROMPTS[0] + tokens[:-1]]), others(kind)
    first, cache = lm(lm.cache(), ids[:, :3], **given)
    second, cache = lm(cache, ids[:, 3:6], **given)

    @jax.jit
    def scanned(lm, cache, columns):
        return jax.lax.scan(lambda cache, ids: lm(cache, ids, **given)[::-1], cache, columns)

    cache, rest = scanned(lm, cache, ids.T[6:, None])
    assert_close(np.concatenate([first[0], second[0], rest[:, 0, 0]]), want, 1e-4)
    assert cache.length.tolist() == [135]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_left_padded_prompts_and_stops(kind):
    lm, given = Decoder(built(kind)[1], max_length=32), others(kind, slice(2))
    ids, mask = [PROMPTS[0], [7, 7, 7, *PROMPTS[1]]], [[1] * 5, [0, 0, 0, 1, 1]]
    rows = [wanted(kind, 12, row) for row in (0, 1)]
    stop = rows[0][0][3]
    want = [t[: t.index(stop)] if stop in t else t for t, _ in rows]
    want = [t + [stop] * (12 - len(t)) for t in want]
    assert lm.generate(ids, 12, stop=stop, attention_mask=mask, **given).tolist() == want
    inside_jit = jax.jit(
        lambda lm, ids, mask: lm.generate(ids, 12, stop=stop, attention_mask=mask, **given)
    )
    assert inside_jit(lm, jnp.array(ids), jnp.array(mask)).tolist() == want

    logits, cache = lm(lm.cache(2, **given), ids, attention_mask=mask, **given)
    assert cache.length.tolist() == [5, 2] and not logits[1, :3].any()
    assert_close([logits[0], logits[1, 3:]], [rows[0][1][:5], rows[1][1][:2]], 1e-4)


@pytest.mark.long
def test_other_prompts_counts_and_lengths_compile_nothing():
    lm = Decoder(built("with_concat")[1], max_length=64)
    lm.generate([[1, 2, 3]], 5, stop=0)
    _, cache = lm(lm.cache(), [[1]])
    with compilations() as seen:
        for length in range(1, 16):
            assert lm.generate([[2] * length], length + 3, stop=length).shape == (1, length + 3)
            _, cache = lm(cache, [[length]])
    assert seen == []


@pytest.mark.long
def test_samples_follow_the_softmax_at_their_temperature():
    lm, logits = Decoder(built("with_concat")[1], max_length=16), wanted("with_concat", 1)[1][-1]
    drawn = lm.generate([PROMPTS[0]] * 4000, 2, temperature=2.0, rng=jax.random.key(0))
    shares = np.bincount(drawn[:, 0], minlength=len(logits)) / len(drawn)
    np.testing.assert_allclose(shares, jax.nn.softmax(logits / 2), atol=0.03)
    assert len(set(drawn[drawn[:, 0] == drawn[0, 0], 1].tolist())) > 1


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.long
def test_gradients_through_the_cache_are_those_of_one_call(kind):
    model, ids = built(kind)[1], np.int64([PROMPTS[0]])

    def loss(params, cut):
        lm = Decoder(model.with_params(params), max_length=8)
        cache = lm(lm.cache(), ids[:, :cut])[1] if cut else lm.cache()
        return jnp.sin(lm(cache, ids[:, cut:])[0][:, -1]).sum()

    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    whole = gradient(model.params, 0)
    assert_close(gradient(model.params, 3), whole, 1e-4)
    assert all(np.isfinite(x).all() and x.any() for x in whole.values())


@pytest.mark.long
@pytest.mark.parametrize("kind", ["hybrid", "recurrent"])
def test_generation_with_states(kind):
    lm = Decoder(built(kind)[1], max_length=200)
    ids, mask = [PROMPTS[0], [7, 7, 7, *PROMPTS[1]]], [[1] * 5, [0, 0, 0, 1, 1]]
    want = [wanted(kind, 140, row)[0] for row in (0, 1)]
    assert lm.generate(ids, 140, attention_mask=mask).tolist() == want


@pytest.mark.parametrize("kind", [pytest.param("hybrid", marks=pytest.mark.long), "recurrent"])
def test_padding_enters_no_state(kind):
    lm, rows = Decoder(built(kind)[1], max_length=32), [wanted(kind, 6, row) for row in (0, 1)]
    sequences = [prompt + tokens for prompt, (tokens, _) in zip(PROMPTS, rows, strict=True)]
    masks = np.array([list("011101111101001"), list("000000101111110")]) == "1"
    ids = np.full(masks.shape, 7)
    ids[masks] = sequences[0][:10] + sequences[1][:7]
    cache, logits = lm.cache(2), []
    for chunk, mask in zip(np.split(ids, 3, 1), np.split(masks, 3, 1), strict=True):
        new, cache = lm(cache, chunk, attention_mask=mask)
        logits.append(new)
    assert_close(np.concatenate(logits, 1)[masks], np.concatenate([want for _, want in rows]), 1e-4)
    assert all(x.shape[3] == language_models.WINDOW for n, x in cache.past.items() if "near" in n)


@pytest.mark.long
def test_a_model_with_logits_for_its_last_token_alone():
    proto = language_models.with_last_logits()
    got = Decoder(onnx2jax.convert(proto), 32).generate([PROMPTS[0]], 8)
    assert got.tolist() == [wanted("with_group_query_attention", 8)[0]]


def test_what_does_not_fit():
    proto, model = built("with_concat")
    lm = Decoder(model, max_length=6)
    _, cache = lm(lm.cache(), [PROMPTS[0]])
    for call, message in [
        (lambda: lm.generate([PROMPTS[0]], 2), "do not fit in max_length=6"),
        (lambda: lm(cache, [[1, 2]]), "do not fit in max_length=6"),
        (lambda: lm(cache, [[1], [2]]), "a batch of 2"),
        (lambda: lm.generate([1, 2], 2), r"\[batch, tokens\]"),
        (lambda: lm.generate([[1]], 2, temperature=1.0), "rng must be"),
        (lambda: lm.generate([[1]], 2, pixels=1), "other inputs"),
        (lambda: Decoder(onnx2jax.convert(small_network()), 8), "Export it with its cache"),
        (
            lambda: Decoder(onnx2jax.convert(proto, outputs=["logits", "present.0.key"]), 8),
            "cannot pair the cache's input 'past_key_values.0.value'",
        ),
    ]:
        with pytest.raises(Onnx2JaxError, match=message):
            call()
    assert np.isnan(jax.jit(lambda lm, cache: lm(cache, [[1, 2]])[0])(lm, cache)).all()


@pytest.mark.download
def test_whisper():
    path, prompt = published.download("whisper_decoder"), [50258, 50259, 50359, 50363]
    given = {"encoder_hidden_states": normal(1, 1500, 384)}
    lm = Decoder(onnx2jax.convert(path), max_length=448)
    assert lm.generate([prompt], 23, **given).tolist() == [
        generate_in_onnxruntime(path, prompt, 23, **given)[0]
    ]


@pytest.mark.long
def test_an_input_with_no_batch_axis_is_shared_even_if_its_size_is_the_batchs():
    proto, size = language_models.with_concat(), language_models.VOCABULARY
    plain = Decoder(onnx2jax.convert(proto), 4)
    proto.graph.node[-1].output[0] = "plain"
    proto.graph.node.append(onnx.helper.make_node("Add", ["plain", "bias"], ["logits"]))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("bias", 1, [size]))
    lm, ids, bias = Decoder(onnx2jax.convert(proto), 4), np.arange(size)[:, None], normal(size)
    assert_close(lm(lm.cache(size), ids, bias=bias)[0], plain(plain.cache(size), ids)[0] + bias)


def test_a_decoder_frees_its_patches_and_its_compiled_code():
    model = onnx2jax.convert(language_models.with_concat(), trainable=[])  # No other test has it.
    lm, shift = onnx2jax.Decoder(model, 130), np.ones(1, np.float32)
    lm.generate([[1, 2]], 128)
    lm(lm.cache(), [[1, 2]], patches={"logits": lambda x, shift=shift: x + shift})
    held, client = weakref.ref(shift), jax.devices()[0].client
    del shift
    gc.collect()
    assert held() is None
    executables = len(client.live_executables())
    del model, lm
    gc.collect()
    assert len(client.live_executables()) <= executables - 3


def test_other_stops_and_temperatures_trace_nothing():
    traces = []
    rules = {("", "Softmax"): lambda x, **_: traces.append(1) or jax.nn.softmax(x)}
    lm = onnx2jax.Decoder(onnx2jax.convert(language_models.with_concat(), rules=rules), 16)
    greedy, before = lm.generate([[1, 2]], 5), len(traces)
    stop = int(greedy[0, 1])
    assert lm.generate([[1, 2]], 4, stop=[stop, 99])[0, 1:].tolist() == [stop] * 3
    for rng in (jax.random.key(0), jax.random.PRNGKey(0)):
        assert (lm.generate([[1, 2]], 5, temperature=50, rng=rng) != greedy).any()
    assert len(traces) == before > 0


def test_a_small_cache_needs_one_program_for_any_count(monkeypatch):
    monkeypatch.undo()
    lm = Decoder(built("with_concat")[1], 400)
    lm.generate([PROMPTS[0]], 3)
    with compilations() as seen:
        assert lm.generate([PROMPTS[0]], 300).tolist() == [wanted("with_concat", 300)[0]]
    assert seen == []


def test_a_decoder_can_be_copied_but_not_pickled():
    lm = onnx2jax.Decoder(onnx2jax.convert(language_models.with_concat()), 16)
    assert jax.tree.structure(copy.deepcopy(lm)) == jax.tree.structure(lm)
    with pytest.raises(onnx2jax.Onnx2JaxError, match="store the model"):
        pickle.dumps(lm)
