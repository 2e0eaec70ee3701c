import json
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from benchmarks.compiling import compilations
from onnx2jax import Decoder, Onnx2JaxError, Padded, convert
from onnx2jax.decoding.attempts import Attempts
from onnx2jax.decoding.encoder import Encoder
from onnx2jax.decoding.inputs import after_start
from onnx2jax.model.frozen import executable_of
from tests.helpers import language_models
from tests.helpers.language_models import VOCABULARY, generate_in_onnxruntime
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

START, SOURCES = 7, [[3, 1, 4, 1, 5], [9, 2]]
IDS, MASK = np.array([SOURCES[0], [99, *SOURCES[1], 99, 99]]), np.array([[1] * 5, [0, 1, 1, 0, 0]])
ANSWERS = [[4, 8, 15], [16]]
LABELS = np.array([ANSWERS[0], [16, -100, -100]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Neither model reads a mask, and each mixes all of the source's positions."""
    root, decoder = tmp_path_factory.mktemp("translator"), language_models.merged()
    words = next(x for x in decoder.graph.initializer if x.name == "words")
    text = """g (int64[batch, length] input_ids, int64[batch, length] attention_mask)
        => (float[batch, length, 16] last_hidden_state) <int64[1] one = {1}> {
        x = Gather(table, input_ids)  mean = ReduceMean(x, one)  y = Add(x, mean)
        last_hidden_state = MatMul(y, mixing) }"""
    weights = {"table": onnx.numpy_helper.to_array(words), "mixing": np.tri(16, dtype="f") / 4}
    onnx.save(parse(text, **weights), root / "encoder_model.onnx")
    onnx.save(decoder, root / "decoder_model_merged.onnx")
    config = {"decoder_start_token_id": START, "n_positions": 24, "eos_token_id": VOCABULARY}
    (root / "config.json").write_text(json.dumps(config))
    return root


def test_the_summary_has_both_models_and_counts_a_tied_matrix_once(folder):
    for tie in (False, True):
        model = Decoder.load(folder, tie=tie).model
        summary = model.summary((2, 5), depth=1)
        assert [x.name for x in summary.root.parts] == ["encoder", "decoder"]
        assert summary.root.parts[0].output == "float32[2, 5, 16]"
        assert summary.root.costs.parameters == sum(x.size for x in model.params.values())
    assert list(model.with_lora(["*mixing"]).params) == [f"encoder/mixing.lora_{x}" for x in "AB"]


def in_onnxruntime(folder, source, prefix, count):
    feeds = {"input_ids": np.int64([source]), "attention_mask": np.ones((1, len(source)), int)}
    (encoded,) = run_onnxruntime(onnx.load(folder / "encoder_model.onnx"), feeds)
    decoder = onnx.load(folder / "decoder_model_merged.onnx")
    return generate_in_onnxruntime(decoder, prefix, count, encoder_hidden_states=encoded)


def scores_in_onnxruntime(folder):
    want = np.zeros(LABELS.shape, "f")
    for row, source, answer in zip(want, SOURCES, ANSWERS, strict=True):
        logits = in_onnxruntime(folder, source, [START, *answer[:-1]], 1)[1]
        row[: len(answer)] = jax.nn.log_softmax(logits)[np.arange(len(answer)), answer]
    return want


def test_sources_of_any_length_share_programs_and_their_padding_has_no_effect(folder):
    lm = Decoder.load(folder)
    want = [in_onnxruntime(folder, source, [START], 6)[0] for source in SOURCES]
    assert lm.generate(IDS, 6, attention_mask=MASK).tolist() == want
    longer = [[*range(length // 2 + 1)] * 2 for length in range(1, 31, 7)]
    with compilations() as seen:
        got = [lm.generate([source] * 2, 4).tolist()[0] for source in longer]
        prefixed = lm.generate(IDS, 3, attention_mask=MASK, decoder_input_ids=[[2, 3], [START, 2]])
    assert seen == []
    assert got == [in_onnxruntime(folder, source, [START], 4)[0] for source in longer]
    prefixes = zip(SOURCES, ([START, 2, 3], [START, 2]), strict=True)
    assert prefixed.tolist() == [in_onnxruntime(folder, *pair, 3)[0] for pair in prefixes]
    with pytest.raises(Onnx2JaxError, match="99"):
        lm.generate(IDS, 6)


@pytest.mark.long
def test_a_first_and_a_later_decoder_are_loaded_and_saved_as_one(folder, tmp_path):
    for name in ("encoder_model.onnx", "config.json"):
        shutil.copy(folder / name, tmp_path)
    for name, model in zip(("", "_with_past"), language_models.separate(), strict=True):
        onnx.save(model, tmp_path / f"decoder{name}_model.onnx")
    lm, want = Decoder.load(tmp_path), in_onnxruntime(folder, SOURCES[0], [START], 6)[0]
    assert lm.generate(SOURCES[:1], 6).tolist() == [want]
    lm.model.save(tmp_path / "saved")
    assert in_onnxruntime(tmp_path / "saved", SOURCES[0], [START], 6)[0] == want


@pytest.mark.long
def test_steps_beams_and_jit_with_an_encoder(folder):
    lm = Decoder.load(folder)
    tokens, logits = zip(*(in_onnxruntime(folder, x, [START], 4) for x in SOURCES), strict=True)
    encoded = lm.encode(IDS, MASK)
    cache = lm(lm.cache(2, **encoded), [[START]] * 2, **encoded)[1]
    assert_close(lm(cache, np.array(tokens)[:, :1], **encoded)[0], np.array(logits)[:, 1:2], 1e-4)

    alone = [lm.generate([source], 5, beams=3)[0].tolist() for source in SOURCES]
    traced = jax.jit(lambda lm, ids, mask: lm.generate(ids, 5, attention_mask=mask, beams=3))
    assert traced(lm, IDS, MASK).tolist() == alone
    assert traced(lm, IDS, MASK | 1).tolist() == [alone[0], [np.iinfo(np.int32).min] * 5]


def test_scores_of_labels(folder):
    lm, want = Decoder.load(folder), scores_in_onnxruntime(folder)
    assert_close(lm.score(IDS, attention_mask=MASK, labels=LABELS), want, 1e-4)
    masked = {"labels": LABELS.clip(0), "decoder_attention_mask": LABELS > 0}
    assert_close(lm.score(IDS, attention_mask=MASK, **masked), want, 1e-4)
    later = lm.score(IDS[:1], decoder_input_ids=LABELS[:1, :1], labels=LABELS[:1, 1:])
    assert_close(later, want[:1, 1:], 1e-4)
    with pytest.raises(Onnx2JaxError, match="needs labels="):
        lm.score(IDS[:1])


@pytest.mark.long
@pytest.mark.parametrize("is_adapted", [False, True])
def test_a_tied_pair_is_tuned_and_saved_as_one_model(folder, tmp_path, is_adapted):
    model, apart = Decoder.load(folder, tie=True).model, Decoder.load(folder).model
    assert apart.params.keys() - model.params.keys() == {"encoder/table"}
    assert len(jax.tree.leaves(apart)) - len(jax.tree.leaves(model)) == 1

    def scores(params, model):
        return Decoder(model.with_params(params)).score(IDS, attention_mask=MASK, labels=LABELS)

    gradient = jax.jit(jax.grad(lambda *args: scores(*args).sum()))
    if is_adapted:
        model = model.with_lora(model.find("*mixing").weights, 2)
        assert list(model.params) == ["encoder/mixing.lora_A", "encoder/mixing.lora_B"]
    else:
        parts = gradient(apart.params, apart)
        both = parts["words"] + parts["encoder/table"]
        assert_close(gradient(model.params, model)["words"], both, 1e-4)
    params = jax.tree.map(lambda x, dx: x + dx / 999, model.params, gradient(model.params, model))
    model.with_params(params).save(tmp_path / "tuned")
    want = scores_in_onnxruntime(tmp_path / "tuned")
    assert_close(scores(params, model), want, 1e-3)
    assert not jnp.allclose(want, scores_in_onnxruntime(folder), atol=1e-2)
    assert "encoder/table" not in Decoder.load(tmp_path / "tuned", tie=True).model.params


def test_states_of_your_own_encoder_may_be_bounded_or_padded():
    proto, states = language_models.merged(), normal(1, 24, 16)
    lm = Decoder(convert(proto, max_dims={"frames": 64}), 8)
    lm.generate([[1]], 4, encoder_hidden_states=states[:, :18])
    want = generate_in_onnxruntime(proto, [1], 4, encoder_hidden_states=states[:, :19])[0]
    states[:, 19:] = np.nan
    with compilations() as seen:
        for given in (states[:, :19], Padded(states, {1: 19})):
            assert lm.generate([[1]], 4, encoder_hidden_states=given).tolist() == [want]
    assert seen == []
    with pytest.raises(Onnx2JaxError, match="max_dims"):
        lm.generate([[1]], 4, encoder_hidden_states=normal(1, 65, 16))


def test_the_mask_of_embeddings_reaches_the_decoder():
    text = """g (float[b, n, 4] inputs_embeds, int64[b, n] attention_mask)
        => (float[b, n, 4] last_hidden_state) { last_hidden_state = Relu(inputs_embeds) }"""
    encoder, x = Encoder(executable_of(convert(parse(text)).frozen())), normal(2, 5, 4)
    got = encoder(Attempts(8), x, MASK, {}, ["encoder_hidden_states", "encoder_attention_mask"])
    np.testing.assert_array_equal(got["encoder_attention_mask"], MASK)
    assert_close(got["encoder_hidden_states"], x.clip(0))


@pytest.mark.parametrize(("may_follow", "second"), [(False, True), (True, False)])
def test_a_prefix_gets_the_start_token(may_follow, second):
    prefix, mask = [[9, START, 2], [1, START, 2], [1, 2, 3]], [[0, 1, 1], [1, 1, 1], [1, 1, 1]]
    ids, valid = after_start([START], prefix, mask, 3, may_follow)
    assert ids[:, 0].tolist() == [START] * 3 and valid[:, 0].tolist() == [False, second, True]


def test_a_folder_is_saved_whole_and_never_beside_another_model(folder, tmp_path):
    model, target, outside = Decoder.load(folder).model, tmp_path / "saved", tmp_path / "outside"
    model.save(target)
    outside.write_text("{}")
    (target / "config.json").unlink()
    (target / "config.json").symlink_to(outside)
    tuned = model.with_params({name: x + 1 for name, x in model.params.items()})
    tuned.save(target)
    assert outside.read_text() == "{}"
    assert sorted(x.name for x in target.iterdir()) == sorted(x.name for x in folder.iterdir())

    (target / "decoder_model.onnx").touch()
    for path, message in [(target, "holds decoder_model.onnx"), (outside, "names a file")]:
        with pytest.raises(Onnx2JaxError, match=message):
            model.save(path)
    assert_close(Decoder.load(target).model.params, tuned.params)


def test_a_name_for_an_absent_model_is_an_error(folder):
    with pytest.raises(Onnx2JaxError, match="embedding/words"):
        Decoder.load(folder, weights={"embedding/words": normal(3, 3)})


def test_options_that_name_weights_reach_their_own_model(folder):
    model = Decoder.load(folder, trainable=["head", "encoder/mixing"]).model
    assert list(model.params) == ["head", "encoder/mixing"]
    chosen = Decoder.load(folder, trainable=lambda name: name.startswith("encoder/")).model
    assert list(chosen.params) == ["encoder/table", "encoder/mixing"]
    with pytest.raises(Onnx2JaxError, match="cannot be pickled"):
        pickle.dumps(model)


def test_taps_and_patches_of_the_encoder_are_refused(folder):
    lm = Decoder.load(folder)
    name = next(x for x in lm.model.find("*").tensors if x.startswith("encoder/"))
    for call in (
        lambda: lm.encode(IDS, MASK, taps=[name]),
        lambda: lm(lm.cache(), [[START]], taps=[name], encoder_hidden_states=normal(1, 2, 16)),
        lambda: lm.generate(SOURCES[:1], 1, patches={name: jnp.negative}),
        lambda: lm.score(SOURCES[:1], labels=LABELS[:1], patches={name: jnp.negative}),
    ):
        with pytest.raises(Onnx2JaxError, match="reach only the decoder"):
            call()


def test_an_encoder_that_cannot_work_on_padded_sizes_is_tried_once():
    traces = []

    def reversed_rows(x):
        traces.append(x.shape)
        return jnp.stack([x[:, i] for i in reversed(range(x.shape[1]))], 1)

    text = """g (int64[batch, length] input_ids) => (last_hidden_state) {
        x = Gather(table, input_ids)  last_hidden_state = local.Reverse(x) }"""
    model = convert(parse(text, table=normal(9, 2)), rules={("local", "Reverse"): reversed_rows})
    encoder, attempts = Encoder(executable_of(model.frozen())), Attempts(8)
    for _ in range(2):
        traces.clear()
        encoded = encoder(attempts, SOURCES[:1], None, {}, ["encoder_hidden_states"])
        assert_close(encoded["encoder_hidden_states"][0], normal(9, 2)[SOURCES[0][::-1]])
    assert traces == []
