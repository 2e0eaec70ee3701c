"""Loaders from model formats to a `Graph`, each with the rules for its operators."""
