import traceback

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx2jax
from onnx2jax import Onnx2JaxError
from onnx2jax.frontends.onnx import domains
from tests.helpers.onnx_models import (
    assert_close,
    assert_matches,
    normal,
    parse,
    run_onnxruntime,
    single_node,
    small_network,
)

X = normal(4, 3)


def unsorted(model):
    model.graph.node.reverse()


def stale_types(model):
    model.graph.value_info.append(helper.make_tensor_value_info("hidden", 7, [99]))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 99


def no_output_type(model):
    model.graph.output[0].ClearField("type")


def negative_dimension(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1


def question_marks(model):
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"


def no_imports(model):
    del model.opset_import[:]


def unused_imports(model):
    model.opset_import.add(domain="com.example", version=7)


def long_domain_name(model):
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"


def repeated_and_empty_names(model):
    for node, name in zip(model.graph.node, ["same", "same", ""], strict=True):
        node.name = name


def odd_characters(model):
    name = "a/b:0 {x} 名\n\0\x1b[2J"
    model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = name


def newer_versions(model):
    model.ir_version, model.opset_import[0].version = 99, 999


@pytest.mark.parametrize(
    "change",
    [
        unsorted,
        stale_types,
        no_output_type,
        negative_dimension,
        question_marks,
        no_imports,
        unused_imports,
        long_domain_name,
        repeated_and_empty_names,
        odd_characters,
        newer_versions,
    ],
)
def test_untidy_file_gives_the_same_result(change):
    proto = small_network()
    change(proto)
    assert_close(onnx2jax.convert(proto)(X), run_onnxruntime(small_network(), {"x": X}))


def test_a_domain_may_be_used_without_an_import():
    proto, feeds = single_node("Gelu", [X], domain="com.microsoft")
    want = run_onnxruntime(proto, feeds)
    del proto.opset_import[1:]
    assert_matches(proto, feeds, want=want)


def test_initializers_listed_as_inputs_can_be_overridden():
    proto = parse(
        """g (float[4] x, float[4] w, int64[2] dims) => (float[?, ?] y) {
            a = Mul(x, w)
            y = Reshape(a, dims)
        }""",
        w=normal(4, seed=1),
        dims=np.int64([2, 2]),
    )
    model = assert_matches(proto, {"x": normal(4)})
    assert [spec.name for spec in model.inputs] == ["x"]
    assert_matches(proto, {"x": normal(4), "w": normal(4, seed=2), "dims": np.int64([1, 4])})


def test_outputs_that_are_inputs_or_weights():
    proto = parse(
        "g (float[2] x) => (float[2] x, float[2] w, int64 k) {}", w=normal(2), k=np.int64(3)
    )
    assert_close(onnx2jax.convert(proto)(X[0, :2]), (X[0, :2], normal(2), np.int64(3)))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializer(indices):
    proto = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    assert_matches(proto, {"x": X[:2]})


FUNCTIONS = """g (float[2, 2, 2] x) => (float[2, 2, 2] y) {
    a = local.Outer<slope = 0.5>(x)
    y = local.Outer(a)
}
<domain: "local", opset_import: ["" : 21, "local" : 1]>
Outer <slope: float = 0.25> (x) => (y) {
    w = Constant<value = float[2] {1, -2}>()
    a = Mul(x, w)
    y = local.Inner<alpha: float = @slope>(a)
}
<domain: "local", opset_import: ["" : 21]>
Inner <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""


def test_local_functions_share_their_weights():
    assert len(assert_matches(parse(FUNCTIONS), {"x": normal(2, 2, 2)}).params) == 1


def test_function_keeps_its_own_opset():
    proto = parse("""g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = local.Old(x) }
        <domain: "local", opset_import: ["" : 11]> Old (x) => (y) { y = Softmax(x) }""")
    old, feeds = single_node("Softmax", [normal(2, 2, 2)], opset=11)
    assert_close(onnx2jax.convert(proto)(normal(2, 2, 2)), run_onnxruntime(old, feeds))


@pytest.mark.parametrize("op", ["Softsign", "Selu", "LogSoftmax"])
def test_operator_without_a_rule_expands_its_schema(monkeypatch, op):
    monkeypatch.delitem(domains.op._rules, op)
    assert_matches(*single_node(op, [X], opset=18))


def test_schema_newer_than_reviewed_is_refused(monkeypatch):
    monkeypatch.setitem(domains.REVIEWED, "", 12)
    with pytest.raises(Onnx2JaxError, match="unsupported operators: Gemm"):
        onnx2jax.convert(small_network())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Neg(y)  y = Neg(a)", "cycle"),
        ("y = Neg(ghost)", "tensor 'ghost', which nothing produces"),
        ("a = Neg(x)", "tensor 'y', which nothing produces"),
        ("y = Neg(x)  y = Abs(x)", "defined twice"),
        ("y = Neg(x, x)", "wrong inputs"),
        ("y, z = Neg(x)", "names 2 outputs but has 1"),
        ('y = Add("", x)', "lacks the input 'A'"),
        ("y = Softmax<axes = 1>(x)", "unknown attribute 'axes'"),
        ('y = Softmax<axis = "last">(x)', "'axis' must have type INT, not STRING"),
        ("y = Softmax<axis = 7>(x)", r"Softmax.*7"),
        ("y = Cast<to = 999>(x)", "999 is no ONNX element type"),
        ("y = Concat(x, x)", "axis"),
        ('y = local.F(x) } <domain: "local"> F (x) => (y) { y = local.F(x)', "recursive"),
    ],
)
def test_malformed_graph(body, message):
    with pytest.raises(Onnx2JaxError, match=message):
        onnx2jax.convert(parse(f"g (float[4, 3] x) => (float[4, 3] y) {{ {body} }}"))(X)


@pytest.mark.parametrize("place", ["operator", "attribute", "setting", "tensor"])
def test_control_characters_never_reach_a_traceback(place):
    proto = parse('g (float[4, 3] x) => (y) { y = Gelu<approximate = "none">(x) }')
    node, name = proto.graph.node[0], "Odd\x1b[2J\r\u202e"
    node.name = name
    match place:
        case "operator":
            node.op_type = name
        case "attribute":
            node.attribute[0].name = name
        case "setting":
            node.attribute[0].s = name.encode()
        case "tensor":
            node.input[0] = name
    with pytest.raises(Onnx2JaxError, match=r"Odd\\x1b\[2J") as caught:
        onnx2jax.convert(proto)(X)
    assert str(caught.value).isprintable()
    assert "".join(traceback.format_exception(caught.value)).replace("\n", "").isprintable()


@pytest.mark.parametrize("code", [c for n, c in TensorProto.DataType.items() if "FLOAT6" in n])
def test_six_bit_floats_are_refused_by_name_where_they_are_used(code):
    narrow = X.astype(helper.tensor_dtype_to_np_dtype(code))
    stored = parse("g (float[4, 3] x) => (y) { a = Cast<to=1>(w)  y = Mul(a, x) }", w=narrow)
    made = parse(f"g (float[4, 3] x) => (y) {{ a = Cast<to={code}>(x)  y = Cast<to=1>(a) }}")
    given, _ = single_node("Cast", [narrow], to=1)
    for proto, x in (stored, X), (made, X), (given, narrow):
        with pytest.raises(Onnx2JaxError, match=f"{narrow.dtype} is not supported"):
            onnx2jax.convert(proto)(x)
    unused = parse("g (float[4, 3] x) => (y) { y = Neg(x) }", w=narrow)
    assert_close(onnx2jax.convert(unused)(X), -X)
    measured, _ = single_node("Shape", [narrow])
    assert tuple(onnx2jax.convert(measured)(narrow)) == X.shape
