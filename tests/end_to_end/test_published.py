"""Published models: their outputs, other platforms, fine-tuning, saving and exporting."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from benchmarks.compiling import compilations
from benchmarks.published import download
from onnx2jax.tools.cli import main
from onnx2jax.tools.distance import relative_error
from tests.helpers.onnx_models import normal, onnxruntime_session, run_onnxruntime
from tests.helpers.processes import run_python

pytestmark = pytest.mark.download


def integers(low, high, *shape):
    return np.random.default_rng(shape).integers(low, high, shape)


def tokens(batch, length):
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    ids = integers(1000, 30_000, batch, length)
    return {"input_ids": ids, "attention_mask": np.int64(mask), "token_type_ids": 0 * ids}


FEEDS = {
    "minilm": tokens(2, 16),
    "magika": {"bytes": np.int32(integers(0, 256, 3, 2048))},
    "silero_vad": {"input": normal(3, 576) / 10, "state": normal(2, 3, 128) / 10},
    "ocr_cls": {"x": normal(3, 3, 48, 192)},
    "ocr_rec": {"x": normal(2, 3, 48, 160)},
}
CONSTANTS = {"silero_vad": {"sr": np.int64(16_000)}}


def assert_agrees(got, want, tolerance=1e-3):
    assert relative_error(jax.tree.leaves(got), jax.tree.leaves(want)) < tolerance


@pytest.mark.parametrize("name", FEEDS)
def test_matches_onnxruntime_and_lowers_for_cuda_and_tpu(name):
    path, feeds, constants = download(name), FEEDS[name], CONSTANTS.get(name, {})
    model = onnx2jax.convert(path, constants=constants)
    assert_agrees(model(feeds), run_onnxruntime(path, feeds | constants))

    export = jax.export.export(jax.jit(model.apply), platforms=["cuda", "tpu"])
    exported = export(model.params, feeds)
    assert exported.out_avals == tuple(map(jax.typeof, jax.tree.leaves(model(feeds))))


def test_silero_vad_chooses_a_network_by_its_sample_rate():
    path = download("silero_vad")
    feeds = {"input": normal(1, 288) / 10, "state": normal(2, 1, 128) / 10, "sr": np.int64(8000)}
    assert_agrees(onnx2jax.convert(path)(feeds), run_onnxruntime(path, feeds))


@pytest.mark.optimised(worthwhile=False)
def test_piper_matches_onnxruntime_and_can_learn_durations():
    path = download("piper")
    feeds = {"input": integers(1, 100, 1, 12), "input_lengths": [12], "scales": [0.667, 1, 0.8]}
    report = onnx2jax.check(path, feeds, tolerance=5e-3)
    assert report, report
    params = onnx2jax.convert(path).params
    assert {"dp.proj.weight", "enc_p.proj.weight"} <= params.keys()
    assert sum(x.size for x in params.values()) > 15_000_000


@pytest.mark.slow
def test_kokoro_gives_a_finite_waveform_of_the_right_length():
    # Its samples are ill-conditioned after an Atan, so they cannot be compared.
    path = download("kokoro")
    feeds = {"input_ids": integers(1, 150, 1, 8), "style": normal(1, 256) / 10}
    feeds["speed"] = np.float32([1])
    waveform = onnx2jax.convert(path)(feeds, rng=jax.random.key(0))
    assert waveform.shape == run_onnxruntime(path, feeds)[0].shape
    assert np.isfinite(waveform).all() and waveform.std() > 0


@pytest.mark.parametrize("name", ["minilm", "ocr_cls"])
def test_untouched_model_saves_to_an_equal_proto(name, tmp_path):
    onnx2jax.convert(download(name)).save(tmp_path / "same.onnx")
    assert onnx.load(tmp_path / "same.onnx") == onnx.load(download(name))


@pytest.mark.optimised(worthwhile=False)
def test_tuned_constant_nodes_reach_onnxruntime(tmp_path):
    """ocr_cls keeps its weights in Constant nodes. test_examples.py tunes and saves MiniLM."""
    model, feeds = onnx2jax.convert(download("ocr_cls")), FEEDS["ocr_cls"]
    before = model(feeds)
    unlikely = before[0].argmin()

    @jax.jit
    def improved(model, feeds):
        slopes = jax.grad(lambda p: jnp.log(model.apply(p, feeds)[:, unlikely]).sum())(model.params)
        return model.with_params({n: x + 1e-4 * slopes[n] for n, x in model.params.items()})

    tuned = improved(model, feeds)
    tuned.save(tmp_path / "tuned.onnx")
    (after,) = run_onnxruntime(tmp_path / "tuned.onnx", feeds)
    assert_agrees(tuned(feeds), after)
    assert after[:, unlikely].prod() > 1.1 * before[:, unlikely].prod()


def test_minilm_is_exported_once_and_runs_without_onnx2jax(tmp_path, capsys):
    path = download("minilm")
    command = ["export", str(path), "-o", str(tmp_path / "minilm.jax")]
    assert main(command) == 2
    assert "such as 'sequence_length <= 512'" in capsys.readouterr().err
    assert main([*command, "--constraint", "sequence_length <= 512"]) == 0

    batches = [tokens(1, 5), tokens(3, 17), tokens(2, 128)]
    for index, feeds in enumerate(batches):
        np.save(tmp_path / f"x{index}", list(feeds.values()))
    code = """
        import sys
        sys.modules.update(onnx2jax=None, onnx=None)
        import jax, numpy as np
        exported = jax.export.deserialize(bytearray(open("minilm.jax", "rb").read()))
        for index in range(3):
            np.save(f"y{index}", exported.call(*np.load(f"x{index}.npy")))"""
    run_python(code, cwd=tmp_path, timeout=None)
    session = onnxruntime_session(path)
    for index, feeds in enumerate(batches):
        assert_agrees(np.load(tmp_path / f"y{index}.npy"), session.run(None, feeds))


def test_whisper_generates_onnxruntimes_tokens_with_few_compilations():
    path, prompt = download("whisper_decoder"), [50258, 50259, 50359, 50363]
    sound = {"encoder_hidden_states": normal(1, 1500, 384)}
    with compilations() as seconds:
        got = onnx2jax.Decoder(onnx2jax.convert(path), 448).generate([prompt], 23, **sound)
    assert len(seconds) <= 6  # Two are the model's; the others prepare weights and the cache.

    session, ids = onnxruntime_session(path), list(prompt)
    pasts = [x.name for x in session.get_inputs() if x.name.startswith("past")]
    fresh = dict.fromkeys(pasts, np.zeros((1, 6, 0, 64), np.float32))
    fresh |= {"use_cache_branch": np.array([False]), **sound}
    for _ in range(23):
        ids.append(session.run(["logits"], {"input_ids": [ids], **fresh})[0][0, -1].argmax())
    assert got[0].tolist() == ids[len(prompt) :]
