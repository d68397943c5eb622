"""The Wiener filter of each group of patches: the compiled inner loops of `nonlocal_bayes`.

Images are (rows, columns, maps). The groups of a batch are consecutive in `patch_indices`, and
end at `group_ends`. `atoms` is an orthonormal basis for patches, (atoms, patch values).

The code keeps to plain loops and few array types, because numba compiles each other form anew.
"""

import numpy as np

from .._utils.jit import compile_inner_kernel, compile_kernel
from .._utils.typing import Array
from .patches import add_coverage, add_patches, extract_patches
from .subband_wiener import ENERGY_THRESHOLD

MIN_ATOM_POWER = 0.035  # in noise variances. A weaker atom's Wiener gain is negligible.
OUTLIER_POWER = 40.0  # in noise variances. A patch that would lose more keeps its pilot values.
MAX_ATOM_COUNT = 96  # per group
PROBE_PATCH_COUNT = 20  # Patches that estimate a group's noise and select its atoms.


@compile_kernel
def filter_groups(
    residual: Array,
    variance: Array,
    pilot: Array,
    patch_indices: Array,
    group_ends: Array,
    offsets: Array,
    atoms: Array,
    pilot_covariance_weight: float,
    change: Array,
    coverage: Array,
    is_active: Array,
    matrices: Array,
) -> int:
    """Filter ``pilot + residual``, with at most `MAX_ATOM_COUNT` atoms per group.

    Adds the weighted change to the pilot to `change`, and the aggregation weights to `coverage`.
    Writes a mask (groups, atoms) to `is_active`, and the flattened Wiener matrices to `matrices`,
    whose used size is returned.
    """
    size = atoms.shape[1]
    scratch = np.empty((1, coverage.size), np.float32)
    for pixel in range(coverage.size):
        scratch[0, pixel] = 0
    stored_size = 0
    for g in range(len(group_ends)):
        group = patch_indices[group_ends[g - 1] if g else 0 : group_ends[g]]
        patches = extract_patches(pilot, group, offsets)
        _subtract_column_means(patches)

        step = 1 + len(group) // PROBE_PATCH_COUNT
        probe_count = (len(group) + step - 1) // step
        probes = np.empty((probe_count, size), np.float32)
        noise = np.empty((1, size), np.float32)
        for v in range(size):
            noise[0, v] = 0
        for i in range(probe_count):
            row = extract_patches(variance, group[i * step : i * step + 1], offsets)
            for v in range(size):
                probes[i, v] = patches[i * step, v]
                noise[0, v] += row[0, v] / np.float32(probe_count)
        mean_noise = 0.0
        for v in range(size):
            mean_noise += noise[0, v] / size
        _select_atoms(np.dot(probes, atoms.T), MIN_ATOM_POWER * mean_noise, is_active[g])
        active = _take_rows(atoms, is_active[g])
        count = len(active)

        scores = np.dot(patches, active.T)
        wiener = _compute_wiener_matrix(scores, active, noise[0], pilot_covariance_weight)
        degrees_of_freedom = 1.0
        for a in range(count):
            degrees_of_freedom += wiener[a, a]
            for b in range(count):
                matrices[stored_size + a * count + b] = wiener[a, b]
        stored_size += count * count
        filtered_pilot = np.dot(scores, wiener)
        residuals = extract_patches(residual, group, offsets)
        overlap = _compute_overlap(group, offsets, pilot.shape[2], scratch[0])

        # What the pilot lost in all patches of a group alike: their mean residual, thresholded.
        mean_residual = _subtract_column_means(residuals)
        coefficients = np.dot(mean_residual, atoms.T)
        threshold = ENERGY_THRESHOLD * mean_noise * overlap / len(group) + 1e-30
        for a in range(len(atoms)):
            ratio = threshold / max(np.float64(coefficients[0, a]) ** 2, threshold)
            coefficients[0, a] *= 1 - ratio * ratio
        bias = np.dot(coefficients, atoms)
        for p in range(len(group)):
            for v in range(size):
                residuals[p, v] += mean_residual[0, v] - bias[0, v]
        update = np.dot(np.dot(residuals, active.T), wiener)

        # A group with fewer degrees of freedom passes less noise, and gets more weight.
        weight = np.float32(1 / (degrees_of_freedom * degrees_of_freedom))
        for p in range(len(group)):
            lost_power = np.float32(0)
            for v in range(size):
                lost_power += patches[p, v] * patches[p, v]
            for a in range(count):
                filtered = filtered_pilot[p, a]
                lost_power += filtered * (filtered - np.float32(2) * scores[p, a])
            excess = max(float(lost_power) / (OUTLIER_POWER * mean_noise), 1.0)
            inlier_weight = np.float32(1 / (excess * excess))
            for a in range(count):
                update[p, a] = weight * (update[p, a] + inlier_weight * filtered_pilot[p, a])
            for v in range(size):
                patches[p, v] = weight * (bias[0, v] - inlier_weight * patches[p, v])
        synthesised = np.dot(update, active)
        for p in range(len(group)):
            for v in range(size):
                patches[p, v] += synthesised[p, v]
        add_patches(patches, group, offsets, change)
        add_coverage(np.float64(weight), group, offsets, pilot.shape[2], coverage)
    return stored_size


@compile_kernel
def apply_group_filters(
    image: Array,
    patch_indices: Array,
    group_ends: Array,
    is_active: Array,
    matrices: Array,
    offsets: Array,
    atoms: Array,
    total: Array,
) -> None:
    """Add the patches of another `image` to `total`, filtered as in `filter_groups`."""
    start = 0
    for g in range(len(group_ends)):
        group = patch_indices[group_ends[g - 1] if g else 0 : group_ends[g]]
        active = _take_rows(atoms, is_active[g])
        wiener = matrices[start : start + len(active) ** 2].reshape(len(active), len(active))
        start += wiener.size
        scores = np.dot(np.dot(extract_patches(image, group, offsets), active.T), wiener)
        add_patches(np.dot(scores, active), group, offsets, total)


@compile_inner_kernel
def _select_atoms(scores: Array, min_power: float, is_active: Array) -> None:
    """Mark the columns of `scores` whose mean square passes. The first row is overwritten."""
    for a in range(len(is_active)):
        scores[0, a] *= scores[0, a]
    for i in range(1, len(scores)):
        for a in range(len(is_active)):
            scores[0, a] += scores[i, a] * scores[i, a]
    limit = min_power * len(scores) + 1e-30
    count = MAX_ATOM_COUNT + 1
    while count > MAX_ATOM_COUNT:
        count = 0
        for a in range(len(is_active)):
            is_active[a] = scores[0, a] > limit
            count += scores[0, a] > limit
        limit *= 1.2


@compile_inner_kernel
def _compute_overlap(group: Array, offsets: Array, map_count: int, counts: Array) -> float:
    """The mean number of the group's patches that share a pixel. `counts` is left all zero."""
    squared_sum = 0.0
    for increment in range(1, -1, -1):
        for v in range(0, offsets.shape[1], map_count):
            offset = offsets[0, v] // map_count
            for p in range(len(group)):
                pixel = group[p, 0] + offset
                squared_sum += increment * (2 * counts[pixel] + 1)
                counts[pixel] = increment * (counts[pixel] + 1)
    return squared_sum * map_count / (len(group) * offsets.shape[1])


@compile_inner_kernel
def _compute_wiener_matrix(scores: Array, atoms: Array, noise: Array, weight: float) -> Array:
    """``solve(C + N, C)`` in float64, because the signal covariance C can dwarf the noise N."""
    count = len(atoms)
    weighted_atoms = np.empty((count, len(noise)), np.float32)
    for a in range(count):
        for v in range(len(noise)):
            weighted_atoms[a, v] = atoms[a, v] * noise[v]
    noise_covariance = np.dot(weighted_atoms, atoms.T)
    columns = np.empty((count, len(scores)), np.float64)
    for a in range(count):
        for p in range(len(scores)):
            columns[a, p] = scores[p, a]
    signal = np.dot(columns, columns.T)
    total = np.empty((count, count), np.float64)
    for a in range(count):
        for b in range(count):
            signal[a, b] *= weight / len(scores)
            total[a, b] = signal[a, b] + noise_covariance[a, b]
        total[a, a] *= 1 + 1e-12  # Noise-free data would leave a singular matrix.
    _solve_positive_definite(total, signal)
    wiener = np.empty((count, count), np.float32)
    for a in range(count):
        for b in range(count):
            wiener[a, b] = signal[a, b]
    return wiener


@compile_inner_kernel
def _solve_positive_definite(matrix: Array, targets: Array) -> None:
    """Overwrite `targets` with the solution. ``np.linalg.solve`` takes seconds to compile."""
    size = len(matrix)
    for i in range(size):  # The Cholesky factor, in the lower triangle.
        for j in range(i + 1):
            value = matrix[i, j]
            for k in range(j):
                value -= matrix[i, k] * matrix[j, k]
            if j < i:
                matrix[i, j] = value / matrix[j, j]
            else:
                matrix[i, i] = np.sqrt(max(value, 1e-13 * matrix[i, i]) + 1e-300)
    for step in range(2 * size):  # Forward, and then backward substitution.
        i = step if step < size else 2 * size - 1 - step
        row = targets[i]
        for j in range(0 if step < size else i + 1, i if step < size else size):
            factor = matrix[max(i, j), min(i, j)]
            solved = targets[j]
            for k in range(size):
                row[k] -= factor * solved[k]
        inverse = 1 / matrix[i, i]
        for k in range(size):
            row[k] *= inverse


@compile_inner_kernel
def _subtract_column_means(table: Array) -> Array:
    """Centre `table` in place, and return the means as (1, columns)."""
    means = np.empty((1, table.shape[1]), np.float32)
    for column in range(table.shape[1]):
        means[0, column] = 0
    for row in range(len(table)):
        for column in range(table.shape[1]):
            means[0, column] += table[row, column] / np.float32(len(table))
    for row in range(len(table)):
        for column in range(table.shape[1]):
            table[row, column] -= means[0, column]
    return means


@compile_inner_kernel
def _take_rows(table: Array, is_selected: Array) -> Array:
    rows = np.empty((min(len(table), MAX_ATOM_COUNT), table.shape[1]), np.float32)
    count = 0
    for row in range(len(table)):
        if is_selected[row]:
            for column in range(table.shape[1]):
                rows[count, column] = table[row, column]
            count += 1
    return rows[:count]
