"""Refining a density volume towards solid bodies with smooth surfaces.

The volume is replaced by its local interior level within the half-height surface, with partial
voxels on that surface. What the projections still lack is then reconstructed by total variation,
as in prior-image constrained compressed sensing, so that the data have the last word.

References
----------
K. J. Batenburg and J. Sijbers, "DART: a practical reconstruction algorithm for discrete
tomography", IEEE Trans. Image Process. 20, 2542 (2011).
G.-H. Chen, J. Tang and S. Leng, Med. Phys. 35, 660 (2008).
"""

import numpy as np
from scipy import ndimage

from .._utils.typing import Array
from ..operators.projector import Projector
from .total_variation import TotalVariationSolver

SURFACE_SMOOTHING = 1.2  # voxels
LEVEL_SMOOTHING = 2.5  # voxels
ROUND_COUNT = 4
ITERATIONS_PER_ROUND = 60


def refine_density(
    density: Array, projector: Projector, projections: Array, weights: Array, strength: float
) -> Array:
    """`density` is (z, x, y), and `projections` (tilt, u, y, 1) are those of the thickness."""
    solver = TotalVariationSolver(projector, projections, weights)
    solver.volume[..., 0] = solver.extrapolated[..., 0] = density
    for _ in range(ROUND_COUNT if density.any() else 0):
        solver.prior = _create_solid_bodies(density)[..., None]
        density = solver.solve(strength, ITERATIONS_PER_ROUND)[..., 0]
    return density


def _create_solid_bodies(density: Array) -> Array:
    typical = np.average(density, weights=density**2 + 1e-30)
    interior = ndimage.binary_erosion(density > typical / 2, iterations=2, border_value=1)
    interior = interior.astype(np.float32)
    level = ndimage.gaussian_filter(density * interior, LEVEL_SMOOTHING) + 1e-3 * typical
    level /= ndimage.gaussian_filter(interior, LEVEL_SMOOTHING) + 1e-3
    occupancy = ndimage.gaussian_filter(density / level, SURFACE_SMOOTHING)
    # Twicing undoes the shrinkage of curved surfaces.
    occupancy += ndimage.gaussian_filter(density / level - occupancy, SURFACE_SMOOTHING)
    return (level * compute_partial_volume(occupancy - 0.5)).astype(np.float32)


def compute_partial_volume(field: Array) -> Array:
    """The fraction of each voxel in which a smooth `field` is positive."""
    axes = [axis for axis in range(3) if field.shape[axis] > 1]
    slope = np.sqrt(sum(np.gradient(field, axis=axis) ** 2 for axis in axes))
    return np.clip(0.5 + field / (slope + 1e-6 * abs(field).max() + 1e-30), 0, 1)
