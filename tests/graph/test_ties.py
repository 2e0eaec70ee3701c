"""`tie=True`: copies of a matrix are one param."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

from onnx2jax import convert
from onnx2jax.graph.ties import find_copies
from onnx2jax.tools import inspection
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

TABLE, IDS = normal(12, 4), np.int64([1, 7, 7])

PLAIN = """g (int64[n] ids) => (y) {
    e = Gather(table, ids)  again = Gather(same, ids)  h = Add(e, again)  y = MatMul(h, head) }"""


def tied_network(table=TABLE):
    return parse(PLAIN, table=table, same=table, head=table.T.copy())


def reference(table):
    return 2 * table[IDS] @ table.T


def test_which_arrays_are_copies():
    square, kernel = normal(4, 4), normal(2, 3, 3)
    nearly = square.copy()
    nearly[0, 1] += 1
    firsts = {"square": square, "kernel": kernel, "zeros": np.zeros((3, 3)), "bias": normal(4)}
    firsts |= {"codes": np.int8(9 * square), "nearly": nearly, "half": np.float16(square)}
    firsts |= {"empty": np.zeros((2, 0, 3))}
    copies = {f"{name}2": x.copy() for name, x in firsts.items()}
    assert find_copies(firsts | copies | {"turned": jnp.array(square.T), "no": kernel.T}) == {
        **{f"{name}2": (name, False) for name in ("square", "kernel", "nearly", "half")},
        "turned": ("square", True),
    }


def test_the_gradient_is_that_of_one_matrix():
    model = convert(tied_network(), tie=True)
    assert list(model.params) == ["table"] and len(jax.tree.leaves(model)) == 1
    assert_close(model(IDS), reference(TABLE))
    want = jax.grad(lambda t: jnp.sin(reference(t)).sum())(jnp.array(TABLE))
    slope = jax.grad(lambda p: jnp.sin(model.apply(p, IDS)).sum())
    for call in (slope, jax.jit(slope)):
        assert_close(call(model.params)["table"], want, 1e-4)


def test_a_large_matrix_is_held_once():
    table = normal(4100, 512)
    model = convert(tied_network(table), tie=True)
    assert_close(model(IDS), reference(table), 1e-3)
    held = {x.unsafe_buffer_pointer() for x in jax.tree.leaves([model, model.frozen()])}
    assert len(held) == 1


def test_copies_in_branches_and_functions(tmp_path):
    source = parse(
        """g (int64[n] ids, bool first) => (y) { e = Gather(table, ids)
            y = If(first) <then_branch = a () => (float[n, 12] p) { p = MatMul(e, head) },
                else_branch = b () => (float[n, 12] q) { q = local.project(e) }> }
        <domain: "local", opset_import: ["" : 21]>
        project (x) => (z) { w = Constant<value = float {0}>()  z = Gemm<transB = 1>(x, w) }""",
        table=TABLE,
    )
    branch = source.graph.node[1].attribute[0].g
    branch.initializer.append(onnx.numpy_helper.from_array(TABLE.T, "head"))
    source.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(TABLE))
    tuned = convert(source, tie=True).with_params({"table": TABLE + 1})
    tuned.save(tmp_path / "m.onnx")
    for first in (True, False):
        feeds, want = {"ids": IDS, "first": first}, reference(TABLE + 1) / 2
        assert_close([tuned(feeds), *run_onnxruntime(tmp_path / "m.onnx", feeds)], [want] * 2)


@pytest.mark.parametrize("options", [{}, {"outputs": ["e"]}, {"inputs": ["h"]}], ids=str)
def test_pickles_and_saved_files_stay_tied(tmp_path, options):
    model = convert(tied_network(), tie=True, **options)
    ((name, x),) = model.params.items()
    tuned = pickle.loads(pickle.dumps(model.with_params({name: 2 * x})))
    tuned.save(tmp_path / "m.onnx")
    assert_close(run_onnxruntime(tmp_path / "m.onnx", {"ids": IDS}), reference(2 * TABLE))
    assert list(pickle.loads(pickle.dumps(model.with_params({name: 0 * x}))).params) == [name]


def test_trainable_may_name_a_copy():
    assert list(convert(tied_network(), tie=True, trainable=["head"]).params) == ["table"]
    assert list(convert(tied_network(), tie=True, trainable=[]).buffers) == ["table"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_adapter_changes_all_uses(tmp_path, dtype):
    adapted = convert(tied_network(TABLE.astype(dtype)), tie=True).with_lora(["table"], rank=2)
    tuned = adapted.with_params(jax.tree.map(lambda x: x + 0.01, adapted.params))
    tuned.save(tmp_path / "m.onnx")
    change = tuned.params["table.lora_B"] @ tuned.params["table.lora_A"]
    want = reference(TABLE.astype(dtype) + change).astype(dtype)
    got = [tuned(IDS), *run_onnxruntime(tmp_path / "m.onnx", {"ids": IDS})]
    assert_close(got, [want] * 2, 10 * np.finfo(dtype).eps)


def test_inspect_lists_the_copies(tmp_path):
    onnx.save(tied_network(), tmp_path / "m.onnx")
    text = inspection.as_text(inspection.inspect(str(tmp_path / "m.onnx"), {}))
    assert "same is table; see tie=True" in text and "head is table transposed" in text
