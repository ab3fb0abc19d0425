"""A thread pool that survives a fork, for kernels that release the GIL."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from numbers import Integral
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# A call that takes less may be four times as long, and still answer Ctrl-C.
_QUICK_SECONDS = 0.1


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

    def apply(index: int) -> None:
        results[index] = function(work[index])

    _share(apply, iter(range(len(work))), min(threads, len(work)))
    return [results[index] for index in range(len(work))]


def parallel_ranges(
    function: Callable[[int, int], None], count: int, first: int, most: int, threads: int
) -> None:
    """Call ``function(start, stop)`` on consecutive parts of ``range(count)``, as `parallel_map` would.

    The parts' size grows from ``first`` towards ``most`` only while calls are quick, since their cost may depend
    on the data.
    """
    if count <= first:
        return function(0, count) if count else None
    size = first

    def parts() -> Iterator[range]:
        stop = 0
        while stop < count:
            start, stop = stop, min(stop + size, count)
            yield range(start, stop)

    def timed(part: range) -> None:
        nonlocal size
        began = time.perf_counter()
        function(part.start, part.stop)
        # The last part may be short, but no other follows it.
        size = min(4 * len(part), most) if time.perf_counter() - began < _QUICK_SECONDS else len(part)

    _share(timed, parts(), min(threads, -(-count // first)))


def _share(function: Callable[[Item], None], pending: Iterator[Item], threads: int) -> None:
    """Have each of some threads take the next item, until none is left or one thread fails."""
    lock, failed = threading.Lock(), threading.Event()

    def drain() -> None:
        try:
            while not failed.is_set():
                with lock:
                    item = next(pending, None)
                if item is None:
                    return
                function(item)
        except BaseException:
            failed.set()
            raise

    helpers = [_pool().submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in errors:
        if error is not None:
            raise error
