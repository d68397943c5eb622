"""Limiting BLAS to one thread while the package parallelises over blocks."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import scipy.linalg  # noqa: F401  (loads scipy's BLAS before the controller is created)
from threadpoolctl import ThreadpoolController


@functools.cache
def _get_controllers() -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return controllers of the BLAS libraries with a process-wide and a per-thread limit."""
    blas = ThreadpoolController().select(user_api="blas")
    per_thread = [
        library["filepath"]
        for library in blas.info()
        if library.get("threading_layer") != "pthreads"
    ]
    return blas.select(threading_layer="pthreads"), blas.select(filepath=per_thread)


class _SharedLimit:
    """A reference-counted, process-wide limit.

    threadpoolctl lets only the thread that set a limit restore it, and overlapping calls can end
    in any order. A dedicated thread therefore owns the context manager.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._owner: threading.Thread | None = None
        self._released = threading.Event()

    def acquire(self, token: object) -> None:
        with self._lock:
            self._users.add(token)
            if self._owner is None:
                applied = threading.Event()
                self._released = threading.Event()
                self._owner = threading.Thread(
                    target=self._hold_limit, args=(applied, self._released), daemon=True
                )
                self._owner.start()
                applied.wait()

    def release(self, token: object) -> None:
        with self._lock:
            self._users.discard(token)
            if not self._users and self._owner is not None:
                owner = self._owner
                self._owner = None
                self._released.set()
                owner.join()

    @staticmethod
    def _hold_limit(applied: threading.Event, released: threading.Event) -> None:
        try:
            with _get_controllers()[0].limit(limits=1):
                applied.set()
                released.wait()
        finally:
            applied.set()


@functools.cache
def _get_shared_limit(process_id: int) -> _SharedLimit:
    """One per process, because the owner thread does not survive a fork."""
    return _SharedLimit()


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread. The previous limits return when the last user exits."""
    shared_limit = _get_shared_limit(os.getpid())
    per_thread = _get_controllers()[1]
    token = object()
    try:
        shared_limit.acquire(token)
        with per_thread.limit(limits=1) if len(per_thread) else contextlib.nullcontext():
            yield
    finally:
        shared_limit.release(token)
