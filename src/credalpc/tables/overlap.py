"""Reading and writing beside the caller's own work. Arrow does both without the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def produced_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The items, none of them None. A second thread makes the next while the caller uses the last."""
    with ThreadPoolExecutor(1) as helper:
        pending = helper.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = helper.submit(next, items, None)
            yield item


def consume_behind(consume: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Hand each item to ``consume`` on a second thread, while the caller makes the next."""
    with ThreadPoolExecutor(1) as helper:
        pending = None
        for item in items:
            if pending is not None:
                pending.result()
            pending = helper.submit(consume, item)
        if pending is not None:
            pending.result()
