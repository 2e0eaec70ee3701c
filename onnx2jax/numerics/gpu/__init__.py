"""Forms of the kernels that are faster on a GPU than what XLA makes of the plain ones."""

from onnx2jax.numerics.gpu import experts, products  # noqa: F401
