"""Long Fourier transforms against NumPy's. The onnx package's own cases are all short."""

import numpy as np
import pytest

import mgrt
from mgrt.onnx.converters.signals import dft

rng = np.random.default_rng(0)


def compiled(length=None, **kind):
    return mgrt.compile(lambda x: dft(x, length and [length], **kind), device="cpu")


def check(found, expected, tolerance=2e-6):
    found = found @ [1, 1j][: found.shape[-1]]
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("length", [67, 257, 400, 37 * 41, 2 * 509, 1 << 16])
def test_a_complex_transform_and_its_inverse(length):
    x = rng.standard_normal((2, length, 2), np.float32)
    check(compiled()(x), np.fft.fft(x @ [1, 1j]))
    if length < 1000:
        check(compiled(inverse=1)(x.astype(np.float64)), np.fft.ifft(x @ [1, 1j]), 1e-13)


@pytest.mark.parametrize(("given", "length"), [(300, 513), (700, 512)])
def test_real_signals_are_cut_or_filled_to_the_length(given, length):
    x = rng.standard_normal((3, given, 2), np.float32)
    check(compiled(length, onesided=1)(x[..., :1]), np.fft.rfft(x[..., 0], length))
    check(compiled(length, onesided=1, inverse=1)(x), np.fft.irfft(x @ [1, 1j], length))


def test_lengths_that_change_share_a_program_within_a_factor_of_two():
    transform, programs = compiled(), set()
    for length in (600, 700, 1024, 513, 100):
        x = rng.standard_normal((1, length, 1), np.float32)
        check(transform(x), np.fft.fft(x[..., 0]))
        programs.add(transform.executable(x).ops)
    assert len(programs) == 3
