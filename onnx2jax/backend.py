"""The standard `onnx.backend` interface: NumPy values in, NumPy values out.

    from onnx2jax import backend
    (y,) = backend.prepare(onnx.load("model.onnx")).run([x])

Outputs follow JAX's x64 setting, as they do everywhere else.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from onnx import ModelProto, NodeProto, TypeProto, ValueInfoProto, helper
from onnx.backend import base

from onnx2jax.errors import InputError, Onnx2JaxError
from onnx2jax.frontends.onnx.domains import REVIEWED
from onnx2jax.graph.dtypes import STRING
from onnx2jax.model.convert import convert
from onnx2jax.model.model import Model

_PLATFORMS = {"CPU": "cpu", "CUDA": "cuda", "TPU": "tpu"}


class BackendRep(base.BackendRep):
    """A converted model, tied to a device."""

    def __init__(self, model: Model, device: Any) -> None:
        self.model, self.device = model, device

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list of inputs, a mapping, or one array. The outputs can be indexed by name.

        Random operators draw from the keyword `rng`.
        """
        args = inputs if isinstance(inputs, list | tuple) else [inputs]
        with jax.default_device(self.device):
            results = self.model(*args, rng=kwargs.get("rng"))
        names = [spec.name for spec in self.model.outputs]
        outputs = map(_as_numpy, [results] if len(names) == 1 else results)
        return base.namedtupledict("Outputs", names)(*outputs)


class Backend(base.Backend):
    """Keywords that are options of `onnx2jax.convert` go to it. Others are ignored."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _find_device(device) is not None

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except Onnx2JaxError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        found = _find_device(device)
        if found is None:
            raise InputError(f"JAX has no device '{device}'; name one like 'CPU' or 'CUDA:0'")
        # The standard's test runner passes its tolerances along with any options.
        known = inspect.signature(convert).parameters
        options = {name: x for name, x in kwargs.items() if name in known}
        with jax.default_device(found):
            return BackendRep(convert(model, **options), found)

    @classmethod
    def run_model(
        cls, model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs, **kwargs)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at the keyword `opset_version` or else at the newest opset."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node has the inputs {names}, but got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [_declared(name, x) for name, x in inputs.items()],
            [ValueInfoProto(name=name) for name in node.output if name],
        )
        version = kwargs.get("opset_version", REVIEWED.get(node.domain, 1))
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.run_model(model, inputs, device, **kwargs)


def _find_device(name: str) -> Any:
    kind, _, index = name.partition(":")
    try:
        return dict(enumerate(jax.local_devices(backend=_PLATFORMS[kind])))[int(index or 0)]
    except (KeyError, ValueError, RuntimeError):
        return None


def _declared(name: str, x: Any) -> ValueInfoProto:
    if isinstance(x, list):
        return helper.make_value_info(name, helper.make_sequence_type_proto(TypeProto()))
    x = np.asarray(x)
    code = helper.np_dtype_to_tensor_dtype(np.dtype(object) if x.dtype.kind in "STU" else x.dtype)
    return helper.make_tensor_value_info(name, code, x.shape)


def _as_numpy(x: Any) -> Any:
    if isinstance(x, list):
        return [_as_numpy(item) for item in x]
    if x is None or isinstance(x, dict):
        return x
    return x.astype(object) if x.dtype == STRING else np.asarray(x)


# The module is a backend too, which is how `onnx.backend.test.BackendTest` usually gets one.
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
