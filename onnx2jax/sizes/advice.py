"""`Advice`: warns, once for each kind, that a model is compiled for many sizes, or rounds."""

from collections.abc import Hashable, Mapping
from typing import Any

from onnx2jax.errors import warn
from onnx2jax.graph.graph import Graph
from onnx2jax.graph.static import Env, is_traced
from onnx2jax.sizes.capacities import name_of

MANY_SHAPES = 8


class Advice:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._given: set[Hashable] = set()
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()

    def note_shapes(self, graph: Graph, values: Env) -> None:
        shapes = tuple([getattr(x, "shape", ()) for x in values.values()])
        if shapes in self._shapes or len(self._shapes) >= MANY_SHAPES or is_traced(values):
            return
        sizes: dict[Hashable, set[int]] = {}
        for seen in {*self._shapes, shapes}:
            for name, shape in zip(values, seen, strict=False):
                for axis in set(range(len(shape))) - graph.max_dims.get(name, {}).keys():  # type: ignore[call-overload]
                    sizes.setdefault(name_of(graph, (name, axis)), set()).add(shape[axis])
        bounds = {dim: 1 << max(seen).bit_length() for dim, seen in sizes.items() if len(seen) > 1}
        if bounds or not self._shapes:
            self._shapes.add(shapes)
        if len(self._shapes) >= MANY_SHAPES:
            self._warn(
                "shapes",
                f"this model has been compiled for {MANY_SHAPES} input shapes. Convert it with "
                f"max_dims={bounds}, or larger bounds, and a few programs will serve all sizes",
            )

    def note_doubles(self, graph: Graph, feeds: Mapping[str, Any]) -> None:
        """Warns if the model rounds an input that is float64, as x64 lets it be, to float32."""
        for name, x in feeds.items():
            is_double = getattr(x, "dtype", None) == "float64" and not getattr(x, "weak_type", 0)
            if is_double and graph.spec(name).dtype == "float32":
                self._warn(
                    "doubles",
                    f"the input '{name}' is float64, but the model rounds it and computes in "
                    f'float32, which can stall a solver. Convert it with dtype="float64", or with '
                    f'dtype="float32" if the rounding is meant',
                )

    def note_refusal(self, cause: str) -> None:
        message = f"a part of this model is compiled for each exact size, because of {cause}"
        self._warn("refusal", message)

    def _warn(self, kind: Hashable, message: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            warn(message)
