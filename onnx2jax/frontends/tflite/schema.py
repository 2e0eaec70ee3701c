"""The tables of a TFLite file as plain records. Only this module knows the schema package."""

import functools
import inspect
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from onnx2jax.errors import ModelError, needing_extra, summary
from onnx2jax.graph.limits import check_node_count

IDENTIFIER = b"TFL3"
VERSION = 3

_REREADS = 4
"""How many times its size may be read from a file, whose tables can share what they point to."""

_ENUMS = {
    "fused_activation_function": "ActivationFunctionType",
    "kernel_type": "LSTMKernelType",
    "mode": "MirrorPadMode",
    "padding": "Padding",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
}


class Blocks(NamedTuple):
    """The tensors with a scale and a zero point for each block of codes, and a block's shape."""

    scales: int
    zero_points: int  # -1 for zeros.
    shape: tuple[int, ...]  # It may leave out leading ones.


@dataclass(frozen=True, eq=False)
class Quantization:
    """A code `q` stands for `scale * (q - zero_point)`. Both are scalar, or vary along `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int
    blocks: Blocks | None = None  # If given, they replace the fields above.
    unsupported: str = ""  # The name of a scheme that is neither of the two.


class Level(NamedTuple):
    """One level of a sparse tensor's tree: dense, or with compressed rows."""

    size: int
    segments: np.ndarray | None
    indices: np.ndarray | None


class Sparsity(NamedTuple):
    order: tuple[int, ...]
    blocked: tuple[int, ...]
    levels: tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]
    signature: tuple[int, ...] | None  # With -1 for a free dimension; `None` for a free rank.
    buffer: int
    is_variable: bool
    quantization: Quantization | None
    sparsity: Sparsity | None
    is_external: bool  # Its contents are in another file.


@dataclass(frozen=True, eq=False)
class Operator:
    op: str
    inputs: tuple[int, ...]  # -1 for an omitted one.
    outputs: tuple[int, ...]
    options: Mapping[str, Any]
    is_custom: bool = False
    intermediates: tuple[int, ...] = ()  # Tensors that only give the scales of inner results.


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[Operator, ...]


class Signature(NamedTuple):
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class File:
    subgraphs: tuple[Subgraph, ...]
    signatures: Mapping[str, Signature]
    buffers: tuple[np.ndarray, ...]  # Views of the file's bytes.


def package() -> ModuleType:
    with needing_extra("tflite", "a TFLite file"):
        import ai_edge_litert.schema_py_generated as generated
    return generated


def parse(data: bytes | bytearray) -> File:
    """A file's tables as records, in which every index has been checked to be in range."""
    with checking():
        return _Parser(data).file()


@contextmanager
def checking() -> Iterator[None]:
    """Reports a failure to follow the file's offsets as a damaged file."""
    try:
        yield
    except (struct.error, ValueError, TypeError, IndexError, OverflowError) as error:
        cause = "it points past its end" if not isinstance(error, _Fault) else summary(error)
        raise ModelError(
            f"this TFLite file is truncated or corrupt: {cause}. Download or export it again"
        ) from None


class _Fault(ValueError):
    pass


class _Parser:
    def __init__(self, data: bytes | bytearray) -> None:
        self._data, self._budget = data, _REREADS * len(data)
        self._model = package().Model.GetRootAs(data)
        self._node_count = 0

    def file(self) -> File:
        model = self._model
        if model.Version() != VERSION:
            raise _Fault(f"its version is {model.Version()}, not {VERSION}")
        self._buffers = tuple(map(self._buffer, self._tables(model, "Buffers")))
        self._codes = list(map(self._code, self._tables(model, "OperatorCodes")))
        subgraphs = tuple(map(self._subgraph, self._tables(model, "Subgraphs")))
        if not subgraphs:
            raise _Fault("it has no graph")
        signatures = {
            self._text(table.SignatureKey()): self._signature(table, subgraphs)
            for table in self._tables(model, "SignatureDefs")
        }
        return File(subgraphs, signatures, self._buffers)

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise _Fault("its tables hold more than its bytes can")

    def _tables(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        self._spend(16 * count)
        return map(getattr(table, field), range(count))

    def _array(self, table: Any, field: str) -> np.ndarray:
        x = getattr(table, f"{field}AsNumpy")()
        x = x if isinstance(x, np.ndarray) else np.zeros(0, np.uint8)
        self._spend(x.nbytes)
        return x

    def _ints(self, table: Any, field: str) -> tuple[int, ...]:
        return tuple(self._array(table, field).tolist())

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _outside(self, offset: int, size: int) -> np.ndarray:
        """Large contents, which lie after the tables at an offset from the start of the file."""
        self._spend(size)
        return np.frombuffer(self._data, np.uint8, size, offset)

    def _buffer(self, table: Any) -> np.ndarray:
        if table.Offset() > 1:
            return self._outside(table.Offset(), table.Size())
        return self._array(table, "Data")

    def _code(self, table: Any) -> tuple[str, bool]:
        """An operator's name, and whether it is custom."""
        name = _enum("BuiltinOperator", max(table.BuiltinCode(), table.DeprecatedBuiltinCode()))
        return (self._text(table.CustomCode()), True) if name == "CUSTOM" else (name, False)

    def _subgraph(self, table: Any) -> Subgraph:
        self._node_count += table.OperatorsLength()
        if 4 * self._node_count < len(self._data):  # Else the count itself is corrupt.
            check_node_count(self._node_count)
        operators = tuple(map(self._operator, self._tables(table, "Operators")))
        tensors = tuple(map(self._tensor, self._tables(table, "Tensors")))
        inputs, outputs = self._ints(table, "Inputs"), self._ints(table, "Outputs")
        used = (i for o in operators for i in (*o.inputs, *o.outputs) if i != -1)
        inner = (i for o in operators for i in o.intermediates)
        blocks = [x.quantization.blocks for x in tensors if x.quantization]
        grids = (i for x in blocks if x for i in {x.scales} | {x.zero_points} - {-1})
        for index in (*inputs, *outputs, *used, *inner, *grids):
            _check_index(index, tensors, "tensor")
        return Subgraph(tensors, inputs, outputs, operators)

    def _tensor(self, table: Any) -> Tensor:
        shape = self._ints(table, "Shape")
        quantization, sparsity = table.Quantization(), table.Sparsity()
        if table.Buffer():
            _check_index(table.Buffer(), self._buffers, "buffer")
        return Tensor(
            self._text(table.Name()),
            _enum("TensorType", table.Type()),
            shape,
            (self._ints(table, "ShapeSignature") or shape) if shape or table.HasRank() else None,
            table.Buffer(),
            table.IsVariable(),
            quantization and self._quantization(quantization),
            sparsity and self._sparsity(sparsity),
            bool(table.ExternalBuffer()),
        )

    def _quantization(self, table: Any) -> Quantization | None:
        scale, zero_point = (self._array(table, name).copy() for name in ("Scale", "ZeroPoint"))
        if not table.DetailsType():
            axis = table.QuantizedDimension()
            return Quantization(scale, zero_point, axis) if scale.any() else None
        kind = _enum("QuantizationDetails", table.DetailsType())
        if kind != "BlockwiseQuantization":
            return Quantization(scale, zero_point, 0, unsupported=kind)
        if (x := _union(table, "Details", "QuantizationDetails")) is None:
            raise _Fault("a tensor's blocks are not described")
        shape = self._ints(x, "BlockShape") or (x.BlockSize(),)
        return Quantization(scale, zero_point, 0, Blocks(x.Scales(), x.ZeroPoints(), shape))

    def _sparsity(self, table: Any) -> Sparsity:
        def indices(level: Any, field: str) -> np.ndarray | None:
            vector = _union(level, field, "SparseIndexVector")
            is_compressed = vector and _enum("DimensionType", level.Format()) != "DENSE"
            return self._array(vector, "Values").astype(np.int64) if is_compressed else None

        levels = tuple(
            Level(x.DenseSize(), indices(x, "ArraySegments"), indices(x, "ArrayIndices"))
            for x in self._tables(table, "DimMetadata")
        )
        return Sparsity(self._ints(table, "TraversalOrder"), self._ints(table, "BlockMap"), levels)

    def _operator(self, table: Any) -> Operator:
        op, is_custom = self._codes[_check_index(table.OpcodeIndex(), self._codes, "operator")]
        inputs, outputs = self._ints(table, "Inputs"), self._ints(table, "Outputs")
        options = self._custom_options(table) if is_custom else self._options(table)
        return Operator(op, inputs, outputs, options, is_custom, self._ints(table, "Intermediates"))

    def _custom_options(self, table: Any) -> dict[str, bytes]:
        offset, size = table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()
        data = self._outside(offset, size) if offset > 1 else self._array(table, "CustomOptions")
        return {"custom_options": data.tobytes()} if data.size else {}

    def _options(self, operator: Any) -> dict[str, Any]:
        tables = (_union(operator, field, field) for field in ("BuiltinOptions", "BuiltinOptions2"))
        table, options = next(filter(None, tables), None), dict[str, Any]()
        for name, field, is_vector in _fields(table.__class__) if table else ():
            x: Any = self._ints(table, field) if is_vector else getattr(table, field)()
            if name == "quant_spec" and not x:  # Users' rules that predate it do not take it.
                continue
            x = self._text(x) if isinstance(x, bytes | None) else x
            options[name] = _enum(_ENUMS[name], x) if name in _ENUMS and not is_vector else x
        return options

    def _signature(self, table: Any, subgraphs: tuple[Subgraph, ...]) -> Signature:
        index = _check_index(table.SubgraphIndex(), subgraphs, "subgraph")

        def side(field: str) -> dict[str, int]:
            return {
                self._text(x.Name()): _check_index(x.TensorIndex(), subgraphs[index].tensors)
                for x in self._tables(table, field)
            }

        return Signature(index, side("Inputs"), side("Outputs"))


def _check_index(index: int, items: Any, kind: str = "tensor") -> int:
    if not 0 <= index < len(items):
        raise _Fault(f"it refers to {kind} {index} of {len(items)}")
    return index


@functools.cache
def _names(enum: str) -> dict[int, str]:
    return {x: name for name, x in vars(getattr(package(), enum)).items() if name[0] != "_"}


def _enum(enum: str, number: int) -> str:
    """The name of an enum's value. A value that is newer than the schema is named by its number."""
    return _names(enum).get(number, f"{enum}_{number}")


def _union(table: Any, field: str, enum: str) -> Any:
    kind: Callable[[], Any] | None
    kind = getattr(package(), _enum(enum, getattr(table, f"{field}Type")()), None)
    if kind is None or (place := getattr(table, field)()) is None:
        return None
    member = kind()
    member.Init(place.Bytes, place.Pos)
    return member


@functools.cache
def _fields(options: type) -> list[tuple[str, str, bool]]:
    """Each option's name in the schema, its accessor, and whether it is a vector."""
    methods = {name for name, x in vars(options).items() if inspect.isfunction(x)}
    helpers = {f"{name}{end}" for name in methods for end in ("AsNumpy", "Length", "IsNone")}
    return [
        (re.sub("(?<=.)(?=[A-Z])", "_", name).lower(), name, f"{name}AsNumpy" in methods)
        for name in sorted(methods - helpers - {"Init"})
        if f"{name}AsNumpy" in methods or f"{name}Length" not in methods
    ]
