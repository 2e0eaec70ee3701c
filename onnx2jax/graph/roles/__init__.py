"""Decides which of a graph's weights are params, buffers and constants."""
