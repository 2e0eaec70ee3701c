"""The rules by which `Padder` computes each primitive of JAX on arrays of fixed capacity.

A primitive without a rule is refused as "not defined on padded arrays". To add one, write

    @rule("reduce_sum")
    def _sum(padder: Padder, eqn: JaxprEqn, x: Array) -> Array:
        shape = eqn.invars[0].aval.shape
        return bind(eqn, padder.masked(x, shape, eqn.params["axes"], 0))

in the module of its family. The types in `eqn` have the true, symbolic sizes, and the arguments
have the capacities. Padding may hold anything, so a rule masks it wherever it could reach a true
entry, or raises `Unbounded`. Results may have any padding and any capacity.

A primitive that treats each entry alone needs only its name in `jax_support.equations.ELEMENTWISE`.
Test a rule with a network in tests/sizes/test_padded.py.
"""

# Importing the modules registers their rules.
from onnx2jax.sizes.primitives import control, indexing, kernels, layout, reductions, windows  # noqa: F401
