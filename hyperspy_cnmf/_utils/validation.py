"""Argument checks and user warnings."""

import numbers
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from .typing import Array


def check_choice(value: object, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(value: Any, name: str, maximum: int, limited_by: str) -> int | None:
    """Return `value` as an integer from 1 to `maximum`, or None."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, or None, not {value!r}.")
    if int(value) > maximum:
        raise ValueError(f"{name} is {value}, but {limited_by} allow at most {maximum}.")
    return int(value)


def check_array(value: Any, name: str, shape: tuple[int, ...], description: str) -> Array:
    """Return `value` as a finite float array of `shape`. The error quotes `description`."""
    try:
        array = np.asarray(value, float)
    except TypeError, ValueError:
        array = np.array(np.nan)
    if array.size == 1 == np.prod(shape):
        array = array.reshape(shape)
    if array.shape != shape or not np.isfinite(array).all():
        actual = f"shape {array.shape}" if array.shape != shape and array.ndim else repr(value)[:60]
        raise ValueError(f"{name} must be {description}, and finite; got {actual}.")
    return array


def warn_user(message: str) -> None:
    """Issue a ``UserWarning`` that points at the first caller outside this package."""
    warnings.warn(message, UserWarning, 2, skip_file_prefixes=(str(Path(__file__).parents[1]),))
