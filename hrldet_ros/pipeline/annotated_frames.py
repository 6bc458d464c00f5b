"""`--draw`: annotated frames as a video, one image or a directory of images."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.interrupts import defer_stop_signals
from hrldet_ros.io.drawing import draw_detections
from hrldet_ros.io.images import SUFFIXES, WRITABLE_SUFFIXES, get_writable_name, write_image
from hrldet_ros.io.sources import Source
from hrldet_ros.io.video import CODECS, VideoWriter
from hrldet_ros.pipeline.outputs.guard import OutputGuard
from hrldet_ros.pipeline.outputs.writers import OutputFile
from hrldet_ros.pipeline.replay import ReplayResult

_OPTION = "--draw"


@contextmanager
def open_drawing(
    path: Path, source: Source, guard: OutputGuard
) -> Iterator[Callable[[ReplayResult], None]]:
    """Reserve the files that `path`'s suffix implies, and yield a function that draws one frame."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix in CODECS:
        with open_video(guard.reserve_file(_OPTION, path)) as write_frame:
            yield lambda r: write_frame(draw_detections(r.image, r.detections), r.frame.stamp)
    elif suffix in SUFFIXES:
        if suffix not in WRITABLE_SUFFIXES:
            raise HrldetError(f"{_OPTION} cannot write {suffix}; use .jpg or .png")
        if source.frame_count != 1:
            raise HrldetError(
                f"{path} can hold one frame; draw into a directory or an .mp4 instead"
            )
        output = guard.reserve_file(_OPTION, path)
        yield lambda result: _write_result(output, result)
    else:
        guard.reserve_parent(_OPTION, path)
        names = _list_target_names(path, source)
        outputs = {name: guard.reserve_file(_OPTION, path / name) for name in names}

        def write_to_directory(result: ReplayResult) -> None:
            name = _get_file_name(result.frame.name)
            output = outputs[name] if name in outputs else guard.reserve_file(_OPTION, path / name)
            _write_result(output, result)

        yield write_to_directory


@contextmanager
def open_video(output: OutputFile) -> Iterator[Callable[[Image, int | None], None]]:
    """Yield a function that appends a frame with its stamp. Its first call replaces the file.

    A stop signal waits for the encoder, so that the video ends with a whole frame and its index.
    """
    with ExitStack() as stack:

        @functools.cache
        def get_writer() -> VideoWriter:
            writer = VideoWriter(stack.enter_context(output.create_in_place()))
            stack.callback(defer_stop_signals()(writer.close))
            return writer

        @defer_stop_signals()
        def write_frame(image: Image, stamp: int | None) -> None:
            get_writer().write(image, stamp)

        yield write_frame


def _list_target_names(directory: Path, source: Source) -> list[str]:
    """List the files that may be written: one per still, or for a video all existing frames,
    because its frame count is an estimate."""
    if source.is_stills:
        frames = list(source.frames)
        source.frames = iter(frames)
        return [_get_file_name(frame.name) for frame in frames]
    names = (file.name for file in directory.iterdir()) if directory.is_dir() else ()
    return [name for name in names if re.fullmatch(r"(\d{6}|[1-9]\d{6,7})\.jpg", name)]


def _get_file_name(frame_name: str | int) -> str:
    return get_writable_name(frame_name) if isinstance(frame_name, str) else f"{frame_name:06d}.jpg"


def _write_result(output: OutputFile, result: ReplayResult) -> None:
    with output.stage_write(
        sync=False
    ) as path:  # An fsync for each frame would limit the frame rate.
        write_image(path, draw_detections(result.image, result.detections))
