"""Runs a graph: the interpreter, stages, control flow, and faults at run time."""
