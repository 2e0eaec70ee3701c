"""Supplies an operator that onnx2jax does not know, as a plain JAX function."""

import jax
import jax.numpy as jnp
import onnx

import onnx2jax

proto = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
wavy (float[n] x) => (float[n] y) <float[1] alpha = {2}> {
    bent = com.example.Snake<epsilon = 1e-9>(x, alpha)
    y = Neg(bent)
}""")

try:
    onnx2jax.convert(proto)
except onnx2jax.Onnx2JaxError as error:
    print("without a rule:", error)


def snake(x, alpha, *, epsilon=0.0):  # Inputs come by position, and attributes by keyword.
    return x + jnp.sin(alpha * x) ** 2 / (alpha + epsilon)


model = onnx2jax.convert(proto, rules={("com.example", "Snake"): snake})
print(f"value: {model([1.0])[0]:.5f}")
print(f"slope: {jax.grad(lambda x: model(x).sum())(jnp.ones(1))[0]:.5f}")
