"""A first and a later decoder as one model, against the merged decoder in onnxruntime."""

import onnx
import pytest

import onnx2jax
from onnx2jax.frontends import formats
from onnx2jax.frontends.onnx.merging import merged
from tests.helpers import language_models
from tests.helpers.onnx_models import assert_close, normal


def test_the_merged_model_holds_its_weights_once_and_runs_in_onnxruntime(tmp_path):
    whole = language_models.merged()
    model = onnx2jax.convert(merged(*map(formats.read, language_models.separate())))
    assert model.params.keys() == onnx2jax.convert(whole).params.keys()
    model.save(tmp_path / "model.onnx")
    given = {"encoder_hidden_states": normal(1, 7, 16)}
    got, want = (
        language_models.generate_in_onnxruntime(proto, [3, 1], 4, **given)[1]
        for proto in (onnx.load(tmp_path / "model.onnx"), whole)
    )
    assert_close(got, want)


def test_a_weight_that_differs_is_kept_apart():
    first, later = language_models.separate()
    (words,) = (x for x in later.graph.initializer if x.name == "words")
    words.CopyFrom(onnx.numpy_helper.from_array(normal(*words.dims), "words"))
    params = onnx2jax.convert(merged(formats.read(first), formats.read(later))).params
    (own,) = (x for name, x in params.items() if name.startswith("words#"))
    assert_close(
        [params["words"], own], [onnx2jax.convert(x).params["words"] for x in (first, later)]
    )


def test_decoders_of_different_opsets_are_refused():
    first, later = language_models.separate()
    later.opset_import[0].version = 20
    with pytest.raises(onnx2jax.Onnx2JaxError, match="too unlike"):
        merged(formats.read(first), formats.read(later))


def test_a_transposed_weight_is_shared_too():
    first, later = language_models.separate()
    (head,) = (x for x in later.graph.initializer if x.dims == [16, 23])
    old = head.name
    head.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(head).T, "turned"))
    later.graph.node.insert(0, onnx.helper.make_node("Transpose", ["turned"], ["head_again"]))
    for node in later.graph.node:
        node.input[:] = ["head_again" if name == old else name for name in node.input]
    model, whole = (
        onnx2jax.convert(merged(*map(formats.read, (first, later)))),
        language_models.merged(),
    )
    assert model.params.keys() == onnx2jax.convert(whole).params.keys()
    given = {"encoder_hidden_states": normal(1, 7, 16)}
    want = language_models.generate_in_onnxruntime(whole, [3, 1], 4, **given)[0]
    assert onnx2jax.Decoder(model, 8).generate([[3, 1]], 4, **given).tolist() == [want]
