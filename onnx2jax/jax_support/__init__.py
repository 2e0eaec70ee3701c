"""What the package adds to JAX itself: primitives, faults, and ways to read its jaxprs."""
