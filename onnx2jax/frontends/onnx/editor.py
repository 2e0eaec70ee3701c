"""`Editor`: an ONNX source as a message that can be changed, without a copy of its weights."""

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, helper

from onnx2jax.frontends.onnx.builder import located
from onnx2jax.frontends.onnx.functions import Replaced
from onnx2jax.frontends.onnx.tensors import (
    Stored,
    arrays_of,
    code_of,
    decode,
    encode,
    holds,
    stored_tensors,
)
from onnx2jax.frontends.source import Source


class Editor:
    """In `model`, each tensor's raw data is the number of its array, so it may be moved freely."""

    def __init__(self, source: Source, replaced: Replaced) -> None:
        self.model = ModelProto.FromString(source.data)
        # For each of the graph's tensors outside functions, `places` has where it is defined.
        self.graph, self.places = located(self.model, source, replaced)
        self.stored = stored_tensors(self.model)  # The graph's `origins` are positions in this.
        self._arrays: list[np.ndarray] = []
        for place, x in zip(self.stored, arrays_of(self.stored, source.tensors), strict=True):
            if _is_taken_out(place) or not holds(place, x):
                self.set(place, x)

    def set(self, place: Stored, x: np.ndarray) -> None:
        """Stores an array of the place's type, in any shape."""
        is_listed = isinstance(place, AttributeProto) and place.name.startswith("value_")
        if is_listed and x.ndim != decode(place).ndim:
            place.CopyFrom(helper.make_attribute("value", TensorProto(data_type=code_of(x.dtype))))  # type: ignore[arg-type]
            place = place.t  # type: ignore[union-attr]
        if not isinstance(place, TensorProto) or x.dtype.kind == "T":
            encode(place, x)
            return
        place.dims[:] = x.shape
        place.ClearField(helper.tensor_dtype_to_field(place.data_type))  # type: ignore[arg-type]
        place.raw_data = b"%d" % len(self._arrays)
        self._arrays.append(x)

    def add(self, graph: GraphProto, name: str, x: np.ndarray) -> None:
        """Adds an initializer."""
        self.set(graph.initializer.add(name=name, data_type=code_of(x.dtype)), x)
        # Up to version 3, initializers had to be inputs too.
        self.model.ir_version = max(self.model.ir_version, 4)

    def source(self) -> Source:
        """The changed source. The editor cannot be used after this."""
        tensors = {}
        for index, place in enumerate(stored_tensors(self.model)):
            if isinstance(place, TensorProto) and place.HasField("raw_data"):
                tensors[str(index)], place.raw_data = self._arrays[int(place.raw_data)], b""
            else:
                tensors[str(index)] = decode(place)
        return Source("onnx", self.model.SerializeToString(), tensors)


def _is_taken_out(place: Stored) -> bool:
    """Whether a source holds the place's contents only among its `tensors`."""
    is_tensor = isinstance(place, TensorProto)
    return is_tensor and (place.HasField("raw_data") or place.data_location == place.EXTERNAL)  # type: ignore[arg-type,union-attr]
