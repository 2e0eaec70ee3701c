"""Real networks after onnxruntime's optimiser and quantisers."""

from collections import Counter

import jax
import numpy as np
import onnx
import optax
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

import onnx2jax
from benchmarks.published import download
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, run_onnxruntime

TOKENS = {
    "input_ids": np.random.default_rng(0).integers(1000, 30000, (2, 16)),
    "attention_mask": (np.arange(16) < np.array([[16], [11]])).astype(np.int64),
    "token_type_ids": np.zeros((2, 16), np.int64),
}


def operators(proto):
    return Counter(node.op_type for node in proto.graph.node)


def optimised_minilm():
    minilm = optimize_model(str(download("minilm")), num_heads=12, hidden_size=384, opt_level=0)
    minilm.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return minilm


def relative_error(got, want):
    return np.linalg.norm(np.asarray(got, float) - want) / np.linalg.norm(want.astype(float))


@pytest.mark.download
def test_minilm_after_the_transformer_optimiser():
    proto = optimised_minilm().model
    assert {"Attention", "BiasGelu", "SkipLayerNormalization"} <= operators(proto).keys()
    assert_close(onnx2jax.convert(proto)(TOKENS), run_onnxruntime(proto, TOKENS), 1e-4)


@pytest.mark.download
def test_minilm_in_float16():
    minilm = optimised_minilm()
    minilm.convert_float_to_float16(use_symbolic_shape_infer=False)
    model = onnx2jax.convert(minilm.model)
    assert {x.dtype for x in model.params.values()} == {np.dtype(np.float16)}
    assert relative_error(model(TOKENS), run_onnxruntime(minilm.model, TOKENS)[0]) < 5e-3


@pytest.mark.download
def test_minilm_in_4_bits():
    quantizer = MatMulNBitsQuantizer(
        optimised_minilm().model, block_size=32, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    proto = quantizer.model.model
    assert operators(proto)["MatMulNBits"] >= 18
    assert_close(onnx2jax.convert(proto)(TOKENS), run_onnxruntime(proto, TOKENS), 1e-4)


class Images(quantization.CalibrationDataReader):
    def __init__(self, batches):
        self.feeds = ({"x": x} for x in batches)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module")
def resnet18(tmp_path_factory):
    """A file with a random ResNet-18, an image, and PyTorch's gradient of the first logit."""
    torch, transformers = import_or_skip("torch"), import_or_skip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
    )
    network = transformers.ResNetForImageClassification(config).eval()
    for name, weight in network.named_parameters():
        if name.endswith("bias"):  # The quantiser fails on equal biases, which an export shares.
            torch.nn.init.normal_(weight, std=0.1)
    x = torch.tensor(normal(1, 3, 224, 224), requires_grad=True)
    path = tmp_path_factory.mktemp("resnet") / "float.onnx"
    torch.onnx.export(network, (x,), path, input_names=["x"], dynamo=False)
    network(x).logits[0, 0].backward()
    return path, x.detach().numpy(), x.grad.numpy()


@pytest.mark.parametrize(
    ("form", "product"),
    [("QDQ", "Conv"), pytest.param("QOperator", "QLinearConv", marks=pytest.mark.slow)],
)
def test_resnet18_after_static_quantisation(resnet18, form, product):
    source, x, float_gradient = resnet18
    path = source.with_name(f"{form}.onnx")
    quantization.quantize_static(
        source,
        path,
        Images([x, normal(*x.shape, seed=1)]),
        quantization.QuantFormat[form],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    assert operators(onnx.load(path))[product] == 20
    model, (want,) = onnx2jax.convert(path), run_onnxruntime(path, {"x": x})
    assert not model.params

    # A tie that rounds the other way in one layer moves later ones by a step of their own.
    step = np.diff(np.unique(want)).min()
    assert np.abs(model(x) - want).max() <= 1.01 * step

    gradient = jax.grad(lambda x: model(x)[0, 0])(x)
    assert np.corrcoef(gradient.ravel(), float_gradient.ravel())[0, 1] > 0.8
    assert 0.8 < np.linalg.norm(gradient) / np.linalg.norm(float_gradient) < 1.25


@pytest.mark.download
def test_lora_on_8_bit_minilm_is_saved_for_onnxruntime(tmp_path):
    base = onnx2jax.convert(download("minilm_int8"))
    model = base.with_lora(base.find("*layer.[45]/*MatMul*").weights, rank=4)
    assert len(model.params) == 24
    before = np.asarray(base(TOKENS))
    np.testing.assert_array_equal(model(TOKENS), before)

    @jax.jit
    @jax.value_and_grad
    def loss(params, model):
        return ((model.apply(params, TOKENS) - before[::-1].mean(1, keepdims=True)) ** 2).mean()

    optimizer, losses = optax.adam(1e-2), []
    state = optimizer.init(model.params)
    for _ in range(12):
        value, gradient = loss(model.params, model)
        changes, state = optimizer.update(gradient, state)
        model = model.with_params(optax.apply_updates(model.params, changes))
        losses.append(value)
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "tuned.onnx")
    (saved,) = run_onnxruntime(tmp_path / "tuned.onnx", TOKENS)
    # Rounding to 8 bits is chaotic, so even the base differs between the runtimes.
    assert relative_error(model(TOKENS), saved) < 0.1 * relative_error(before, saved)
