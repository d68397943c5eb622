"""Vectorial total variation, by the diagonally preconditioned primal-dual method.

Minimises ``sum(huber(sqrt(weights) * (R v - y))) + strength * sum(|grad v|)``. The norm runs over
the three directions and all components, so that they share their edges. Array layouts are as in
`sirt`.

References
----------
T. Pock and A. Chambolle, "Diagonal preconditioning for first order primal-dual algorithms in
convex optimization", ICCV (2011).
S. Osher et al., "An iterative regularization method for total variation-based image restoration",
Multiscale Model. Simul. 4, 460 (2005).
"""

from functools import partial

import numpy as np

from .._utils.jit import compile_kernel
from .._utils.progress import track_progress
from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array
from ..operators.projector import Projector

STEP_RATIO = 8.0  # Dual over primal step, in natural units. It changes only the convergence rate.
HUBER_THRESHOLD = 10.0  # sigmas, beyond which a residual counts linearly
VACUUM_PENALTY = 0.05  # Keeps the composition defined where there is no material.


class TotalVariationSolver:
    """The first component is the amount of material, and is constrained to be non-negative.

    Each call of `solve` starts from the previous solution.
    """

    def __init__(self, projector: Projector, projections: Array, weights: Array) -> None:
        ray_count = projector.matrix.shape[0]
        shape = (*projector.shape, *projections.shape[2:])
        self.projector = projector
        self.measured = projections.reshape(ray_count, -1, projections.shape[-1])
        self.target = self.measured.astype(np.float32)
        self.weights = weights.reshape(ray_count, -1, 1).astype(np.float32)
        self.volume, self.extrapolated = np.zeros((2, *shape), np.float32)
        self.gradient_dual = np.zeros((3, *shape), np.float32)
        self.data_dual = np.zeros_like(self.target)
        self.ray_lengths = np.maximum(projector.compute_ray_lengths(), 1)[..., None]
        self.voxel_coverage = projector.compute_voxel_coverage().reshape(projector.shape)
        # The step sizes must match the scale of the voxel values.
        max_thickness = float(np.quantile(abs(self.target[..., 0]), 0.98))
        self.typical_value = max_thickness / max(projector.shape[0] / 2, 1) or 1.0
        self.lower_bound = 0.0
        self.prior: Array | None = None  # If given, the penalty is on the difference from it.
        self.penalty_weights = np.ones(shape[:3], np.float32)

    def project(self, volume: Array) -> Array:
        return self.projector.apply(volume.reshape(self.voxel_coverage.size, -1)).reshape(
            self.target.shape
        )

    def back_project(self, projections: Array) -> Array:
        return self.projector.apply_adjoint(projections.reshape(len(projections), -1)).reshape(
            self.volume.shape
        )

    def solve_bregman(self, strength: float, iterations: int) -> Array:
        """Two Bregman iterations: the residual is added back once, which restores contrast."""
        self.target += self.measured - self.project(self.solve(strength, iterations // 2))
        return self.solve(strength, iterations - iterations // 2)

    def solve(self, strength: float, iterations: int) -> Array:
        step_scale = STEP_RATIO * strength / self.typical_value
        gradient_weight = max(float(self.voxel_coverage.mean()) / 6, 1.0)  # balances the two terms
        dual_steps = np.float32(step_scale / gradient_weight) / self.ray_lengths
        primal_steps = np.float32(gradient_weight / step_scale) / (
            self.voxel_coverage + 6 * gradient_weight
        )
        proximal_factors = self.weights / (self.weights + dual_steps)
        dual_limits = np.float32(HUBER_THRESHOLD) * np.sqrt(self.weights)
        radii = self.penalty_weights * np.float32(strength)
        plane_count = max(len(self.volume) // 4, 2**16 // self.volume[0].size)
        planes = [(part.start, part.stop) for part in split_range(len(self.volume), plane_count)]
        penalised = self.extrapolated if self.prior is None else np.empty_like(self.volume)
        update_dual = partial(
            _update_gradient_dual, self.gradient_dual, penalised, step_scale / 2, radii
        )
        update_primal = partial(
            _update_primal,
            self.volume,
            self.extrapolated,
            self.gradient_dual,
            primal_steps,
            self.lower_bound,
        )
        for _ in track_progress("Total variation", range(iterations)):
            residuals = self.project(self.extrapolated)
            residuals -= self.target
            residuals *= dual_steps
            self.data_dual += residuals
            self.data_dual *= proximal_factors
            np.clip(self.data_dual, -dual_limits, dual_limits, out=self.data_dual)
            if self.prior is not None:
                np.subtract(self.extrapolated, self.prior, out=penalised)
            map_in_threads(update_dual, planes)
            map_in_threads(partial(update_primal, self.back_project(self.data_dual)), planes)
        return self.volume


class CompositionSolver(TotalVariationSolver):
    """Solves for ``v / density``, given the `density` of each voxel (at most about one).

    A surface then has no cost, and vacuum has no signal.
    """

    def __init__(
        self,
        projector: Projector,
        projections: Array,
        weights: Array,
        density: Array,
        initial: Array,
    ) -> None:
        super().__init__(projector, projections, weights)
        self.density = density[..., None].repeat(initial.shape[-1], -1)
        self.volume[:] = self.extrapolated[:] = initial
        contrast = np.linalg.norm(initial * self.density) / np.linalg.norm(density)
        self.typical_value = 4 * float(contrast) or 1.0
        self.lower_bound = -np.inf
        self.penalty_weights = VACUUM_PENALTY + density

    def project(self, volume: Array) -> Array:
        return super().project(volume * self.density)

    def back_project(self, projections: Array) -> Array:
        volume = super().back_project(projections)
        volume *= self.density
        return volume


@compile_kernel
def _update_gradient_dual(
    dual: Array, extrapolated: Array, step: float, radii: Array, planes: tuple[int, int]
) -> None:
    """Add the gradient to `dual` (3, z, x, y, components), and project onto balls of `radii`."""
    depth, width, slice_count, component_count = extrapolated.shape
    size = slice_count * component_count
    rate = np.float32(step)
    values = extrapolated.reshape(depth, width, size)
    field = dual.reshape(3, depth, width, size)
    squares = np.empty(size, np.float32)
    for z in range(*planes):
        for x in range(width):
            current = values[z, x]
            next_z = values[min(z + 1, depth - 1), x]
            next_x = values[z, min(x + 1, width - 1)]
            next_y = current[component_count:]
            dual_z, dual_x, dual_y = field[0, z, x], field[1, z, x], field[2, z, x]
            for i in range(size - component_count):
                dual_y[i] += rate * (next_y[i] - current[i])
            for i in range(size):
                dual_z[i] += rate * (next_z[i] - current[i])
                dual_x[i] += rate * (next_x[i] - current[i])
                squares[i] = dual_z[i] * dual_z[i] + dual_x[i] * dual_x[i] + dual_y[i] * dual_y[i]
            for y in range(slice_count):
                total = np.float32(0)
                for k in range(component_count):
                    total += squares[y * component_count + k]
                total /= radii[z, x, y] * radii[z, x, y]
                for k in range(component_count):
                    squares[y * component_count + k] = total
            for i in range(size):
                factor = np.float32(1) / max(np.sqrt(squares[i]), np.float32(1))
                dual_z[i] *= factor
                dual_x[i] *= factor
                dual_y[i] *= factor


@compile_kernel
def _update_primal(
    volume: Array,
    extrapolated: Array,
    dual: Array,
    steps: Array,
    lower_bound: float,
    data_gradient: Array,
    planes: tuple[int, int],
) -> None:
    """A projected step along ``divergence(dual) - data_gradient``, which is overwritten."""
    depth, width, slice_count, component_count = volume.shape
    size = slice_count * component_count
    field = dual.reshape(3, depth, width, size)
    gradients = data_gradient.reshape(depth, width, size)
    values = volume.reshape(depth, width, size)
    extrapolated_values = extrapolated.reshape(depth, width, size)
    bounds = np.full(size, -np.inf, np.float32)
    bounds[::component_count] = lower_bound
    zeros = np.zeros(size, np.float32)
    for z in range(*planes):
        for x in range(width):
            dual_z, dual_x, dual_y = field[0, z, x], field[1, z, x], field[2, z, x]
            previous_z = field[0, z - 1, x] if z else zeros
            previous_x = field[1, z, x - 1] if x else zeros
            gradient = gradients[z, x]
            gradient_at_next_y = gradient[component_count:]
            current = values[z, x]
            output = extrapolated_values[z, x]
            step = steps[z, x]
            for i in range(size - component_count):
                gradient_at_next_y[i] += dual_y[i]
            for i in range(size):
                slope = (
                    gradient[i] + previous_z[i] + previous_x[i] - dual_z[i] - dual_x[i] - dual_y[i]
                )
                updated = max(current[i] - step * slope, bounds[i])
                output[i] = updated + updated - current[i]
                current[i] = updated
