"""Frame sources: stills, a video, a camera or stream, or a bag."""

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import islice, repeat
from pathlib import Path

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.prefetch import map_prefetched
from hrldet_ros.config.choices import CAMERA_TOPIC
from hrldet_ros.io import images, messages
from hrldet_ros.io.bags.reader import Bag, is_bag
from hrldet_ros.io.image_messages import to_bgr
from hrldet_ros.io.live_sources import is_live, open_live_source
from hrldet_ros.io.tone_mapping import ToneMapper
from hrldet_ros.io.video import CODECS
from hrldet_ros.structures.frame import Frame

_VIDEO_SUFFIXES = frozenset({*CODECS, ".m4v", ".mpg", ".mts", ".ts", ".h264", ".h265", ".wmv"})


@dataclass
class Source:
    frames: Iterator[Frame]
    frame_count: int | None
    """None for a camera or stream."""
    read_errors: list[str] = field(default_factory=list)
    """A message for each input that could not be read. It grows as `frames` is consumed."""
    bag: Bag | None = None
    topic: str = CAMERA_TOPIC
    is_stills: bool = False
    is_video_file: bool = False
    files: list[Path] = field(default_factory=list)
    """The stills, or the one video file."""
    duration: float = 0.0
    """Of a video file, in seconds; 0 if unknown."""
    notes: list[str] = field(default_factory=list)
    """Warnings that involve no loss of frames."""
    tone_mapper: ToneMapper = field(default_factory=ToneMapper)
    """For a bag's 16-bit and floating-point frames."""

    def decode_frames(self) -> Iterator[tuple[Frame, Image]]:
        """Yield each decodable frame with its pixels."""
        for frame in self.frames:
            if (image := self.decode_frame(frame)) is not None:
                yield frame, image

    def prefetch_frames(self) -> Iterator[tuple[Frame, Image]]:
        """As `decode_frames`, but decode ahead on threads, unless the source is live."""
        if self.frame_count is None:
            yield from self.decode_frames()
        elif self.is_video_file:  # Its frames can only be decoded sequentially.
            decoded = self.decode_frames()
            with closing(map_prefetched(lambda _: next(decoded, None), repeat(0), 1)) as results:
                yield from iter(lambda: next(results), None)
        else:  # A bag is read on this thread, which owns its SQLite connection.
            if self.bag:  # The first frame shows whether tone mapping needs the frames in order.
                yield from islice(self.decode_frames(), 1)
            threads = 1 if self.tone_mapper.has_history else 0
            pairs = map_prefetched(lambda f: (f, self.decode_frame(f)), self.frames, threads)
            yield from ((frame, image) for frame, image in pairs if image is not None)

    def decode_frame(self, frame: Frame) -> Image | None:
        try:
            return frame.decode()
        except (HrldetError, OSError) as error:
            self.read_errors.append(str(error) if frame.file else f"frame {frame.name}: {error}")
            return None


@contextmanager
def open_source(name: str | Path, topic: str | None = None) -> Iterator[Source]:
    """`topic` selects a bag's image topic, and is required only if the bag has several."""
    if is_live(str(name)):
        with open_live_source(str(name)) as (frames, read_errors):
            yield Source(frames, None, read_errors)
        return
    path = Path(name).expanduser()
    if not path.exists():
        raise HrldetError(f"{name} does not exist")
    if is_bag(path):
        with Bag(path) as bag:
            topic = bag.select_topic(topic, messages.IMAGE_TYPES, "--topic")
            count = bag.topics[topic].count
            source = Source(iter(()), count, bag.read_errors, bag, topic, notes=bag.notes)
            source.frames = _read_bag_frames(bag, source)
            yield source
    elif path.is_dir():
        yield _open_directory(path)
    elif _is_image_file(path):
        yield create_stills_source([path])
    else:
        from hrldet_ros.io.video_reader import VideoReader

        with closing(VideoReader(f"file:{path}", str(path))) as video:
            frames = (
                Frame.from_image(index, image, stamp)
                for index, (image, stamp) in enumerate(video.read_frames())
            )
            source = Source(frames, video.frame_count, video.read_errors, is_video_file=True)
            source.files, source.duration = [path], video.duration
            yield source


def create_stills_source(files: list[Path]) -> Source:
    read_errors: list[str] = []

    def create_frame(file: Path) -> Frame:
        if images.has_multiple_frames(file):
            read_errors.append(f"{file}: only its first frame was read; save each frame as a file")
        return Frame(file.name, functools.partial(images.read_image, file), file=file)

    return Source(map(create_frame, files), len(files), read_errors, is_stills=True, files=files)


def _is_image_file(path: Path) -> bool:
    if not path.is_file():  # Reading from a pipe would consume its data.
        return False
    if path.suffix.lower() == ".gif":
        return not images.has_multiple_frames(path)
    # FFmpeg would open a HEIF file of any name as a video of its first tile.
    return path.suffix.lower() in images.SUFFIXES or images.is_heif_file(path)


def _open_directory(directory: Path) -> Source:
    videos = images.list_files(directory, _VIDEO_SUFFIXES)
    notes = [f"{path} was skipped: pass a video as the source" for path in videos]
    if not (files := images.list_files(directory)):
        raise HrldetError("; ".join([f"{directory} holds no bag and no images", *notes[:3]]))
    source = create_stills_source(files)
    source.notes += notes
    return source


def _read_bag_frames(bag: Bag, source: Source) -> Iterator[Frame]:
    for index, message in enumerate(bag.read_messages({source.topic})):
        try:
            image = bag.decode_message(message)
        except HrldetError as error:
            if (read_error := f"{message.topic}: {error}") not in source.read_errors[-8:]:
                source.read_errors.append(read_error)
            continue
        decode = functools.partial(to_bgr, image, message.topic, source.tone_mapper)
        yield Frame(index, decode, messages.get_stamp(image), message.time, image.header.frame_id)
