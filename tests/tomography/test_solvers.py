import numpy as np
import pytest

from hyperspy_cnmf.operators.projector import Projector
from hyperspy_cnmf.tomography.sirt import solve_sirt
from hyperspy_cnmf.tomography.total_variation import TotalVariationSolver


def create_problem():
    rng, projector = (
        np.random.default_rng(0),
        Projector.from_angles(np.linspace(-60, 60, 7), 12, (12, 12)),
    )
    volume = np.zeros((12, 12, 5, 2))
    volume[3:8, 4:9, 1:4] = 3, -1
    projections = projector.apply(volume.reshape(144, -1)).reshape(7, 12, 5, 2) + rng.normal(
        size=(7, 12, 5, 2)
    )
    return projector, projections.astype(np.float32), rng.uniform(0.5, 2, (7, 12, 5))


def test_sirt_matches_naive_reference():
    projector, projections, weights = create_problem()
    matrix, expected = projector.matrix.toarray().astype(float), np.zeros((144, 10))
    for _ in range(25):
        expected += (
            matrix.T
            @ ((projections.reshape(84, -1) - matrix @ expected) / matrix.sum(1)[:, None])
            / matrix.sum(0)[:, None]
        )
    assert solve_sirt(projector, projections, weights, 25).reshape(144, -1) == pytest.approx(
        expected, abs=1e-4
    )


def test_total_variation_minimises_objective():
    projector, projections, weights = create_problem()

    def compute_objective(v):
        residuals = (projector.matrix @ v.reshape(144, -1).astype(float)).reshape(
            projections.shape
        ) - projections
        steps = [np.diff(v, axis=a, append=v.take([-1], a)) for a in range(3)]
        return (weights[..., None] * residuals**2).sum() / 2 + 4 * np.sqrt(
            np.square(steps).sum((0, -1))
        ).sum()

    best = TotalVariationSolver(projector, projections, weights).solve(4, 3000).astype(float)
    alternatives = [
        TotalVariationSolver(projector, projections, weights).solve(s, 3000) for s in (3.5, 4.5)
    ]
    assert best[..., 0].min() >= 0
    assert all(
        compute_objective(best) < compute_objective(v)
        for v in [*alternatives, 0.99 * best, 1.01 * best]
    )
