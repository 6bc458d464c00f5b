"""Conversion of survey and glimpse scores to reported scores, on NumPy or torch."""

from hrldet_ros.common.arrays import ArrayOrTensor, get_array_module
from hrldet_ros.config.choices import DEFAULT_CONF

_GLIMPSE_WEIGHT = 0.6


def fuse_scores(survey_scores: ArrayOrTensor, glimpse_scores: ArrayOrTensor) -> ArrayOrTensor:
    """(N, classes) their weighted geometric mean."""
    return survey_scores ** (1 - _GLIMPSE_WEIGHT) * glimpse_scores**_GLIMPSE_WEIGHT


def scale_survey_scores(survey_scores: ArrayOrTensor, factors: ArrayOrTensor) -> ArrayOrTensor:
    """(N, classes) for proposals that get no glimpse, from the planner's (N,) `factors`."""
    return (survey_scores * factors[:, None]).clip(0, 1)


def cap_secondary_classes(scores: ArrayOrTensor) -> ArrayOrTensor:
    """Keep all but each row's best class below `DEFAULT_CONF`, so that one object is one detection
    at that threshold. At a lower one, the other classes raise recall."""
    xp = get_array_module(scores)
    is_best = scores == xp.amax(scores, 1)[:, None]
    return xp.where(is_best, scores, xp.minimum(scores, DEFAULT_CONF * (0.95 + 0.04 * scores)))
