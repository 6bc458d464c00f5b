"""The options that supply values missing from a drone's metadata, and how they are applied."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.settings import Settings
from hrldet_ros.io.drone.dji_cue import GpsOrder
from hrldet_ros.io.drone.metadata import FrameMetadata, Lens

_OPTIONS_BY_FIELD = {
    "pitch": "gimbal_pitch",
    "heading": "heading",
    "height": "height",
    "lens": "fov",
}


class DroneOptions(Settings):
    """Each is the `hrldet detect` option of the same name. None is not given."""

    gimbal_pitch: float | None = Field(default=None, ge=-180, le=30)
    heading: Annotated[float, Field(ge=-360, le=360)] | Literal["course"] | None = None
    height: float | None = Field(default=None, gt=0, le=1e4)
    fov: float | None = Field(default=None, ge=0.1, le=160)
    takeoff_altitude: float | None = Field(default=None, ge=-1e4, le=1e4)
    srt: str | None = None
    srt_offset: float | None = Field(default=None, ge=-1e6, le=1e6)
    gps_order: GpsOrder | None = None

    @classmethod
    def parse_options(cls, **values: object) -> "DroneOptions":
        """Validate `values` one by one, so that an error names its option."""
        if (heading := values.get("heading")) not in (None, "course"):
            try:
                values["heading"] = float(str(heading))
            except ValueError:
                raise HrldetError(f"--heading takes degrees or course; found {heading!r}") from None
        options = cls()
        for name, value in values.items():
            options = options.with_changes(format_option(name), **{name: value})
        return options

    def list_given(self) -> list[str]:
        return [format_option(name) for name, value in self if value is not None]


class MetadataCompleter:
    """Applies `options` to the frames that lack their value or, if none does, to all frames.

    An option that is given for incomplete frames therefore never overrides a recorded value.
    """

    def __init__(self, options: DroneOptions, samples: Sequence[FrameMetadata]) -> None:
        self._options = options
        missing_counts = Counter(
            field for sample in samples for field in self._list_missing_fields(sample)
        )
        self._replaced_fields: set[str] = set()
        self.notes: list[str] = []
        for field, name in _OPTIONS_BY_FIELD.items():
            if getattr(options, name) is None:
                continue
            if not missing_counts[field]:
                self._replaced_fields.add(field)
                self.notes.append(f"{format_option(name)} replaces the recorded value")
            elif missing_counts[field] < len(samples):
                self.notes.append(f"{format_option(name)} applies only to frames without a value")

    def is_height_from_option(self, metadata: FrameMetadata) -> bool:
        return self._uses_option("height", metadata)

    def needs_course(self, metadata: FrameMetadata) -> bool:
        return self._options.heading == "course" and self._uses_option("heading", metadata)

    def complete_metadata(self, metadata: FrameMetadata) -> FrameMetadata:
        """The heading is None where it is to be the course."""
        options, original = self._options, metadata
        if self._uses_option("pitch", original):
            metadata = replace(metadata, pitch=options.gimbal_pitch, pan=0.0)
        if self._uses_option("heading", original):
            heading = None if isinstance(options.heading, str) else options.heading
            metadata = replace(metadata, heading=heading, heading_sigma=0.0)
        if options.fov and self._uses_option("lens", original):
            lens = Lens.from_field_of_view(options.fov, metadata.image_aspect)
            metadata = replace(metadata, lens=lens)
        height = options.height if self._uses_option("height", original) else None
        return replace(metadata, height=height or self._compute_height(original))

    def _uses_option(self, field: str, metadata: FrameMetadata) -> bool:
        return getattr(self._options, _OPTIONS_BY_FIELD[field]) is not None and (
            field in self._replaced_fields or field in self._list_missing_fields(metadata)
        )

    def _list_missing_fields(self, metadata: FrameMetadata) -> list[str]:
        values = vars(metadata) | {"height": self._compute_height(metadata)}
        return [field for field in _OPTIONS_BY_FIELD if values[field] is None]

    def _compute_height(self, metadata: FrameMetadata) -> float | None:
        takeoff_altitude = self._options.takeoff_altitude
        if metadata.height is not None or metadata.altitude is None or takeoff_altitude is None:
            return metadata.height
        return metadata.altitude - takeoff_altitude


def describe_missing_values(metadata: FrameMetadata, has_heading: bool) -> str:
    """Name each value that completed `metadata` lacks, with its option. Empty if it has all."""
    requests = []
    if metadata.pitch is None:
        requests.append("no gimbal pitch: pass --gimbal-pitch DEGREES (-90 is straight down)")
    if not has_heading:
        requests.append(
            "no heading: pass --heading DEGREES (clockwise from north), or --heading course "
            "if the camera faced the direction of travel"
        )
    if metadata.height is None:
        requests.append("no height above the ground: pass --height METRES")
        if metadata.altitude is not None:
            requests[-1] += (
                ", or --takeoff-altitude METRES, the ground's level on the scale of the recorded "
                "altitude (0 if that counts from the take-off point)"
            )
    if metadata.lens is None:
        reason = f" ({metadata.lens_problem})" if metadata.lens_problem else ""
        requests.append(f"no field of view{reason}: pass --fov DEGREES (along the longer side)")
    return "; ".join(requests)


def format_option(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"
