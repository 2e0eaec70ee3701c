"""Numerical kernels in plain JAX, shared by the frontends. They know no graph and no format."""
