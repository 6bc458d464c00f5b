"""A queue that holds the latest item of each sender, and serves senders round-robin."""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class LatestValueQueue(Generic[T]):
    """One thread puts and another iterates, until it is closed and empty."""

    def __init__(self) -> None:
        self.dropped_count = Counter[str]()
        self.is_closed = False
        self._items: dict[str, T] = {}  # Replacing an item keeps its sender's position.
        self._condition = threading.Condition()

    def put(self, item: T, sender: str = "") -> None:
        with self._condition:
            self.dropped_count[sender] += sender in self._items
            self._items[sender] = item
            self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self.is_closed = True
            self._condition.notify()

    def __iter__(self) -> Iterator[T]:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._items or self.is_closed)
                if not self._items:
                    return
                item = self._items.pop(next(iter(self._items)))
            yield item
