"""Tunes ResNet-18 to tell three digits apart, saves tuned.onnx, and runs that in onnxruntime."""

import jax
import onnxruntime
import optax
import resnet18

import onnx2jax

head = {"classifier.1.weight": jax.numpy.zeros((3, 512)), "classifier.1.bias": jax.numpy.zeros(3)}
model = onnx2jax.convert(resnet18.exported(), weights=head, training=True)


def loss(params, model, x, labels):
    logits, model = model.with_params(params).step(x)  # This advances the running statistics.
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), model


slope = jax.jit(jax.grad(loss, has_aux=True))
for x, labels in resnet18.BATCHES:
    gradient, model = slope(model.params, model, x, labels)
    model = model.with_params(jax.tree.map(lambda w, g: w - 0.01 * g, model.params, gradient))
model.save("tuned.onnx")  # The file is still in inference mode.
(logits,) = onnxruntime.InferenceSession("tuned.onnx").run(None, {"pixels": resnet18.UNSEEN})
resnet18.report(logits, onnx2jax.convert("resnet18.onnx", weights=model.params | model.buffers))
