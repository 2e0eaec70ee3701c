"""Mathematics in plain JAX, shared by the frontends. It knows no graph and no format."""

from onnx2jax.numerics import cpu  # noqa: F401  (It registers a CPU's forms of the kernels.)
