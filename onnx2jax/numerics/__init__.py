"""Mathematics in plain JAX, shared by the frontends. It knows no graph and no format."""

from onnx2jax.numerics import cpu, gpu  # noqa: F401  (They register their forms of the kernels.)
