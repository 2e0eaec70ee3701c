"""One-node graphs that are compared with TensorFlow in values and gradients."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax.frontends.tf.registry import op
from onnx2jax.graph.dtypes import canonical
from tests.helpers.extras import import_or_skip

tf = import_or_skip("tensorflow")
op_def = import_or_skip("tensorflow.python.framework.op_def_registry").get
apply_op = import_or_skip("tensorflow.python.framework.op_def_library").apply_op


@dataclasses.dataclass(frozen=True)
class Case:
    """An operator with inputs and attributes.

    Arrays are fed. Lists and numbers are constants, a function makes one, and a tuple is a list
    of inputs.
    """

    op: str
    inputs: tuple
    attributes: dict
    # TensorFlow code for the same result, where its CPU kernel cannot give it.
    oracle: Callable | None = None
    # How many outputs count, and a function that hides what is arbitrary about each.
    outputs: int | None = None
    view: Callable = lambda y: y
    # "tensorflow" falls back on "differences" where TensorFlow defines no gradient.
    gradient: str | None = "tensorflow"
    # Whether the graph fits inside the caller's jit.
    jit: bool = True
    tolerance: float = 2e-5
    # TensorFlow no longer builds some operators, so they are built under this name.
    built_as: str | None = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def case(op, /, *inputs, **attributes):
    return Case(op, inputs, attributes)


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def uniform(low, high, *shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape), np.float32)


def complex_normal(*shape, seed=0):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)).astype(np.complex64)


def normal_like(x, seed):
    return (complex_normal if x.dtype.kind == "c" else normal)(*x.shape, seed=seed).astype(x.dtype)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def apply(name, inputs, attributes):
    """Adds a raw operator to the default graph, and returns its outputs as a flat list."""
    names = [argument.name for argument in op_def(name).input_arg]
    inputs = [list(x) if isinstance(x, tuple) else x for x in inputs]
    defaults = {a.name: None for a in op_def(name).attr if a.name not in implied_attributes(name)}
    arguments = defaults | attributes | dict(zip(names, inputs, strict=True))
    return tf.nest.flatten(apply_op(name, **arguments))


def implied_attributes(name):
    """The attributes that only repeat the types and the number of an operator's inputs."""
    inputs = op_def(name).input_arg
    return {name for x in inputs for name in (x.type_attr, x.type_list_attr, x.number_attr)}


def without_defaults(graph):
    """The GraphDef as a SavedModel would hold it."""
    graph_def = graph.as_graph_def()
    for node in graph_def.node:
        for attribute in op_def(node.op).attr:
            if attribute.name in node.attr and node.attr[attribute.name] == attribute.default_value:
                del node.attr[attribute.name]
    return graph_def


def convert(function, *specs, **options):
    """Converts TensorFlow code whose inputs have the given (shape, dtype)."""
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(dtype, shape) for shape, dtype in specs]
        outputs = [tf.identity(y).name for y in tf.nest.flatten(function(*inputs))]
    return onnx2jax.convert(without_defaults(graph).SerializeToString(), outputs=outputs, **options)


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


def assert_same(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, canonical(theirs.dtype))
        if is_inexact(theirs):
            ours, theirs = np.asarray(ours, complex), theirs.astype(complex)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)


def is_inexact(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


class Comparison:
    """A case as a converted model and as a TensorFlow session."""

    def __init__(self, case, feed=True):
        self.case, self.feeds = case, {}
        with tf.Graph().as_default() as self.graph:
            inputs = [self._input(x, feed) for x in case.inputs]
            outputs = apply(case.built_as or case.op, inputs, case.attributes)[: case.outputs]
            names = [tf.identity(y).name for y in outputs]
            graph_def = without_defaults(self.graph)
            oracle = tf.nest.flatten(case.oracle(*inputs)) if case.oracle else outputs
            self.oracle = [case.view(y) for y in oracle[: case.outputs]]
        for node in graph_def.node:
            node.op = case.op if node.op == case.built_as else node.op
        self.model = onnx2jax.convert(graph_def.SerializeToString(), outputs=names)
        self.floats = {p: x for p, x in self.feeds.items() if is_inexact(x)}
        config = tf.compat.v1.ConfigProto()
        config.graph_options.place_pruned_graph = True  # The node itself may have no CPU kernel.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self.session = tf.compat.v1.Session(graph=self.graph, config=config)

    def _input(self, x, feed):
        if isinstance(x, tuple):
            return tuple(self._input(item, feed) for item in x)
        if not isinstance(x, np.ndarray | np.generic) or not feed:
            return x() if callable(x) else x
        placeholder = tf.compat.v1.placeholder(x.dtype, x.shape)
        self.feeds[placeholder] = np.asarray(x)
        return placeholder

    def ours(self, feeds):
        return [self.case.view(y) for y in self.model.run(feeds).values()]

    def ours_with_gradients(self, feeds, cotangents):
        def run(*floats):
            outputs = self.ours(feeds | dict(zip(names, floats, strict=True)))
            return list(filter(is_inexact, outputs)), outputs

        if not cotangents:
            return self.ours(feeds), []
        names = [placeholder.name for placeholder in self.floats]
        _, pull, outputs = jax.vjp(run, *(feeds[name] for name in names), has_aux=True)
        # For complex numbers, the two frameworks' conventions are each other's conjugate.
        return outputs, [g.conj() for g in pull([c.conj() for c in cotangents])]

    def theirs(self, *floats, fetch=None):
        feeds = self.feeds | dict(zip(self.floats, floats, strict=True))
        copies = {p: np.array(x) for p, x in feeds.items()}  # Inplace* write to what they are fed.
        return self.session.run(self.oracle if fetch is None else fetch, copies)

    def their_gradients(self, cotangents):
        """`None` if TensorFlow defines no gradient for the operator."""
        with self.graph.as_default():
            outputs = [y for y in self.oracle if y.dtype.is_floating or y.dtype.is_complex]
            try:
                found = tf.gradients(outputs, list(self.floats), list(map(tf.constant, cotangents)))
            except LookupError:
                return None
            pairs = zip(found, self.floats, strict=True)
            fetch = [tf.zeros_like(p) if g is None else tf.convert_to_tensor(g) for g, p in pairs]
        return self.theirs(*self.floats.values(), fetch=fetch)

    def assert_slopes(self, gradients, cotangents, step=3e-3):
        """Compares gradients with central differences of TensorFlow's values."""
        floats = list(self.floats.values())

        def loss(position, change):
            moved = [x + change if i == position else x for i, x in enumerate(floats)]
            outputs = filter(is_inexact, self.theirs(*moved))
            return sum(np.vdot(c, y).real for c, y in zip(cotangents, outputs, strict=True))

        for position, gradient in enumerate(gradients):
            direction = normal_like(gradient, seed=7)
            rise = loss(position, step * direction) - loss(position, -step * direction)
            slope = np.vdot(gradient, direction).real
            np.testing.assert_allclose(slope, rise / step / 2, rtol=1e-2, atol=5e-3)


def check(case):
    comparison = Comparison(case)
    with comparison.session:
        floats = list(comparison.floats.values())
        expected = comparison.theirs(*floats)
        feeds = {placeholder.name: x for placeholder, x in comparison.feeds.items()}
        assert_same(comparison.ours(feeds), expected, case.tolerance)
        cotangents = [
            normal_like(y, seed=5)
            for y in map(np.asarray, expected)
            if is_inexact(y) and floats and case.gradient
        ]
        run = comparison.ours_with_gradients
        outputs, gradients = (jax.jit(run) if case.jit else run)(feeds, cotangents)
        assert_same(outputs, expected, case.tolerance)
        if cotangents:
            exact = case.gradient == "tensorflow" and comparison.their_gradients(cotangents)
            if exact:
                assert_same(gradients, exact, 5 * case.tolerance)
            else:
                comparison.assert_slopes(gradients, cotangents)
    if op.find(case.op).folds and comparison.feeds and not floats:
        folded = Comparison(case, feed=False)
        folded.session.close()
        assert_same(jax.jit(folded.ours)({}), expected, case.tolerance)


def each(cases):
    """Parametrises a test with `case`."""
    return pytest.mark.parametrize("case", cases, ids=[case.op for case in cases])
