"""A file that is past a limit is refused, in a process with little memory and CPU time."""

from itertools import pairwise

import onnx
from google.protobuf import text_format
from onnx import helper

from onnx2jax.frontends.tf import protos
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import parse
from tests.helpers.processes import run_python
from tests.helpers.tf_graph_texts import attribute, calls, constant, node

import_or_skip("resource")

UNDER_CAPS = """
    import resource, signal, sys
    import jax, onnx2jax

    jax.jit(jax.numpy.sin)(1.0)  # XLA's threads take their stacks before the cap.
    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
    for path in sys.argv[1:]:
        signal.setitimer(signal.ITIMER_PROF, 10)  # So many CPU seconds end the process.
        try:
            print(repr(type(onnx2jax.convert(path)(1.0))), flush=True)
        except onnx2jax.Onnx2JaxError as error:
            print(error, flush=True)
"""


def chain_of_functions(depth, calls):
    text = "g (float x) => (float y) { y = local.F0(x) }"
    for i in range(depth):
        callee = f"local.F{i + 1}" if i + 1 < depth else "Neg"
        body = " ".join(f"t{k + 1} = {callee}(t{k})" for k in range(calls))
        text += f'<domain: "local", opset_import: ["" : 21]> F{i} (t0) => (t{calls}) {{ {body} }}'
    return parse(text)


def nested_graphs(depth):
    return "g () => (y) { y = If(x) <then_branch = " * depth + "g () => (x) {}" + "> }" * depth


def many_nodes():
    model = parse("g (float x) => (float y) { y = Neg(x) }")
    model.graph.MergeFromString(onnx.GraphProto(node=[{}]).SerializeToString() * 1_000_001)
    return model


def sparse_tensors(count, size):
    model = parse("g (float x) => (float y) { y = Add(x, w0) }")
    for i in range(count):
        values, indices = (helper.make_tensor(f"w{i}", kind, [1], [1]) for kind in (1, 7))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    return model


def graph_def(text):
    return text_format.Parse(node("x", "Placeholder") + text, protos.parse("GraphDef"))


def nested_frames(depth):
    names = ["x", *(f"e{i}" for i in range(depth))]
    frame = attribute("frame_name", 's: "f"')
    return "".join(node(new, "Enter", old, extra=frame) for old, new in pairwise(names))


SIZE_FROM_A_HUGE_CONSTANT = """g (float x) => (float y) <int64[2] dims = {1000000, 1000000}> {
    ones = ConstantOfShape<value = int64[1] {1}>(dims)
    n = ReduceMax(ones)
    target = Squeeze(n)
    y = Expand(x, target)
}"""
NESTED_TEXT = b"graph {" + b"node { attribute { g {" * 50 + b"}}}" * 50 + b"}"
MANY_STRINGS = """g (float x) => (string[?] y) <string[1] s = {"a"}, int64[1] n = {9999999999}> {
    y = Tile(s, n)
}"""


def tiled_strings():
    word = attribute("value", 'tensor { dtype: DT_STRING string_val: "a" }')
    count = "tensor { dtype: DT_INT64 tensor_shape { dim { size: 1 } } int64_val: 9999999999 }"
    return (
        node("word", "Const", extra=word)
        + node("count", "Const", extra=attribute("value", count))
        + node("one", "ExpandDims", "word", "zero")
        + node("zero", "Const", extra=attribute("value", "tensor { dtype: DT_INT32 }"))
        + node("y", "Tile", "one", "count")
    )


def test_each_limit(tmp_path):
    filled = "".join(constant(2**26, values="float_val: 1", name=f"c{i}") for i in range(99))
    cases = [
        ("nodes.onnx", many_nodes(), "over 1,000,000 nodes"),
        ("expansion.onnx", chain_of_functions(30, 2), "over 1,000,000 nodes"),
        ("calls.onnx", chain_of_functions(2000, 1), "nested over 32"),
        ("graphs.onnx", parse(nested_graphs(32)), "nested over 32"),
        ("graphs.onnxtxt", nested_graphs(100_000).encode(), "nested over 32"),
        ("graphs.textproto", NESTED_TEXT, "malformed"),
        ("graphs.json", b'{"graph":' + b"[" * 100_000, "no ONNX model in json"),
        ("folded.onnx", parse(SIZE_FROM_A_HUGE_CONSTANT), "constant of over 67,108,864"),
        ("strings.onnx", parse(MANY_STRINGS), "at most 67,108,864"),
        ("sparse.onnx", sparse_tensors(1, 2**40), "expand to over 268,435,456"),
        ("many_sparse.onnx", sparse_tensors(99, 2**26), "expand to over 268,435,456"),
        ("nodes.pb", graph_def("").SerializeToString() * 1_000_001, "over 1,000,000 nodes"),
        ("expansion.pb", graph_def(calls([[i + 1] * 4 for i in range(20)] + [[]])), "1,000,000"),
        ("calls.pb", graph_def(calls([[i + 1] for i in range(2000)] + [[]])), "nested over 32"),
        ("frames.pb", graph_def(nested_frames(2000)), "nested over 32"),
        ("filled.pb", graph_def(constant(2**20, 2**20)), "expand to over 268,435,456"),
        ("many_filled.pb", graph_def(filled), "expand to over 268,435,456"),
        ("strings.pb", graph_def(tiled_strings()), "at most 67,108,864"),
    ]
    for name, model, _ in cases:
        data = model if isinstance(model, bytes) else model.SerializeToString()
        (tmp_path / name).write_bytes(data)
    output = run_python(UNDER_CAPS, *(name for name, _, _ in cases), cwd=tmp_path, timeout=None)
    for (name, _, message), line in zip(cases, output.splitlines(), strict=True):
        assert message in line, name
