"""The mean spectrum of each cluster, and a fingerprint that ties a tree to its data."""

import copy
from functools import partial

import numpy as np

from .._utils.linalg import create_group_sum_matrix
from .._utils.typing import Array
from ..model.reader import BlockReader


def compute_cluster_spectra(
    reader: BlockReader, labels: Array, medoids: Array
) -> tuple[Array, Array, Array]:
    """One pass for the mean spectra, the spectra of the `medoids`, and the fingerprint.

    `labels` is (pixels,), with -1 for none. All channels are used, and missing values are ignored.
    """
    channel_count = reader.data.shape[-1]
    reader = copy.replace(
        reader, channels=np.arange(channel_count), valid=labels >= 0, pedestal=0.0, imputer=None
    )
    is_medoid = np.isin(np.arange(len(labels)), medoids)
    sums, finite_counts, medoid_spectra = np.zeros((3, len(medoids), channel_count))
    fingerprint = np.zeros((len(labels), 2), np.float32)
    probe = np.cos(np.arange(channel_count) ** 2.0).astype(np.float32) + np.float32(0.5)
    function = partial(_sum_block, probe)
    for pixels, part in reader.map_blocks("Averaging clusters", function, labels, is_medoid):
        present_labels, block_sums, block_counts, block_medoids, fingerprint[pixels] = part
        sums[present_labels] += block_sums
        finite_counts[present_labels] += block_counts
        medoid_spectra[labels[pixels][is_medoid[pixels]]] = block_medoids
    means = np.divide(sums, finite_counts, out=np.full_like(sums, np.nan), where=finite_counts > 0)
    return means, medoid_spectra, fingerprint


def is_same_fingerprint(first: Array, second: Array) -> bool:
    """Whether the data are equal, but for the rounding of another machine or chunking."""
    return first.shape == second.shape and bool(
        (abs(first[:, 0] - second[:, 0]) <= 1e-5 * first[:, 1]).all()
    )


def _sum_block(probe: Array, block: Array, labels: Array, is_medoid: Array) -> tuple[Array, ...]:
    present_labels, groups = np.unique(labels, return_inverse=True)
    summation = create_group_sum_matrix(groups, float)
    medoid_spectra = block[is_medoid]
    finite_counts = np.bincount(groups)[:, None]
    norms = abs(block).sum(1)
    if not np.isfinite(norms).all():
        is_finite = np.isfinite(block)
        block = np.where(is_finite, block, np.float32(0))
        finite_counts = summation @ is_finite
        norms = abs(block).sum(1)
    return (
        present_labels,
        summation @ block,
        finite_counts,
        medoid_spectra,
        np.c_[block @ probe, norms],
    )
