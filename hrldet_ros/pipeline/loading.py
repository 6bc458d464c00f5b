"""Loads a model or a library by name, as a detector that is ready to run."""

from pathlib import Path

from hrldet_ros.config.choices import DEFAULT_MODEL
from hrldet_ros.config.library import DEFAULT_LIBRARY, Library
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.config.search_settings import SearchOverrides
from hrldet_ros.detectors.search.detector import BaseSearchDetector
from hrldet_ros.detectors.search.factory import open_search
from hrldet_ros.routing.router import Router
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.structures.detections import Detector


def load(
    model: str | Path = DEFAULT_MODEL,
    runtime: str = "auto",
    threads: int = 0,
    *,
    survey_size: int | None = None,
    zooms: int | None = None,
    glimpses: int | None = None,
    windows: int | None = None,
    window_price: float | None = None,
    policy: str | None = None,
) -> BaseSearchDetector:
    """Load a shipped model or a model directory. Call the result with a BGR array.

    The keyword arguments replace the model's `SearchSettings`.
    """
    values = {"survey_size": survey_size, "zooms": zooms, "glimpses": glimpses, "policy": policy}
    region_values = {"windows": windows, "window_price": window_price}
    overrides = SearchOverrides.parse(values | region_values, model)
    return open_search(model, runtime, ThreadAllocation(threads), overrides)


def load_library(
    library: str | Path = DEFAULT_LIBRARY, runtime: str = "auto", threads: int = 0
) -> Router:
    """Load a library and its selector. Call the result with a BGR array."""
    return Router.load(Library.find(library), runtime, ThreadAllocation(threads))


def load_from_settings(
    settings: RunSettings, threads: ThreadAllocation | None = None, is_live: bool = False
) -> Detector:
    """Load `settings.library` if it is set, and otherwise `settings.model`.

    With `is_live`, no frame will have to wait for a model to load.
    """
    threads = threads or ThreadAllocation(settings.threads)
    if settings.library:
        router = Router.load(Library.find(settings.library), settings.runtime, threads)
        if is_live:
            router.prepare_for_live_frames()
        return router
    return open_search(settings.model, settings.runtime, threads, settings.search_overrides)
