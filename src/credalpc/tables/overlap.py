"""Parsing and formatting beside the caller's own work. Arrow does both without the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def overlapped(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As ``map``, but a second thread runs ``function`` one item ahead of the caller."""
    with ThreadPoolExecutor(1) as helper:
        earlier: Future[Result] | None = None
        for item in items:
            later = helper.submit(function, item)
            if earlier is not None:
                yield earlier.result()
            earlier = later
        if earlier is not None:
            yield earlier.result()
