"""Forms of the kernels that are faster on a CPU than what XLA makes of the plain ones."""

from onnx2jax.numerics.cpu import boxes, pool, products, ranking, reductions, thin_products  # noqa: F401
from onnx2jax.numerics.cpu.conv import lowering  # noqa: F401
