"""The numba decorator for all compiled kernels."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from .typing import Array

# Reassociation lets reductions vectorise. NaN and inf keep their IEEE semantics.
_FAST_MATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}


def compile_kernel(function: Callable[..., Any], is_inner: bool = False) -> Callable[..., Any]:
    """Compile a serial kernel that releases the GIL, for use under `map_in_threads`.

    numba's own parallel loops abort under dask's threads and after a fork.
    """
    options: dict[str, Any] = {"nogil": True, "fastmath": _FAST_MATH_FLAGS, "error_model": "numpy"}
    options |= {"no_cfunc_wrapper": True, "no_cpython_wrapper": is_inner}
    try:
        return numba.njit(cache=not is_inner, **options)(function)
    except RuntimeError:  # No cache directory is writable, so each process compiles.
        return numba.njit(**options)(function)


def compile_inner_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call. It has no Python wrapper, which saves time."""
    return compile_kernel(function, True)


def make_read_only(block: Array) -> Array:
    """A contiguous float32 view that protects the user's data, and gives kernels one array type."""
    view = np.ascontiguousarray(block, np.float32).view()
    view.flags.writeable = False
    return view
