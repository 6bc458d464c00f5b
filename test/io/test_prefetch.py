"""Decoding the frames of a source in background threads."""

from contextlib import closing

from hrldet_ros.io.images import write_image
from hrldet_ros.io.sources import Source, open_source
from hrldet_ros.io.video import VideoWriter


def read_source(path, decode):
    with open_source(path) as source:
        return [(frame.name, image.sum()) for frame, image in decode(source)], source.read_errors


def test_prefetching_gives_the_same_frames_and_read_errors(aerial_image, tmp_path):
    with closing(VideoWriter(tmp_path / "video.avi")) as video:
        for index in range(5):
            video.write(aerial_image[:96, 40 * index :][:, :96], index * 10**8)
            write_image(tmp_path / f"{index}.png", aerial_image[index:96, :96])
    (tmp_path / "2.png").write_bytes(b"truncated")
    for path, frame_count in ((tmp_path, 4), (tmp_path / "video.avi", 5)):
        frames, read_errors = read_source(path, Source.prefetch_frames)
        assert (frames, read_errors) == read_source(path, Source.decode_frames)
        assert (len(frames), len(read_errors)) == (frame_count, 5 - frame_count)
