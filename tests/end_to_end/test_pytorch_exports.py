"""Networks from both of PyTorch's exporters, against onnxruntime and PyTorch's autograd."""

import jax
import numpy as np
import pytest

import onnx2jax
from benchmarks.published import hub_folder
from tests.helpers.onnx_models import assert_close, normal, onnxruntime_session
from tests.helpers.torch_models import Call, both_exporters, export, randomised, torch, transformers

SMALL_TRANSFORMER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    return Call(randomised(transformers.ResNetForImageClassification, config), logits)


def vision_transformer():
    config = transformers.ViTConfig(image_size=32, patch_size=8, **SMALL_TRANSFORMER)
    return Call(randomised(transformers.ViTForImageClassification, config), logits)


def logits(module, *inputs):
    return module(*inputs).logits


def hidden_state(module, *inputs):
    return module(*inputs).last_hidden_state


def tokens(*shape, vocabulary):
    return np.random.default_rng(shape).integers(vocabulary, size=shape)


def assert_matches_on(path, *calls, tolerance=1e-5):
    model, session = onnx2jax.convert(path), onnxruntime_session(path)
    for feeds in calls:
        assert_close(model(feeds), session.run(None, feeds), tolerance)


@pytest.mark.optimised(worthwhile=False)
@both_exporters
@pytest.mark.parametrize("build", [resnet, vision_transformer])
def test_image_classifiers_at_two_batch_sizes(build, dynamo, tmp_path):
    path = export(build(), {"x": normal(2, 3, 32, 32)}, tmp_path, dynamo=dynamo)
    assert_matches_on(path, {"x": normal(1, 3, 32, 32)}, {"x": normal(3, 3, 32, 32)})


def assert_gradients_match(module, feeds, path):
    """Compares the gradients for all weights and for the first input."""
    model, (x, *others) = onnx2jax.convert(path), feeds.values()
    x_torch = torch.tensor(x, requires_grad=True)
    y = module(x_torch, *map(torch.tensor, others))
    direction = normal(*y.shape)
    y.backward(torch.tensor(direction))
    want = {name: p.grad.numpy() for name, p in module.named_parameters() if p.grad is not None}

    def loss(params, x):
        return (model.apply(params, x, *others) * direction).sum()

    assert model.params.keys() == want.keys()
    got = jax.jit(jax.grad(loss, (0, 1)))(model.params, x)
    assert_close(got, (want, x_torch.grad.numpy()), 1e-4)


@pytest.mark.optimised(worthwhile=False)
@both_exporters
def test_resnet_gradients(dynamo, tmp_path):
    module, feeds = resnet(), {"x": normal(2, 3, 32, 32)}
    path = export(module, feeds, tmp_path, dynamo=dynamo, keep_weights=True)
    assert_gradients_match(module, feeds, path)


@pytest.mark.optimised(worthwhile=False)
@both_exporters
def test_bert_gradients(dynamo, tmp_path):
    def classify(bert, shift, ids, mask):
        # Token ids have no gradient, so the input that has one is added to their embeddings.
        embedded = bert.get_input_embeddings()(ids) + shift
        return bert(inputs_embeds=embedded, attention_mask=mask).logits

    config = transformers.BertConfig(vocab_size=50, pad_token_id=None, **SMALL_TRANSFORMER)
    module = Call(randomised(transformers.BertForSequenceClassification, config), classify)
    mask = (np.arange(7) < np.array([[7], [4]])).astype(np.int64)
    feeds = {"shift": normal(2, 7, 32), "ids": tokens(2, 7, vocabulary=50), "mask": mask}
    path = export(module, feeds, tmp_path, dynamo=dynamo, keep_weights=True)
    assert_gradients_match(module, feeds, path)


@pytest.mark.download
@pytest.mark.thinned(2)
@both_exporters
def test_dinov2_small(dynamo, tmp_path):
    dino = transformers.AutoModel.from_pretrained(hub_folder("facebook/dinov2-small"))
    path = export(Call(dino, hidden_state), {"x": normal(2, 3, 224, 224)}, tmp_path, dynamo=dynamo)
    assert_matches_on(path, {"x": normal(1, 3, 224, 224)}, tolerance=1e-4)


@pytest.fixture(scope="module")
def whisper():
    folder = hub_folder("openai/whisper-tiny")
    return transformers.WhisperForConditionalGeneration.from_pretrained(folder)


@pytest.mark.download
@pytest.mark.thinned(2)
@both_exporters
def test_whisper_tiny_encoder(whisper, dynamo, tmp_path):
    feeds = {"x": 0.5 * normal(1, 80, 3000)}
    path = export(
        Call(whisper.model.encoder, hidden_state), feeds, tmp_path, dynamo=dynamo, free={}
    )
    # A few outputs are ill-conditioned: PyTorch's own float32 is 2e-3 from its float64 there.
    got, (want,) = onnx2jax.convert(path)(feeds), onnxruntime_session(path).run(None, feeds)
    assert_close(got, want, 2e-3)
    assert np.linalg.norm(got - want) < 1e-5 * np.linalg.norm(want)


@pytest.mark.download
@both_exporters
def test_whisper_tiny_decoder(whisper, dynamo, tmp_path):
    def decode(whisper, ids, audio):
        # Without a mask, the model looks for packed sequences in a way that TorchScript lacks.
        options = {"decoder_attention_mask": torch.ones_like(ids), "use_cache": False}
        return whisper(decoder_input_ids=ids, encoder_outputs=(audio,), **options).logits

    def feeds(batch, length):
        return {"ids": tokens(batch, length, vocabulary=50000), "audio": normal(batch, 1500, 384)}

    free = {"ids": {0: "batch", 1: "length"}, "audio": {0: "batch"}}
    path = export(Call(whisper, decode), feeds(2, 3), tmp_path, dynamo=dynamo, free=free)
    assert_matches_on(path, feeds(1, 6), tolerance=1e-4)


@pytest.mark.slow  # Each of the 20 lengths is compiled.
@pytest.mark.download
def test_distilgpt2_decodes_with_a_cache(tmp_path):
    def step(gpt, ids, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        scores = gpt(ids, past_key_values=cache).logits
        return scores[:, -1], *(x for layer in cache.layers for x in (layer.keys, layer.values))

    gpt = transformers.AutoModelForCausalLM.from_pretrained(hub_folder("distilbert/distilgpt2"))
    names = ["ids", *(f"past{i}" for i in range(12))]
    prompt = np.array([[464, 2068, 7586, 21831]])
    sample = dict(zip(names, [prompt, *[normal(1, 12, 3, 64)] * 12], strict=True))
    free = {name: {2: "past"} for name in names} | {"ids": {1: "length"}}
    path = export(Call(gpt, step), sample, tmp_path, dynamo=True, free=free)
    model, session = onnx2jax.convert(path), onnxruntime_session(path)

    # Each engine goes on from its own tokens and cache.
    ours = theirs = [prompt, *[normal(1, 12, 0, 64)] * 12]
    for _ in range(20):
        got, want = model(*ours), session.run(None, dict(zip(names, theirs, strict=True)))
        assert_close(got, want, 1e-4)
        ours, theirs = ([np.argmax(y[0], -1)[:, None], *y[1:]] for y in (got, want))
        assert_close(ours[0], theirs[0])
