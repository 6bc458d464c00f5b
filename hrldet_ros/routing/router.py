"""The routing detector: a frame's modality limits the entries, and Q-values select one of them."""

import shlex
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU, Modality
from hrldet_ros.config.library import Library
from hrldet_ros.config.selector_directory import (
    SELECTOR_SPEC_FILE,
    SelectorSpec,
    read_selector_spec,
)
from hrldet_ros.ops.image_transforms import create_thumbnail
from hrldet_ros.routing.entries import LibraryDetector, load_entries
from hrldet_ros.routing.modality import (
    EVIDENCE_CONF,
    classify_frame,
    compute_evidence,
    list_modalities,
)
from hrldet_ros.routing.policy import RoutingPolicy
from hrldet_ros.runtime.stages import Stage, open_modality_classifier, open_selector
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.structures.detections import Detections, check_frame
from hrldet_ros.structures.route import Route


class Router:
    """Runs the entry with the highest Q-value. In a `Stream`, `RoutingPolicy` selects it."""

    def __init__(
        self,
        name: str,
        detectors: Sequence[LibraryDetector],
        classifier: Stage | None = None,
        classes: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.detectors, self.labels = name, detectors, detectors[0].labels
        self.classes, self.is_live, self._classifier = classes or {}, False, classifier
        self.selector: Stage | None = None
        self.margin = 0.0
        self._known_costs = {d.name: _measure_cost(d) for d in detectors if not d.model}

    @classmethod
    def load(cls, library: Library, runtime: str, threads: ThreadAllocation) -> "Router":
        spec = _read_matching_selector(library) if library.spec.needs_selector else None
        router = cls.load_without_selector(library, runtime, threads)
        if spec:
            router.detectors = sorted(router.detectors, key=lambda d: [*spec.entries].index(d.name))
            router.selector, router.margin = (
                open_selector(library.path.parent, runtime),
                spec.margin,
            )
            router._known_costs = spec.costs | router._known_costs
        return router

    @classmethod
    def load_without_selector(
        cls, library: Library, runtime: str, threads: ThreadAllocation
    ) -> "Router":
        detectors = load_entries(library, runtime, threads)
        classifier = open_modality_classifier(runtime) if library.spec.has_modalities else None
        return cls(library.name, detectors, classifier, library.spec.classes)

    @property
    def runtime(self) -> str:
        return ", ".join(dict.fromkeys(detector.runtime for detector in self.detectors))

    @property
    def uses_gpu(self) -> bool:
        return all(detector.uses_gpu for detector in self.detectors)

    @cached_property
    def costs(self) -> Array:
        """Each entry's expected milliseconds: as stored with the selector, or else measured now."""
        return np.array([self._known_costs.get(d.name) or _measure_cost(d) for d in self.detectors])

    def warm_up(self) -> None:
        """Load and run every entry, so that later timings include neither."""
        for detector in self.detectors:
            _measure_cost(detector)

    def prepare_for_live_frames(self) -> None:
        """Load each modality's fastest entry now, and any other in the background when needed.

        On a GPU all are loaded now, since loading captures CUDA graphs.
        """
        self.is_live = True
        fastest = {self.detectors[i].modality: self.detectors[i] for i in np.argsort(-self.costs)}
        for entry in self.detectors:
            if entry.model and (entry.uses_gpu or entry in fastest.values()):
                entry.model.get_detector()

    def __call__(
        self, image: Image, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Detections:
        check_frame(image, conf, iou)
        start = time.perf_counter()
        q_values, logit = self.compute_q_values(image), self.compute_thermal_logit(image)
        selector_ms = 1000 * (time.perf_counter() - start)

        def run_modality(modality: Modality, conf: float) -> Detections:
            order = np.argsort(-q_values, kind="stable")
            return self.run_with_fallback(
                lambda index: self.detectors[index](image, conf, iou),
                order[self.get_entry_mask(modality)[order]],
                Route("best", self.name_q_values(q_values, modality), selector_ms),
            )

        return self.run_modalities(run_modality, list_modalities(logit), logit, conf)[0]

    def create_processor(self) -> RoutingPolicy:
        return RoutingPolicy(self)

    def compute_q_values(self, image: Image) -> Array:
        """(entries,). Only those of the frame's modality are meaningful."""
        if not self.selector:
            return np.zeros(len(self.detectors))
        return self.selector(create_thumbnail(image)[None])[0][0]

    def compute_thermal_logit(self, image: Image) -> float:
        """-inf if all entries can take the same frames."""
        return classify_frame(self._classifier, image) if self._classifier else -np.inf

    def get_entry_mask(self, modality: Modality) -> Array:
        """(entries,) whether each may take a frame of `modality`."""
        is_allowed = [detector.modality in ("any", modality) for detector in self.detectors]
        return np.array(is_allowed) | (not self._classifier)

    def select_probable_entries(self, image: Image) -> Array:
        """(entries,) whether each may take a frame of the more probable modality."""
        return self.get_entry_mask(list_modalities(self.compute_thermal_logit(image))[0])

    def name_q_values(self, q_values: Array, modality: Modality) -> dict[str, float]:
        rows = zip(self.detectors, q_values.tolist(), self.get_entry_mask(modality), strict=True)
        return {entry.name: round(q_value, 2) for entry, q_value, is_allowed in rows if is_allowed}

    def run_modalities(
        self,
        run_modality: Callable[[Modality, float], Detections],
        modalities: Sequence[Modality],
        thermal_logit: float,
        conf: float,
    ) -> tuple[Detections, Modality]:
        """Call `run_modality(modality, conf)` for each, and return the most plausible result."""
        if len(modalities) == 1:
            return run_modality(modalities[0], conf), modalities[0]
        start = time.perf_counter()
        results = {name: run_modality(name, min(conf, EVIDENCE_CONF)) for name in modalities}
        ms = 1000 * (time.perf_counter() - start)
        modality = max(results, key=lambda m: compute_evidence(results[m], m, thermal_logit))
        best = results[modality]
        assert best.route
        route = replace(best.route, reason="both", detector_ms=ms)
        return replace(best[best.scores >= conf], route=route), modality

    def run_with_fallback(
        self, run_detector: Callable[[int], Detections], order: Iterable[int], route: Route
    ) -> Detections:
        """Return the detections of the first detector in `order` that does not raise."""
        failures: dict[str, str] = {}
        for index in order:
            start = time.perf_counter()
            try:
                detections = run_detector(index)
            except Exception as error:  # A third-party detector can raise anything.
                failures[self.detectors[index].name] = f"{error!r:.200}"
                continue
            ms, reason = 1000 * (time.perf_counter() - start), route.reason
            reason = "fallback" if failures else reason
            route = replace(route, reason=reason, detector_ms=ms, failures=failures)
            return replace(detections, route=route)
        raise HrldetError(f"every detector for this frame failed: {failures}")


def _read_matching_selector(library: Library) -> SelectorSpec:
    """Raises unless a selector that was trained for `library` is beside it."""
    directory = library.path.parent
    command = shlex.join(["hrldet", "train", "router", str(library.path), "DATASET"])
    suggestion = f"run `{command} --out NEW_DIRECTORY`"
    if not (directory / SELECTOR_SPEC_FILE).exists():
        raise HrldetError(f"{library.path} has no selector beside it; {suggestion}")
    spec = read_selector_spec(directory)
    if difference := library.describe_difference(spec.entries):
        raise HrldetError(
            f"the selector in {directory} was trained for another library: {difference}. "
            f"Undo that, or {suggestion}"
        )
    return spec


def _measure_cost(detector: LibraryDetector) -> float:
    """Milliseconds on noise, which gives many proposals. The first run is also the warm-up."""
    noise = np.random.default_rng(0).integers(0, 256, (90, 160, 1), np.uint8)
    image, times = np.kron(noise, np.ones((8, 8, 3), np.uint8)), []
    for _ in range(2):
        start = time.perf_counter()
        try:
            detector(image)
        except Exception as error:
            message = f"{detector.name} fails on its first frame: {error!r:.300}"
            raise HrldetError(message) from error
        times.append(1000 * (time.perf_counter() - start))
    return min(times)
