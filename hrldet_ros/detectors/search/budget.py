"""Keeps a frame within `budget_ms`, by selecting its survey size, zooms and glimpses."""

import math
from collections import deque

import numpy as np

from hrldet_ros.config import search_settings as limits
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.regions import MAX_SINGLE_LEVEL_SIDE, estimate_window_ms
from hrldet_ros.detectors.search.zoom import WINDOW_PIXELS
from hrldet_ros.ops.image_transforms import compute_survey_sizes, compute_zoom_scale
from hrldet_ros.structures.profiling import FrameProfile, estimate_nominal_ms

_LEVEL_RATIO, _LOWER_LEVELS, _HIGHER_LEVELS = 1.15, 26, 10
_MAX_SCALE = 1.5  # Of the model's survey size. Most of its training crops were no larger.
_SURVEY_ONLY_COST, _SURVEY_ONLY_SCALE = 0.22, 0.87  # Below this relative cost, only a survey runs.
_HISTORY_LENGTH, _SLOWDOWN_QUANTILE = 30, 0.85
_INITIAL_SLOWDOWN = 3.0
_SURVEY_FRACTION = 0.4  # Of the budget of a large frame.


def list_search_levels(base: SearchSettings) -> list[SearchSettings]:
    """Settings in order of cost, from a small survey alone, through `base`, to 4 times its cost.

    An object that the survey misses is lost, so zooms and glimpses are reduced before its size.
    """
    levels = []
    for cost in (_LEVEL_RATIO**power for power in range(-_LOWER_LEVELS, _HIGHER_LEVELS + 1)):
        if cost >= 1:
            scale, zooms, glimpses = min(cost**0.5, 1 if base.zooms else _MAX_SCALE), cost, cost
        else:
            zooms = max(cost - _SURVEY_ONLY_COST, 0) / (1 - _SURVEY_ONLY_COST)
            scale = _SURVEY_ONLY_SCALE * min(cost / _SURVEY_ONLY_COST, 1) ** 0.5
            scale, glimpses = scale + (1 - _SURVEY_ONLY_SCALE) * zooms, zooms**0.5
        survey_size = max(32 * round(base.survey_size * scale / 32), limits.MIN_SURVEY_SIZE)
        level = base.with_changes(
            "the budget",
            survey_size=min(survey_size, limits.MAX_SURVEY_SIZE),
            zooms=min(round(base.zooms * zooms), limits.MAX_ZOOMS),
            price=base.price / max(cost, 1) ** 2,
            glimpses=min(round(base.glimpses * glimpses), limits.MAX_GLIMPSES),
        )
        levels.append(base if cost == 1 else level)
    return list(dict.fromkeys(levels))


class BudgetController:
    """Estimates the slowdown: the ratio of this machine's measured time to the nominal time."""

    def __init__(self, base: SearchSettings) -> None:
        self._base, self._levels = base, list_search_levels(base)
        self._slowdowns: deque[float] = deque(maxlen=_HISTORY_LENGTH)
        self._frame_size, self._costs = (0, 0), np.empty(0)

    def select_settings(self, budget_ms: float, width: int, height: int) -> SearchSettings:
        """The highest level whose worst case fits `budget_ms`, or else the lowest, with as many
        region windows as then fit. The slowdown is a high quantile, or the last one if higher."""
        if self._frame_size != (width, height):
            self._frame_size = width, height
            self._costs = np.array([_estimate_max_ms(s, width, height) for s in self._levels])
        slowdown = _INITIAL_SLOWDOWN
        if recent := sorted(self._slowdowns):
            slowdown = max(recent[int(_SLOWDOWN_QUANTILE * len(recent))], self._slowdowns[-1])
        nominal_ms, is_large = budget_ms / slowdown, max(width, height) > MAX_SINGLE_LEVEL_SIDE
        index = np.flatnonzero(self._costs <= nominal_ms).max(initial=0)
        if is_large:  # Region windows gain more than a larger survey or more zooms do.
            index = np.flatnonzero(self._costs <= _SURVEY_FRACTION * nominal_ms).max(initial=0)
            index = np.minimum(index, self._levels.index(self._base))
        level = self._levels[index]
        windows = (nominal_ms - self._costs[index]) // estimate_window_ms(level)
        return level.model_copy(update={"windows": int(np.clip(windows, 0, self._base.windows))})

    def record_frame(self, profile: FrameProfile | None, ms: float) -> None:
        """A followed frame is ignored: it does not predict the time of a survey."""
        if profile and profile.pixels:
            self._slowdowns.append(ms / estimate_nominal_ms(profile.pixels, profile.glimpses))


def _estimate_max_ms(search_config: SearchSettings, width: int, height: int) -> float:
    pixel_count = math.prod(compute_survey_sizes(width, height, search_config.survey_size)[-1])
    zooms = search_config.zooms * bool(compute_zoom_scale(width, height, search_config.survey_size))
    return estimate_nominal_ms(pixel_count + zooms * WINDOW_PIXELS, search_config.glimpses)
