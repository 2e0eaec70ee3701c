"""The onnx package's node suite: in a plain call, inside jit, with x64, and for CUDA and TPU."""

from functools import lru_cache

import jax
import onnx
import pytest

import onnx2jax
from onnx2jax.errors import DynamicShapeError, OperatorError
from onnx2jax.frontends.onnx.domains import find_rule
from onnx2jax.model.model import parts_of
from tests.helpers.onnx_suite import (
    Reason,
    assert_outputs,
    is_float,
    long_unless,
    marks_for,
    node_cases,
    reason_for,
    sample,
    shared_compilation,
)
from tests.helpers.processes import ROOT

FAILURES = {
    Reason(
        "expects NumPy's rounding error in place of 0, which only some versions of JAX share",
        AssertionError,
        strict=False,
    ): ["dft_inverse", "dft_inverse_opset19"],
    Reason("draws random numbers, and has neither a seed nor a key", OperatorError): [
        "bernoulli",
        "bernoulli_expanded",
        "bernoulli_double*",
    ],
    Reason("expects NumPy's random stream", AssertionError): [
        "bernoulli_seed*",
        "training_dropout",
        "training_dropout_mask",
        "training_dropout_default*",
    ],
    Reason("expects LogSoftmax's digits from log(1 + tiny), which is 0", AssertionError): [
        "logsoftmax_small_log_probability_float[36]*_expanded",
        "logsoftmax_small_log_probability_float[36]*_expanded_ver18",
    ],
    Reason("expects float16 rounded at each step, and differs in the last bit", AssertionError): [
        "attention_4d_causal_fp16_expanded",
    ],
    Reason("counts a last window's overhang as padding, unlike onnxruntime", AssertionError): [
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    ],
}

NOT_IN_JIT = {
    Reason("the size of a result depends on a traced float", DynamicShapeError): [
        "nonmaxsuppression_*",
        "onehot_*",
        "range_*_expanded",
        "range_*float*",
        "resize_*_scales_*",
        "unique_*",
        "upsample_*",
    ],
    Reason("jit cannot return strings", TypeError): [
        "string_concat*",
        "string_split_*",
        "strnormalizer_*",
    ],
}

FAILURES_WITHOUT_X64 = {
    Reason("its result does not fit in 32 bits", OperatorError): ["bitcast_float64_to_int64"],
}

NARROWED_BY_JIT = {
    Reason("the result needs the digits that jit drops from a float64 argument", AssertionError): [
        "ai_onnx_ml_tree_ensemble_single_tree",
        "log1p_near_negative_one_float64",
    ],
}


@lru_cache(maxsize=1)
def converted(case, x64):
    """Kept, so that the checks of one case share its traces."""
    return onnx2jax.convert(case.model)


def with_floats_traced(case):
    """A function that calls the model, and its arguments: the model, and the float inputs."""

    def call(model, floats):
        return model(*(floats.get(i, x) for i, x in enumerate(case.inputs)))

    floats = {i: x for i, x in enumerate(case.inputs) if any(map(is_float, jax.tree.leaves(x)))}
    return call, (converted(case, jax.config.jax_enable_x64), floats)


def plain(case):
    assert_outputs(converted(case, jax.config.jax_enable_x64)(*case.inputs), case)


def inside_jit(case):
    """It must also lower for CUDA and TPU. An expanded case has no operator of its own to lower."""
    with jax.enable_x64(bool(reason_for(case, FAILURES_WITHOUT_X64 | NARROWED_BY_JIT))):
        call, args = with_floats_traced(case)
        traced = jax.jit(call).trace(*args)
        assert_outputs(traced.lower().compile()(*args), case)
        if not case.is_expanded:
            traced.lower(lowering_platforms=("cuda", "tpu"))


def with_x64(case):
    with jax.enable_x64(True):
        plain(case)


def passing(*failures):
    return [case for case in node_cases() if not any(reason_for(case, f) for f in failures)]


def has_64_bits(case):
    """An expanded case is left out: it spells an operator in others, which have their own cases."""
    arrays = jax.tree.leaves((case.inputs, case.outputs))
    return not case.is_expanded and any(x.itemsize >= 8 for x in arrays)


def checks():
    def param(case, check, marks):
        if check is plain or "fnuz" in case.name.lower():
            marks = [*marks, pytest.mark.usual_emitters]
        return pytest.param(case, check, id=f"{case.name}-{check.__name__}", marks=marks)

    usual = sample(passing(FAILURES, NOT_IN_JIT))
    for case in node_cases():
        marks = marks_for(case, FAILURES | FAILURES_WITHOUT_X64)
        yield param(case, plain, marks + long_unless(case in usual))
        if reason_for(case, FAILURES):
            continue
        yield param(case, inside_jit, [*marks_for(case, NOT_IN_JIT), pytest.mark.long])
        # Any other case computes the same with x64 and without.
        if case in usual or has_64_bits(case) or reason_for(case, FAILURES_WITHOUT_X64):
            yield param(case, with_x64, [pytest.mark.long])


@pytest.mark.filterwarnings("ignore:this float64 model")
@pytest.mark.parametrize(("case", "check"), list(checks()))
def test_node_case(case, check, tmp_path_factory):
    with shared_compilation(tmp_path_factory.getbasetemp() / "compiled"):
        check(case)


@pytest.mark.skipif(not onnx.__version__.startswith("1.24"), reason="the figures are for onnx 1.24")
def test_the_figures_in_the_docs():
    counts = [passing(), passing(FAILURES), passing(FAILURES, NOT_IN_JIT)]
    counts.append(passing(FAILURES, FAILURES_WITHOUT_X64))
    page = (ROOT / "docs/operators.md").read_text("utf-8")
    assert [len(cases) for cases in counts if f"{len(cases):,}" not in page] == []
    assert len(counts[1]) >= 2190
    assert len(counts[2]) >= 2050


@pytest.mark.parametrize(
    "name",
    [
        "bernoulli",
        "compress_0",
        "nonmaxsuppression_two_batches",
        "nonzero_example",
        "onehot_with_axis",
        "resize_upsample_scales_cubic",
        "training_dropout",
        "unique_sorted_with_axis",
        "upsample_nearest",
    ],
)
def test_a_key_a_bound_or_a_fixed_size_lets_the_others_be_lowered(name, x64):
    case = next(case for case in node_cases() if case.name == name)
    node, model = case.model.graph.node[0], onnx2jax.convert(case.model)
    feeds = dict(zip(filter(None, node.input), case.inputs, strict=True))
    constants = {name: feeds.pop(name) for name in parts_of(model)[0].by_value}
    is_sized = find_rule("", node.op_type, 1).sized
    sizes = {node.output[0]: 8} if is_sized else None
    model = onnx2jax.convert(case.model, constants=constants, max_sizes=sizes)
    export = jax.export.export(jax.jit(model), platforms=["cuda", "tpu"])
    assert export(feeds, rng=jax.random.key(0)).out_avals[0].ndim == case.outputs[0].ndim
