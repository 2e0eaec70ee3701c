"""Many one-node cases in one model, so that a property test compiles once."""

from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator

import onnx2jax
from tests.helpers.onnx_models import assert_close, run_onnxruntime, single_node
from tests.helpers.slopes import assert_slopes


class Case(NamedTuple):
    """A node and its inputs. Those at the `fixed` positions are always initializers."""

    op: str
    inputs: list[Any]
    attributes: dict[str, Any]
    outputs: int = 1
    fixed: tuple[int, ...] = ()
    domain: str = ""

    def model(self, opset, stored=()):
        place = {"opset": opset, "domain": self.domain, "stored": (*self.fixed, *stored)}
        return single_node(self.op, self.inputs, outputs=self.outputs, **place, **self.attributes)

    def __str__(self):
        inputs = [x if np.size(x) < 9 else np.shape(x) for x in self.inputs]
        return f"{self.op} {self.attributes} on {inputs}"


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def draw(rng, low, high, count):
    """A list of `count` integers from `low` to `high` inclusive."""
    return rng.integers(low, high + 1, count).tolist()


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def combine(cases, opset, weights_stored=False):
    """One model with the nodes of all the cases, and its feeds."""
    graph, feeds = helper.make_graph([], "cases", [], []), {}
    for index, case in enumerate(cases):
        model, own = case.model(opset, range(1, len(case.inputs)) if weights_stored else ())
        graph.MergeFrom(onnx.compose.add_prefix_graph(model.graph, f"{index}/"))
        feeds |= {f"{index}/{name}": x for name, x in own.items()}
    model.graph.CopyFrom(graph)
    return model, feeds


def assert_cases(cases, opset=22, oracle=run_onnxruntime, tolerance=2e-5):
    """Compares a plain call on stored operands, and the caller's jit on traced ones."""
    want = [oracle(*case.model(opset)) for case in cases]
    proto, feeds = combine(cases, opset, weights_stored=True)
    plain = onnx2jax.convert(proto).run(feeds)
    proto, feeds = combine(cases, opset)
    traced = jax.jit(lambda model, feeds: model.run(feeds))(onnx2jax.convert(proto), feeds)
    faults = []
    for index, case in enumerate(cases):
        try:
            for results in (plain, traced):
                got = [results[f"{index}/y{i}"] for i in range(case.outputs)]
                assert_close(got, want[index], tolerance)
        except AssertionError as error:
            faults.append(f"{case}: {error}")
    assert not faults, "\n".join(faults)


def assert_case_gradients(cases, opset=22):
    """Checks the derivatives for all float inputs that are not fixed. Needs x64."""

    def doubled(case):
        inputs = [
            x.astype(np.float64) if i not in case.fixed and _is_float(x) else x
            for i, x in enumerate(case.inputs)
        ]
        return case._replace(inputs=inputs)

    proto, feeds = combine(list(map(doubled, cases)), opset)
    model, moving = onnx2jax.convert(proto), {n: x for n, x in feeds.items() if _is_float(x)}
    assert_slopes(lambda moving: model(feeds | moving), moving)


def assert_exports(case, symbolic, opset=22):
    """Exports for all platforms with the `symbolic` shapes of some inputs, and runs the result."""
    others = [i for i in range(len(case.inputs)) if i not in symbolic]
    proto, feeds = case.model(opset, others)
    for value in proto.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    model, args = onnx2jax.convert(proto), list(feeds.values())
    specs = jax.export.symbolic_args_specs(args, list(symbolic.values()))
    export = jax.export.export(
        jax.jit(lambda *args: model(*args)), platforms=["cpu", "cuda", "tpu"]
    )
    assert_close(export(*specs).call(*args), model(*args))


def run_case(case, opset=22, **options):
    proto, feeds = case.model(opset)
    return onnx2jax.convert(proto, **options)(feeds)


def _is_float(x):
    return x is not None and np.asarray(x).dtype.kind == "f"
