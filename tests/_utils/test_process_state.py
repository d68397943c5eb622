"""Process-wide state is the same after a call as before it."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from hyperspy_cnmf import data
from hyperspy_cnmf._utils.blas import limit_blas_threads


def get_blas_thread_counts():
    return {item["num_threads"] for item in threadpool_info() if item["user_api"] == "blas"}


def test_overlapping_limits_restore_thread_count():
    is_entered = threading.Event()
    may_exit = threading.Event()

    def hold_limit():
        with limit_blas_threads():
            is_entered.set()
            may_exit.wait(10)

    expected = get_blas_thread_counts()
    thread = threading.Thread(target=hold_limit)
    thread.start()
    is_entered.wait(10)
    with limit_blas_threads():
        may_exit.set()
        thread.join()
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == expected


def test_other_threads_can_limit_blas_after_call():
    def count_under_limit():
        with threadpool_limits(1, "blas"):
            return get_blas_thread_counts()

    data.phase_map(2, shape=(12, 12), channels=40).signal.pan_sharpen()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_under_limit).result(10) == {1}


def test_concurrent_ica_preserves_warning_filters():
    signals = [data.phase_map(3, shape=(16, 16), channels=60, seed=i).signal for i in range(6)]
    signals[0].unmix(method="ica")  # Imports add filters of their own.
    filters = list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda signal: signal.unmix(method="ica"), signals))
    assert warnings.filters == filters
