"""The selection of a modality and of an entry in a stream."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import create_detections

from hrldet_ros import HrldetError, Stream
from hrldet_ros.config.library import PluginEntry
from hrldet_ros.routing import policy
from hrldet_ros.routing import router as routing
from hrldet_ros.routing.costs import CostEstimator
from hrldet_ros.routing.entries import EntrySource, LibraryDetector
from hrldet_ros.routing.modality import ModalityFilter, classify_frame

IMAGE, LABELS = np.zeros((8, 8, 3), np.uint8), ("car", "bus")


class RouterSimulation:
    """Three fake detectors on a simulated clock. Tests set their Q-values, times and failures."""

    def __init__(self, monkeypatch):
        self.seconds, self.q_values, self.failing_names = 0.0, [3, 2, 1], set()
        self.ms = {"slow": 80, "medium": 30, "fast": 10}
        monkeypatch.setattr(routing, "time", SimpleNamespace(perf_counter=lambda: self.seconds))
        monkeypatch.setattr(policy, "_NETWORK_INTERVAL", 1)
        detectors = [self._create_detector(name) for name in self.ms]
        router = routing.Router("test", detectors)
        router.selector, router.margin = lambda _: [np.array([self.q_values])], 10
        self.stream = Stream(router, track=False)

    def _create_detector(self, name):
        def detect_objects(image, conf=0.3, iou=0.5):
            self.seconds += self.ms[name] / 1000
            if name in self.failing_names:
                raise RuntimeError("out of memory")
            return create_detections([], detector=name)

        vars(detect_objects).update(name=name, labels=LABELS, runtime=f"{name}-runtime")
        entry = PluginEntry(name=name, kind="plugin", plugin=name)
        source = EntrySource(LABELS, lambda: detect_objects)
        return LibraryDetector(entry, source, list(LABELS), LABELS)

    def route_frames(self, count=1, **settings):
        """Return each frame's detector and the reason for it."""
        self.stream.settings = self.stream.settings.with_changes("test", **settings)
        results = [self.stream(IMAGE, 1) for _ in range(count)]
        return [(detections.detector, detections.route.reason) for detections in results]


@pytest.fixture
def simulation(monkeypatch):
    return RouterSimulation(monkeypatch)


def test_noise_causes_no_switch_and_a_large_advantage_an_immediate_one(simulation):
    rng, selected_names = np.random.default_rng(0), set()
    for _ in range(200):
        simulation.q_values = [*rng.normal(0, 0.7, 2), -50]
        selected_names.update(name for name, _ in simulation.route_frames())
    assert len(selected_names) == 1
    simulation.q_values = [-30, -30, 40]
    assert simulation.route_frames() == [("fast", "best")]


def test_a_small_advantage_accumulates_in_video_and_applies_at_once_to_stills(simulation):
    simulation.route_frames()
    simulation.q_values = [0, 2, 0]
    routes = simulation.route_frames(12)
    assert (routes[0], routes[-1]) == (("slow", "kept"), ("medium", "best"))
    simulation.q_values = [0, 0, 0.1]
    assert simulation.stream(IMAGE).detector == "fast"


def test_the_budget_uses_measured_times(simulation):
    simulation.q_values = [60, 40, 20]
    assert simulation.route_frames(budget_ms=40) == [("medium", "budget")]
    simulation.ms["medium"] = 60
    assert simulation.route_frames(3)[1:] == [("fast", "budget")] * 2
    simulation.ms["medium"] = 30
    assert simulation.route_frames(400)[-1] == ("medium", "budget")
    assert simulation.route_frames(budget_ms=1) == [("fast", "budget")]


def test_the_next_best_detector_replaces_a_failing_one_until_it_recovers(simulation):
    simulation.failing_names, simulation.q_values = {"slow"}, [30, 20, 10]
    assert simulation.route_frames(5) == [("medium", "fallback")] * 5
    assert "out of memory" in simulation.stream(IMAGE, 1).route.failures["slow"]
    simulation.failing_names = set()
    assert simulation.route_frames(60)[-1] == ("slow", "best")
    simulation.failing_names = set(simulation.ms)
    with pytest.raises(HrldetError, match="every detector for this frame failed"):
        simulation.route_frames()


def test_the_first_measured_time_scales_the_stored_costs_of_search_entries():
    costs = CostEstimator(np.array([10, 40, 7]), is_search=np.array([True, True, False]))
    costs.record_time(0, 30)
    np.testing.assert_allclose(costs.estimates, [30, 120, 7])


@pytest.mark.parametrize("seed", range(5))
def test_the_modality_changes_exactly_when_two_consecutive_frames_oppose_it(seed):
    modality_filter, names = ModalityFilter(), ("visible", "thermal")
    is_thermal = np.random.default_rng(seed).random(200) < 0.5
    expected = previous = is_thermal[0]
    for value in is_thermal:
        expected, previous = value if value == previous else expected, value
        (modality_filter.current,) = modality_filter.select_modalities(20.0 if value else -20.0)
        assert modality_filter.current == names[int(expected)]


@pytest.mark.parametrize("shape", [(1, 1, 3), (5, 300, 3), (64, 65, 3)])
def test_only_an_uncertain_frame_is_averaged_with_its_quadrants(shape):
    for logits, expected in (([-9.0], -9), ([-1.0, 4, 4, 4, 4], 3)):
        outputs = iter(np.reshape(logits, (-1, 1, 1, 1)))
        assert classify_frame(lambda _, o=outputs: next(o), np.zeros(shape, np.uint8)) == expected


def test_an_ambiguous_video_runs_both_models_on_few_frames():
    modality_filter = ModalityFilter()
    modality_filter.current = "visible"
    counts = [len(modality_filter.select_modalities(0.5)) for _ in range(300)]
    assert counts[:2] == [1, 2]
    assert 5 <= counts.count(2) <= 10
