"""Parallel-beam projection about y, as one sparse matrix for all slices and components.

A voxel at (z, x) from the centre projects to ``u = x cos(angle) + z sin(angle)``. It is
distributed by a triangle of half-width ``max(|cos|, |sin|)``, which is Joseph's line integral.

References
----------
P. M. Joseph, "An improved algorithm for reprojecting rays through pixel images",
IEEE Trans. Med. Imaging 1, 192 (1982).
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._utils.jit import compile_kernel
from .._utils.threads import map_in_threads, split_range
from .._utils.typing import Array

MULTIPLICATIONS_PER_TASK = 2**21


@dataclass(frozen=True)
class Projector:
    """Maps volumes (z * x, columns) to projections (tilt * u, columns). A column is one slice."""

    matrix: sparse.csr_array
    transpose: sparse.csr_array
    shape: tuple[int, int]  # voxels along z and x

    @classmethod
    def from_angles(cls, angles: Array, width: int, shape: tuple[int, int]) -> Projector:
        """For `angles` in degrees and a detector of `width` pixels."""
        z, x = (np.arange(size) - (size - 1) / 2 for size in shape)
        cos = np.cos(np.radians(angles))
        sin = np.sin(np.radians(angles))
        u = z[:, None, None] * sin + x[:, None] * cos + (width - 1) / 2
        u = u.reshape(-1, len(angles), 1)
        half_width = np.maximum(abs(cos), abs(sin))[:, None]
        pixels = np.floor(u) + np.arange(2)
        weights = ((half_width - abs(pixels - u)) / half_width**2).astype(np.float32)
        is_nonzero = (weights > 0) & (pixels >= 0) & (pixels < width)
        rays = (pixels + width * np.arange(len(angles))[:, None])[is_nonzero].astype(np.int32)
        row_starts = np.r_[0, np.cumsum(is_nonzero.sum((1, 2)))].astype(np.int32)
        transpose = sparse.csr_array(
            (weights[is_nonzero], rays, row_starts), shape=(len(u), len(angles) * width)
        )
        return cls(transpose.T.tocsr(), transpose, shape)

    def apply(self, volumes: Array) -> Array:
        return _multiply_sparse_dense(self.matrix, volumes)

    def apply_adjoint(self, projections: Array) -> Array:
        return _multiply_sparse_dense(self.transpose, projections)

    def compute_ray_lengths(self) -> Array:
        """(rays, 1) row sums of the matrix."""
        return self.apply(np.ones((self.matrix.shape[1], 1)))

    def compute_voxel_coverage(self) -> Array:
        """(voxels, 1) column sums of the matrix."""
        return self.apply_adjoint(np.ones((self.matrix.shape[0], 1)))


def _multiply_sparse_dense(matrix: sparse.csr_array, dense: Array) -> Array:
    product = np.empty((matrix.shape[0], dense.shape[1]), np.float32)
    dense = np.ascontiguousarray(dense, np.float32)

    def multiply(rows: slice) -> None:
        row_starts = matrix.indptr[rows.start :]
        _multiply_rows(row_starts, matrix.indices, matrix.data, dense, product[rows])

    task_count = min(8, 1 + matrix.nnz * dense.shape[1] // MULTIPLICATIONS_PER_TASK)
    map_in_threads(multiply, split_range(len(product), -(-len(product) // task_count)))
    return product


@compile_kernel
def _multiply_rows(starts: Array, indices: Array, values: Array, dense: Array, out: Array) -> None:
    """CSR times dense. scipy's product is not vectorised; unrolling by four also saves stores."""
    for row in range(len(out)):
        for c in range(out.shape[1]):
            out[row, c] = 0
        i = starts[row]
        stop = starts[row + 1]
        while i + 4 <= stop:
            j0, j1 = np.uint32(indices[i]), np.uint32(indices[i + 1])
            j2, j3 = np.uint32(indices[i + 2]), np.uint32(indices[i + 3])
            w0, w1, w2, w3 = values[i], values[i + 1], values[i + 2], values[i + 3]
            for c in range(out.shape[1]):
                out[row, c] += (
                    w0 * dense[j0, c] + w1 * dense[j1, c] + w2 * dense[j2, c] + w3 * dense[j3, c]
                )
            i += 4
        for remainder in range(i, stop):
            j0 = np.uint32(indices[remainder])
            w0 = values[remainder]
            for c in range(out.shape[1]):
                out[row, c] += w0 * dense[j0, c]
