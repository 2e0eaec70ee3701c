"""Evaluates a jaxpr with symbolic sizes on arrays of fixed capacity.

The true sizes are traced integers. An array's entries beyond them may hold anything, so a primitive
masks them wherever they could reach a true entry. Importing this package registers the rules.
"""

from onnx2jax.sizes.primitives import control, indexing, layout, reductions  # noqa: F401
