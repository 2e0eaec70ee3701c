"""Elementwise operators, reductions, linear algebra and Fourier transforms."""

import jax
import numpy as np
import pytest

from onnx2jax.frontends.tf.registry import op
from tests.helpers.precisions import product_precisions
from tests.helpers.tf_operator_cases import (
    Comparison,
    case,
    check,
    complex_normal,
    each,
    f32,
    i32,
    normal,
    tf,
    uniform,
)

X, Y, Z = normal(2, 3), normal(3, seed=1), complex_normal(2, 3)
CUBE = normal(2, 3, 4)
UNIT, POSITIVE = uniform(-0.9, 0.9, 2, 3), uniform(1.1, 4, 2, 3)
KINKS = f32([-100, -6, -1.5, -0.5, 0, 0.5, 1, 2.5, 6, 100])
ODD = f32([0, 1.5, np.inf, -np.inf, np.nan])
TIED = f32([[1, 3, 3], [0, 0, 2]])
A, B = i32([7, -7, 7, -7, 6, 0, 3]), i32([2, 2, -2, -2, -3, 5, 3])
P, Q = np.array([True, True, False, False]), np.array([True, False, True, False])


def alike(names, *inputs, **attributes):
    return [case(name, *inputs, **attributes) for name in names.split()]


ELEMENTWISE = [
    *alike("Add AddV2 Sub Mul Div RealDiv SquaredDifference Atan2 Complex", X, Y),
    *alike("AddV2 Sub Mul Div TruncateDiv FloorDiv FloorMod Mod TruncateMod", A, B),
    *alike("Maximum Minimum SquaredDifference BitwiseAnd BitwiseOr BitwiseXor", A, B),
    *alike("Equal NotEqual Greater GreaterEqual Less LessEqual", A, B),
    *alike(
        "FloorDiv FloorMod Mod TruncateDiv", f32([[7.5, -7.5, 1], [-0.5, 4.5, -5]]), f32([2, -2, 3])
    ),
    *alike("Maximum Minimum", TIED, f32([1, 2, 3])),
    case("Maximum", ODD, ODD[::-1]).but(gradient=None),
    *alike("Mul RealDiv", Z, complex_normal(3)),
    # TensorFlow's gradient forgets that the complex result is a squared magnitude.
    case("SquaredDifference", Z, complex_normal(3)),
    *alike("FloorDiv FloorMod TruncateDiv", f32([1, 6, 0.5, -1]), f32([0.1, 0.2, 0.1, 0.1])),
    case("FloorDiv", np.float16([1, 6, 0.5]), np.float16([0.1001, 0.2001, 0.1001])),
    *alike("Abs Neg Sign Square Invert PopulationCount", A),
    *alike("Abs Neg Sign Square Ceil Floor Rint Round", KINKS),
    *alike("Relu Relu6 LeakyRelu Elu Selu Sigmoid Tanh Softplus Softsign", KINKS),
    *alike("Relu Relu6", A),
    case("LeakyRelu", KINKS, alpha=1.5),
    *alike("Acos Asin Atanh Erfinv Log1p", UNIT),
    *alike("Acosh Digamma Lgamma Log Sqrt Rsqrt", POSITIVE),
    *alike("Asinh Atan Cos Cosh Sin Sinh Tan Erf Erfc Exp Expm1 Inv Reciprocal", X),
    *alike("BesselI0 BesselI1 BesselI0e BesselI1e FresnelCos FresnelSin", 2 * X),
    case("Ndtri", np.abs(UNIT)),
    *alike("Igamma Igammac", POSITIVE, uniform(0.2, 5, 3)),
    case("Zeta", [2.0, 3.0, 1.5], POSITIVE),
    case("Betainc", POSITIVE.tolist(), 2.0, np.abs(UNIT)),
    *alike("IsFinite IsInf IsNan", ODD),
    *alike("Angle ComplexAbs Conj Real Imag Exp", Z),
    # TensorFlow takes a complex sign to be as flat as a real one.
    case("Sign", Z),
    case("Sign", np.complex64([0])),
    case("DivNoNan", X, f32([0, 2, -1])),
    case("MulNoNan", X, f32([0, 2, -1])),
    case("MulNoNan", f32([np.inf, np.nan, 2, 3]), [0.0, 0.0, 0.0, 4.0]),
    *alike("Xlogy Xlog1py Xdivy", POSITIVE, uniform(0.5, 2, 3)),
    *alike("Xlogy Xlog1py Xdivy", [0.0, 0.0, 2.0], f32([0, -1, 3])),
    case("Pow", f32([-2, -2, 0, 0.5, 3]), f32([2, 3, 2, -1.5, 0.5])),
    *(case("Pow", X, exponent) for exponent in (2.0, -3.0, [1.0, 2.0, 3.0])),
    case("Pow", POSITIVE, 0.5),
    case("Pow", A, np.abs(B)),
    *alike("LogicalAnd LogicalOr Equal", P, Q),
    case("LogicalNot", P),
    *alike("LeftShift RightShift", A, i32([0, 1, 2, -1, 40, 3, 31])),
    *alike("Equal NotEqual", A, A[:2], incompatible_shape_error=False),
    case("ApproximateEqual", X, X + f32([0, 5e-6, 1e-3])),
    case("ApproximateEqual", X, X + f32([0, 0.05, 1]), tolerance=0.1),
    case("AddN", (X, 2 * X, UNIT)),
    case("AccumulateNV2", (X, UNIT), shape=[2, 3]).but(oracle=lambda xs: xs[0] + xs[1]),
    case("ClipByValue", KINKS, f32(-1.2), f32(2)),
    case("ClipByValue", A, i32(-3), i32(5)),
    case("Select", P[1:3], X, UNIT),
    case("Select", X > 0, X, UNIT),
    case("Select", np.True_, A, B),
    case("SelectV2", P[1:], X, f32(2)),
    case("SelectV2", A > 0, A, B),
    *(case("Cast", KINKS, DstT=t) for t in (tf.int32, tf.int64, tf.bool, tf.complex64)),
    *(case("Cast", A, DstT=t) for t in (tf.float32, tf.uint8, tf.int64)),
    case("Cast", Z, DstT=tf.float32),
    *(
        case("Cast", X, DstT=t, Truncate=cut)
        for t in (tf.float16, tf.bfloat16)
        for cut in (False, True)
    ),
    *(case("Bitcast", A, type=t) for t in (tf.float32, tf.uint8)),
    case("Bitcast", np.arange(8, dtype=np.uint8).reshape(2, 4), type=tf.int32),
    case("Bitcast", Z, type=tf.float32).but(gradient=None),
    case("Bitcast", normal(3, 2), type=tf.complex64).but(gradient=None),
]

REDUCTIONS = [
    *alike("Sum Prod Mean Max Min EuclideanNorm", CUBE, [0, -1]),
    *alike("Sum Mean Max", CUBE, 1, keep_dims=True),
    *alike("Sum Prod Mean Max Min", i32([[7, -8, -3], [2, 4, 5]]), 1),
    *alike("Max Min Prod", TIED, 1),
    case("Sum", X, np.zeros(0, np.int32)).but(jit=False),
    *(c.but(gradient=None) for c in alike("Max Min Sum Prod", normal(2, 0), 1)),
    case("Mean", np.full(5000, 100, np.float16), 0).but(
        oracle=lambda x, axis: tf.cast(tf.reduce_mean(tf.cast(x, tf.float32)), tf.float16),
        tolerance=1e-3,
    ),
    *alike("All Any", np.stack([P, Q]), 0),
    *alike("All Any", P, [0], keep_dims=True),
    *alike("ArgMax ArgMin", TIED, -1),
    case("ArgMax", CUBE, 1, output_type=tf.int32),
    *alike("Cumsum Cumprod CumulativeLogsumexp", CUBE, -2),
    *alike("Cumsum Cumprod", CUBE, 2, exclusive=True),
    *alike("Cumsum Cumprod", CUBE, 1, exclusive=True, reverse=True),
    case("Cumsum", A, 0, reverse=True),
    *alike("ArgMax ArgMin", f32([[np.nan, 1, 3], [2, np.nan, 1], [-0.0, 0, -0.0]]), 1),
    case("TopKV2", TIED, 2),
    case("TopKV2", f32([-0.0, 0, -1, -0.0, 0]), 3),
    case("TopKV2", A, 3, index_type=tf.int64),
    case("InTopKV2", f32([[1, 3, 3], [0, 0, 2], [1, 2, 3], [1, np.nan, 0]]), i32([2, 0, 5, 0]), 1),
    *alike("LowerBound UpperBound", np.sort(TIED), f32([[3, 0], [0, 5]])),
    *alike("LowerBound UpperBound", f32([[-1, -0.0, 0, -0.0, 1]]), f32([[0, -0.0, np.nan]])),
    case("Bucketize", KINKS, boundaries=[-1.5, 0, 7]),
    *alike("Softmax LogSoftmax", CUBE * f32([1, 1, 1, 100])),
    case("L2Loss", CUBE),
    case("SoftmaxCrossEntropyWithLogits", X, [[0.2, 0.3, 0.5], [0.0, 1.0, 0.0]]),
    case("SparseSoftmaxCrossEntropyWithLogits", X, i32([2, 0])),
]

SQUARE = normal(2, 3, 3) + 3 * np.eye(3, dtype=np.float32)
DEFINITE = SQUARE @ SQUARE.mT
LINEAR_ALGEBRA = [
    case("MatMul", X, normal(3, 4)),
    case("MatMul", Z, complex_normal(4, 2), transpose_a=True, transpose_b=True),
    case("BatchMatMul", CUBE, CUBE, adj_x=True),
    case("BatchMatMulV2", complex_normal(2, 1, 3, 4), complex_normal(3, 2, 4), adj_y=True),
    case("BatchMatMulV3", CUBE, normal(4, 2), Tout=tf.float32),
    case("BatchMatMulV3", (30 * X).astype(np.int8), (30 * X.T).astype(np.int8), Tout=tf.int32),
    case("Einsum", (CUBE, normal(4, 2, 5)), equation="...c,cde->...ed"),
    case("Einsum", (SQUARE,), equation="bii->ib"),
    case("Einsum", (CUBE,), equation="...i->i...i"),
    case("Cross", X, UNIT),
    case("Cholesky", DEFINITE + np.triu(SQUARE, 1)),
    case("SelfAdjointEigV2", SQUARE).but(view=abs),
    case("SelfAdjointEigV2", SQUARE, compute_v=False).but(outputs=1),
    case("Eig", complex_normal(2, 3, 3), Tout=tf.complex64).but(view=abs),
    # TensorFlow's kernel leaves the eigenvalues of a real matrix unsorted.
    case("Eig", DEFINITE, compute_v=False, Tout=tf.complex64).but(
        outputs=1, oracle=lambda x: tf.linalg.eigvals(tf.cast(x, tf.complex64))
    ),
    case("Qr", normal(2, 4, 3)).but(view=abs),
    case("Qr", normal(4, 3), full_matrices=True).but(view=abs, gradient=None),
    case("Svd", CUBE).but(view=abs),
    case("Svd", CUBE, full_matrices=True).but(view=abs, gradient=None),
    case("Svd", CUBE, compute_uv=False).but(outputs=1),
    case("MatrixTriangularSolve", SQUARE, normal(3, 2)),
    case("MatrixTriangularSolve", SQUARE[0], CUBE, lower=False, adjoint=True),
    case("MatrixSolve", SQUARE, CUBE, adjoint=True),
    case("MatrixInverse", SQUARE, adjoint=True),
    case("MatrixDeterminant", SQUARE),
    case("LogMatrixDeterminant", -SQUARE),
]

FOURIER = [
    *alike("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D", complex_normal(2, 2, 3, 4)),
    case("RFFT", CUBE, [4]),
    case("RFFT", CUBE, [3]).but(gradient="differences"),
    case("RFFT2D", CUBE, [3, 4]),
    case("RFFT3D", CUBE, [2, 3, 4]),
    case("IRFFT", np.fft.rfft(CUBE), [4]),
    case("IRFFT", Z, [5]),
    case("IRFFT2D", np.fft.rfft2(CUBE), [3, 4]),
    case("IRFFT3D", np.fft.rfftn(CUBE), [2, 3, 4]),
]

CASES = ELEMENTWISE + REDUCTIONS + LINEAR_ALGEBRA + FOURIER


@each(CASES)
@pytest.mark.sampled(8)
def test_matches_tensorflow(case):
    check(case)


@each([c for c in LINEAR_ALGEBRA if c.gradient and not op.find(c.op).product])
def test_decompositions_and_solvers_ask_for_the_highest_precision(case):
    comparison = Comparison(case)
    comparison.session.close()
    feeds = {placeholder.name: x for placeholder, x in comparison.feeds.items()}
    gradient = jax.grad(lambda feeds: sum(abs(y).sum() for y in comparison.ours(feeds)))
    assert all(product_precisions(gradient, feeds))
