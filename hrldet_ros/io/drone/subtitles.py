"""Timed text from a SubRip file or from a video's subtitle track."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hrldet_ros.common.errors import HrldetError

MAX_FILE_BYTES = 512 << 20
_MAX_CUE_LENGTH = 8192
_TIME_LINE = re.compile(r"\W{0,9}(\d{1,3}):(\d\d?):(\d\d?)(?:[,.](\d{1,9}))? {0,9}-->")


class Cue(NamedTuple):
    start: float
    """Seconds from the start of the video."""
    text: str


def find_subtitle_file(video_path: Path) -> Path | None:
    """The file beside the video with the same stem and `.srt`, in any case."""
    name, paths = f"{video_path.stem}.srt".lower(), []
    with suppress(PermissionError):
        paths = [path for path in video_path.parent.iterdir() if path.name.lower() == name]
    return min(paths, key=lambda path: (path.stem != video_path.stem, path), default=None)


def read_subtitle_file(path: Path) -> Iterator[Cue]:
    """A cue ends at the next time line, because some cameras write blank lines inside a cue."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise HrldetError(f"{path}: {size} bytes are over the limit of {MAX_FILE_BYTES >> 20} MB")
    start, text = None, ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line in (line.replace("\xa0", " ") for line in file):
            if match := _TIME_LINE.match(line):
                if start is not None:
                    yield Cue(start, text)
                hours, minutes, seconds, fraction = match.groups("0")
                start, text = 3600 * int(hours) + 60 * int(minutes) + float(seconds), ""
                start += float(f"0.{fraction}")
            else:
                text += line[: _MAX_CUE_LENGTH - len(text)]
    if start is None:
        raise HrldetError(
            f"{path} has no subtitle times; expected UTF-8 text with lines such as "
            "00:00:00,000 --> 00:00:00,033"
        )
    yield Cue(start, text)


def read_subtitle_track(video_path: Path) -> Iterator[Cue]:
    """The cues of the video's first subtitle track. Empty if it has none."""
    from hrldet_ros.io.video_reader import read_subtitle_packets

    if not video_path.is_file():  # Reading from a pipe would consume its frames.
        return
    for start, data in read_subtitle_packets(video_path):
        yield Cue(start, data[:_MAX_CUE_LENGTH].decode(errors="replace"))
