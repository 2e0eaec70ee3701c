"""Gradient kernels and the operators of detectors, in values and in their own gradients."""

import numpy as np
import pytest

from tests.helpers.tf_operator_cases import (
    case,
    check,
    complex_normal,
    f32,
    i32,
    normal,
    tf,
    uniform,
)

X, DY = 4 * normal(2, 5), normal(2, 5, seed=1)
IMAGES, VOLUMES = normal(2, 5, 4, 2), normal(1, 3, 4, 3, 2)
POOL = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
POOL_3D = {"ksize": [1, 2, 2, 2, 1], "strides": [1, 1, 2, 1, 1], "padding": "VALID"}
STEPS = {"strides": [1, 2, 2, 1], "padding": "SAME"}
POOLED, POOLED_3D, HALVED = normal(2, 3, 4, 2), normal(1, 2, 2, 2, 2), normal(2, 3, 2, 2)
BOXES, SOURCES = f32([[0.1, 0.2, 0.8, 0.9], [0.6, 0.1, 0.3, 1.2]]), i32([1, 0])
CHANNEL = uniform(0.5, 2, 2)
CORNERS = np.concatenate(
    [c := uniform(-0.1, 0.6, 2, 12, 3, 2), c + uniform(0.2, 0.6, *c.shape)], -1
)
SCORES = uniform(0, 1, 2, 12, 3)


def maxima():
    return tf.nn.max_pool(IMAGES, **POOL)


def maxima_3d():
    return tf.nn.max_pool3d(VOLUMES, **POOL_3D)


def places():
    return tf.nn.max_pool_with_argmax(IMAGES, **POOL)[1]


def first_order(*cases):
    """TensorFlow has no gradient for these, and differences would cross their kinks."""
    return [case.but(gradient=None) for case in cases]


QUICK = [
    *(case(f"{name}Grad", X, DY) for name in ["Tanh", "Sigmoid", "Rsqrt", "Reciprocal", "Inv"]),
    case("SqrtGrad", uniform(0.5, 2, 2, 5), DY),
    *(
        case(name, complex_normal(3), complex_normal(3, seed=1))
        for name in ("TanhGrad", "SigmoidGrad")
    ),
    *first_order(
        *(
            case(f"{name}Grad", complex_normal(3), complex_normal(3, seed=1))
            for name in ("Sqrt", "Rsqrt", "Reciprocal")
        ),
        case("SqrtGrad", f32([0, 0, 2]), f32([0, 1, 0])),
        case("RsqrtGrad", f32([np.inf, 2]), f32([0, 1])),
        case("ReciprocalGrad", f32([np.inf, 2]), f32([0, 1])),
        case("IgammaGradA", uniform(0.5, 2, 3), uniform(0.5, 2, 3, seed=1)),
    ),
    *(
        case(f"{name}Grad", DY, X)
        for name in ["Relu", "Relu6", "Elu", "Selu", "Softplus", "Softsign"]
    ),
    case("LeakyReluGrad", DY, X, alpha=0.3),
    case("BiasAddGrad", IMAGES),
    case("BiasAddGrad", IMAGES, data_format="NCHW"),
    case("BroadcastGradientArgs", [2, 1, 1, 3], [4, 1, 3]),
    case("BroadcastGradientArgs", [1, 3], [1, 3]),
    case("ConcatOffset", -1, ([2, 3], [2, 1], [2, 4])),
    case(
        "StridedSliceGrad",
        [4, 3, 9],
        [3, 1, 0],
        [0, 0, 0],
        [-2, 1, 2],
        DY,
        end_mask=4,
        shrink_axis_mask=2,
    ),
    case("MirrorPadGrad", X, [[0, 0], [1, 1]], mode="REFLECT"),
]
SLOWER = [
    case("Conv2DBackpropFilter", IMAGES, [3, 2, 2, 2], HALVED, **STEPS),
    case("DepthwiseConv2dNativeBackpropFilter", IMAGES, [3, 2, 2, 1], HALVED, **STEPS),
    case(
        "Conv3DBackpropFilterV2",
        VOLUMES,
        [2, 2, 2, 2, 2],
        POOLED_3D,
        strides=[1, 1, 2, 1, 1],
        padding="VALID",
    ),
    case("AvgPoolGrad", list(IMAGES.shape), POOLED, **POOL),
    case("AvgPool3DGrad", list(VOLUMES.shape), POOLED_3D, **POOL_3D),
    case("MaxPoolGrad", IMAGES, maxima, POOLED, **POOL),
    case("MaxPoolGradGrad", IMAGES, maxima, IMAGES[::-1], **POOL),
    case("MaxPoolGradV2", IMAGES, maxima, POOLED, POOL["ksize"], POOL["strides"], padding="SAME"),
    case("MaxPool3DGrad", VOLUMES, maxima_3d, POOLED_3D, **POOL_3D),
    *(
        case(
            f"FusedBatchNormGrad{version}",
            IMAGES[::-1],
            IMAGES,
            CHANNEL,
            *statistics,
            is_training=training,
        ).but(outputs=3, tolerance=1e-4)
        for version, training, statistics in [
            ("", False, ([0.5, 1.0], [2.0, 3.0])),
            ("V2", False, ([0.5, 1.0], [2.0, 3.0])),
            ("V3", True, (IMAGES.mean((0, 1, 2)).tolist(), IMAGES.var((0, 1, 2)).tolist(), [0.0])),
        ]
    ),
    case("ResizeBilinearGrad", POOLED, IMAGES, half_pixel_centers=True).but(gradient="differences"),
    case("ResizeBicubicGrad", POOLED, IMAGES, align_corners=True),
    case("ResizeNearestNeighborGrad", IMAGES, [3, 7]),
    case("ScaleAndTranslateGrad", POOLED, IMAGES, [0.6, 1.0], [0.0, 0.0], kernel_type="triangle"),
    case(
        "CropAndResizeGradImage", HALVED, BOXES.tolist(), SOURCES, list(IMAGES.shape), T=tf.float32
    ),
    *first_order(
        case("CropAndResizeGradBoxes", HALVED, IMAGES, BOXES, SOURCES),
        case(
            "MaxPoolGradGradV2",
            IMAGES,
            maxima,
            IMAGES[::-1],
            POOL["ksize"],
            POOL["strides"],
            padding="SAME",
        ),
        case("MaxPool3DGradGrad", VOLUMES, maxima_3d, -VOLUMES, **POOL_3D),
        case("MaxPoolGradWithArgmax", IMAGES, POOLED, places, **POOL),
        case("MaxPoolGradGradWithArgmax", IMAGES, IMAGES[::-1], places, **POOL).but(
            oracle=lambda x, dx, at: tf.gather(tf.reshape(dx, [2, -1]), at, batch_dims=1)
        ),
        case("LRNGrad", IMAGES[::-1], IMAGES, lambda: tf.nn.lrn(IMAGES, 1), depth_radius=1),
        *(
            case(
                f"Dilation2DBackprop{name}", IMAGES, normal(2, 2, 2), HALVED, rates=[1] * 4, **STEPS
            )
            for name in ("Input", "Filter")
        ),
        case("FakeQuantWithMinMaxArgsGradient", DY, X, min=-2.0, max=3.0),
        case("FakeQuantWithMinMaxVarsGradient", DY, X, f32(-2), f32(3)),
        case("FakeQuantWithMinMaxVarsPerChannelGradient", DY.T, X.T, -CHANNEL, 2 * CHANNEL),
        case("CombinedNonMaxSuppression", CORNERS[:, :, :1], SCORES, 4, 9, 0.3, 0.6),
        case("CombinedNonMaxSuppression", CORNERS, SCORES, 20, 40, 0.3, 0.2, clip_boxes=False),
        case("CombinedNonMaxSuppression", CORNERS, SCORES, 2, 9, 0.3, 0.9, pad_per_class=True),
        *(
            case(
                "NonMaxSuppressionV5",
                CORNERS[0, :, 0],
                SCORES[0, :, 0] - shift,
                10,
                0.3,
                least,
                0.1,
                pad_to_max_output_size=pad,
            ).but(jit=pad)
            for shift, least, pad in [(0, 0.2, True), (0, 0.2, False), (0.6, -np.inf, True)]
        ),
    ),
]
CASES = QUICK + SLOWER


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, id=c.op, marks=[pytest.mark.long] * (i >= len(QUICK)))
        for i, c in enumerate(CASES)
    ],
)
def test_matches_tensorflow(case):
    check(case)
