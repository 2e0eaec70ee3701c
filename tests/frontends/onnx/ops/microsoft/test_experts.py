import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from onnx2jax.numerics.experts import ROUTED
from tests.helpers.onnx_cases import (
    Case,
    assert_case_gradients,
    assert_cases,
    assert_exports,
    run_case,
)
from tests.helpers.onnx_models import assert_close, normal, run_onnxruntime

EXPERTS, HIDDEN, INNER = 6, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def tokens(*shape):
    return [normal(*shape, HIDDEN), normal(int(np.prod(shape)), EXPERTS)]


def layer_shapes(attributes):
    return (INNER * (2 if attributes.get("swiglu_fusion") else 1), HIDDEN), (HIDDEN, INNER)


def mixture(shape=(5,), **attributes):
    first, second = (
        [normal(EXPERTS, *s) / 8, normal(EXPERTS, s[0])] for s in layer_shapes(attributes)
    )
    return Case(
        "MoE", [*tokens(*shape), *first, *second], {"k": 2} | attributes, domain="com.microsoft"
    )


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def quantized(bits, block=0, zeros=False, shares=None, shape=(5,), **attributes):
    inputs, points = tokens(*shape), []
    for n, k in layer_shapes(attributes):
        grid = (EXPERTS, n, k // block) if block else (EXPERTS, n)
        inputs += [
            codes(EXPERTS, n, k * bits // 8),
            normal(*grid) / 2**bits / 4,
            normal(EXPERTS, n),
        ]
        points.append(codes(*grid[:-1], -(-grid[-1] * bits // 8)) if zeros else None)
    attributes |= {"k": 2, "expert_weight_bits": bits} | ({"block_size": block} if block else {})
    return Case(
        "QMoE", [*inputs, *[None] * 3, *points, None, shares], attributes, domain="com.microsoft"
    )


def changed(case, inputs, **attributes):
    given = dict(enumerate(case.inputs)) | inputs
    listed = [given.get(i) for i in range(max(given) + 1)]
    return case._replace(inputs=listed, attributes=case.attributes | attributes)


def in_onnxruntime(case):
    return run_onnxruntime(*case.model(21))[0]


def test_no_token_one_and_many():
    assert run_case(mixture((0,))).shape == (0, HIDDEN)
    assert_cases([mixture((1,), **CLAMPED), quantized(4, 16, True, shape=(2, 40), **SWIGLU)])


@pytest.mark.parametrize(("bits", "block", "count"), [(4, 16, 1), (8, 32, 40), (3, 32, 1)])
def test_prepared_codes_give_the_results_and_gradients_of_stored_ones(bits, block, count):
    case = quantized(bits, block, bits != 3, shape=(count,), **SWIGLU)
    proto, feeds = case.model(21, stored=[2, 4, 5, 7, 11, 12])
    model = onnx2jax.convert(proto)

    @jax.jit
    def results(function):
        return jax.value_and_grad(lambda feeds: jnp.sin(function(feeds)).sum())(feeds)

    assert_close(results(model.frozen()), results(model), 1e-4)


def test_the_form_for_a_gpu(monkeypatch):
    monkeypatch.setitem(ROUTED._lowered, "cpu", ROUTED._lowered["cuda"])
    assert_cases([mixture((1,), **CLAMPED), quantized(4, 16, True, shape=(2, 3), **SWIGLU)])


@pytest.mark.long
def test_float_experts():
    plain = mixture()
    cases = [mixture(activation_type=name, k=3) for name in ("gelu", "silu", "identity")]
    cases += [mixture((2, 3), normalize_routing_weights=1, k=EXPERTS), mixture((700,), k=1)]
    cases.append(changed(plain, {1: np.ones((5, EXPERTS), "f"), 3: None, 5: None}))
    cases.append(
        changed(plain, {i: plain.inputs[i].reshape(plain.inputs[6 - i].shape) for i in (2, 4)})
    )
    assert_cases(cases)


@pytest.mark.long
def test_quantized_experts():
    shares = normal(5, EXPERTS, seed=3)
    cases = [quantized(4, **CLAMPED), quantized(8, zeros=True), quantized(4, zeros=True, **SWIGLU)]
    cases += [quantized(2, 16, True, **SWIGLU), quantized(4, 32, shares=shares, **SWIGLU)]
    cases.append(quantized(2, shares=abs(shares), normalize_routing_weights=1))
    assert_cases(cases)


def decoded(case, matrices):
    """The MoE node that a QMoE node stands for."""
    how = {key: case.attributes[key] for key in ("k", *SWIGLU)} | {"normalize_routing_weights": 1}
    x, logits, _, _, b1, _, _, b2 = case.inputs[:8]
    return Case(
        "MoE",
        [x, logits, np.float32(matrices[0]), b1, np.float32(matrices[1]), b2],
        how,
        domain=case.domain,
    )


@pytest.mark.long
@pytest.mark.parametrize("bits", [(8, 8), (3, 4)])
def test_widths_that_onnxruntime_rounds_or_lacks_on_a_cpu(bits):
    first, second = (quantized(n, 32, **SWIGLU) for n in bits)
    case = changed(first, dict(enumerate(second.inputs[5:7], 5)), fc2_expert_weight_bits=bits[1])

    def matrix(w, scales, n):
        digits = np.unpackbits(w, -1, bitorder="little").reshape(*w.shape[:2], -1, n)
        return (digits @ 2 ** np.arange(n) - 2 ** (n - 1)) * scales.repeat(32, 2)

    matrices = matrix(*case.inputs[2:4], bits[0]), matrix(*case.inputs[5:7], bits[1])
    assert_close(run_case(case), in_onnxruntime(decoded(case, matrices)))


@pytest.mark.long
@pytest.mark.parametrize(("kind", "block"), [("fp4", 32), ("nvfp4", 16), ("fp8", 48), ("fp8", 0)])
def test_experts_of_small_floats(kind, block):
    inputs, matrices, overall = {}, [], abs(normal(EXPERTS)) / 16
    for at, (n, k) in zip((2, 5), layer_shapes(SWIGLU), strict=True):
        if kind == "fp8":
            w = normal(EXPERTS, n, k).astype(ml_dtypes.float8_e4m3fn)
            scales = normal(EXPERTS, -(-n // block), -(-k // block)) / 8 if block else None
            spread = (
                scales.repeat(block, 1).repeat(block, 2)[:, :n, :k]
                if block
                else overall[:, None, None]
            )
            matrices.append(w.astype("f") * spread)
        else:
            w, values = (
                codes(EXPERTS, k, n // 2),
                np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel(),
            )
            narrow = ml_dtypes.float8_e8m0fnu if kind == "fp4" else ml_dtypes.float8_e4m3fn
            scales = abs(normal(EXPERTS, n, k // block)).astype(narrow)
            columns = values[np.stack([w % 16, w // 16], -1).reshape(EXPERTS, k, n)]
            matrices.append(
                columns.mT * scales.astype("f").repeat(block, 2) * overall[:, None, None]
            )
        inputs |= {at: w, at + 1: scales}
    case = changed(
        quantized(4, **SWIGLU),
        inputs | {15: overall, 16: overall},
        quant_type=kind,
        block_size=block,
    )
    got = run_case(case._replace(fixed=(2, 3, 5, 6)))
    assert_close(got, in_onnxruntime(decoded(case, matrices)))


@pytest.mark.long
def test_all_layouts_of_a_gate_agree():
    case = mixture(**SWIGLU)
    w, b = case.inputs[2:4]
    joined = {i: np.concatenate([x[:, ::2], x[:, 1::2]], 1) for i, x in ((2, w), (3, b))}
    apart = {2: w[:, ::2], 3: b[:, ::2], 6: w[:, 1::2], 7: b[:, 1::2]}
    layouts = [changed(case, joined, swiglu_fusion=2), changed(case, apart, swiglu_fusion=0)]
    layouts.append(changed(case, apart, swiglu_fusion=0, activation_type="silu"))
    assert_close(list(map(run_case, layouts)), [in_onnxruntime(case)] * 3)
    gelus = changed(case, {}, activation_type="geglu"), changed(case, apart, activation_type="gelu")
    assert_close(*map(run_case, gelus))


def test_the_sparse_mixer_weighs_an_expert_against_those_near_it():
    logits = np.float32([[1, 2, 1.99, -1, 1.98, 1.5]])
    marks = {
        1: logits,
        4: np.zeros((EXPERTS, HIDDEN, INNER), "f"),
        5: np.eye(EXPERTS, HIDDEN, dtype="f"),
    }
    y = run_case(changed(mixture((1,)), marks, use_sparse_mixer=1))
    first, second = jax.nn.softmax(logits[0, [1, 2, 4]])[0], jax.nn.softmax(logits[0, [2, 4]])[0]
    assert_close(y[0, :EXPERTS], np.float32([0, first, second, 0, 0, 0]))


@pytest.mark.long
def test_gradients(x64):
    assert_case_gradients([mixture((9,), **CLAMPED), quantized(4, 16, True, shape=(1,), **SWIGLU)])


@pytest.mark.long
def test_gradients_for_each_sample_and_batches_of_weights():
    proto, feeds = mixture((3,), **SWIGLU).model(21, stored=range(2, 6))
    model = onnx2jax.convert(proto)
    slopes = jax.grad(lambda p, x: jnp.sin(model.with_params(p)(x, feeds["x1"])).sum(), (0, 1))
    xs, ps = normal(2, 3, HIDDEN), [model.params, jax.tree.map(jnp.negative, model.params)]

    def stacked(trees):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

    assert_close(jax.vmap(slopes, (None, 0))(ps[0], xs), stacked([slopes(ps[0], x) for x in xs]))
    assert_close(jax.vmap(slopes)(stacked(ps), xs), stacked(list(map(slopes, ps, xs))))


@pytest.mark.long
def test_padding_reaches_neither_results_nor_gradients():
    proto, feeds = mixture((7,), **SWIGLU).model(21, stored=range(2, 6))
    for value in proto.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "tokens"
    model = onnx2jax.convert(proto)

    @jax.jit
    @jax.value_and_grad
    def loss(params, *inputs):
        y = model.with_params(params)(*inputs)
        return jnp.sin(getattr(y, "array", y)).sum()

    padded = [np.pad(x, [(0, 9), (0, 0)], constant_values=np.nan) for x in feeds.values()]
    got = loss(model.params, *(onnx2jax.Padded(x, {0: 7}) for x in padded))
    assert_close(got, loss(model.params, *feeds.values()), 1e-4)


@pytest.mark.long
def test_symbolic_sizes():
    assert_exports(quantized(4, 16, shape=(2, 3), **SWIGLU), {0: "b, s, _", 1: "b * s, _"})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_work_and_memory_do_not_grow_with_the_experts(dtype):
    def cost(count):
        x, logits = normal(4, 256, dtype=dtype), normal(4, count, dtype=dtype)
        layer = [codes(count, 256, 128), np.ones((count, 256, 8), dtype), None]
        case = Case(
            "QMoE", [x, logits, *layer, *layer], {"k": 2, "block_size": 32}, domain="com.microsoft"
        )
        frozen = onnx2jax.convert(case.model(21, stored=range(2, 8))[0]).frozen()
        assert sum(w.nbytes for w in jax.tree.leaves(frozen)) <= 2 * (
            layer[0].nbytes + layer[1].nbytes
        )
        program = jax.jit(lambda f, *xs: f(*xs)).lower(frozen, x, logits).compile()
        return np.array(
            [program.cost_analysis()["flops"], program.memory_analysis().temp_size_in_bytes]
        )

    assert (cost(128) < 1.1 * cost(16)).all()


def test_swiglu_with_two_layers_is_interleaved_by_default():
    case = quantized(4, 32, **CLAMPED)
    assert_close(run_case(changed(case, {}, swiglu_fusion=0)), run_case(case))


def test_what_is_refused():
    case = quantized(4, 32, **SWIGLU)
    for faulty, message in [
        (changed(case, {}, k=7), "k must be from 1 to 6"),
        (changed(case, {}, weights_prepacked=1), "export for a CPU"),
        (changed(case, {5: codes(EXPERTS, INNER, HIDDEN // 2)}), "export for a CPU"),
        (changed(case, {}, block_size=16), "not 2 blocks of 16"),
        (changed(case, {1: normal(5, 7)}), "router has 7 experts"),
        (changed(case, {}, swiglu_fusion=0, activation_type="geglu"), "needs a third layer"),
    ]:
        with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
            run_case(faulty)
