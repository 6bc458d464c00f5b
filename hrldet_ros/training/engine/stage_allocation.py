"""Choose a model's settings for a data set, and divide the time limit among the stages."""

import numpy as np

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import Preset
from hrldet_ros.config.model_directory import ModelDirectory, ModelSpec
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.ops import boxes as bx
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.engine.method import METHODS, AgentMethod

HELD_OUT_FRACTION = 0.1
STAGES = ("survey", "glimpse", "agent", "distill", "plan", "regions")
_TIME_FRACTIONS, _PAPER_TIME_FRACTIONS = (0.63, 0.28, 0.04, 0.015, 0.035), (0.15, 0.25, 0.55, 0.05)
_REGIONS_FRACTION, _MIN_REGIONS_MINUTES = 0.08, 1.0  # In less time, it loses to the threshold rule.
_PRESET_SETTINGS = {
    "flight": {},
    "large": {"glimpse_side": 64},
    "paper": {"glimpse_side": 496, "max_steps": 20},
}
"""At 496, a square proposal is 224 pixels wide in its glimpse."""
_PAPER_GLIMPSES, _ZOOMS = 30, 3
_MIN_OBJECT_PIXELS = 9.0  # The smallest side that the survey detects reliably.
_SURVEY_SIZE_RANGE = (416, 1280)


def check_has_objects(dataset: Dataset) -> None:
    if not any(len(sample.boxes) for sample in dataset.samples):
        raise HrldetError(f"the {len(dataset.samples)} training images have no labelled objects")


def create_spec(
    dataset: Dataset,
    start: ModelDirectory | None,
    survey_size: int | None = None,
    seed: int = 0,
    preset: Preset | None = None,
    method: AgentMethod | None = None,
) -> ModelSpec:
    """The settings for training on `dataset`. Groups that `start` held out stay held out."""
    check_has_objects(dataset)
    preset = preset or (start.spec.preset if start else "flight")
    method = method or METHODS[preset]
    if start and start.spec.preset == preset:
        spec = start.spec
    else:
        search = SearchSettings(glimpses=_PAPER_GLIMPSES) if preset == "paper" else SearchSettings()
        values = {"labels": dataset.labels, "preset": preset, "search": search}
        spec = ModelSpec.parse(values | _PRESET_SETTINGS[preset], "the preset")
    if preset != "paper" and not spec.planner:
        search = spec.search.with_changes("the preset", zooms=_ZOOMS)
        spec = spec.with_changes("the preset", planner=True, search=search)
    held_out = start.spec.held_out if start else ()
    splits = dataset.select_groups(held_out), dataset.exclude_groups(held_out)
    is_same_data = all(split.samples for split in splits)
    if start and is_same_data:
        survey_size = survey_size or start.spec.search.survey_size
    survey_size = survey_size or choose_survey_size(dataset)
    return method.apply_to_spec(spec).with_changes(
        "the model",
        labels=dataset.labels,
        grayscale=False,  # The training images are used as they are.
        int8=False,
        regions=False,
        held_out_digest="",
        held_out=held_out if is_same_data else dataset.choose_groups(HELD_OUT_FRACTION, seed),
        search=spec.search.with_changes("--survey-size", survey_size=survey_size),
    )


def choose_survey_size(dataset: Dataset) -> int:
    """The smallest size at which 75% of every class's objects have `_MIN_OBJECT_PIXELS`, clipped.
    A larger size costs time, and large objects then exceed the receptive field."""
    samples = dataset.samples
    fractions = np.concatenate([np.sqrt(bx.compute_areas(s.boxes)) / max(s.size) for s in samples])
    classes = np.concatenate([sample.classes for sample in samples])
    quartile = min(np.quantile(fractions[classes == label], 0.25) for label in np.unique(classes))
    size = min(_MIN_OBJECT_PIXELS / quartile, 1.5 * np.median([max(s.size) for s in samples]))
    return 32 * round(float(np.clip(size, *_SURVEY_SIZE_RANGE)) / 32)


def allocate_minutes(minutes: float, preset: Preset = "flight") -> dict[str, StageLimit]:
    fractions: tuple[float, ...] = _PAPER_TIME_FRACTIONS if preset == "paper" else _TIME_FRACTIONS
    if preset != "paper" and minutes * _REGIONS_FRACTION >= _MIN_REGIONS_MINUTES:
        fractions = (*((1 - _REGIONS_FRACTION) * x for x in fractions), _REGIONS_FRACTION)
    return {
        stage: StageLimit(minutes * fraction, later_minutes=minutes * sum(fractions[index + 1 :]))
        for index, (stage, fraction) in enumerate(zip(STAGES, fractions, strict=False))
    }
