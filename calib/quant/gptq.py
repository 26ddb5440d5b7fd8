"""GPTQ (Frantar et al., 2022): round one input's weights, and let the inputs that are left make up for it."""

import numpy as np
import torch
from torch import Tensor

from deixis.calib.quant.quantize import (
    FP4_MAX,
    FP8_MAX,
    QuantizationScheme,
    Quantized,
    as_bits,
    fp8_steps,
    largest,
    round_to_nearest,
    tensor_scale,
)
from deixis.runtime.types import Floats

_DAMPING = 0.01
_LOUDEST = 1000
"""Times the usual input's mean square. Making up for a louder one's error would wreck the other weights."""
_BATCH, _SLICE = 128, 8192
"""The inputs between two updates of the rest, and the outputs that are rounded together."""
_SHRINKS = (0.95, 0.9, 0.85, 0.8, 0.75, 0.7)


def gptq(matrix: Floats, hessian: Tensor, scheme: QuantizationScheme) -> tuple[Quantized, Floats]:
    """The rounded matrix, and each output's mean squared error. `hessian` is the inputs' mean outer product.

    The loudest inputs go first. The scales are fixed beforehand, so the stored layout needs no permutation.
    It runs on the Hessian's device.
    """
    order = hessian.diagonal().argsort(descending=True, stable=True)
    feedback, parts = _feedback(hessian, order), []
    unit = tensor_scale(largest(matrix, 0).max() / FP4_MAX) if scheme.nvfp4 else 0
    for start in range(0, matrix.shape[1], _SLICE):
        columns = np.ascontiguousarray(matrix[:, start : start + _SLICE])
        weights = torch.from_numpy(columns).to(hessian.device)
        candidates = [torch.from_numpy(each).to(hessian.device) for each in _scales(columns, scheme, unit)]
        scales = _best_scales(weights, candidates, hessian.diagonal(), scheme)
        steps = _round(weights, feedback, order, scales.float(), scheme)
        errors = (steps.unflatten(0, (len(scales), -1)) * scales[:, None]).flatten(0, 1).sub_(weights)
        squares = (hessian @ errors).mul_(errors).sum(0)
        parts.append((as_bits(steps.cpu().numpy(), scheme), scales.cpu().numpy(), squares.cpu().numpy()))
    values, all_scales, all_squares = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
    return Quantized(values, all_scales), all_squares


def _snap(steps: Tensor, scheme: QuantizationScheme) -> Tensor:
    if scheme.nvfp4:  # Its steps are 0.5 up to 2, then 1 up to 4, and then 2.
        step = steps.clamp_(-FP4_MAX, FP4_MAX).abs().clamp_(min=1).log2_().floor_().sub_(1).exp2_()
        return steps.div_(step).round_().mul_(step)
    if scheme.floating:
        return steps.clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()
    return steps.round_().clamp_(-(2 ** (scheme.bits - 1)), 2 ** (scheme.bits - 1) - 1)


def _scales(columns: Floats, scheme: QuantizationScheme, unit: float) -> list[np.ndarray]:
    """Those to try. With few bits, clipping a block's largest weight can cost less than its coarse steps."""
    if scheme.nvfp4 and scheme.block:
        exact = largest(columns.reshape(-1, scheme.block, columns.shape[1]), 1) / FP4_MAX
        return [fp8_steps(exact * shrink, unit) for shrink in (1, *_SHRINKS[:3])]
    widest = round_to_nearest(columns.copy(), scheme).scales
    shrunk = (widest.astype(np.float32) * shrink for shrink in _SHRINKS if scheme.bits == 4)
    return [widest, *(each.astype(widest.dtype) for each in shrunk)]


def _best_scales(
    weights: Tensor, candidates: list[Tensor], importance: Tensor, scheme: QuantizationScheme
) -> Tensor:
    best, *others = candidates
    if not others:
        return best
    blocks, shares = weights.unflatten(0, (len(best), -1)), importance.reshape(len(best), -1, 1)

    def error(scales: Tensor) -> Tensor:
        wide = scales.float()[:, None]
        return _snap(blocks / wide, scheme).mul_(wide).sub_(blocks).square_().mul_(shares).sum(1)

    least = error(best)
    for scales in others:
        found = error(scales)
        best, least = torch.where(found < least, scales, best), torch.minimum(found, least)
    return best


def _round(
    weights: Tensor, feedback: Tensor, order: Tensor, scales: Tensor, scheme: QuantizationScheme
) -> Tensor:
    """In units of the scales."""
    work, owners = weights[order], (order // (len(weights) // len(scales))).tolist()
    for start in range(0, len(work), _BATCH):
        stop = min(start + _BATCH, len(work))
        errors = weights[order[start:stop]]
        for at in range(start, stop):
            scale, row = scales[owners[at]], work[at]
            row.copy_(_snap(row.addmv_(errors[: at - start].T, feedback[start:at, at]).div_(scale), scheme))
            errors[at - start].addcmul_(row, scale, value=-1)
        work[stop:].addmm_(feedback[start:stop, stop:].T, errors)
    return work[order.argsort()]


def _feedback(hessian: Tensor, order: Tensor) -> Tensor:
    """The unit upper triangle U of the Hessian U D Uᵀ. It spares GPTQ an inverse (Chee et al., 2023)."""
    backwards = order.flip(0)
    damped = hessian[backwards[:, None], backwards]
    diagonal = damped.diagonal()
    usual = diagonal[diagonal > 0].median().nan_to_num(1)
    tamed = (_LOUDEST * usual / diagonal).clamp_(max=1).sqrt_()
    damped.mul_(tamed).mul_(tamed[:, None])
    diagonal += _DAMPING * (diagonal + usual)
    lower = torch.linalg.cholesky(damped)
    del damped, diagonal
    return lower.div_(lower.diagonal().clone()).flip(0, 1)
