import json
import shlex
import shutil
import sys

import jax
import numpy as np
import onnx
import pytest

from onnx2jax.tools.cli import main
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime
from tests.helpers.processes import ROOT, start_python

PIXELS = abs(normal(2, 1, 8, 8))
MODELS = {
    "pair": """g (float[N] a, float[N] b) => (float[N] file, float[N] ratio) {
        file = Sub(a, b)
        ratio = Div(a, b)
    }""",
    "unknown": "g (float[N] x) => (float[N] y) { a = local.Foo(x)  y = Bar(a) }",
    "sparse": "g (float[N] x) => (int64[1, ?] at) { [find] at = NonZero(x) }",
    "reshape": "g (float[N] x, int64[2] dims) => (float[?, ?] y) { y = Reshape(x, dims) }",
    "table": """g (float[N] x) => (float[N] y) <float[4] w = {1, 2, 3, 4}, int64[1] zero = {0}> {
        n = Shape(x)
        part = Slice(w, zero, n)
        y = Add(x, part)
    }""",
    "square": "g (int64[N] x) => (int64[N] y) { a = Neg(x)  [square] y = Mul(a, a) }",
    "words": "g (string[N] s) => (string[N] t) { t = StringConcat(s, s) }",
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command among sample files. Returns what it printed, once its exit code is right."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/digits.onnx", tmp_path)
    for name, text in MODELS.items():
        onnx.save(parse(text), f"{name}.onnx")
    arrays = {"x": PIXELS, "a": [4.0, 1], "b": [2.0, 0], "large": [10**5], "text": ["\x1b[2J"]}
    for name, x in arrays.items():
        np.save(name, x)

    def run(command, code=0):
        try:
            returned = main(shlex.split(command))
        except SystemExit as exit:
            returned = exit.code
        output, errors = capsys.readouterr()
        assert returned == code, errors
        assert all(line.isprintable() for line in (output + errors).split("\n"))
        return json.loads(output) if "--json" in command else output + errors

    return run


def logits():
    return run_onnxruntime("digits.onnx", {"pixels": PIXELS})[0]


def test_as_a_module(tmp_path):
    process = start_python("-m", "onnx2jax", "inspect", "absent.onnx", cwd=tmp_path)
    output, errors = process.communicate()
    assert (process.returncode, output) == (2, "")
    assert errors.startswith("onnx2jax: ") and errors.count("\n") == 1


@pytest.mark.parametrize("command", ["", "inspect", "check", "run", "bench", "export"])
def test_help(run, command):
    assert f"usage: onnx2jax {command}" in run(f"{command} --help")


def test_inspect(run):
    assert "pixels: float32[n, 1, 8, 8]" in run("inspect digits.onnx")
    facts = run("inspect digits.onnx --json")
    assert facts["outputs"][0]["shape"] == ["n", 10]
    assert facts["weights"]["params"] == {"arrays": 6, "elements": 3818, "bytes": 4 * 3818}
    assert facts["operators"]["Conv"] == 2
    assert facts["jit"] == {"fits": True, "why": None}


def test_inspect_lists_all_that_is_unsupported(run):
    assert run("inspect unknown.onnx --json", 1)["unsupported"] == {"Bar": 1, "local.Foo": 1}


def test_inspect_says_why_a_model_does_not_fit_in_jit(run):
    assert "fits in jit  no: node 'find' (NonZero" in run("inspect sparse.onnx")
    assert "fits in jit  yes" in run("inspect sparse.onnx --max-size at=4")
    assert "fits in jit  yes" in run("inspect reshape.onnx --constant dims=[-1,1] --shape x=6")
    assert "fits in jit  no" in run("inspect words.onnx")


def test_check(run, monkeypatch):
    assert run("check digits.onnx").endswith("agrees with onnxruntime\n")
    report = run("check digits.onnx x.npy --json")
    assert report["ok"] and report["inputs"] == {"pixels": "float32[2, 1, 8, 8]"}
    assert run("check square.onnx large.npy --json")["ok"]
    assert run("run square.onnx large.npy --json")["outputs"] == {"y": [10**10]}
    monkeypatch.setattr(
        "onnx2jax.tools.cli._options", lambda _: {"rules": {("", "Mul"): jax.numpy.add}}
    )
    report = run("check square.onnx large.npy --json", 1)
    assert not report["ok"] and "'square' (Mul" in report["first_difference"]


def test_run_prints_or_writes(run):
    assert run("run digits.onnx x.npy").startswith("logits: float32[2, 10]\n[[")
    assert_close(
        np.float32(run("run digits.onnx x.npy --json")["outputs"]["logits"]), logits(), 1e-4
    )
    run("run digits.onnx -o y.npy x.npy")
    assert_close(np.load("y.npy"), logits(), 1e-4)


@pytest.mark.parametrize(
    "files", ["a.npy b.npy", "b.npy a=a.npy", "b=b.npy a.npy", "named.npz", "unnamed.npz"]
)
def test_run_matches_files_to_inputs(run, files):
    np.savez("named", b=np.load("b.npy"), a=np.load("a.npy"))
    np.savez("unnamed", np.load("a.npy"), np.load("b.npy"))
    assert run(f"run pair.onnx {files} --json")["outputs"] == {"file": [2, 1], "ratio": [2, "inf"]}
    run(f"run pair.onnx {files} -o out.npz")
    with np.load("out.npz") as saved:
        assert saved["file"].tolist() == [2, 1]


@pytest.mark.long
def test_bench(run):
    result = run("bench digits.onnx --seconds 0 --json")
    assert list(result["call_seconds"]) == ["onnx2jax", "onnxruntime"]
    assert "ratio" not in run("bench sparse.onnx a.npy --max-size at=2 --seconds 0")


def test_export_with_gradients(run, tmp_path):
    result = run("export digits.onnx -o digits.jax --gradients --json")
    assert result["platforms"] == ["cpu", "cuda", "tpu"]
    exported = jax.export.deserialize(bytearray((tmp_path / "digits.jax").read_bytes()))
    assert_close(exported.call(PIXELS), logits(), 1e-4)
    assert exported.has_vjp()


def test_export_says_which_constraint_it_needs(run):
    assert "such as 'N <= 4'" in run("export table.onnx -o t.jax", 2)
    assert "x: float32[N]" in run("export table.onnx -o t.jax --constraint 'N <= 4'")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train digits.onnx", "invalid choice"),
        ("inspect", "required: model"),
        ("inspect x.npy", "no ONNX model"),
        ("inspect digits.onnx --shape pixels", "NAME=VALUE"),
        ("inspect digits.onnx --outputs featur", "'features'"),
        ("check unknown.onnx", "local.Foo"),
        ("check digits.onnx a.npy", "expected pixels"),
        ("run digits.onnx", "missing input 'pixels'"),
        ("run digits.onnx absent.npy", "cannot read absent.npy"),
        ("run digits.onnx digits.onnx", "no .npy or .npz file"),
        ("run digits.onnx x.npy x.npy", "got 2 arrays"),
        ("run pair.onnx a=a.npy a=b.npy", "got 2 arrays"),
        ("run pair.onnx a.npy b.npy -o y.npy", "write an .npz file"),
        ("run pair.onnx a.npy b.npy -o absent/y.npz", "cannot write"),
        ("export digits.onnx -o d.jax --platforms gpu", "cpu, cuda"),
        ("export digits.onnx -o d.jax --constraint 'n <'", "constraints"),
        ("export sparse.onnx -o d.jax", "max_sizes"),
        ("export words.onnx -o d.jax", "numeric tensor"),
    ],
)
def test_errors_take_one_line(run, command, message):
    (line,) = run(command, 2).splitlines()
    assert line.startswith("onnx2jax: ") and message in line


def test_error_as_json(run):
    assert "No such file" in run("inspect absent.onnx --json", 2)["error"]


def test_control_characters_never_reach_the_terminal(run):
    proto = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    (node,), (x,), (y,) = proto.graph.node, proto.graph.input, proto.graph.output
    node.input[0] = x.name = "x\x1b[2J\n"
    node.output[0] = y.name = "y\x9b\r"
    onnx.save(proto, "m.onnx")
    for command in ["inspect", "check", "run a.npy", "bench --seconds 0", "export -o m.jax"]:
        name, _, rest = command.partition(" ")
        assert r"\x" in run(f"{name} m.onnx {rest}")
    assert r"\x1b" in run("run m.onnx", 2)
    assert r"\x1b" in run("run words.onnx text.npy")
    assert r"\x1b" in run("run m.onnx --\x1b", 2)


def test_progress_shows_only_on_a_terminal(run, monkeypatch):
    assert "compiling" not in run("run digits.onnx x.npy")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "compiling" in run("run digits.onnx x.npy")


def test_max_dim_by_name_or_by_axis(run):
    assert "[ 2." in run("run pair.onnx a.npy b.npy --max-dim N=16").replace("[2.", "[ 2.")
    assert "above the bound of 1" in run("run pair.onnx a.npy b.npy --max-dim a:0=1", 2)
