"""MediaPipe's published TFLite files."""

import zipfile

import jax
import numpy as np
import pytest

import onnx2jax
from benchmarks.published import MEDIAPIPE, download
from benchmarks.tflite_files import litert, samples
from onnx2jax.tools.distance import relative_error

pytestmark = pytest.mark.download


@pytest.mark.optimised(worthwhile=False)
@pytest.mark.thinned(2)
@pytest.mark.parametrize("name", MEDIAPIPE)
def test_matches_litert_inside_jit_and_has_an_input_gradient(name):
    path = download(name)
    model = onnx2jax.convert(path)
    (x,) = samples(model.inputs[0].shape)

    def loss(x, model):
        outputs = jax.tree.leaves(model(x))
        return sum(y.mean() for y in outputs), outputs

    gradient, outputs = jax.jit(jax.grad(loss, has_aux=True))(x, model)
    assert relative_error(outputs, litert(path.read_bytes())(x)) < 1e-3
    assert np.isfinite(gradient).all() and np.abs(gradient).max() > 0


@pytest.mark.optimised(worthwhile=False)
def test_tuned_sparse_weights_reach_litert_and_the_metadata_stays(tmp_path):
    path, saved = download("face_detection_full_range_sparse"), tmp_path / "tuned.tflite"
    model = onnx2jax.convert(path)
    model.save(saved)
    assert saved.read_bytes() == path.read_bytes()

    params = {
        name: np.float32(np.float16(1.02 * np.asarray(w))) for name, w in model.params.items()
    }
    tuned, (x,) = model.with_params(params), samples(model.inputs[0].shape)
    tuned.save(saved)
    want = litert(saved.read_bytes())(x)
    assert relative_error(list(tuned(x)), want) < 1e-3
    assert relative_error(litert(path.read_bytes())(x), want) > 1e-2
    assert zipfile.is_zipfile(saved)
