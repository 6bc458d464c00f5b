"""Prefetching in threads, for functions that release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import cv2

_MAX_THREADS = 4  # Each holds a decoded frame.
A = TypeVar("A")
B = TypeVar("B")


def map_prefetched(
    function: Callable[[A], B], items: Iterable[A], threads: int = 0
) -> Generator[B, None, None]:
    """As `map`, by default with one thread per core. `items` is read in the calling thread."""
    threads = threads or min(cv2.getNumberOfCPUs(), _MAX_THREADS)
    pending: deque[Future[B]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
