"""Lowerings that are faster on a CPU than what XLA makes of the plain ones."""
