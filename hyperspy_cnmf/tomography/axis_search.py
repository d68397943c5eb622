"""The direction of the tilt axis, over the full range, from the common line of the projections.

All tilts share the line of their Fourier transforms that runs along the axis. Its magnitude does
not depend on the shifts between them.

References
----------
R. A. Crowther, D. J. DeRosier and A. Klug, Proc. R. Soc. Lond. A 317, 319 (1970).
"""

import numpy as np
from scipy import fft, ndimage

from .._utils.typing import Array
from .alignment import downsample_images, estimate_vacuum_levels

MAX_WORKING_SIDE = 64  # pixels
MAX_MISFIT_RATIO = 0.4  # The line must agree this much better than the nominal one.
MIN_MISFIT = 0.001  # A body of revolution agrees this well along every line.
MIN_NEEDLE_MISFIT = 0.005
MAX_REFINED_ROTATION = 6  # degrees, which the alignment finds by itself


def find_tilt_axis(images: Array, is_along_x: bool | None) -> tuple[bool, float]:
    """Return whether the axis is nearer to x, and its rotation in radians from that scan axis.

    The rotation is that in the images after swapping them to put the axis along y.
    """
    images = downsample_images(images, -(-max(images.shape[1:]) // MAX_WORKING_SIDE))
    if min(images.shape[1:]) < 8:
        return bool(is_along_x), 0.0
    has_vacuum = [
        estimate_vacuum_levels(view) is not None for view in (images, images.swapaxes(1, 2))
    ]
    min_misfit = MIN_MISFIT
    if has_vacuum[0] != has_vacuum[1]:  # A needle enters along the axis, and is nearly round.
        is_along_x = has_vacuum[1] if is_along_x is None else is_along_x
        min_misfit = MIN_NEEDLE_MISFIT
    degrees = np.arange(-45, 135)
    misfits = _compute_line_misfits(images, np.radians(degrees), any(has_vacuum))
    nominal = 90 * bool(is_along_x)
    if is_along_x is not None:
        misfits[abs(degrees - nominal) > 45] = np.inf
    best = degrees[misfits.argmin()]
    nominal_misfit = misfits[abs(degrees - nominal) <= MAX_REFINED_ROTATION].min()
    if nominal_misfit < max(misfits.min() / MAX_MISFIT_RATIO, min_misfit):
        best = nominal
    is_along_x = bool(best > 45 if is_along_x is None else is_along_x)
    rotation = 90 - best if is_along_x else best
    # In a slab, material enters the field as it tilts, which leaves the line too vague for more.
    return is_along_x, float(np.radians(rotation)) * any(has_vacuum) * bool(
        abs(rotation) > MAX_REFINED_ROTATION
    )


def _compute_line_misfits(images: Array, directions: Array, has_vacuum: bool) -> Array:
    """(directions,) how much the normalised magnitudes differ between the tilts."""
    if has_vacuum:
        border = np.concatenate(
            [
                images[:, [0, -1]].reshape(len(images), -1),
                images[:, :, [0, -1]].reshape(len(images), -1),
            ],
            1,
        )
        images = images - np.median(border, axis=1)[:, None, None]
    else:
        images = images - images.mean((1, 2), keepdims=True)
        images *= np.outer(*(np.hanning(size) ** 0.5 for size in images.shape[1:]))
    side = 4 * max(images.shape[1:])
    magnitudes = abs(fft.fft2(images, (side, side)))
    radii = np.arange(4, side // 4, 2)
    coordinates = radii * np.array([np.cos(directions), np.sin(directions)])[..., None]
    lines = np.array(
        [ndimage.map_coordinates(m, coordinates, order=1, mode="grid-wrap") for m in magnitudes]
    )
    lines *= np.sqrt(radii)  # The lowest frequencies are alike in every direction.
    lines /= np.linalg.norm(lines, axis=2, keepdims=True) + 1e-300
    return np.median(np.square(lines - np.median(lines, axis=0)).sum(2), axis=0)
