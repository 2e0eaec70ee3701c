"""Designs a throw by gradient descent through an ONNX surrogate of a plain NumPy simulator."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from skl2onnx import to_onnx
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
surrogate = onnx2jax.convert(to_onnx(network, designs[:1]))


def miss(design):
    return jnp.sum((surrogate(design).ravel() * SCALE - WANTED) ** 2)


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
