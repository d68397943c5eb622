"""Type aliases."""

from typing import Any

import numpy as np

type Array = np.ndarray[Any, Any]
type Signal = Any  # HyperSpy ships no type information.
type SignalRange = tuple[float | None, float | None]
