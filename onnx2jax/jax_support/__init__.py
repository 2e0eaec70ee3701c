"""What the package adds to JAX itself: its own primitives, and checks at run time."""
