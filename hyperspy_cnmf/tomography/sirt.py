"""The simultaneous iterative reconstruction technique: ``v <- v + C R' L (y - R v)``.

``L`` and ``C`` are the inverse row and column sums of the projector ``R``. Projections are
(tilt, u, y, component) and volumes (z, x, y, component), so one sparse product serves all slices.

References
----------
P. Gilbert, J. Theor. Biol. 36, 105 (1972).
"""

import numpy as np

from .._utils.progress import track_progress
from .._utils.threads import WORKER_COUNT, map_in_threads, split_range
from .._utils.typing import Array
from ..operators.projector import Projector

COLUMNS_PER_TASK = 64  # Slices are solved in groups that stay in cache,
ITERATIONS_PER_TASK = 10  # for this many iterations between two checks for Ctrl-C.


def solve_sirt(
    projector: Projector,
    projections: Array,
    weights: Array,
    iterations: int,
    initial: Array | None = None,
) -> Array:
    """Rays whose `weights` (tilt, u, y) are zero are ignored. `initial` is updated in place."""
    ray_count = projector.matrix.shape[0]
    slice_count, component_count = projections.shape[2:]
    shape = (*projector.shape, slice_count, component_count)
    volume = np.zeros(shape, np.float32) if initial is None else initial
    ray_scale = (weights.reshape(ray_count, slice_count) > 0) * _invert_sums(
        projector.compute_ray_lengths()
    )
    voxel_scale = _invert_sums(projector.compute_voxel_coverage())
    groups = split_range(
        slice_count, min(COLUMNS_PER_TASK // component_count, -(-slice_count // WORKER_COUNT))
    )

    def iterate(task: tuple[slice, int]) -> None:
        slices, step_count = task
        part = np.ascontiguousarray(volume[:, :, slices].reshape(len(voxel_scale), -1))
        scale = ray_scale[:, slices].repeat(component_count, 1)
        measured = projections[:, :, slices].reshape(ray_count, -1)
        for _ in range(step_count):
            update = projector.apply_adjoint((measured - projector.apply(part)) * scale)
            update *= voxel_scale
            part += update
        volume[:, :, slices] = part.reshape(*projector.shape, -1, component_count)

    for steps in track_progress("SIRT", split_range(iterations, ITERATIONS_PER_TASK)):
        map_in_threads(iterate, [(slices, steps.stop - steps.start) for slices in groups])
    return volume


def _invert_sums(sums: Array) -> Array:
    return np.divide(1, sums, out=np.zeros_like(sums), where=sums > 1e-6)
