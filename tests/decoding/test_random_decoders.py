"""`Decoder` on padded batches of random models, against onnxruntime on each row alone."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Decoder, Onnx2JaxError
from tests.helpers.onnx_models import assert_close
from tests.helpers.random_decoders import LEAST, VOCABULARY, Alone, Design, Refused

SEEDS = range(16)


def padded_batch(rng, batch, room, least):
    """Ids with padding anywhere, which holds no valid id. Now and then a true id is not valid."""
    counts = rng.integers(least, room + 1, batch)
    mask = rng.permuted(np.arange(room) < counts[:, None], axis=1)
    ids = rng.integers(0, VOCABULARY + (rng.random() < 0.25), mask.shape)
    return np.where(mask, ids, 2**40 + 1000), mask


def masked_step(lm, cache, ids, mask):
    return lm(cache, ids, attention_mask=mask)


def or_refused(function, *args):
    try:
        return function(*args)
    except Refused:
        return None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(5)
def test_generate(seed):
    design, rng, count = Design.drawn(seed), np.random.default_rng(seed), 6
    lm, stop = Decoder(onnx2jax.convert(design.built()), 24), int(rng.integers(VOCABULARY))
    ids, mask = padded_batch(rng, rng.integers(1, 4), rng.integers(2, 10), least=1)
    want = [
        or_refused(Alone(design).generate, x[m], count, stop)
        for x, m in zip(ids, mask, strict=True)
    ]

    def generate(lm, ids):
        return lm.generate(ids, count, stop=stop, attention_mask=mask)

    if seed % 2:
        for got, row in zip(jax.jit(generate)(lm, ids).tolist(), want, strict=True):
            assert got == (row or [LEAST] * count)
    elif None in want:
        with pytest.raises(Onnx2JaxError):
            generate(lm, ids)
    else:
        assert generate(lm, ids).tolist() == want


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(5)
def test_steps(seed):
    design, rng = Design.drawn(seed + 120), np.random.default_rng(seed)
    batch, room = rng.integers(1, 4), rng.integers(2, 7)
    chunks = [padded_batch(rng, batch, room, least=0) for _ in range(3)]
    counts = sum(mask.sum(1) for _, mask in chunks)
    # The longest row fills the cache, so its padding does not fit.
    lm = Decoder(onnx2jax.convert(design.built()), max(counts.max(), 1))
    is_jitted = seed % 2 and design.mixing != "fourier"
    step = jax.jit(masked_step) if is_jitted else masked_step
    cache, rows = lm.cache(batch), [Alone(design) for _ in range(batch)]
    for ids, mask in chunks:
        fed = zip(rows, ids, mask, strict=True)
        want = [or_refused(row.feed, x[m]) if m.any() else np.zeros(0) for row, x, m in fed]
        is_refused = any(x is None for x in want)
        if is_refused and not is_jitted:
            with pytest.raises(Onnx2JaxError):
                step(lm, cache, ids, mask)
            return
        logits, cache = step(lm, cache, ids, mask)
        for got, true, m in zip(np.asarray(logits), want, mask, strict=True):
            if true is None:
                assert np.isnan(got[m] if len(got) == room else got).all()
                continue
            at = np.flatnonzero(m) if len(got) == room else np.arange(len(got))
            at = at[len(at) - len(true) :]
            assert_close(got[at], np.float32(true).reshape(-1, VOCABULARY), 1e-4)
            assert not np.delete(got, at, 0).any()
        if is_refused:
            return
    assert cache.length.tolist() == counts.tolist()
