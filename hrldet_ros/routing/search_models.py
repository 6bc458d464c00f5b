"""A library's search models. Each is loaded once for all of its entries, when one first runs."""

import threading
from contextlib import suppress

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.detectors.search.detector import BaseSearchDetector
from hrldet_ros.detectors.search.factory import open_directory
from hrldet_ros.runtime.selection import resolve_runtime
from hrldet_ros.runtime.thread_allocation import ThreadAllocation


class LazySearchModel:
    def __init__(self, directory: ModelDirectory, runtime: str, threads: ThreadAllocation) -> None:
        self._arguments, self._lock = (directory, runtime, threads), threading.Lock()
        self._expected_runtime = resolve_runtime(runtime, directory.spec)[0].name
        self._outcome: BaseSearchDetector | HrldetError | None = None

    @property
    def runtime(self) -> str:
        """Until it is loaded, the runtime that will be tried first."""
        return getattr(self._outcome, "runtime", self._expected_runtime)

    @property
    def is_ready(self) -> bool:
        """Whether `get_detector` returns or raises without a delay."""
        return self._outcome is not None

    def get_detector(self) -> BaseSearchDetector:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = open_directory(*self._arguments)
                except Exception as error:  # Recorded, so that a stream does not wait for it again.
                    name = self._arguments[0].name
                    self._outcome = HrldetError(f"cannot load {name}: {error!s:.600}")
        if isinstance(self._outcome, HrldetError):
            raise self._outcome.with_traceback(None)
        return self._outcome

    def start_loading(self) -> None:
        def load_model() -> None:
            with suppress(HrldetError):
                self.get_detector()

        if not (self.is_ready or self._lock.locked()):
            threading.Thread(target=load_model, name="loader", daemon=True).start()
