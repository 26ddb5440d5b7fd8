import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from deixis.calib.quant.activations import input_scale
from deixis.calib.quant.quantize import QuantizationScheme, quantize, smoothing


@given(
    st.integers(0, 999),
    st.sampled_from([4, 7, 8]),
    st.sampled_from([np.float16, np.float32]),
    st.integers(-9, 3),
)
def test_rounding_is_within_half_a_step(seed, bits, scale_type, exponent):
    matrix = (np.random.default_rng(seed).standard_t(3, (64, 5)) * 10.0**exponent).astype(np.float32)
    matrix[:32, 0] = 0
    result = quantize(matrix, bits, 32, scale_type)
    steps = result.scales.astype(np.float32).repeat(32, 0)
    assert (steps > 0).all()
    assert -(2 ** (bits - 1)) <= result.values.min() <= result.values.max() < 2 ** (bits - 1)
    assert (np.abs(result.values * steps - matrix) <= steps * 0.5001).all()


def test_smoothing_tames_a_loud_channel_and_survives_a_dead_one():
    ranges = np.array([0, 1, 1, 1, 400], np.float32)
    factors = smoothing(np.ones((5, 3), np.float32), ranges)
    assert np.isfinite(1 / factors).all() and (ranges / factors).max() == 20


@given(st.floats(1e-3, 1e4))
def test_an_activations_scale_takes_its_peak_to_the_top_of_the_range_and_no_further(peak):
    """A float has a headroom of 4."""
    for floating, top in ((False, 127), (True, 448 / 4)):
        scale = input_scale(np.array(peak), QuantizationScheme(8, None, np.float32, floating=floating))
        assert 0.99 * top < peak / float(scale) <= top
