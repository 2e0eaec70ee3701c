import numpy as np
import pytest

import onnx2jax
from tests.helpers.onnx_cases import (
    Case,
    assert_case_gradients,
    assert_cases,
    assert_exports,
    run_case,
    run_reference,
)
from tests.helpers.onnx_models import normal

REAL, COMPLEX = normal(2, 5, 12, 1), normal(2, 5, 12, 2)


def dft(x, length=None, axis=-2, **attributes):
    settings = [None if value is None else np.array(value) for value in (length, axis)]
    return Case("DFT", [x, *settings], attributes, fixed=(1, 2))


def transforms():
    return [
        dft(REAL, 7, onesided=1),
        dft(REAL, 7),
        dft(COMPLEX, 8, 1, inverse=1),
        dft(COMPLEX, inverse=1, onesided=1),
        Case("STFT", [REAL[0], np.array(3), normal(5)], {}, fixed=(1,)),
        Case("STFT", [COMPLEX[0], np.array(2), None, np.array(4)], {"onesided": 0}, fixed=(1, 3)),
    ]


def test_transforms():
    assert_cases(transforms(), 20, run_reference)
    flat = Case("STFT", [normal(2, 12), np.array(3), normal(4)], {}, fixed=(1,))
    assert_cases([Case("DFT", [x], {}) for x in (REAL, REAL[:, :1], COMPLEX)] + [flat], 17)


def test_windows_and_the_mel_scale():
    ops = ["HannWindow", "HammingWindow", "BlackmanWindow"]
    cases = [Case(op, [np.array(9)], {"periodic": p}, fixed=(0,)) for op in ops for p in (0, 1)]
    mel = [*map(np.array, (40, 256, 16000)), np.float32(20), np.float32(7600)]
    assert_cases([*cases, Case("MelWeightMatrix", mel, {}, fixed=(0, 1))], 17)


def test_gradients(x64):
    assert_case_gradients(transforms())


def test_symbolic_sizes():
    assert_exports(transforms()[4], {0: "b, n + 5, 1"})


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (dft(COMPLEX, onesided=1), "no one-sided spectrum"),
        (dft(REAL, axis=-1), "cannot be the axis"),
        (dft(normal(2, 4, 3)), "last axis must have size"),
        (Case("STFT", [REAL[0], np.array(0)], {}), "frame_step must be positive"),
        (Case("STFT", [REAL[0], np.array(1), normal(13)], {}), "shorter than one frame"),
    ],
)
def test_bad_inputs(case, message):
    with pytest.raises(onnx2jax.Onnx2JaxError, match=message):
        run_case(case)


def test_the_phase_of_a_steady_signal_is_finite():
    window = np.hanning(21)[:-1].astype(np.float32)
    levels = np.linspace(0.01, 1, 300, dtype=np.float32)[:, None, None]
    case = Case("STFT", [np.tile(levels, (1, 20, 1)), np.array(5), window], {}, fixed=(1, 2))
    spectrum = np.asarray(run_case(case))
    assert spectrum.any(-1).all()
    np.testing.assert_allclose(
        spectrum[:, 0, :, 0], levels[:, 0] * np.fft.rfft(window).real, 0, 2e-6
    )
