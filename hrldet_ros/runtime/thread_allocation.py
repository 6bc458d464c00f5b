"""How many threads a process's networks may use."""

import cv2

_MAX_THREADS = 8  # The networks are too small to keep more busy.


class ThreadAllocation:
    """Stages read `thread_count` before each run, so that a node can yield cores to another."""

    def __init__(self, threads: int = 0) -> None:
        self.process_count = 1
        self._threads = threads
        self._available = cv2.getNumberOfCPUs()

    @property
    def thread_count(self) -> int:
        """The requested count, or else the cores divided by `process_count`."""
        return self._threads or max(1, min(self._available // self.process_count, _MAX_THREADS))
