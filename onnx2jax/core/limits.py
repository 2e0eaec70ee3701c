"""Bounds on what a model file may ask for. Each is far above what real models need."""

MAX_NODES = 1_000_000
"""Nodes in a model, counting subgraphs and every expansion of a function."""

MAX_NESTING = 32
"""Subgraphs and function calls inside one another."""

MAX_HOST_ELEMENTS = 2**26
"""Elements of one value that is computed on the host, or expanded from a shorter form."""
