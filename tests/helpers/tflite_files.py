"""Makes TFLite files, by TensorFlow's converter or by hand, and compares with LiteRT."""

import itertools
from typing import Any, NamedTuple

import flatbuffers
import jax
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import onnx2jax
from benchmarks.tflite_files import converted, litert

PLAIN = {"experimental_op_resolver_type": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES}
OPERATORS = {x: name for name, x in vars(schema.BuiltinOperator).items() if name[0] != "_"}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def converter_of(function, *examples, owner=None):
    specs = [
        x if isinstance(x, tf.TensorSpec) else tf.TensorSpec(x.shape, x.dtype) for x in examples
    ]
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    return tf.lite.TFLiteConverter.from_concrete_functions([traced], owner)


def from_function(function, *examples, mode="float32", owner=None):
    return converted(converter_of(function, *examples, owner=owner), mode, [examples])


def unpacked(data):
    return schema.ModelT.InitFromPackedBuf(bytearray(data))


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def operators_in(data):
    return {OPERATORS[code.builtinCode] for code in unpacked(data).operatorCodes}


class Fed(NamedTuple):
    """An input of a file that is made by hand. A plain array is a constant."""

    value: Any


class State(NamedTuple):
    value: Any


class Scaled(NamedTuple):
    """The `value` of any of these may be quantised."""

    codes: np.ndarray
    scale: Any
    zero_point: Any = 0
    axis: int = 0


class Blocked(NamedTuple):
    """A constant with float16 scales for blocks: of a size along the last axis, or of a shape."""

    codes: np.ndarray
    scales: np.ndarray
    block: Any
    zero_points: Any = None


def stored_bytes(x):
    """Integers of under 8 bits share bytes, lowest bits first."""
    if x.dtype.name not in ("int2", "int4", "uint4"):
        return np.frombuffer(x.tobytes(), np.uint8)
    bits = x.astype(np.int8).reshape(-1, 1) >> np.arange(int(x.dtype.name[-1])) & 1
    return np.packbits(bits, bitorder="little")


def tensor_of(name, x):
    codes = x.codes if isinstance(x, Scaled | Blocked) else x
    kind = "STRING" if codes.dtype.kind in "SU" else codes.dtype.name.upper()
    tensor = schema.TensorT(list(codes.shape), getattr(schema.TensorType, kind), 0, name)
    if isinstance(x, Scaled):
        scale, zero_point = np.broadcast_arrays(np.atleast_1d(x.scale), x.zero_point)
        tensor.quantization = schema.QuantizationParametersT(
            scale=scale.tolist(), zeroPoint=zero_point.tolist(), quantizedDimension=x.axis
        )
    return tensor, codes


def one_operator(op, inputs, outputs, options=None, custom_options=None):
    """A model of one operator, and its arguments. `outputs` are examples of their types."""
    graph, buffers, args = schema.SubGraphT([], [], [], []), [schema.BufferT()], []

    def add(x, name):
        tensor, codes = tensor_of(name, x.value if isinstance(x, Fed | State) else x)
        tensor.isVariable = isinstance(x, State)
        if isinstance(x, Fed):
            graph.inputs.append(len(graph.tensors))
            args.append(codes)
        elif not tensor.isVariable and name[0] == "x":
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(stored_bytes(codes)))
        if isinstance(x, Blocked):
            zeros = -1 if x.zero_points is None else add(x.zero_points, f"{name} zero points")
            block = (x.block, None) if isinstance(x.block, int) else (0, x.block)
            details = schema.BlockwiseQuantizationT(add(x.scales, f"{name} scales"), zeros, *block)
            tensor.quantization = schema.QuantizationParametersT(detailsType=2, details=details)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    read = [-1 if x is None else add(x, f"x{i}") for i, x in enumerate(inputs)]
    graph.outputs = [add(y, f"y{i}") for i, y in enumerate(outputs)]
    operator = schema.OperatorT(0, read, graph.outputs, customOptions=custom_options)
    if type(options).__name__.startswith("Stable"):
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, type(options).__name__[:-1])
        operator.builtinOptions2 = options
    elif options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__[:-1])
        operator.builtinOptions = options
    graph.operators = [operator]
    number = getattr(schema.BuiltinOperator, op, schema.BuiltinOperator.CUSTOM)
    code = schema.OperatorCodeT(min(number, 127), op if op != op.upper() else None, 1, number)
    return schema.ModelT(3, [code], [graph], None, buffers), args


def followed_by(file, op, inputs, output, options=None):
    """Appends an operator, whose result replaces the file's. `inputs` are indices or constants."""
    constants = [x for x in inputs if not isinstance(x, int)]
    more, graph = one_operator(op, constants, [output], options)[0], file.subgraphs[0]
    first, (operator,) = len(graph.tensors), more.subgraphs[0].operators
    for tensor in more.subgraphs[0].tensors:
        tensor.name, tensor.buffer = f"t{len(graph.tensors)}", tensor.buffer and len(file.buffers)
        file.buffers += [more.buffers.pop(1)] if tensor.buffer else []
        graph.tensors.append(tensor)
    added = iter(range(first, len(graph.tensors)))
    operator.inputs = [x if isinstance(x, int) else next(added) for x in inputs]
    operator.outputs = graph.outputs = list(added)
    operator.opcodeIndex = len(file.operatorCodes)
    file.operatorCodes += more.operatorCodes
    graph.operators.append(operator)
    return file


def assert_close(got, want, tolerance=1e-5):
    """Codes may differ by one step."""
    got = jax.tree.leaves(got)
    assert [x.shape for x in got] == [x.shape for x in want]
    for x, y in zip(got, want, strict=True):
        assert x.dtype == jax.dtypes.canonicalize_dtype(y.dtype)
        if y.dtype in (np.int8, np.uint8, np.int16):
            np.testing.assert_allclose(np.int32(x), np.int32(y), rtol=0, atol=1)
        elif y.dtype.kind in "fc":
            np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(x, y)


def assert_matches(data, *args, jit=True, tolerance=1e-5, **options):
    model, want = onnx2jax.convert(data, **options), litert(data, **PLAIN)(*args)
    assert_close(model(*args), want, tolerance)
    if jit:
        assert_close(jax.jit(lambda model, *args: model(*args))(model, *args), want, tolerance)
    return model


def assert_nodes_match(data, *args):
    """Compares the operators' results, given LiteRT's own operands. Returns the types of those."""
    interpreter = Interpreter(model_content=data, experimental_preserve_all_tensors=True, **PLAIN)
    interpreter.allocate_tensors()
    graph = unpacked(data).subgraphs[0]
    for index, x in zip(graph.inputs, args, strict=True):
        interpreter.set_tensor(index, x)
    interpreter.invoke()
    # The operators of a group read none of one another's results, so they can be cut out together.
    group_of, groups = dict.fromkeys(graph.inputs, -1), {}
    for operator in graph.operators:
        if before := {group_of[i] for i in operator.inputs if i in group_of}:
            group = next(n for n in itertools.count() if n not in before)
            group_of |= dict.fromkeys(operator.outputs, group)
            groups.setdefault(group, []).append(operator)

    kept = {*graph.outputs, *(i for operator in graph.operators for i in operator.inputs)}

    def named(indices):
        names = {i: graph.tensors[i].name.decode() for i in indices if i in kept}
        return {name: interpreter.get_tensor(i) for i, name in names.items()}

    for operators in groups.values():
        feeds = named(i for operator in operators for i in operator.inputs if i in group_of)
        want = named(i for operator in operators for i in operator.outputs)
        free = dict.fromkeys(feeds)
        model = onnx2jax.convert(data, inputs=list(feeds), outputs=list(want), input_shapes=free)
        assert_close(model(*feeds.values()), list(want.values()), 1e-4)
    return [x.dtype for x in named(group_of).values()]
