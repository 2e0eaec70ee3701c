"""The names and weights of a model, which all its subgraphs share."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.shared.lookups import Table
from onnx2jax.frontends.tflite import sparsity, tensors
from onnx2jax.frontends.tflite.schema import File, Tensor
from onnx2jax.frontends.tflite.state import Handle
from onnx2jax.graph.limits import check_expansion, element_count


class Store:
    def __init__(self, file: File, stored: Mapping[str, np.ndarray], replaced: Collection) -> None:
        self.file, self.stored, self.replaced = file, stored, replaced
        self.weights: dict[str, np.ndarray] = {}
        self.origins: dict[str, str] = {}
        self.halves: set[str] = set()
        self.tables: dict[Handle, Table] = {}
        self.taken: set[str] = set()
        self._names_by_key: dict[str, str] = {}
        self._repeats: Counter[str] = Counter()
        self._expansion = 0

    def claim(self, wish: str) -> str:
        """A name that no other tensor has. Names in the file may be empty or repeated."""
        name = wish = wish or "tensor"
        while name in self.taken:
            self._repeats[wish] += 1
            name = f"{wish}_{self._repeats[wish]}"
        self.taken.add(name)
        return name

    def weight(self, name: str, key: str, default: Any = None) -> str:
        """Adds the weight stored under `key`. Returns its name: the `name` of its first use."""
        name = self._names_by_key.setdefault(key, name)
        self.weights[name], self.origins[name] = self.stored.get(key, default), key
        return name

    def merged(self, copied_fills: Mapping[str, str]) -> dict[str, str]:
        """For each copy of a merged fill, the name of the first copy that was read."""
        fills = {fill: fill for fill in copied_fills.values()} | dict(copied_fills)
        first: dict[str, str] = {}
        copies = ((name, fills[key]) for key, name in self._names_by_key.items() if key in fills)
        return {name: first.setdefault(fill, name) for name, fill in copies}

    def zeros(self, tensor: Tensor) -> np.ndarray:
        """An array of the tensor's shape and type that stands for zeros, even if quantised."""
        self._expand(tensor)
        zero_points = tensor.quantization.zero_point[:1] if tensor.quantization else ()
        return np.full(tensor.shape, sum(zero_points)).astype(tensors.dtype_of(tensor))

    def places(self, tensor: Tensor, count: int) -> np.ndarray:
        """Where the values of a sparse tensor belong."""
        assert tensor.sparsity
        self._expand(tensor)
        try:
            return sparsity.places(tensor.shape, tensor.sparsity, count)
        except ValueError as error:
            raise ModelError(f"the sparse tensor '{tensor.name}' is corrupt: {error}") from None

    def _expand(self, tensor: Tensor) -> None:
        try:
            self._expansion += element_count(tensor.shape)
        except ValueError as error:
            raise ModelError(f"the tensor '{tensor.name}' is corrupt: {error}") from None
        check_expansion(self._expansion)
