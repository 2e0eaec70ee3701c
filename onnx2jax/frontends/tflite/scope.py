"""One use of a subgraph: the values of its tensors, and the nodes that compute them.

An operator on quantised tensors becomes the float operator between DEQUANTIZE and QUANTIZE nodes.
The tensors themselves keep their names and types.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from onnx2jax.errors import ModelError
from onnx2jax.frontends.tflite import quantized, state, tensors
from onnx2jax.frontends.tflite.ops import packed_weights
from onnx2jax.frontends.tflite.registry import DOMAIN, op
from onnx2jax.frontends.tflite.schema import Quantization
from onnx2jax.frontends.tflite.state import Handle
from onnx2jax.frontends.tflite.store import Store
from onnx2jax.graph.graph import Node
from onnx2jax.graph.registry import alias
from onnx2jax.graph.rewriter import internal

Value = str | Handle


class Scope:
    def __init__(self, store: Store, index: int, is_main: bool = True) -> None:
        self.store, self.is_main, self.subgraph = store, is_main, store.file.subgraphs[index]
        self.tensors = self.subgraph.tensors
        self.nodes: list[Node] = []
        self.values: dict[int, Value] = {}
        self.names: dict[int, str] = {}
        # The value of each variable, and the weight that each variable or state tensor starts as.
        self.variables: dict[Handle, str] = {}
        self.starts: dict[Handle | int, str] = {}
        # Constants that are declared as float16, and held as float32.
        self.widened: set[int] = set()
        self._reals: dict[int, str] = {}
        self._decoded: dict[Hashable, str] = {}  # By the inputs and settings of a DEQUANTIZE.

    def inner(self, index: int) -> "Scope":
        scope = Scope(self.store, index, is_main=False)
        scope.variables, scope.starts = dict(self.variables), self.starts
        return scope

    def add(
        self, name: str, kind: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> None:
        """Adds a node that is no operator of the file."""
        node = Node(name, kind, tuple(inputs), tuple(outputs), attributes, op.find(kind), DOMAIN)
        self.nodes.append(node)

    def derived(self, name: str, label: str, kind: str, *inputs: str, **attributes: Any) -> str:
        result = self.store.claim(internal(name, label))
        self.add(name, kind, inputs, [result], **attributes)
        return result

    def name(self, index: int) -> str:
        if index not in self.names:
            self.names[index] = self.store.claim(self.tensors[index].name)
        return self.names[index]

    def define(self, index: int) -> str:
        """The name under which a node writes the tensor."""
        is_new = index not in self.values
        name = self.name(index) if is_new else self.store.claim(self.name(index))
        self.values[index] = name
        self._reals.pop(index, None)
        self.widened.discard(index)
        return name

    def value(self, index: int) -> Value:
        if index == -1:
            return ""
        if index not in self.values:
            self.values[index] = self._stored(index)
        return self.values[index]

    def handle(self, index: int) -> Handle:
        if not isinstance(handle := self.value(index), Handle):
            raise ValueError("a tensor stands for a handle")
        return handle

    def held(self, index: int) -> str:
        """The tensor's name in the graph, with no node added to change its type."""
        value = self.value(index)
        if isinstance(value, Handle):
            raise ModelError(f"the variable '{value.name}' is used where a tensor is needed")
        return value

    def read(self, index: int) -> str:
        """The name of the tensor in its declared type."""
        name = self.held(index)
        if index in self.widened:
            return self.derived(name, "float16", "CAST", name, dtype=np.dtype(np.float16))
        return name

    def quantization(self, index: int) -> Quantization | None:
        return None if index == -1 else quantized.parameters(self.tensors[index])

    def storage(self, index: int) -> dict[str, Any] | None:
        """The attributes that quantise a tensor, if it is quantised."""
        found, dtype = self.quantization(index), tensors.dtype_of(self.tensors[index])
        return quantized.attributes(found) | {"dtype": dtype} if found else None

    def real(self, index: int, is_hybrid: bool = False) -> str:
        """The name of the real numbers that the tensor stands for."""
        if not self.quantization(index):
            if index not in self._reals:
                self._reals[index] = self.read(index)
            return self._reals[index]
        node = self.decoder(index, is_hybrid)
        if (key := (node.inputs, node.settings)) not in self._decoded:
            self._decoded[key] = self.store.claim(internal(node.name, "real"))
            self.nodes.append(dataclasses.replace(node, outputs=(self._decoded[key],)))
        return self._decoded[key]

    def decoder(self, index: int, is_hybrid: bool = False) -> Node:
        """The DEQUANTIZE of a quantised tensor, still without an output."""
        name, tensor, found = self.read(index), self.tensors[index], self.quantization(index)
        assert found
        grids = [self.held(i) for i in found.blocks[:2] if i != -1] if found.blocks else []  # type: ignore[arg-type]
        self.store.halves.difference_update(grids)  # Scales never make a product narrow.
        how, rule = quantized.of_codes(found, tensor, is_hybrid), op.find("DEQUANTIZE")
        may_pack = name in self.store.origins and (DOMAIN, "DEQUANTIZE") not in self.store.replaced
        if may_pack and (packing := quantized.packing(tensor, how)):
            how, rule = how | packing, packed_weights.DECODED
        return Node(name, "DEQUANTIZE", (name, *grids), (), how, rule, DOMAIN)

    def dequantized(self, name: str, parameters: Quantization) -> str:
        return self.derived(name, "real", "DEQUANTIZE", name, **quantized.attributes(parameters))

    def operand(self, index: int) -> Value:
        """The tensor as it passes between subgraphs: as a handle, or as real numbers."""
        return value if isinstance(value := self.value(index), Handle) else self.real(index)

    def bind(self, index: int, value: Value, node: str = "") -> None:
        """Sets the tensor to a handle or to real numbers, which are quantised if need be."""
        if isinstance(value, str) and (parameters := self.quantization(index)):
            name, dtype = self.define(index), tensors.dtype_of(self.tensors[index])
            how = quantized.attributes(parameters)
            self.add(node or name, "QUANTIZE", [value], [name], dtype=dtype, **how)
        else:
            self.define(index)
            self.values[index] = value

    def target(self, index: int) -> str:
        """The name under which a node writes the tensor's real numbers. `settle` must follow."""
        if self.quantization(index):
            return self.store.claim(internal(self.name(index), "unrounded"))
        return self.define(index)

    def settle(self, indices: Sequence[int], targets: Sequence[str], node: str) -> None:
        """Rounds what a node wrote for quantised tensors."""
        for index, target in zip(indices, targets, strict=True):
            if self.quantization(index):
                self.bind(index, target, node)

    def assign(self, index: int, value: Value) -> None:
        """Like `bind`, but a node writes the tensor, so that the user can cut the graph there."""
        if isinstance(value, str) and not self.quantization(index):
            self.nodes.append(alias(self.define(index), value))
        else:
            self.bind(index, value)

    def _stored(self, index: int) -> str:
        tensor, name, store = self.tensors[index], self.name(index), self.store
        key = tensors.key_of(tensor)
        if tensor.is_variable:
            if not self.is_main:
                raise ModelError(f"'{name}' is state inside a subgraph, which is not supported")
            zeros = store.zeros(tensor)
            key = state.key_of(name, int(zeros.flat[0]) if zeros.size else 0)
            return self.starts.setdefault(index, store.weight(name, key, zeros))
        if tensor.is_external:
            raise ModelError(
                f"the tensor '{name}' is stored in another file, which is not supported. Export "
                f"the model with its weights inside"
            )
        if key not in store.stored:
            tensors.dtype_of(tensor)
            if 0 in tensor.shape:
                store.weights[name] = store.zeros(tensor)
            return name
        weight = store.weight(name, key)
        if tensor.type == "FLOAT16":
            self.widened.add(index)
            store.halves.add(weight)
        if not tensor.sparsity:
            return weight
        places = store.places(tensor, store.weights[weight].size)
        return self.derived(name, "dense", "DENSIFY", weight, places=places, shape=tensor.shape)
