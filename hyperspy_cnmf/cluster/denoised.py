"""Recognising denoised data by their exactly low rank, and recovering their factors.

Only the values are used, so a slice, a copy or an edited result is treated like the original.

References
----------
N. Halko, P. G. Martinsson and J. A. Tropp, "Finding structure with randomness",
SIAM Rev. 53, 217 (2011).
"""

from functools import partial
from typing import Any

import numpy as np

from .._utils.statistics import FLOAT32_PRECISION
from .._utils.typing import Array
from ..model.reader import BlockReader

SAMPLE_COUNT = 128  # spectra
SKETCH_MARGIN = 24  # further directions, for components that no sampled pixel has


def estimate_exact_rank(sample: Array) -> int | None:
    """The rank of spectra (count, channels) that have no noise but rounding, or else None."""
    sample = np.nan_to_num(sample[np.nan_to_num(sample).any(1)][:SAMPLE_COUNT]).astype(float)
    sample = sample[:, sample.any(0)]
    if not sample.size or np.count_nonzero(sample) < sample.size / 2:
        return None  # Sparse counts have a low rank too.
    rank = _count_significant_rows(sample / np.linalg.norm(sample, axis=1, keepdims=True))
    return rank if rank < min(sample.shape) * 3 // 4 else None


def recover_factors(reader: BlockReader, rank: int) -> tuple[Array, Array]:
    """Two passes for loadings (pixels, count) and factors (channels, count). NaN counts as zero."""
    weights = np.random.default_rng(0).standard_normal(
        (len(reader.valid), rank + SKETCH_MARGIN), np.float32
    )
    sketch: Any = sum(
        part.astype(float) for _, part in reader.map_blocks("Reading", _sketch_block, weights)
    )
    factors = np.linalg.svd(sketch, full_matrices=False)[2][: _count_significant_rows(sketch)].T
    loadings = np.zeros((len(reader.valid), factors.shape[1]))
    for pixels, part in reader.map_blocks(
        "Projecting", partial(_project_block, factors.astype(np.float32))
    ):
        loadings[pixels] = part
    return loadings, factors


def _count_significant_rows(rows: Array) -> int:
    powers = np.linalg.eigvalsh(rows @ rows.T)
    return max(int((powers > FLOAT32_PRECISION**2 * powers[-1]).sum()), 1)


def _replace_missing(block: Array) -> Array:
    return block if np.isfinite(block.sum()) else np.nan_to_num(block, posinf=0, neginf=0)


def _sketch_block(block: Array, weights: Array) -> Array:
    return weights.T @ _replace_missing(block)


def _project_block(factors: Array, block: Array) -> Array:
    return _replace_missing(block) @ factors
