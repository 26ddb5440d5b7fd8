import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deixis.calib.quant.gptq import gptq
from deixis.calib.quant.quantize import QuantizationScheme, round_to_nearest
from deixis.calib.stats.hessians import position_weights

SCHEMES = [
    QuantizationScheme(4, 32),
    QuantizationScheme(8, 32),
    QuantizationScheme(8, None, np.float32),
    QuantizationScheme(8, floating=True),
    QuantizationScheme(4, 16, np.float32, floating=True),
]


def restored(rounded, scheme):
    floats = ml_dtypes.float4_e2m1fn if scheme.nvfp4 else ml_dtypes.float8_e4m3fn
    values = rounded.values.view(floats if scheme.floating else np.int8).astype(np.float32)
    return values * rounded.scales.astype(np.float32).repeat(len(values) // len(rounded.scales), 0)


def problem(seed, rows=400, inputs=160):
    rng = np.random.default_rng(seed)
    seen = rng.standard_normal((rows, 20)) @ rng.standard_normal((20, inputs))
    seen = (seen + rng.standard_normal(seen.shape)).astype(np.float32)
    return seen, rng.standard_normal((inputs, 12), np.float32)


@given(st.integers(0, 999), st.sampled_from(SCHEMES))
def test_it_beats_plain_rounding_and_reports_its_true_error(seed, scheme):
    seen, matrix = problem(seed)
    rounded, reported = gptq(matrix, torch.from_numpy(seen.T @ seen / len(seen)), scheme)
    ours, plain = (
        ((seen @ (restored(each, scheme) - matrix)) ** 2).mean(0)
        for each in (rounded, round_to_nearest(matrix.copy(), scheme))
    )
    assert ours.sum() < plain.sum() / 2 and reported == pytest.approx(ours, rel=0.01)
    assert (rounded.scales > 0).all() and (
        scheme.bits > 4 or scheme.floating or -8 <= rounded.values.min() <= rounded.values.max() < 8
    )


def test_it_equals_the_papers_own_update():
    """Each error is spread by a row of the inverse, from which that input is then eliminated."""
    seen, matrix = problem(0)
    hessian = (seen.T @ seen / len(seen)).astype(np.float64)
    rounded, _ = gptq(matrix, torch.from_numpy(hessian).float(), QuantizationScheme(8, None, np.float32))
    diagonal, (scale,) = hessian.diagonal(), rounded.scales
    inverse, work = (
        np.linalg.inv(hessian + np.diag(0.01 * (diagonal + np.median(diagonal)))),
        matrix.astype(float),
    )
    expected = np.zeros(matrix.shape)
    for at in np.argsort(-diagonal):
        expected[at] = np.rint(work[at] / scale).clip(-128, 127)
        work -= np.outer(inverse[at] / inverse[at, at], work[at] - expected[at] * scale)
        inverse -= np.outer(inverse[at], inverse[at]) / inverse[at, at]
    assert (rounded.values == expected).all(0).mean() > 0.7  # A near tie changes the rest of its output.


@pytest.mark.parametrize("scheme", SCHEMES)
def test_dead_inputs_a_loud_one_and_too_few_rows_do_no_harm(scheme):
    seen, matrix = problem(1, rows=5)
    seen[:, :100], matrix[:, 0] = 0, 0
    seen[0, -1] = 1e4
    rounded, _ = gptq(matrix, torch.from_numpy(seen.T @ seen), scheme)
    assert np.linalg.norm(restored(rounded, scheme) - matrix) < 0.2 * np.linalg.norm(matrix)


def test_a_few_hand_tokens_weigh_as_much_as_thousands_of_visual_ones():
    kinds = np.repeat([-1, -2, 0], [5000, 3, 40])
    weights = position_weights(kinds, np.zeros(len(kinds), np.float32))
    assert [weights[kinds == kind].sum() for kind in (-1, -2, 0)] == pytest.approx([1 / 3] * 3)
    gradients = np.eye(1, len(kinds), 7, np.float32)[0]
    assert position_weights(kinds, gradients)[7] == pytest.approx(0.5, abs=0.001)
