"""The settings that decide how much a search model computes for a frame, and their bounds."""

from typing import Annotated, Any

from pydantic import Field

from hrldet_ros.config.choices import Policy
from hrldet_ros.config.settings import Settings

MIN_SURVEY_SIZE, MAX_SURVEY_SIZE, MAX_ZOOMS, MAX_GLIMPSES = 64, 8192, 32, 1000
MAX_PRICE = 10
MAX_WINDOWS = 4096
"""More than all levels of the largest frame have."""
_SurveySize = Annotated[int, Field(ge=MIN_SURVEY_SIZE, le=MAX_SURVEY_SIZE)]
_ZoomCount = Annotated[int, Field(ge=0, le=MAX_ZOOMS)]
_Price = Annotated[float, Field(ge=0, le=MAX_PRICE)]
_WindowCount = Annotated[int, Field(ge=0, le=MAX_WINDOWS)]
_GlimpseCount = Annotated[int, Field(ge=0, le=MAX_GLIMPSES)]


class SearchSettings(Settings):
    """These can change without training."""

    survey_size: _SurveySize = 960
    """The frame's longer side is scaled to this many pixels for the survey."""
    zooms: _ZoomCount = 0
    """At most this many windows are surveyed again at a larger scale."""
    glimpses: _GlimpseCount = 150
    """At most this many proposals get a glimpse and a box search."""
    second_glimpses: _GlimpseCount = 0
    """At most this many searches continue on a new glimpse."""
    price: _Price = 0.02
    """The minimum expected gain of a zoom or a glimpse per nominal millisecond, where a perfect
    detection gains 1."""
    windows: _WindowCount = MAX_WINDOWS
    """At most this many windows are surveyed by the region search of a large frame."""
    window_price: _Price = 0.08
    """As `price`, for the windows of the region search. 0 surveys every region."""
    policy: Policy = "student"
    """What moves the boxes: the distilled agent, its ODE teacher, one `center` step, or nothing."""


class SearchOverrides(Settings):
    """A user's changes to a model's `SearchSettings`. None keeps the model's value."""

    survey_size: _SurveySize | None = None
    zooms: _ZoomCount | None = None
    glimpses: _GlimpseCount | None = None
    windows: _WindowCount | None = None
    window_price: _Price | None = None
    policy: Policy | None = None

    @property
    def search_values(self) -> dict[str, Any]:
        """The fields that are set, without those of a subclass."""
        return self.model_dump(include=set(SearchOverrides.model_fields), exclude_none=True)
