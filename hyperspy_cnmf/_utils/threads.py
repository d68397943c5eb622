"""Thread pools, and the partition of work into tasks."""

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dask.system import CPU_COUNT

from .blas import limit_blas_threads

WORKER_COUNT: int = CPU_COUNT

_thread_state = threading.local()


def _mark_worker_thread() -> None:
    _thread_state.is_worker = True


@functools.cache
def _get_pool(process_id: int, purpose: str) -> ThreadPoolExecutor:
    """One pool per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(WORKER_COUNT, f"hyperspy_cnmf {purpose}", _mark_worker_thread)


def _call_with_serial_blas[T](function: Callable[..., T], *arguments: Any) -> T:
    with limit_blas_threads():
        return function(*arguments)


def map_in_threads[T](function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Apply `function` on all cores, keeping the order. An interrupt cancels pending items."""
    items = list(items)
    if len(items) < 2 or hasattr(_thread_state, "is_worker"):
        return [function(item) for item in items]
    task = functools.partial(_call_with_serial_blas, function)
    with limit_blas_threads():
        return list(_get_pool(os.getpid(), "map").map(task, items))


def submit_background_task[T](function: Callable[[], T], is_short: bool) -> Callable[[], T]:
    """Start `function` concurrently if it `is_short`, and return a getter for its result.

    A long task runs when the getter is called instead, so that Ctrl-C can interrupt it.
    """
    if not is_short or WORKER_COUNT == 1:
        return functools.cache(function)
    return _get_pool(os.getpid(), "background").submit(_call_with_serial_blas, function).result


def split_range(size: int, max_length: int) -> list[slice]:
    """Split ``range(size)`` into nearly equal slices of at most `max_length`."""
    count = max(1, -(-size // max(int(max_length), 1)))
    bounds = [size * index // count for index in range(count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
