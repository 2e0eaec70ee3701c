"""Chooses among a model's signatures."""

from collections.abc import Iterable

from onnx2jax.errors import InputError

DEFAULT_SIGNATURE = "serving_default"


def chosen_signature(signatures: Iterable[str], signature: str | None) -> str:
    keys = sorted(signatures)
    if signature is None:
        signature = keys[0] if len(keys) == 1 else DEFAULT_SIGNATURE
    if signature not in keys:
        raise InputError(f"there is no signature '{signature}'; pass signature= one of {keys}")
    return signature
