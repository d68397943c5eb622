"""Bayesian linear unmixing, by Gibbs sampling in the subspace.

Each spectrum is divided by its total. It is then a mixture of non-negative endmembers, with
fractions that sum to one and have a flat prior. The noise variance is known.

References
----------
N. Dobigeon et al., "Joint Bayesian endmember extraction and linear unmixing for hyperspectral
imagery", IEEE Trans. Signal Process. 57, 4355 (2009).
A. Gelman and D. B. Rubin, Stat. Sci. 7, 457 (1992).
"""

from dataclasses import dataclass

import numpy as np

from .._utils.progress import track_progress
from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array
from ..model.low_rank import LowRankModel
from ..operators.binning import bin_spectra, choose_bin_edges
from .gibbs_kernels import advance_chain, sample_fractions

CHAIN_PIXEL_COUNT = 1000  # Endmembers are sampled given this many pixels; more slow the mixing.
BATCH_COUNT_RANGE = (15, 60)
CONVERGED_R_HAT = 1.05
FRACTION_DRAW_COUNT = 200
CONSTRAINT_BIN_COUNT = 96  # Bins in which the endmembers are constrained to be non-negative.


@dataclass(frozen=True)
class Posterior:
    endmember_draws: Array  # (draws, count, rank) scores of spectra whose total is one
    fractions: Array  # (3, count, pixels) the mean, and the ends of the 95% interval
    totals: Array  # (pixels,)
    r_hat: float  # the potential scale reduction of the worst endmember value; 1 if converged


def sample_posterior(model: LowRankModel, variance: Array, initial_endmembers: Array) -> Posterior:
    """Unmix scores of noise `variance` (pixels,), from `initial_endmembers` (count, rank)."""
    scores = model.scores
    total_weights = model.spectra.sum(1)
    totals = np.maximum(total_weights @ scores, 0)
    centre = scores.sum(1, dtype=float) / (total_weights @ scores).sum()
    unit = np.median(totals[totals > 0])
    # Coordinates are orthogonal to the mean spectrum, so that thickness has no part in them.
    plane = np.linalg.svd(centre[None])[2][1:]
    plane_to_scores = (plane - np.outer(plane @ total_weights, centre)) / unit
    points = np.ascontiguousarray((plane @ scores * unit / np.maximum(totals, 1e-6 * unit)).T)
    precisions = (totals / unit) ** 2 / variance
    vertices = initial_endmembers / (initial_endmembers @ total_weights)[:, None] @ plane.T * unit

    binned_basis = bin_spectra(model.basis, choose_bin_edges(model.basis, CONSTRAINT_BIN_COUNT))
    constraint_matrix = np.ascontiguousarray((plane_to_scores @ binned_basis).T)
    # The offsets are relaxed where the initial endmembers would be infeasible.
    feasible = -(constraint_matrix @ vertices.T).min(1) + 1e-9 * abs(centre @ binned_basis).max()
    constraint_offsets = np.maximum(centre @ binned_basis, feasible)

    draws = _sample_vertices(points, precisions, vertices, constraint_matrix, constraint_offsets)
    pooled = np.concatenate(draws)
    thinned = pooled[np.linspace(0, len(pooled) - 1, FRACTION_DRAW_COUNT).astype(int)]
    fractions = _summarise_fractions(points, precisions, thinned)
    return Posterior(centre + pooled @ plane_to_scores, fractions, totals, compute_r_hat(draws))


def _sample_vertices(
    points: Array, precisions: Array, vertices: Array, *constraints: Array
) -> Array:
    """Draws (chains, draws, count, dimensions) from two chains, after a third of burn-in."""
    weights = np.sqrt(precisions) * (precisions > 0.05 * np.quantile(precisions, 0.9))
    pixel_count = min(CHAIN_PIXEL_COUNT, int(np.count_nonzero(weights)))
    pixels = np.random.default_rng(0).choice(
        len(points), pixel_count, False, weights / weights.sum()
    )
    states = [
        (
            scale * vertices,
            np.full((pixel_count, len(vertices)), 1 / len(vertices)),
            np.random.default_rng(seed),
        )
        for seed, scale in enumerate((1.0, 0.8))
    ]
    prior_precision = 1 / (100 * (np.square(vertices).sum(1).max() + 1))
    data = points[pixels], precisions[pixels]
    batches = []
    for _ in track_progress("Sampling endmembers", range(BATCH_COUNT_RANGE[1])):
        batches.append(
            map_in_threads(
                lambda state: advance_chain(*data, *state, *constraints, prior_precision), states
            )
        )
        draws = np.concatenate(batches[len(batches) // 3 :], axis=1)
        if len(batches) >= BATCH_COUNT_RANGE[0] and compute_r_hat(draws) < CONVERGED_R_HAT:
            break
    return draws


def _summarise_fractions(points: Array, precisions: Array, vertex_draws: Array) -> Array:
    fractions = np.empty((3, vertex_draws.shape[1], len(points)), np.float32)
    tail_count = len(vertex_draws) // 40

    def summarise(pixels: slice) -> None:
        rng = np.random.default_rng(pixels.start)
        draws = np.sort(sample_fractions(points[pixels], precisions[pixels], vertex_draws, rng))
        fractions[..., pixels] = np.dstack(
            [draws.mean(-1), draws[..., [tail_count - 1, -tail_count]]]
        ).T

    tasks = split_range(len(points), 1024)
    for batch in track_progress("Sampling fractions", split_range(len(tasks), 16)):
        map_in_threads(summarise, tasks[batch])
    return fractions


def compute_r_hat(draws: Array) -> float:
    """The split R-hat of the worst parameter in `draws` (chains, draws, ...)."""
    halves = np.concatenate(np.split(draws, 2, axis=1))
    within = halves.var(1).mean(0)
    between = halves.mean(1).var(0, ddof=1)
    return float(np.sqrt(1 + between / np.maximum(within, 1e-300)).max(initial=1))
