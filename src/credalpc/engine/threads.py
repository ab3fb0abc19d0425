"""A thread pool that survives a fork, for kernels that release the GIL."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from numbers import Integral
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _cores() -> int:
    import joblib

    return int(joblib.cpu_count())


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=_cores(), thread_name_prefix="credalpc")


if hasattr(os, "register_at_fork"):
    # The child inherits the pool's bookkeeping but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count(n_jobs: int | None) -> int:
    """Resolve ``n_jobs``: None is every allowed core, and -2 is all but one."""
    if n_jobs is None:
        # joblib sets this variable in its workers to their share of the machine.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return min(int(share), _cores()) if share.isdigit() and int(share) else _cores()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or a whole number other than 0, not {n_jobs!r}")
    return int(n_jobs) if n_jobs > 0 else max(1, _cores() + 1 + n_jobs)


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> list[Result]:
    """Apply ``function`` to each item on up to ``threads`` threads, keeping the order.

    The caller works too and never waits for a helper that has not started, so calls may nest. An error or
    Ctrl-C stops all threads after their current item.
    """
    work = list(items)
    if threads <= 1 or len(work) <= 1:
        return [function(item) for item in work]
    results: dict[int, Result] = {}
    pending = iter(enumerate(work))
    lock, failed = threading.Lock(), threading.Event()

    def drain() -> None:
        try:
            while not failed.is_set():
                with lock:
                    entry = next(pending, None)
                if entry is None:
                    return
                results[entry[0]] = function(entry[1])
        except BaseException:
            failed.set()
            raise

    helpers = [_pool().submit(drain) for _ in range(min(threads, len(work)) - 1)]
    try:
        drain()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in errors:
        if error is not None:
            raise error
    return [results[index] for index in range(len(work))]
