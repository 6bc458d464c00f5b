"""One image of a source, with its name and timestamps."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hrldet_ros.common.arrays import Image

NANOSECONDS_PER_SECOND = 1_000_000_000
"""Stamps are whole nanoseconds."""


@dataclass(frozen=True, eq=False)
class Frame:
    name: str | int
    """A still's file name, or the index in a video or bag."""
    decode: Callable[[], Image]
    """Returns the pixels. Decoding is lazy, so that a dropped frame costs nothing."""
    stamp: int | None = None
    """When it was taken. Stills have none, and are unrelated to each other."""
    received: int | None = None
    """When it arrived, by the recorder's clock. For a located still, its capture time."""
    frame_id: str = "camera"
    """The camera's coordinate frame, as in a ROS header."""
    file: Path | None = None
    """Where a still is stored."""

    @classmethod
    def from_image(cls, index: int, image: Image, stamp: int) -> "Frame":
        """Create the frame of a video or camera, whose pixels are decoded already."""
        return cls(index, lambda: image, stamp, stamp)
