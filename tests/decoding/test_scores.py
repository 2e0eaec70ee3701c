import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Decoder, Onnx2JaxError
from tests.helpers import language_models
from tests.helpers.language_models import generate_in_onnxruntime
from tests.helpers.onnx_models import assert_close, normal

TEXTS = [[3, 1, 4, 1, 5, 9], [9, 2, 6]]
IDS = np.array([TEXTS[0], [99, 9, 2, -1, 6, 99]])
MASK = np.array([[1] * 6, [0, 1, 1, 0, 1, 0]])


def in_onnxruntime(proto):
    logits = (generate_in_onnxruntime(proto, text, 1)[1] for text in TEXTS)
    first, (a, b) = (
        jax.nn.log_softmax(x)[np.arange(len(x) - 1), text[1:]]
        for x, text in zip(logits, TEXTS, strict=True)
    )
    return np.array([first, [0, a, 0, b, 0]])


def test_scores_of_padded_texts():
    proto = language_models.with_concat()
    lm, want = Decoder(onnx2jax.convert(proto), 6), in_onnxruntime(proto)
    assert_close(lm.score(IDS, attention_mask=MASK), want, 1e-4)
    labels = np.where(np.arange(6) < 3, -100, IDS)
    want[:, :2] = 0
    assert_close(lm.score(IDS, attention_mask=MASK, labels=labels), want, 1e-4)
    with pytest.raises(Onnx2JaxError, match="the token 23 is not in the vocabulary"):
        lm.score(IDS, attention_mask=MASK, labels=np.full_like(IDS, 23))
    with pytest.raises(Onnx2JaxError, match="beyond 32 bits"):
        lm.score(IDS, attention_mask=MASK, labels=IDS + 2**32)
    with pytest.raises(Onnx2JaxError, match="do not fit in max_length=6"):
        lm.score([[1] * 7])


def test_scores_of_a_text_that_gets_no_padding():
    """It fills its bucket, and under jit it gets none."""
    proto, ids = language_models.with_concat(), np.arange(16)[None]
    logits = jax.nn.log_softmax(generate_in_onnxruntime(proto, ids[0].tolist(), 1)[1])
    lm, want = Decoder(onnx2jax.convert(proto), 16), logits[np.arange(15), ids[:, 1:]]
    assert_close([lm.score(ids), jax.jit(lambda lm: lm.score(ids))(lm)], [want] * 2, 1e-4)


@pytest.mark.long
def test_scores_of_a_model_with_logits_for_its_last_token_alone():
    lm = Decoder(onnx2jax.convert(language_models.with_last_logits()), 32)
    want = in_onnxruntime(language_models.with_group_query_attention())
    assert_close(lm.score(IDS, attention_mask=MASK), want, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("is_adapted", [False, True])
def test_gradients_of_scores_agree_with_differences(is_adapted):
    model = onnx2jax.convert(language_models.with_concat(sharpness=0.1))
    model = model.with_lora(["wq", "wv"], 2) if is_adapted else model

    @jax.jit
    def total(params, ids, mask):
        return Decoder(model.with_params(params), 8).score(ids, attention_mask=mask).sum()

    way = {name: normal(*x.shape) for name, x in model.params.items()}
    slopes = jax.grad(total)(model.params, IDS, MASK)
    ahead, behind = (
        total({name: x + step * way[name] for name, x in model.params.items()}, IDS, MASK)
        for step in (1e-3, -1e-3)
    )
    slope = sum(jnp.vdot(slopes[name], way[name]) for name in way)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-3, rtol=0.02)
    assert abs(slope) > 0.1
