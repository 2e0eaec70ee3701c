"""`bench --layers` and `inspect --layers`. No test depends on how long anything takes."""

import json

import onnx
import pytest

from onnx2jax.tools import instructions
from onnx2jax.tools.cli import main
from onnx2jax.tools.instructions import Line
from onnx2jax.tools.profile import Span, _shares
from tests.helpers.deep_models import named_stack
from tests.helpers.onnx_models import normal, parse


@pytest.fixture
def run(tmp_path, capsys):
    def run(command, source, *flags):
        onnx.save(source, tmp_path / "model.onnx")
        brief = ["--seconds", "0.01"] * (command == "bench")
        assert main([command, str(tmp_path / "model.onnx"), "--layers", *brief, *flags]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in flags else text

    return run


@pytest.mark.parametrize("depth", [2, 10])
def test_each_layer_has_a_share_and_all_add_up(run, depth):
    found = run("bench", named_stack(depth, 256), "--json", "--shape", "h0=64,256")["profile"]
    blocks, head = found["layers"]
    assert (blocks["name"], blocks["count"]) == (f"blocks.0-{depth - 1}", depth)
    assert all(x["seconds"] > 0 for x in (head, *blocks["layers"]))
    assert sum(x["seconds"] for x in blocks["layers"]) == pytest.approx(blocks["seconds"])
    seconds, rest = blocks["seconds"] + head["seconds"], sum(found["unattributed_seconds"].values())
    assert seconds == pytest.approx(found["attributed_share"] * found["call_seconds"])
    assert seconds + rest == pytest.approx(found["call_seconds"])


def test_blocks_that_are_compiled_once_each_get_their_time(run):
    source = named_stack(10, 256)
    for node in source.graph.node:  # Without numbers in their names, the blocks keep their rows.
        node.name = node.name.translate(str.maketrans("0123456789", 'abcdéf"h\\j'))
    found = run("bench", source, "--json", "--shape", "h0=64,256")["profile"]["layers"]
    assert len(found) == 11 and all(x["seconds"] > 0 for x in found)


def test_a_model_of_several_stages_is_profiled(run):
    text = """g (float[64, 64] x) => (y) { ["/first/MatMul"] h = MatMul(x, w)  at = NonZero(h)
        f = Cast<to = 1>(at)  ["/second/Sin"] y = Sin(f) }"""
    found = run("bench", parse(text, w=normal(64, 64)), "--json")["profile"]["layers"]
    assert {x["name"] for x in found if x["seconds"] > 0} >= {"first", "second"}


def test_the_tables(run):
    text = run("bench", named_stack(2), "--depth", "1")
    assert "blocks.0-1 (x2)" in text and "down" not in text and "#" in text
    assert text.count("not attributed") == 2
    assert "blocks.0-1 (x2)  float32[3, 8]" in run("inspect", named_stack(2), "--shape", "h0=3,8")
    assert [x["parameters"] for x in run("inspect", named_stack(2), "--json")["layers"]] == [256, 8]


@pytest.mark.parametrize("command", [["inspect"], ["bench", "--seconds", "0.01"]])
def test_depth_alone_shows_the_layers(command, tmp_path, capsys):
    onnx.save(named_stack(2), tmp_path / "model.onnx")
    assert main([*command, str(tmp_path / "model.onnx"), "--depth", "1"]) == 0
    assert "blocks.0-1 (x2)" in capsys.readouterr().out


def test_spans_share_the_time_that_they_have_in_common():
    loop, a, b = (Span(*ends, "", "") for ends in [(0, 20), (2, 10), (6, 14)])
    assert _shares([b, loop, a], loop.__eq__) == {loop: 8, a: 6, b: 6}


def test_a_nameless_product_takes_the_name_of_what_reads_it():
    fused = [
        Line(0, "q", "parameter", [], [], parameter=1),
        Line(1, "p", "parameter", [], []),
        Line(2, "bitcast", "bitcast", [0], [], "jit(f)/fc"),
        Line(3, "add", "add", [1, 2], [], "jit(f)/next"),
    ]
    main = [
        Line(0, "x", "parameter", [], []),
        Line(1, "copy", "copy", [0], []),
        Line(2, "dot", "dot", [0, 0], []),
        Line(3, "fusion", "fusion", [1, 2], [7]),
    ]
    found = instructions.attributed({7: fused, 8: main})
    stacks = [found[name].stack for name in ("copy", "dot", "fusion")]
    assert stacks == ["/", "/jit(f)/fc", "/jit(f)/next"]
