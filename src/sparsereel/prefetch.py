"""Loads ahead on other threads, so that the device never waits for a disk."""

import collections
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch[K, V](load: Callable[[K], V], keys: Iterable[K], ahead: int = 4) -> Generator[V]:
    """Yields `load(key)` for each key, in order. An error is raised when its key's turn comes."""
    pending: collections.deque[Future[V]] = collections.deque()
    with ThreadPoolExecutor(ahead, thread_name_prefix="prefetch") as pool:
        for key in keys:
            pending.append(pool.submit(load, key))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_ahead[V](items: Iterable[V]) -> Iterator[V]:
    """Yields the items, none of which may be None, and makes the next on another thread meanwhile."""
    remaining = iter(items)
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as pool:
        arriving = pool.submit(next, remaining, None)
        while (item := arriving.result()) is not None:
            arriving = pool.submit(next, remaining, None)
            yield item
