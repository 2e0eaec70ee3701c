"""Transformations from jaxpr to jaxpr. They know no graph and no format."""
