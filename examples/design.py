"""Designs a throw by gradient descent through an ONNX surrogate of a plain NumPy simulator."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
from sklearn.neural_network import MLPRegressor

import onnx2jax

WANTED = np.float32([30, 10])  # The distance and the greatest height, in metres.
SCALE = 50


def simulate(designs):
    """Throws balls through air. A design is a speed and an angle, each scaled to 0..1."""
    speed, angle = 10 + 30 * designs[:, 0], np.radians(15 + 60 * designs[:, 1])
    velocity, step = speed * np.exp(1j * angle), 0.002
    position, height = np.zeros_like(velocity), 0
    while (flying := position.imag >= 0).any():
        velocity = velocity - step * (9.81j + 0.02 * abs(velocity) * velocity)
        position = position + step * velocity * flying
        height = np.maximum(height, position.imag)
    return np.stack([position.real, height], 1)


designs = np.random.default_rng(0).uniform(size=(500, 2)).astype(np.float32)
network = MLPRegressor(
    hidden_layer_sizes=[16],
    activation="tanh",
    solver="lbfgs",
    max_iter=2000,
    tol=1e-6,
    random_state=0,
)
network.fit(designs, simulate(designs) / SCALE)
proto = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["" : 21]>
surrogate (float[n, 2] design) => (float[n, 2] flight) {
    hidden = Gemm(design, w1, b1)
    active = Tanh(hidden)
    flight = Gemm(active, w2, b2)
}""")
for name, x in zip(["w1", "w2", "b1", "b2"], network.coefs_ + network.intercepts_, strict=True):
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(x), name))
surrogate = onnx2jax.convert(proto)


def miss(design):
    return jnp.sum((surrogate(design) * SCALE - WANTED) ** 2)


optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 300))


@jax.jit
def update(design, state):
    change, state = optimizer.update(jax.grad(miss)(design), state)
    return jnp.clip(design + change, 0, 1), state


design = jnp.full((1, 2), 0.9)
state = optimizer.init(design)
for _ in range(300):
    design, state = update(design, state)

((distance, height),) = simulate(np.asarray(design))
print(f"throw at {10 + 30 * design[0, 0]:.1f} m/s and {15 + 60 * design[0, 1]:.1f} degrees")
print(f"simulated distance: {distance:.2f}\nsimulated height: {height:.2f}")
