import pytest

from onnx2jax.decoding import cache


@pytest.fixture(autouse=True)
def caches_that_grow(monkeypatch):
    """The models here are so small that their caches would have their full size from the start."""
    monkeypatch.setattr(cache, "UNNOTICED_BYTES", 0)
