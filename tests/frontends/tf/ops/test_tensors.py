"""Operators that make, reshape, slice, gather and scatter tensors."""

import numpy as np
import pytest

from tests.helpers.tf_operator_cases import case, check, complex_normal, each, f32, i32, normal, tf

X, CUBE, ROWS = normal(2, 3), normal(3, 4, 5), normal(5, 2)
V, M = i32([4, 1, 3, 1, 4, 2]), i32([[1, 2, 3], [4, 5, 6]])

SHAPES = [
    *(case(name, CUBE) for name in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")),
    *(case(name, M, out_type=tf.int64) for name in ("Shape", "Size")),
    case("ShapeN", (X, CUBE)),
    *(case(name, X) for name in ("Snapshot", "DeepCopy", "GuaranteeConst", "StopGradient")),
    case("PreventGradient", X).but(oracle=tf.stop_gradient, gradient=None),
    *(case(name, X, message="{x}") for name in ("CheckNumerics", "CheckNumericsV2")),
    case("EnsureShape", X, shape=[None, 3]),
    case("EnsureShape", M, shape=[None, None]),
    case("Reshape", CUBE, [-1, 2, 3]),
    case("Reshape", i32([3]), np.zeros(0, np.int32)).but(jit=False),
    case("Reshape", normal(0, 6), [0, 2, -1]),
    case("ExpandDims", X, -1),
    case("ExpandDims", M, [1]),
    case("Squeeze", normal(1, 3, 1)),
    case("Squeeze", M[None, :, None], squeeze_dims=[-2]),
    case("Transpose", CUBE, [2, 0, 1]),
    case("Transpose", M, [1, 0]),
    case("ConjugateTranspose", complex_normal(2, 3), [1, 0]),
    case("InvertPermutation", i32([2, 0, 3, 1])),
    case("BroadcastTo", X[:, :1], [4, 2, 3]),
    case("BroadcastTo", V, [100, 6]),
    case("BroadcastArgs", i32([2, 1, 0]), i32([4, 1])),
    case("Tile", X, [2, 3]),
    case("Tile", V, [2]),
    case("Concat", -1, (X, normal(2, 1))),
    case("ConcatV2", (X, normal(1, 3), normal(0, 3)), -2),
    case("ConcatV2", (V, [7, 8]), 0),
    case("ConcatV2", (X, X), i32(1)).but(jit=False),
    case("ParallelConcat", (X[:1], X[1:]), shape=[2, 3]).but(oracle=lambda xs: tf.concat(xs, 0)),
    case("Pack", (X, 2 * X), axis=-1),
    case("Pack", (i32(3), 4)),
    case("Unpack", CUBE, num=4, axis=-2),
    case("Unpack", V, num=6),
    case("Split", -2, CUBE, num_split=2),
    case("Split", 0, V, num_split=3),
    case("SplitV", CUBE, [1, -1, 0, 2], -1, num_split=4),
    case("SplitV", V, [4, 2], 0, num_split=2),
    case("ReverseV2", CUBE, [0, -1]),
    case("ReverseV2", V, [0]),
    case("Roll", CUBE, [2, -7, 1], [0, -1, 0]),
    case("Roll", CUBE, i32(3), 1),
    case("Fill", [2, 3], f32(1.5)),
    case("Fill", [3], i32(2)),
    case("Empty", [2, 3], dtype=tf.float32, init=True),
    case("Range", 7, -2, -3),
    case("Range", 0, 1000, 3),
    case("Range", 0.0, 1.0, 0.1),
    # Unlike onnxruntime, TensorFlow finds the length in the type itself.
    case("Range", 0.1, 0.4, 0.1),
    case("Range", -1.3, -4.3, -0.3),
    case("Range", i32(2), i32(2), i32(1)).but(jit=False),
    case("LinSpace", f32(-1), f32(2), 7).but(gradient="differences"),
    case("LinSpace", 3.0, 2.0, 1),
]


def strided(x, begin, end, strides=None, /, **masks):
    masks = {f"{name}_mask": bits for name, bits in masks.items()}
    return case("StridedSlice", x, begin, end, strides or [1] * len(begin), **masks)


SLICES = [
    case("Slice", CUBE, [1, 0, 2], [2, -1, 0]),
    case("Slice", CUBE, i32([1, 0, 2]), [2, 4, 2]),
    case("Slice", CUBE, i32([1, 1, 2]), [2, -1, 2]).but(jit=False),
    case("Slice", V, [2], [-1]),
    strided(CUBE, [1, -3], [9, -1]),
    strided(CUBE, [2, -1, 9], [0, -9, 0], [-1, -2, -3]),
    strided(CUBE, [1, 1, 1], [2, 2, 2], [1, -1, 2], begin=0b011, end=0b110),
    strided(CUBE, [0, 0, -1], [0, 0, 0], new_axis=0b001, ellipsis=0b010, shrink_axis=0b100),
    strided(CUBE, [1, 0, 0, 1], [2, 0, 0, 4], [1, 1, 1, 2], ellipsis=0b10, new_axis=0b100),
    strided(CUBE, [1, 2], [2, 3], new_axis=0b01, shrink_axis=0b11),
    strided(CUBE, [2], [1]),
    strided(CUBE, i32([0, -2]), i32([0, -1]), begin=1, end=1, shrink_axis=0b10),
    strided(CUBE, i32([1, 0, 0, 3]), i32([2, 0, 0, 4]), new_axis=2, ellipsis=4, shrink_axis=9),
    strided(CUBE, i32([1, 0]), i32([3, 3])).but(jit=False),
    strided(V, [-1], [0], shrink_axis=1),
    strided(V, [0], [0], [-2], begin=1, end=1),
    case(
        "TensorStridedSliceUpdate", CUBE, [1, 0], [2, 4], [1, 2], normal(2, 5), shrink_axis_mask=1
    ),
    case("Pad", X, [[1, 0], [2, 3]]),
    case("Pad", V, [[1, 2]]),
    case("PadV2", X, [[0, 1], [1, 0]], 2.5),
    case("PadV2", X, [[0, 1], [1, 0]], f32(2.5)).but(gradient="differences"),
    case("MirrorPad", X, [[1, 0], [2, 2]], mode="REFLECT"),
    case("MirrorPad", X, [[2, 1], [0, 3]], mode="SYMMETRIC"),
]

ALIGNMENTS = ["RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"]
DIAGONALS = [
    case("MatrixBandPart", CUBE, 1, -1),
    case("MatrixBandPart", CUBE > 0, i32(-1), i32(0)),
    case("BatchMatrixBandPart", CUBE, 0, 2).but(built_as="MatrixBandPart"),
    case("MatrixDiagV3", X, 1, -1, -1, 9.0),
    case("MatrixDiagV3", X, -1, -1, 5, 0.0).but(gradient="differences"),
    case("MatrixDiagV3", normal(2, 4, 3), [-1, 2], 3, 4, 9.0, align="LEFT_RIGHT"),
    case("MatrixSetDiagV3", CUBE, normal(3, 3), -1),
    *(case("MatrixSetDiagV3", CUBE, normal(3, 6, 4), [-2, 3], align=a) for a in ALIGNMENTS[:2]),
    *(case("MatrixDiagPartV3", CUBE, [-2, 3], 9.0, align=a) for a in ALIGNMENTS),
    case("MatrixDiagPartV3", CUBE, 2, 0.0),
    case("MatrixSetDiag", CUBE, normal(3, 4)),
    case("MatrixDiag", X),
    case("MatrixDiagPart", CUBE),
    case("Diag", X),
    case("DiagPart", normal(2, 3, 2, 3)),
]

POINTS = i32([[2, 1], [0, 3], [2, 1]])
HOT = i32([[0, 2, -1], [3, 1, -7]])
GATHERS = [
    case("Gather", ROWS, i32([[4, 0], [4, 1]])),
    case("GatherV2", CUBE, i32(2), -1),
    case("GatherV2", V, i32([5, 0]), 0),
    case("GatherV2", CUBE, i32([[0, 4], [1, 1], [3, 2]]), 2, batch_dims=1),
    case("GatherV2", CUBE, i32([[0, 3], [1, 1], [3, 2]]), 1, batch_dims=-1).but(
        gradient="differences"
    ),
    case("GatherNd", CUBE, POINTS),
    case("GatherNd", X, np.zeros((2, 0), np.int32)).but(gradient="differences"),
    case("GatherNd", X, i32([[1, 2], [-1, 0], [0, 3]]), bad_indices_policy="IGNORE"),
    *(case("OneHot", HOT, 3, 1.5, -1.0, axis=axis) for axis in (-1, 0, 1, 2)),
    case("OneHot", HOT, 3, f32(np.inf), f32(0)).but(gradient=None),
    case("OneHot", HOT, 3, f32(2), f32(1)).but(gradient="differences"),
    case("OneHot", np.array([0, 255, 7], np.uint8), 300, True, False),
    case("OneHot", np.int64(1), 2, np.int8(5), np.int8(-1)),
    case("OneHot", HOT, 0, 1, 0),
    *(case("OneHot", HOT, 3, t(2), t(1)).but(gradient=None) for t in (np.float16, np.complex64)),
    case("ReverseSequence", CUBE, i32([2, 0, 4]), seq_dim=1),
    case("ReverseSequence", CUBE, i32([2, 0, 3, 1, 3]), seq_dim=0, batch_dim=2),
    case("UnravelIndex", V, i32([2, 3])),
    case("UnravelIndex", i32(22), [7, 6]),
]

IDS, SORTED_IDS = i32([3, 0, -1, 3, 0]), [0, 0, 2, 2, 2]
TIES = f32([[1, 0], [2, -2], [5, 5], [1, 3], [-4, 0]])
REDUCERS = ["Sum", "Prod", "Min", "Max"]
SCATTERS = [
    case("ScatterNd", POINTS, normal(3, 5), [3, 4, 5]),
    case("ScatterNd", i32([[1], [-1], [7]]), normal(3), [4], bad_indices_policy="IGNORE").but(
        gradient="differences"
    ),
    case("TensorScatterUpdate", CUBE, POINTS[:2], normal(2, 5)),
    case("TensorScatterUpdate", CUBE, POINTS, normal(3, 5)).but(gradient="differences"),
    *(
        case(f"TensorScatter{name}", CUBE, POINTS, normal(3, 5))
        for name in ("Add", "Sub", "Min", "Max")
    ),
    case("SparseToDense", POINTS[1:], [3, 4], normal(2), f32(9)),
    case("SparseToDense", i32([1, 3]), [5], 2, 0),
    *(
        case(f"Inplace{name}", ROWS, i32([3, -1]), normal(2, 2))
        for name in ("Update", "Add", "Sub")
    ),
    *(case(f"UnsortedSegment{name}", TIES, IDS, 5) for name in REDUCERS),
    case("UnsortedSegmentMax", M, M % 2, 3),
    *(case(f"Segment{name}", TIES + 0.5, SORTED_IDS) for name in [*REDUCERS, "Mean"]),
    case("SegmentMean", ROWS, i32(SORTED_IDS)).but(jit=False),
    case("SegmentMean", -V[:5], SORTED_IDS),
    case("Bincount", M, 5, np.zeros(0, np.int32)),
    case("Bincount", V, 6, normal(6)).but(gradient="differences"),
    case("DenseBincount", M % 2, 3, X).but(gradient="differences"),
    case("DenseBincount", V, 4, np.zeros(0, np.int32), binary_output=True),
    case("DynamicStitch", ([[3, 0]], 2, [1]), (normal(1, 2, 3), normal(3), normal(1, 3))),
    case("DynamicStitch", ([0, 1, 2], [1]), (V[:3], i32([9]))),
    case("ParallelDynamicStitch", (i32([2, 0]), [1]), (X, normal(1, 3))).but(jit=False),
]

BOXES = f32([[0, 0, 1, 1], [0, 0.1, 1, 1.1], [1, 0.9, 0, -0.1], [0, 3, 1, 4], [5, 5, 5, 5]])
SCORES = f32([0.75, 0.9, 0.6, 0.95, 0.3])
SELECTIONS = [
    selection.but(jit=False)
    for selection in [
        case("Where", M % 2 == 0),
        case("Where", f32([0, 1.5, -2])),
        case("Where", np.zeros((0, 2), bool)),
        case("Unique", V),
        case("Unique", f32([2, 1, 2]), out_idx=tf.int64).but(gradient=None),
        case("UniqueWithCounts", V),
        case("UniqueWithCounts", f32([np.nan, -0.0, 1, np.nan, 0])).but(gradient=None),
        case("ListDiff", V, i32([1, 9])),
        case("DynamicPartition", ROWS, i32([2, 0, 2, 0, 0]), num_partitions=3),
        case("NonMaxSuppressionV2", BOXES, SCORES, 4, 0.5),
        case("NonMaxSuppressionV3", BOXES, SCORES, i32(9), 0.5, 0.3),
        case("NonMaxSuppressionV4", BOXES, SCORES, 2, 0.5, 0.0),
        case("NonMaxSuppressionV5", BOXES, SCORES, 9, 0.7, 0.1, 0.0).but(gradient=None),
    ]
] + [
    case("DynamicPartition", X, [[0, 1, 1], [1, 0, 1]], num_partitions=2),
    case("NonMaxSuppressionV4", BOXES, SCORES, 7, 0.5, 0.0, pad_to_max_output_size=True),
]

CASES = SHAPES + SLICES + DIAGONALS + GATHERS + SCATTERS + SELECTIONS


@each(CASES)
@pytest.mark.sampled(8)
def test_matches_tensorflow(case):
    check(case)
