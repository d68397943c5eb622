"""What was recorded with the HSR, pixel for pixel, and steers the denoising of its maps.

An image, such as the HAADF, is a further map for block matching. Its values never enter the Wiener
filter, so it cannot transfer its contrast to a map. The maps of a second detector are regressors.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from .._utils.images import fill_from_nearest
from .._utils.linalg import compute_principal_axes
from .._utils.statistics import FLOAT32_PRECISION, compute_second_differences, estimate_robust_std
from .._utils.typing import Array
from ..denoising.subband_wiener import denoise_subbands

GUIDE_WEIGHT = 1.7  # The guide is far less noisy than the maps that it resembles.
MIN_EXPLAINED_FRACTION = 0.1  # of the guide's detail, by the maps


@dataclass(frozen=True)
class Guide:
    image: Array | None = None  # map_shape
    maps: Array | None = None  # (count, *map_shape), with little noise


def standardise_maps(maps: Array, valid: Array, error: float = 0.0) -> Array | None:
    """Orthogonal maps of unit variance that span what `maps` hold beyond their RMS `error`."""
    flat = fill_from_nearest(maps, valid).reshape(len(maps), -1).astype(float)
    flat -= flat.mean(1, keepdims=True)
    powers, axes = compute_principal_axes(flat)
    is_kept = powers > FLOAT32_PRECISION**2 * (
        powers[0] + np.square(maps[:, valid], dtype=float).sum()
    )
    is_kept &= powers > error**2 * flat.shape[1]
    if not is_kept.any():
        return None
    standardised = axes[is_kept] @ flat / np.sqrt(powers[is_kept, None] / flat.shape[1])
    return standardised.reshape(-1, *valid.shape).astype(np.float32)


def prepare_guide(image: Array, maps: Array) -> Array | None:
    """The denoised `image`, scaled by its regression on `maps`; None if they are unrelated."""
    image = fill_from_nearest(image[None], np.isfinite(image))[0]
    stack = np.concatenate([maps, image[None]])
    details = np.subtract(*(ndimage.gaussian_filter(stack, std, axes=(-2, -1)) for std in (1, 3)))
    map_details = details[:-1].reshape(len(maps), -1)
    guide_detail = details[-1].ravel()
    power = guide_detail @ guide_detail
    fitted = np.linalg.lstsq(map_details.T, guide_detail)[0] @ map_details
    if not fitted @ fitted > MIN_EXPLAINED_FRACTION * power:
        return None
    differences = image
    for axis in (axis for axis in (-2, -1) if image.shape[axis] > 2):
        differences = compute_second_differences(differences, axis)
    frames = (image - image.mean()).reshape(-1, *image.shape[-2:])
    denoised = denoise_subbands(frames, estimate_robust_std(differences) ** 2).reshape(image.shape)
    slope = np.linalg.norm(map_details @ guide_detail / power)
    return (GUIDE_WEIGHT * slope * denoised).astype(np.float32)
