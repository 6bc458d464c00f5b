"""Loads a search model on the first runtime that works."""

from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.search_settings import SearchOverrides
from hrldet_ros.detectors.search.detector import BaseSearchDetector, SearchDetector
from hrldet_ros.runtime import selection
from hrldet_ros.runtime.export_failures import InvalidModelError
from hrldet_ros.runtime.stages import open_stages
from hrldet_ros.runtime.thread_allocation import ThreadAllocation


def open_search(
    model: str | Path, runtime: str, threads: ThreadAllocation, overrides: SearchOverrides
) -> BaseSearchDetector:
    directory = ModelDirectory.find(model).with_search_settings(**overrides.search_values)
    detector = open_directory(directory, runtime, threads)
    detector.warm_up()
    return detector


def open_directory(
    directory: ModelDirectory, runtime: str, threads: ThreadAllocation
) -> BaseSearchDetector:
    """Without a warm-up, whose buffers are most of a model's memory."""
    detector = _open_fastest(directory, runtime, threads)
    detector.digest = directory.digest
    return detector


def _open_fastest(
    directory: ModelDirectory, runtime: str, threads: ThreadAllocation
) -> BaseSearchDetector:
    *preferred, last = selection.resolve_runtime(runtime, directory.spec)
    suggestion = selection.describe_unused_gpu() if runtime == "auto" else ""
    for candidate in preferred:
        try:
            return _open_detector(directory, candidate, threads, suggestion, retry_export=False)
        except InvalidModelError:
            raise
        except HrldetError as error:
            if candidate.device == "cuda":
                suggestion = f"the GPU failed ({error!s:.250}); run `hrldet doctor`"
            retry = "start once with that runtime to retry"
            suggestion = suggestion or f"{candidate.name} failed ({error!s:.200}); {retry}"
    return _open_detector(directory, last, threads, suggestion, retry_export=True)


def _open_detector(
    directory: ModelDirectory,
    runtime: selection.RuntimeSpec,
    threads: ThreadAllocation,
    suggestion: str,
    retry_export: bool,
) -> BaseSearchDetector:
    if runtime.device == "cuda" and not selection.describe_export_obstacle(directory.spec):
        from hrldet_ros.detectors.search.gpu_detector import GpuDetector

        try:
            return GpuDetector(directory, runtime, suggestion)
        except (HrldetError, RuntimeError) as error:  # Such as a torch built for other GPUs.
            raise HrldetError(f"the {runtime.name} runtime failed: {error!s:.600}") from error
    stages = open_stages(directory, runtime, threads, retry_export)
    return SearchDetector(directory.name, directory.spec, stages, suggestion)
