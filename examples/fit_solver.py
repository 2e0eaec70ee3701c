"""Recovers a physical constant by differentiating through a solver that is stored as an ONNX Loop.

The solver finds the temperatures along a heated rod that loses heat to the air. It repeats a Jacobi
step until nothing changes, so the number of trips is known only at run time.
"""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax

import onnx2jax

SOLVER = """
<ir_version: 10, opset_import: ["" : 21]>
rod (float[n] heating, float cooling) => (float[n] temperature, int64 trips)
    <float two = {2}, float tolerance = {1e-6}, int64 zero = {0}, int64 one = {1},
     int64[2] rightwards = {1, -1}, int64[2] leftwards = {-1, 1}> {
    diagonal = Add(two, cooling)
    temperature, trips = Loop("", "", heating, zero) <body = jacobi (
        int64 i, bool go, float[n] old, int64 done) => (bool moving, float[n] new, int64 count) {
        left = Pad(old, rightwards)
        right = Pad(old, leftwards)
        inflow = Sum(left, right, heating)
        new = Div(inflow, diagonal)
        change = Sub(new, old)
        size = ReduceL2<keepdims = 0>(change)
        moving = Greater(size, tolerance)
        count = Add(done, one)
    }>
}"""
solve = onnx2jax.convert(onnx.parser.parse_model(SOLVER))

heating = np.where(np.arange(32) == 10, 0.2, 0)
measured, trips = solve(heating, 0.03)
measured += np.random.default_rng(0).normal(0, 0.002, 32)
print(f"the solver took {trips} trips")


def misfit(log_cooling):
    temperature, _ = solve(heating, jnp.exp(log_cooling))
    return jnp.sum((temperature - measured) ** 2)


optimizer = optax.adam(optax.cosine_decay_schedule(0.3, 100), b1=0.5)


@jax.jit
def update(guess, state):
    change, state = optimizer.update(jax.grad(misfit)(guess), state)
    return guess + change, state


guess = jnp.log(jnp.float32(1))
state = optimizer.init(guess)
for _ in range(100):
    guess, state = update(guess, state)
print(f"cooling: {jnp.exp(guess):.4f} (truly 0.03)")
