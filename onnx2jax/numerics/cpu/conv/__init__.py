"""Convolutions on a CPU. `lowering` registers them, and `methods` chooses among the others."""
