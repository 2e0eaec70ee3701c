"""Models whose sizes fit only under a condition, which each call checks."""

import io

import jax
import numpy as np
import onnx
import pytest

from benchmarks.compiling import compilations
from onnx2jax import Onnx2JaxError, Padded, convert
from tests.helpers.extras import import_or_skip
from tests.helpers.onnx_models import assert_close, normal, parse, run_onnxruntime

f32, i64 = np.float32, np.int64
pytestmark = pytest.mark.filterwarnings("error:a part of this model")

PYRAMID = """g (float[1, 1, h, w] x) => (y) <float[4] twice = {1, 1, 2, 2}> {
    a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
    b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
    c = Resize(b, "", twice)  d = Add(a, c)  e = Resize(d, "", twice)  y = Concat<axis = 1>(x, e)
}"""


def compiled_for(proto, model, inputs):
    """The number of compilations for the inputs, whose results must be onnxruntime's."""
    with compilations() as seen:
        results = [model(x) for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, run_onnxruntime(proto, {"x": x}), 1e-4)
    return len(seen)


def test_a_pyramid_serves_the_multiples_and_refuses_the_rest():
    proto = parse(PYRAMID)
    model = convert(proto, max_dims={"h": 512, "w": 512})
    inputs = [normal(1, 1, h, w) for h, w in [(20, 36), (32, 64), (24, 40)]]
    assert compiled_for(proto, model, inputs) == 1
    for h, w in [(22, 36), (20, 37)]:
        with pytest.raises(Onnx2JaxError, match=r"Add|Concat"):
            model(normal(1, 1, h, w))


def test_a_size_that_breaks_a_guess_is_a_fault_inside_jit():
    proto, x = parse(PYRAMID), normal(1, 1, 16, 14)
    model = convert(proto)
    call = jax.jit(lambda h, w: model(Padded(x, {2: h, 3: w})))
    assert_close(call(8, 12).trim(), run_onnxruntime(proto, {"x": x[..., :8, :12]}))
    assert np.isnan(call(8, 14).array).all() and np.isnan(call(9, 12).array).all()


def test_a_size_that_breaks_a_guess_may_still_broadcast():
    proto = parse("""g (float[n] x) => (y) <int64[1] z = {0}, int64[1] k = {2}, int64[1] s = {12}> {
        n = Shape(x)  odd = Mod(n, k)  few = Slice(x, z, odd)  rest = Slice(x, s, n)
        y = Add(rest, few) }""")
    with pytest.warns(UserWarning, match="each exact size"):
        compiled_for(proto, convert(proto, max_dims={"n": 512}), [normal(13), normal(15)])


@pytest.mark.parametrize("k", [4, 7])
def test_padding_to_a_multiple_fits_every_size(k):
    text = """g (float[n, 2] x) => (y) <int64[1] z = {0}> {
        n = Shape<end = 1>(x)  m = Neg(n)  more = Mod(m, k)  pads = Concat<axis = 0>(z, more)
        p = Pad(x, pads, "", z)  y = Reshape(p, s) }"""
    proto = parse(text, k=i64([k]), s=i64([-1, 2 * k]))
    model = convert(proto, max_dims={"n": 512})
    assert compiled_for(proto, model, [normal(n, 2) for n in range(17, 25)]) == 1


def test_a_node_is_told_the_least_value_of_a_size():
    proto = parse("""g (float[n] x) => (y) <int64[1] k = {4}, int64[1] z = {0}, int64[1] b = {-1}> {
        n = Shape(x)  m = Neg(n)  more = Mod(m, k)  up = Add(n, more)  fours = Div(up, k)
        start = Mod(b, fours)  y = Slice(x, start, n) }""")
    model, x = convert(proto), normal(16)
    y = jax.jit(lambda n: model(Padded(x, {0: n})))(10)
    assert_close(y.trim(), run_onnxruntime(proto, {"x": x[:10]}))


def test_a_reshape_assumes_no_larger_multiple_than_it_needs():
    proto = parse("g (float[n, 2] x) => (y) { y = Reshape(x, s) }", s=i64([-1, 12]))
    model = convert(proto, max_dims={"n": 512})
    assert compiled_for(proto, model, [normal(n, 2) for n in (18, 24, 30)]) == 1
    with pytest.raises(Onnx2JaxError, match="Reshape"):
        model(normal(21, 2))


SCATTER = """mask = Greater(x, zero)  found = NonZero(mask)  at = Transpose(found)  %s
    count = Shape<end = 1>(at)  used = Slice(new, start, count)  y = ScatterND(x, at, used)"""


def masked_scatter(nodes, **weights):
    text = f"g (float[n] x) => (y) {{ {SCATTER % nodes} }}"
    return parse(text, zero=f32(0), start=i64([0]), **weights)


def test_a_bound_may_exceed_what_there_is_to_scatter():
    proto, x = masked_scatter("", new=normal(3)), f32([1, -1, 2, -3, -5, -6])
    call = jax.jit(convert(proto, max_sizes={"found": 6}))
    assert_close(call(x)[0], run_onnxruntime(proto, {"x": x}))
    assert np.isnan(call(-x)[0]).all()


def test_a_small_count_ends_no_stage():
    proto = masked_scatter("kept = Compress(x, mask)  new = Mul(kept, kept)")
    model = convert(proto, max_dims={"n": 512})
    inputs = [normal(17), normal(30), abs(normal(20)), -abs(normal(32))]
    assert compiled_for(proto, model, inputs) == 1
    x = normal(19)
    assert_close(jax.grad(lambda x: model(x).sum())(x), np.where(x > 0, 2 * x, 1))


def test_a_count_that_breaks_a_guess_is_read():
    nodes = """kept = Compress(x, mask)  k = Shape(kept)  n = Squeeze(k)
        order = Range(first, n, step)  new = GatherElements(kept, order)"""
    proto = masked_scatter(nodes, first=i64(0), step=i64(1))
    model = convert(proto, max_dims={"n": 512})
    assert compiled_for(proto, model, [normal(17), normal(30)]) == 1
    assert_close(model(-abs(normal(20))), -abs(normal(20)))
    assert compiled_for(proto, model, [normal(25)]) == 0
    with compilations() as seen:
        model(-abs(normal(21)))
    assert not seen


def test_counts_of_one_mask_are_known_to_be_equal():
    proto = parse("""g (float[n] x) => (y) <float zero = {0}> {
        a = Greater(x, zero)  b = Greater(x, zero)  c = Less(x, zero)
        p = Compress(x, a)  q = Compress(x, b)  r = Compress(x, c)
        products = Mul(p, q)  both = Concat<axis = 0>(products, r)  y = ReduceSum(both) }""")
    inputs = [normal(17), normal(30), abs(normal(20)), -abs(normal(32))]
    assert compiled_for(proto, convert(proto, max_dims={"n": 512}), inputs) == 1


def test_a_repeated_node_spoils_its_own_result():
    text = """g (float[n] x, int32[1] k) => (y, u, v) { y = Reshape(x, s)
        a = Div(k, k)  b = Div(k, k)  u = Cast<to = 1>(a)  v = Cast<to = 1>(b) }"""
    model = convert(parse(text, s=i64([-1, 2])))
    call = jax.jit(lambda n, k: model(Padded(normal(8), {0: n}), k)[1:])
    assert_close(call(4, np.int32([3])), [f32([1])] * 2)
    assert np.isnan(call(4, np.int32([0]))).all()


def test_a_count_that_sizes_much_work_gets_a_bucket():
    proto = parse("""g (float[n] x) => (y) <float zero = {0}, int64[1] one = {1}> {
        mask = Greater(x, zero)  kept = Compress(x, mask)  rows = Unsqueeze(kept, one)
        wide = Mul(rows, w)  y = ReduceMax(wide) }""", w=normal(4096))  # fmt: skip
    model = convert(proto, max_dims={"n": 512})
    compiled_for(proto, model, [f32([1] * 3 + [-1] * 200)])
    assert compiled_for(proto, model, [f32([1] * n + [-1] * 200) for n in (5, 20, 30)]) == 1


def vision_model(torch, kind):
    nn, functional = torch.nn, torch.nn.functional

    class Pyramid(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList(nn.Conv2d(4, 4, 3, 2, 1) for _ in range(3))
            self.up, self.mix = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(8, 4, 1)

        def forward(self, x):
            skips = []
            for down in self.down:
                skips.append(x)
                x = down(x).tanh()
            for skip in reversed(skips):
                if kind == "unet":
                    x = self.mix(torch.cat([skip, self.up(x)], 1))
                else:
                    x = skip + functional.interpolate(x, scale_factor=2)
            return x

    class Windows(nn.Module):
        def forward(self, x):
            _, c, h, w = x.shape
            y = functional.pad(x, (0, (7 - w % 7) % 7, 0, (7 - h % 7) % 7)).roll((-3, -3), (2, 3))
            *_, high, wide = y.shape
            y = (
                y.view(1, c, high // 7, 7, wide // 7, 7)
                .permute(0, 2, 4, 3, 5, 1)
                .reshape(-1, 49, c)
            )
            y = (y @ y.transpose(1, 2)).softmax(-1) @ y
            y = y.view(-1, high // 7, wide // 7, 7, 7, c).permute(0, 5, 1, 3, 2, 4)
            return x + y.reshape(-1, c, high, wide).roll((3, 3), (2, 3))[:, :, :h, :w]

    torch.manual_seed(0)
    return (Windows() if kind == "swin" else Pyramid()).eval()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", ["unet", "pyramid", "swin"])
def test_exported_vision_models_share_a_program_in_each_bucket(kind, dynamo):
    torch = import_or_skip("torch")
    net, example, free = vision_model(torch, kind), (torch.zeros(1, 4, 40, 48),), {2: "h", 3: "w"}
    if dynamo:
        options = {"input_names": ["x"], "dynamic_shapes": (free,), "verbose": False}
        proto = torch.onnx.export(net, example, dynamo=True, **options).model_proto
    else:
        options = {"input_names": ["x"], "dynamic_axes": {"x": free}}
        torch.onnx.export(net, example, file := io.BytesIO(), dynamo=False, **options)
        proto = onnx.load_from_string(file.getvalue())
    model, cut = convert(proto, max_dims={"h": 512, "w": 512}), 3 * (kind == "swin")
    inputs = [normal(1, 4, h - cut, w) for h in (24, 32, 40) for w in (40, 48, 56, 64)]
    model(inputs[0])  # This also prepares the weights.
    assert compiled_for(proto, model, inputs) == 1
    x = torch.tensor(inputs[1], requires_grad=True)
    net(x).square().sum().backward()
    assert_close(jax.grad(lambda x: (model(x) ** 2).sum())(inputs[1]), x.grad.numpy(), 1e-4)


@pytest.mark.parametrize("shrink", ["Conv<strides = [2]>(x, w)", "MaxPool<kernel_shape = [4]>(x)"])
def test_an_axis_shorter_than_a_window_is_refused_as_at_its_exact_size(shrink):
    text = f"""g (float[1, 1, n] x) => (y) {{
        small = {shrink}  back = ConvTranspose<strides = [2]>(small, w)  y = ReduceSum(back) }}"""
    proto, x = parse(text, w=normal(1, 1, 4)), normal(1, 1, 8)
    for options in ({}, {"max_dims": {"n": 64}}):
        with pytest.raises(Onnx2JaxError, match="4 entries, but an axis has only 3"):
            convert(proto, **options)(x[..., :3])
    padded = jax.jit(lambda n: convert(proto)(Padded(x, {2: n})))
    assert np.isnan(padded(3)).all()
    assert_close(padded(4), run_onnxruntime(proto, {"x": x[..., :4]}))
