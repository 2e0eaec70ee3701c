"""Builds small ONNX models, and compares onnx2jax on them with onnxruntime."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import onnx2jax


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def parse(text, opset=21, **weights):
    """A model from a graph in ONNX's text syntax, with `weights` as initializers."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def single_node(op, inputs, *, opset=21, domain="", outputs=1, stored=(), **attributes):
    """A model of one node, and its feeds. Inputs at the `stored` positions are initializers."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: x for name, x in arrays.items() if int(name[1:]) not in stored}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = {"": 21, domain: 1 if domain == "com.microsoft" else opset}
    imports = [helper.make_opsetid(*item) for item in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def run_onnxruntime(model, feeds):
    feeds = {name: x if isinstance(x, list | dict) else np.asarray(x) for name, x in feeds.items()}
    return onnxruntime_session(model).run(None, feeds)


def assert_close(got, want, tolerance=1e-5):
    """Equal shapes and dtypes, and floats equal within `tolerance`, absolute plus relative."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert a.shape == b.shape
        if b.dtype.kind in "OUT":
            assert a.tolist() == b.tolist()
            continue
        assert a.dtype == jax.dtypes.canonicalize_dtype(b.dtype)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            wide = np.complex128 if b.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(a.astype(wide), b.astype(wide), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(a, b)


def assert_matches(proto, feeds, *, want=None, tolerance=1e-5, jit=True, **options):
    """Compares with onnxruntime (or `want`): plainly, and inside jit with the floats traced.

    What fits inside jit must also lower for CUDA and TPU.
    """
    model = onnx2jax.convert(proto, **options)
    want = run_onnxruntime(proto, feeds) if want is None else want
    assert_close(model(feeds), want, tolerance)
    if jit:
        traced = {n: x for n, x in feeds.items() if getattr(x, "ndim", 0) and x.dtype.kind == "f"}
        call = jax.jit(lambda m, x: m(feeds | x))
        assert_close(call(model, traced), want, tolerance)
        call.trace(model, traced).lower(lowering_platforms=("cuda", "tpu"))
    return model


def assert_gradient(function, *args, tolerance=1e-5):
    """Compares both modes with a finite difference in a random direction. Needs x64."""
    rng = np.random.default_rng(0)

    def like(tree):
        return jax.tree.map(lambda x: rng.normal(size=np.shape(x)).astype(x.dtype), tree)

    def floats(*args):
        return [y for y in jax.tree.leaves(function(*args)) if jnp.issubdtype(y.dtype, jnp.inexact)]

    def dot(a, b):
        return sum(map(np.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))

    direction, weights, step = like(args), like(floats(*args)), 1e-6
    ends = [jax.tree.map(lambda x, d, s=s: x + s * d, args, direction) for s in (step, -step)]
    slope = (dot(floats(*ends[0]), weights) - dot(floats(*ends[1]), weights)) / (2 * step)
    forward = dot(jax.jvp(floats, args, direction)[1], weights)
    reverse = dot(jax.vjp(floats, *args)[1](weights), direction)
    np.testing.assert_allclose([forward, reverse], slope, tolerance, tolerance)


def small_network(seed=0):
    """Two dense layers, from `x` [batch, 3] to `y` [batch, 2]."""
    shapes = {"w1": (3, 8), "b1": (8,), "w2": (8, 2), "b2": (2,)}
    return parse(
        """g (float[batch, 3] x) => (float[batch, 2] y) {
            [first] hidden = Gemm(x, w1, b1)
            [activation] active = Tanh(hidden)
            [second] y = Gemm(active, w2, b2)
        }""",
        **{name: normal(*shape, seed=seed) for name, shape in shapes.items()},
    )
