from functools import partial

import jax
import numpy as np
import pytest
from onnx import TensorProto
from onnxruntime import OrtValue

import onnx2jax
from tests.helpers.onnx_models import (
    assert_close,
    assert_gradient,
    assert_matches,
    normal,
    onnxruntime_session,
    parse,
    run_onnxruntime,
    single_node,
)

node = partial(single_node, domain="com.microsoft")
PROJECTION = [normal(2, 3, 6), normal(6, 24) / 3, normal(24)]
MASK = np.int32([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1]])
Q, K, V = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 8, seed=1)
PAST = normal(2, 2, 2, 2, 4)
ANGLES = normal(12, 8)
TABLES = [np.cos(ANGLES), np.sin(ANGLES)]


@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ([], {"scale": 0.3, "unidirectional": 1}),
        ([], {"qkv_hidden_sizes": [6, 6, 12]}),
        ([np.int32([2, 0])], {"mask_filter_value": -2.0}),
        ([np.int32([3, 2, 1, 0])], {}),
        ([np.int32(normal(2, 3, 3) > 0)], {"mask_filter_value": -3.0}),
        ([MASK[:, :3], None, normal(1, 2, 3, 3)], {}),
        ([MASK, PAST], {"unidirectional": 1, "outputs": 2}),
    ],
)
@pytest.mark.sampled(3)
def test_attention(extra, attributes):
    assert_matches(*node("Attention", [*PROJECTION, *extra], num_heads=2, **attributes))


def test_attention_with_a_shared_buffer_or_a_square_mask():
    """onnxruntime has these forms only for GPUs, so the oracle is the plain form."""
    plain = {"num_heads": 2, "unidirectional": 1, "outputs": 2}
    y, present = run_onnxruntime(*node("Attention", [*PROJECTION, MASK, PAST], **plain))
    square = np.tile(np.pad(MASK, [(0, 0), (0, 2)])[:, None, None], (1, 1, 7, 1))
    assert_matches(*node("Attention", [*PROJECTION, square, PAST], **plain), want=[y, present])
    past, present = (
        np.pad(x, [(0, 0)] * 3 + [(0, 7 - x.shape[3]), (0, 0)]) for x in (PAST, present)
    )
    inputs = [*PROJECTION, MASK, past, None, np.int32([2])]
    assert_matches(
        *node("Attention", inputs, past_present_share_buffer=1, **plain), want=[y, present]
    )


def test_attention_with_rotary_embedding():
    x, w, bias = PROJECTION
    q, k, v = np.split(x @ w + bias, 3, -1)
    angles = np.float32(np.arange(3)[:, None] * [1, 0.01])
    tables = [np.array([0]), np.cos(angles), np.sin(angles)]
    q, k = (run_onnxruntime(*node("RotaryEmbedding", [x, *tables]))[0] for x in (q, k))
    want = run_onnxruntime(*node("MultiHeadAttention", [q, k, v], num_heads=2))
    assert_matches(*node("Attention", PROJECTION, num_heads=2, do_rotary=1), want=want)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([Q, K, normal(2, 5, 12), normal(28), MASK], {}),
        ([Q, K, V, None, np.int32([4, 2]), normal(2, 1, 3, 5)], {"scale": 0.2}),
        ([Q, normal(2, 2, 5, 4), normal(2, 2, 5, 4, seed=1), normal(24)], {}),
        (
            [Q, K[:, :3], V[:, :3], normal(24), MASK, None, *PAST],
            {"unidirectional": 1, "outputs": 3},
        ),
    ],
)
def test_multi_head_attention(inputs, attributes):
    assert_matches(*node("MultiHeadAttention", inputs, num_heads=2, **attributes))


def test_multi_head_attention_returns_its_logits():
    inputs = [Q, K, V, None, MASK]
    proto, feeds = node(
        "MultiHeadAttention", inputs, outputs=4, num_heads=2, mask_filter_value=-5.0
    )
    proto.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_matches(proto, feeds)


def test_packed_multi_head_attention():
    bias = normal(24)
    want = run_onnxruntime(*node("MultiHeadAttention", [K, V, -K, bias], num_heads=2))
    packed = np.stack([x.reshape(2, 5, 2, 4) for x in (K, V, -K)], 3)
    for inputs in [packed, None, None, bias], [K, packed[:, :, :, 1:], None, bias]:
        assert_matches(*node("MultiHeadAttention", inputs, num_heads=2), want=want)


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 32), [4], {"scale": 2.0}),
        ((2, 2, 3, 16), [[1, 5, 2], [0, 1, 11]], {"interleaved": 1}),
        ((2, 3, 48), [[1, 5, 2], [0, 1, 11]], {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, positions, attributes):
    inputs = [normal(*shape), np.array(positions), *TABLES]
    model = assert_matches(*node("RotaryEmbedding", inputs, stored=[2, 3], **attributes))
    assert not model.params


def grouped(
    count, past, ends, *extra, packed=False, borrowed=False, dtype=np.float32, **attributes
):
    """A GroupQueryAttention node for `count` new tokens, after which the samples have `ends`."""
    batch = len(ends)
    qkv = [normal(batch, count, n, seed=i, dtype=dtype) for i, n in enumerate([64, 32, 32])]
    qkv = [np.concatenate(qkv, -1), None, None] if packed else qkv
    qkv = [qkv[0], qkv[1][:, :0], qkv[2][:, :0]] if borrowed else qkv
    cache = [None] * 2 if past is None else normal(2, batch, 2, past, 16, dtype=dtype)
    inputs = [*qkv, *cache, np.int32(ends) - 1, np.int32(max(ends)), *extra]
    attributes = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3} | attributes
    return node("GroupQueryAttention", inputs, **attributes)


@pytest.mark.parametrize(
    ("args", "attributes"),
    [
        ((4, None, [4, 4]), {}),
        ((4, 0, [4, 2], *TABLES), {"do_rotary": 1, "packed": True}),
        ((1, 5, [6, 3], *TABLES), {"do_rotary": 1, "rotary_interleaved": 1}),
        ((1, 9, [6, 3]), {"scale": 0.1, "softcap": 0.5}),
        ((3, 4, [7]), {"local_window_size": 2}),
        ((3, 4, [7], *TABLES, np.array([[2, 9, 4]])), {"do_rotary": 1}),
        ((3, 4, [7], None, None, None, normal(1, 4, 3, 7), normal(4)), {}),
        ((3, None, [3]), {"smooth_softmax": 1, "causal": 0}),
        ((3, 2, [5]), {"qk_output": 1, "outputs": 4}),
        ((3, 2, [5]), {"qk_output": 2, "outputs": 4}),
        ((3, 6, [3, 3], *TABLES, np.array([[2, 9, 4], [5, 0, 1]])), {"do_rotary": 1}),
        ((1, 0, [1, 1], *TABLES, np.array([[2], [5]])), {"do_rotary": 1, "packed": True}),
        ((1, 4, [5, 1], *TABLES, np.array([[2], [5]])), {"do_rotary": 1}),
        ((4, 4, [4, 2], *TABLES), {"borrowed": True, "do_rotary": 1}),
        ((1, 9, [6, 3], *TABLES), {"borrowed": True, "do_rotary": 1, "local_window_size": 2}),
        (
            (3, 7, [7], *[None] * 3, normal(1, 1, 3, 7), normal(4)),
            {"borrowed": True, "softcap": 0.5},
        ),
    ],
)
@pytest.mark.sampled(4)
def test_group_query_attention(args, attributes):
    assert_matches(*grouped(*args, **attributes))


def test_group_query_attention_normalises_heads():
    q_norm, k_norm = normal(16), normal(16, seed=1)
    proto, feeds = grouped(3, 2, [5])
    for name, scale in ("x0", q_norm), ("x1", k_norm):
        heads = feeds[name].reshape(1, 3, -1, 16)
        feeds[name] = (heads * scale / np.sqrt((heads**2).mean(-1, keepdims=True))).reshape(
            1, 3, -1
        )
    want = run_onnxruntime(proto, feeds)
    assert_matches(*grouped(3, 2, [5], *[None] * 7, q_norm, k_norm), want=want)


def test_group_query_attention_on_a_padded_chunk():
    lengths, ids = np.int32([2, 3, 0]), np.array([[2, 9, 4], [5, 0, 1], [3, 3, 3]])
    proto, feeds = grouped(3, 8, [3, 3, 2], *TABLES, ids, *[None] * 6, lengths, do_rotary=1)
    is_token = (np.arange(3) < lengths[:, None])[..., None]
    want, *caches = run_onnxruntime(proto, feeds)
    feeds |= {name: np.where(is_token, feeds[name], np.nan) for name in ("x0", "x1", "x2")}
    y, *present = onnx2jax.convert(proto)(feeds)
    assert_close([np.where(is_token, y, 0), *present], [np.where(is_token, want, 0), *caches])


def test_what_a_buffer_holds_beyond_its_tokens_reaches_nothing():
    proto, feeds = grouped(1, 8, [5, 2], softcap=3.0)
    model, is_token = onnx2jax.convert(proto), np.arange(8)[:, None] <= [[[[5]]], [[[2]]]]
    dirty = feeds | {name: np.where(is_token, feeds[name], np.nan) for name in ("x3", "x4")}

    def with_gradient(feeds):
        y, pull = jax.vjp(lambda q: model(feeds | {"x0": q})[0], feeds["x0"])
        return y, *pull(y)

    assert_close(with_gradient(dirty), with_gradient(feeds))
    assert_close(model(dirty)[0], run_onnxruntime(proto, feeds)[0])


def test_group_query_attention_has_gradients(x64):
    proto, feeds = grouped(1, 4, [5, 2], dtype=np.float64)
    model = onnx2jax.convert(proto)
    floats = {name: x for name, x in feeds.items() if x.dtype.kind == "f"}
    assert_gradient(lambda floats: model(feeds | floats), floats)


def test_batch_and_sequence_may_be_symbolic():
    proto = parse(
        """g (float[b, s, 6] x, int32[b, s] mask) => (float[b, s, 8] y) {
            h = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, bias, mask)
            shape = Shape<start = 1>(mask)
            total = Cast<to = 6>(shape)
            counts = ReduceSum<keepdims = 0>(mask, axes)
            last = Sub(counts, one)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
                h, h, h, "", "", last, total)
        }""",
        w=PROJECTION[1],
        bias=PROJECTION[2],
        axes=np.array([1]),
        one=np.int32(1),
    )
    feeds = {"x": PROJECTION[0], "mask": np.ones((2, 3), np.int32)}
    specs = jax.export.symbolic_args_specs(feeds, {"x": "b, s, 6", "mask": "b, s"})
    exported = jax.export.export(jax.jit(onnx2jax.convert(proto)))(specs)
    assert_close(exported.call(feeds), run_onnxruntime(proto, feeds))


@pytest.mark.parametrize(
    ("count", "capacity", "ends"),
    [
        (1, 4, [3, 11]),
        pytest.param(9, 4, [9, 9], marks=pytest.mark.long),
        pytest.param(1, 6, [6, 7, 9, 10], marks=pytest.mark.long),
        pytest.param(8, 6, [12], marks=pytest.mark.long),
    ],
)
def test_a_sliding_cache(count, capacity, ends):
    extra = [*TABLES, None, normal(1, 4, count, max(ends)), normal(4)]
    how = {"sliding_window_cache": 1, "local_window_size": 4, "do_rotary": 1}
    proto, feeds = grouped(count, capacity, ends, *extra, **how)
    lengths = np.array(ends)
    while (lengths > capacity).any():
        lengths -= (lengths > capacity) * (capacity - 3)

    def specified(y, *caches):
        is_held = (np.arange(capacity) < lengths[:, None])[:, None, :, None]
        is_token = (np.arange(count) < np.array(ends)[:, None])[..., None]
        return [y * is_token, *(np.where(is_held, x, 0) for x in caches)]

    model, want = onnx2jax.convert(proto), specified(*run_onnxruntime(proto, feeds))
    assert_close(specified(*model(feeds)), want)
    assert_close(specified(*jax.jit(model)(feeds)), want)


def test_a_sliding_cache_must_hold_its_window():
    proto, feeds = grouped(1, 3, [5], sliding_window_cache=1, local_window_size=4)
    with pytest.raises(onnx2jax.Onnx2JaxError, match="needs room for local_window_size"):
        onnx2jax.convert(proto)(feeds)


@pytest.mark.long
@pytest.mark.parametrize(("bits", "kind"), [(8, "PER_CHANNEL"), (4, "PER_TENSOR")])
def test_a_quantised_cache(bits, kind):
    scales = (1 + abs(normal(2, 32 if kind == "PER_CHANNEL" else 1))) / 2**bits * 2
    past = np.random.default_rng(0).integers(0, 256, (2, 1, 2, 4, 2 * bits), np.uint8)
    how = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    qkv = [normal(1, 3, n, seed=i) for i, n in enumerate([64, 32, 32])]
    inputs = [*qkv, *past.view("i1" if bits == 8 else "u1"), np.int32([6]), np.int32(7)]
    inputs += [*[None] * 5, *scales]
    assert_matches(
        *node("GroupQueryAttention", inputs, outputs=3, num_heads=4, kv_num_heads=2, **how)
    )


@pytest.mark.long
@pytest.mark.parametrize(("count", "total"), [(60, 60), (1, 55)])
def test_sparse_attention(count, total):
    layouts = np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
    columns = np.int32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    qkv = [normal(1, count, n, seed=i) for i, n in enumerate([64, 32, 32])]
    inputs = [
        *qkv,
        *normal(2, 1, 2, 64, 16),
        layouts,
        columns,
        np.int32([total]),
        np.int32([total]),
    ]
    how = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": 1}
    proto, feeds = node("SparseAttention", [*inputs, *normal(2, 64, 8)], outputs=3, **how)
    session = onnxruntime_session(proto)
    bound = session.io_binding()  # Its kernel takes only a cache that it can update in place.
    values = {name: OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        bound.bind_ortvalue_input(name, value)
    bound.bind_output("y0")
    bound.bind_ortvalue_output("y1", values["x3"])
    bound.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(bound)
    got, want = onnx2jax.convert(proto)(feeds), bound.copy_outputs_to_cpu()
    assert_close(*([y, k[:, :, :total], v[:, :, :total]] for y, k, v in (got, want)), 1e-4)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 2, 3, 16), {"interleaved": 1, "scale": 2.0}),
        ((2, 3, 48), {"mrope_layout": 1, "num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_multimodal_rotary_embedding(shape, attributes):
    inputs = [normal(*shape), np.random.default_rng(0).integers(0, 12, (3, 2, 3)), *TABLES]
    assert_matches(*node("MRotaryEmbedding", inputs, mrope_section=[5, 2, 1], **attributes))
