"""Convolutions, pooling, normalisation, images, recurrent cells and quantisation."""

from functools import partial

import jax
import numpy as np
import pytest

from tests.helpers.tf_operator_cases import (
    apply,
    case,
    check,
    convert,
    each,
    f32,
    i32,
    normal,
    tf,
    uniform,
)

IMAGE, VOLUME = normal(2, 6, 7, 4), normal(1, 4, 5, 4, 2)
TIED = np.round(normal(1, 5, 6, 2)).clip(-1, 1)
FILTER, DEPTHWISE, CUBIC = normal(3, 2, 4, 3), normal(3, 2, 4, 2), normal(2, 3, 2, 2, 3)
ONES, TWOS, UNEVEN, TWOS_3D = [1, 1, 1, 1], [1, 2, 2, 1], [1, 2, 3, 1], [1, 2, 1, 2, 1]
EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}


def in_both_formats(last):
    """The case, and its twin with channels first, which TensorFlow's CPU kernels refuse."""
    position = 2 if "BackpropInput" in last.op else 0
    rank = last.inputs[position].ndim
    order = [0, rank - 1, *range(1, rank - 1)]

    def reordered(values):
        return np.reshape(values, (rank, -1))[order].ravel().tolist()

    def oracle(*inputs):
        inputs = [last.inputs[0], *inputs[1:]] if position else list(inputs)
        inputs[position] = tf.transpose(inputs[position], np.argsort(order))
        y, *others = apply(last.op, inputs, last.attributes)
        return [tf.transpose(y, order), *others]

    inputs = [reordered(last.inputs[0]), *last.inputs[1:]] if position else list(last.inputs)
    inputs[position] = inputs[position].transpose(order)
    attributes = {k: reordered(v) if isinstance(v, list) else v for k, v in last.attributes.items()}
    attributes["data_format"] = "NCDHW" if rank == 5 else "NCHW"
    return [last, last.but(inputs=tuple(inputs), attributes=attributes, oracle=oracle)]


def transposed(name, shape, w, result, **attributes):
    return case(name, list(shape), w, normal(*result), **attributes)


def by_groups(x, w):
    parts = zip(tf.split(x, 2, -1), tf.split(w, 2, -1), strict=True)
    return tf.concat([tf.nn.conv2d(x, w, 1, "SAME") for x, w in parts], -1)


def dilated(x, w):
    return tf.nn.convolution(x, w, padding="SAME", dilations=[2, 1, 2][: x.shape.rank - 2])


CONVOLUTIONS = [
    *in_both_formats(case("Conv2D", IMAGE, FILTER, strides=UNEVEN, padding="SAME")),
    *in_both_formats(case("Conv2D", IMAGE, FILTER, strides=TWOS, **EXPLICIT)),
    case("Conv2D", IMAGE, FILTER, strides=ONES, padding="VALID"),
    case("Conv2D", IMAGE, FILTER, strides=ONES, padding="SAME", dilations=[1, 2, 1, 1]).but(
        oracle=dilated, gradient="differences"
    ),
    case("Conv2D", IMAGE, normal(3, 3, 2, 6), strides=ONES, padding="SAME").but(oracle=by_groups),
    *in_both_formats(case("Conv3D", VOLUME, CUBIC, strides=TWOS_3D, padding="SAME")),
    case("Conv3D", VOLUME, CUBIC, strides=[1] * 5, padding="SAME", dilations=TWOS_3D).but(
        oracle=dilated, gradient="differences"
    ),
    case("Conv", normal(2, 3, 4, 5, 4), FILTER, strides=TWOS, padding="SAME", batch_dims=2).but(
        oracle=lambda x, w: tf.nn.conv2d(x, w, 2, "SAME")
    ),
    *in_both_formats(case("DepthwiseConv2dNative", IMAGE, DEPTHWISE, strides=TWOS, padding="SAME")),
    case("DepthwiseConv2dNative", IMAGE, DEPTHWISE[..., :1], strides=ONES, **EXPLICIT),
    case(
        "DepthwiseConv2dNative", IMAGE, DEPTHWISE, strides=ONES, padding="SAME", dilations=TWOS
    ).but(oracle=lambda x, w: tf.nn.depthwise_conv2d(x, w, ONES, "SAME", dilations=[2, 2])),
    *in_both_formats(
        transposed(
            "Conv2DBackpropInput", IMAGE.shape, FILTER, (2, 3, 3, 3), strides=UNEVEN, padding="SAME"
        )
    ),
    transposed("Conv2DBackpropInput", IMAGE.shape, FILTER, (2, 4, 4, 3), strides=TWOS, **EXPLICIT),
    transposed(
        "Conv2DBackpropInput", (6, 7), FILTER, (2, 2, 3, 3), strides=TWOS, padding="VALID"
    ).but(oracle=lambda _, w, x: tf.nn.conv2d_transpose(x, w, IMAGE.shape, 2, "VALID")),
    *in_both_formats(
        transposed(
            "Conv3DBackpropInputV2",
            VOLUME.shape,
            CUBIC,
            (1, 2, 5, 2, 3),
            strides=TWOS_3D,
            padding="SAME",
        )
    ),
    *in_both_formats(
        transposed(
            "DepthwiseConv2dNativeBackpropInput",
            IMAGE.shape,
            DEPTHWISE,
            (2, 3, 4, 8),
            strides=TWOS,
            padding="SAME",
        )
    ),
    *in_both_formats(case("BiasAdd", IMAGE, normal(4))),
    case("BiasAddV1", normal(2, 3), normal(3)),
]

WINDOW = {"ksize": [1, 3, 2, 1], "strides": TWOS}
WINDOW_3D = {"ksize": [1, 2, 3, 2, 1], "strides": TWOS_3D}
POOLING = [
    *in_both_formats(case("MaxPool", IMAGE, **WINDOW, padding="SAME")),
    *in_both_formats(case("MaxPool", IMAGE, **WINDOW, **EXPLICIT).but(gradient=None)),
    case("MaxPool", TIED, **WINDOW, padding="VALID"),
    case("MaxPool", IMAGE, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID").but(
        oracle=lambda x: tf.maximum(x[..., ::2], x[..., 1::2])
    ),
    case("MaxPoolV2", IMAGE, UNEVEN, TWOS, padding="SAME"),
    case("MaxPoolWithArgmax", TIED, **WINDOW, padding="SAME"),
    case("MaxPoolWithArgmax", IMAGE, **WINDOW, padding="VALID", include_batch_in_index=True),
    *in_both_formats(case("AvgPool", IMAGE, **WINDOW, padding="SAME")),
    case("AvgPool", IMAGE, **WINDOW, padding="VALID"),
    *in_both_formats(case("MaxPool3D", VOLUME, **WINDOW_3D, padding="SAME")),
    *in_both_formats(case("AvgPool3D", VOLUME, **WINDOW_3D, padding="SAME")),
    case("Dilation2D", IMAGE, FILTER[..., 0], strides=UNEVEN, rates=TWOS, padding="SAME"),
    case("Dilation2D", TIED, TIED[0, :2, :3], strides=ONES, rates=ONES, padding="VALID"),
    case("ExtractImagePatches", IMAGE, ksizes=UNEVEN, strides=TWOS, rates=TWOS, padding="SAME"),
]

AFFINE = normal(4), normal(4, seed=1)
STATISTICS = normal(4, seed=2), uniform(0.5, 2, 4)
NORMALISATION = [
    norm.but(outputs=3)
    for norm in [
        case("FusedBatchNorm", IMAGE, *AFFINE, *STATISTICS, is_training=False),
        case("FusedBatchNormV2", IMAGE, *AFFINE, [], []),
        *in_both_formats(case("FusedBatchNormV3", IMAGE, *AFFINE, *STATISTICS, is_training=False)),
        *in_both_formats(
            case(
                "FusedBatchNormV3",
                IMAGE,
                *AFFINE,
                *STATISTICS,
                epsilon=0.1,
                exponential_avg_factor=0.25,
            )
        ),
        case("LRN", IMAGE),
        case("LRN", IMAGE, depth_radius=1, bias=2.0, alpha=0.3, beta=0.75),
    ]
]

FLAGS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
BOXES = f32([[0.11, 0.23, 0.83, 0.71], [0.93, -0.17, 0.21, 1.13], [0.02, 0.03, 0.97, 0.96]])
IMAGES = [
    *(
        case(f"Resize{method}", IMAGE, size, **flags)
        for method in ("Bilinear", "NearestNeighbor", "Bicubic")
        for flags in FLAGS
        for size in ([11, 3], [12, 1])
    ),
    case("ResizeBilinear", (40 * IMAGE).astype(np.int8), [4, 14]),
    case("ResizeNearestNeighbor", normal(1, 14, 26, 1), [46, 22]),
    *(case("ResizeArea", IMAGE, [4, 9], **flags) for flags in FLAGS[:2]),
    case("ScaleAndTranslate", IMAGE, [3, 9], f32([0.5, 1.3]), f32([0, 0.4])),
    *(
        case("ScaleAndTranslate", IMAGE, [4, 3], [4 / 6, 3 / 7], [0.0, 0.0], **attributes)
        for attributes in [
            {"kernel_type": "triangle"},
            {"kernel_type": "keyscubic", "antialias": False},
        ]
    ),
    case("CropAndResize", IMAGE, BOXES, i32([1, 0, 1]), [3, 4], extrapolation_value=7.0),
    case("CropAndResize", IMAGE, BOXES.tolist(), i32([1, 0, 1]), [1, 5], method="nearest"),
    *in_both_formats(case("SpaceToDepth", IMAGE[:, :, :4], block_size=2)),
    *in_both_formats(case("DepthToSpace", normal(1, 2, 3, 8), block_size=2)),
    case("SpaceToBatchND", IMAGE, [2, 3], [[0, 2], [1, 1]]),
    case("SpaceToBatchND", IMAGE, [3], [[0, 0]]),
    case("BatchToSpaceND", normal(12, 2, 3, 2), [2, 3], [[0, 1], [2, 1]]),
]

LSTM = [
    normal(2, 3),
    3 * normal(2, 2),
    normal(2, 2, seed=1),
    normal(5, 8),
    *normal(3, 2),
    normal(8),
]
CELLS = [
    case("LSTMBlockCell", *LSTM),
    case("LSTMBlockCell", *LSTM, use_peephole=True, forget_bias=0.5, cell_clip=0.6),
    case("GRUBlockCell", *LSTM[:2], normal(5, 4), normal(5, 2), normal(4), normal(2)),
]


def quantised(dtype):
    """A constant, since no placeholder can be fed a quantised tensor."""
    levels = np.arange(0, 256, 51).reshape(2, 3) - 128 * (dtype == tf.qint8)
    return lambda: tf.constant(levels.astype(dtype.name[1:]), dtype)


LIMITS = uniform(0.1, 9, 200)
QUANTISATION = [
    *(
        case("Dequantize", quantised(dtype), f32(-1.3), f32(2.1), mode=mode).but(gradient=None)
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
        for dtype in (tf.qint8, tf.quint8)
    ),
    case(
        "Dequantize",
        quantised(tf.qint8),
        [-3.0, -1.0],
        [2.0, 4.0],
        mode="SCALED",
        narrow_range=True,
        axis=0,
    ),
    case("FakeQuantWithMinMaxArgs", 5 * IMAGE),
    case("FakeQuantWithMinMaxVars", IMAGE, f32(-0.7), f32(1.3), num_bits=4, narrow_range=True),
    case("FakeQuantWithMinMaxVars", IMAGE, f32(0), f32(0)),
    case("FakeQuantWithMinMaxVarsPerChannel", IMAGE, f32([-1, 0.2, -2, -0.1]), f32([2, 1, -1, 1])),
    *(
        case("FakeQuantWithMinMaxVarsPerChannel", normal(2, 200), -LIMITS, LIMITS, num_bits=bits)
        for bits in (4, 8)
    ),
]

CASES = CONVOLUTIONS + POOLING + NORMALISATION + IMAGES + CELLS + QUANTISATION


@each(CASES)
@pytest.mark.sampled(8)
def test_matches_tensorflow(case):
    check(case)


@pytest.mark.parametrize(
    ("method", "antialias"), [("area", False), ("bilinear", False), ("bicubic", True)]
)
def test_a_nan_spoils_only_its_own_part_of_a_resized_image_or_its_gradient(method, antialias):
    x, dy = normal(1, 12, 12, 1), normal(1, 5, 24, 1)
    x[0, 5, 6], dy[0, 0, 20] = np.nan, np.nan
    resize = partial(tf.image.resize, size=[5, 24], method=method, antialias=antialias)
    model = convert(resize, (x.shape, x.dtype))
    for call in (model, jax.jit(model)):
        got, want = call(x), resize(x).numpy()  # TensorFlow reads some pixels with no weight too.
        assert np.isnan(got).any() or not np.isnan(want).any()
        np.testing.assert_allclose(got[~np.isnan(want)], want[~np.isnan(want)], atol=1e-5)
    (dx,) = jax.vjp(model, x)[1](dy)
    assert np.isnan(dx).any() and np.isfinite(dx[0, 8:]).all() and np.isfinite(dx[0, :, :7]).all()
