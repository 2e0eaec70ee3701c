"""Seeded random graphs, beside onnxruntime: called plainly, inside jit, and with padding."""

import random

import jax
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from onnx2jax import Onnx2JaxError, Padded, convert
from tests.helpers.onnx_models import assert_close, parse, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("error")

CONSTANTS = """int64 prime = {1000003}, int64 bins = {4093}, int64 few = {5}, int64 axis = {0},
    int64 three = {3}, int64[1] last = {-1}, int64[1] least = {-999}, double far = {1073741824},
    float half = {0.5}, float step = {0.25}, int8 offset = {3}, int8[4] codes = {-7, 100, 0, 31}"""
BODY = "body# (int64 i#, bool c#, s#) => (bool more#, t#)"

# For each kind of result, the steps that give one from floats (f, g), doubles (d, e) and integers
# (i, j), all of one length. Floats stay exact multiples of a power of 2, so no rounding can differ.
STEPS = {
    "f": [
        "$y = Add($f, $g)",
        "a# = ReduceMax($f)  $y = Sub($g, a#)",
        "$y = CumSum<reverse = 1>($f, axis)",
        "$y = Slice($f, last, least, last, last)",
        "a# = QuantizeLinear($f, step, offset)  $y = DequantizeLinear(a#, step, offset)",
        "a#, b#, c# = DynamicQuantizeLinear($f)  z# = Cast<to = 1>(c#)  $y = Add($g, z#)",
        "a# = Mod($i, few)  b# = Gather(codes, a#)  $y = DequantizeLinear(b#, step)",
        "a# = Mod<fmod = 1>($i, few)  $y = Gather($f, a#)",
        'a# = Mod($i, few)  $y = ScatterElements<reduction = "add">($f, a#, $g)',
        "a# = Greater($i, $j)  $y = Where(a#, $f, $g)",
        "a# = Greater($f, half)  b# = Compress($g, a#)  c# = ReduceSum(b#)  $y = Add($f, c#)",
        """a# = ReduceMin($d)  b# = Sub($d, a#)  c# = Mod<fmod = 1>(b#, eight)
            $y = Cast<to = 1>(c#)""",
        """a# = ReduceSum<keepdims = 0>($f)  b# = Greater(a#, half)  $y = If(b#) <
            then_branch = yes# () => (t#) { k# = Mod($i, few)  t# = Gather($g, k#) },
            else_branch = no# () => (e#) { e# = Neg($g) }>""",
    ],
    "d": [
        "a# = Cast<to = 11>($f)  b# = Mul($d, zero)  c# = Add(b#, far)  $y = Add(a#, c#)",
        "$y = Sub($d, $e)",
        "$y = CumSum($d, axis)",
        "a# = Cast<to = 11>($i)  $y = Add(a#, $d)",
    ],
    "i": [
        "a# = Mul($i, prime)  b# = Mul(a#, prime)  c# = Add(b#, $j)  $y = Mod(c#, bins)",
        "a# = Mul($d, eight)  b# = Cast<to = 7>(a#)  $y = Mod(b#, bins)",
        "a# = ArgMax($f)  $y = Add($i, a#)",
        """a# = Shape($f)  b# = Mul(a#, prime)  c# = Mul(b#, b#)  k# = Add(c#, $i)
            $y = Mod(k#, bins)""",
        "a# = Mul($i, prime)  b# = Cast<to = 5>(a#)  $y = Cast<to = 7>(b#)",
        f"""$y = Loop(three, "", $i) <body = {BODY} {{ more# = Identity(c#)  a# = Mod(s#, three)
            b# = Gather($j, a#)  p# = Mul(b#, prime)  q# = Mul(p#, s#)  t# = Mod(q#, bins) }}>""",
    ],
}
LONG_RUN = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 200)]


def random_graph(rng):
    """A graph with one output of each kind, and the bounds for its sizes that depend on data."""
    made, nodes = {"f": ["x"], "d": ["wide"], "i": ["ids"]}, []
    for number, kind in enumerate([*rng.choices("ffdi", k=5), "d", "i", "f"]):
        step = rng.choice(STEPS[kind]).replace("#", str(number)).replace("$y", f"y{number}")
        for letters, names in zip(("fg", "de", "ij"), made.values(), strict=True):
            step = step.replace(f"${letters[0]}", names[-1])
            step = step.replace(f"${letters[1]}", rng.choice(names))
        nodes.append(step)
        made[kind].append(f"y{number}")
    proto = parse(f"""g (float[n] x, double[n] wide, int64[n] ids) => (y7, y6, small)
        <{CONSTANTS}, double eight = {{8}}, double zero = {{0}}> {{
        {" ".join(nodes)}  small = Mod<fmod = 1>(y5, eight) }}""")
    needed = {"y7", "y6", "small"}
    for node in reversed(proto.graph.node[:]):  # onnxruntime would also run what nothing needs.
        if needed.isdisjoint(node.output):
            proto.graph.node.remove(node)
        else:
            inner = (inner for attribute in node.attribute for inner in attribute.g.node)
            needed.update(name for reader in (node, *inner) for name in reader.input)
    return proto, {n.output[0]: 8 for n in proto.graph.node if n.op_type == "Compress"}


def is_spoilt(y):
    return np.all(np.isnan(y) if y.dtype.kind == "f" else np.asarray(y) == np.iinfo(y.dtype).min)


@pytest.mark.parametrize("seed", [*range(24), *LONG_RUN])
@pytest.mark.sampled(3)
def test_a_random_graph_gives_what_onnxruntime_does(seed):
    proto, max_sizes = random_graph(random.Random(seed))
    rng, model = np.random.default_rng(seed), convert(proto, max_sizes=max_sizes)

    @jax.jit
    def padded(feeds, n):
        return [y.array for y in model({k: Padded(x, {0: n}) for k, x in feeds.items()})[:3]]

    bucketed = convert(proto, max_dims={"n": 64})
    for n in (2, 5, 7):
        feeds = {
            "x": np.float32(rng.integers(-16, 16, n) / 4),
            "wide": rng.integers(-16, 16, n) / 4,
            "ids": rng.integers(-3, 4, n) * rng.choice([1, 30_000]),
        }
        junk = {"x": np.nan, "wide": np.inf, "ids": 2**31 - 1}
        roomy = {k: np.pad(x, (0, 8 - n), constant_values=junk[k]) for k, x in feeds.items()}
        traced = [y[:n] for y in map(np.asarray, padded(roomy, n))]
        try:
            want = run_onnxruntime(proto, feeds)
        except (Fail, InvalidArgument):
            with pytest.raises(Onnx2JaxError, match="out of range"):
                bucketed(feeds)
            assert any(map(is_spoilt, traced))
        else:
            assert_close(bucketed(feeds), want, 0)
            assert_close(traced, want, 0)
