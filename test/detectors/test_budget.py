"""`budget_ms` of a search model, on simulated machines."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros import Stream
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.budget import BudgetController, list_search_levels
from hrldet_ros.detectors.search.shapes import StageShapes
from hrldet_ros.structures.profiling import FrameProfile, estimate_nominal_ms

SPEC = ModelDirectory.find("visdrone").spec


def simulate_frame_times(budget_ms, slowdowns):
    """Return each frame's milliseconds: its nominal time at full load, times its slowdown."""
    controller, times = BudgetController(SPEC.search), []
    for slowdown in slowdowns:
        spec = SPEC.model_copy(update={"search": controller.select_settings(budget_ms, 1920, 1080)})
        profile = StageShapes.from_frame_size(spec, 1920, 1080).create_profile()
        times.append(slowdown * estimate_nominal_ms(profile.pixels, profile.glimpses))
        controller.record_frame(profile, times[-1])
        controller.record_frame(FrameProfile(), 0.01)  # A followed frame.
    return np.array(times)


@given(st.floats(0.2, 20), st.floats(8, 60), st.integers(0, 999))
def test_the_budget_is_met_and_used_at_any_machine_speed(slowdown, nominal_budget_ms, seed):
    budget_ms, noise = slowdown * nominal_budget_ms, np.random.default_rng(seed).lognormal
    times = simulate_frame_times(budget_ms, slowdown * noise(0, 0.08, 200))
    assert np.percentile(times, 95) <= 1.1 * budget_ms
    assert np.median(times) > 0.6 * budget_ms


def test_one_slow_frame_lowers_the_level_and_fast_frames_restore_it():
    times = simulate_frame_times(33, [1] * 40 + [3] * 40 + [1] * 40)
    assert np.flatnonzero(times > 33).tolist() == [40]
    assert times[-1] == times[39] > 27


@given(st.integers(64, 8192), st.integers(0, 32), st.integers(0, 1000))
def test_the_levels_include_the_base_settings(survey_size, zooms, glimpses):
    base = SearchSettings(survey_size=survey_size, zooms=zooms, glimpses=glimpses)
    levels = list_search_levels(base)
    assert base in levels
    assert levels[0].survey_size <= survey_size


def test_budget_ms_scales_the_pixels_and_glimpses_of_a_stream(detector, aerial_image):
    streams = (Stream(detector, budget_ms=budget_ms) for budget_ms in (0.001, 0, 60_000))
    lowest, default, highest = (stream(aerial_image).work for stream in streams)
    assert lowest.pixels < default.pixels < highest.pixels
    assert lowest.glimpses < default.glimpses <= highest.glimpses
