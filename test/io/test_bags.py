"""Reading third-party bags, and truncated or damaged ones."""

import shutil
import sqlite3

import numpy as np
import pytest
from bag_files import STORAGE_FORMATS, write_image_bag
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hrldet_ros import HrldetError
from hrldet_ros.io import messages
from hrldet_ros.io.bags import sqlite
from hrldet_ros.io.bags.reader import Bag
from hrldet_ros.io.sources import open_source

FRAME_COUNT = 40
IMAGES = np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, 120, 160, 3), np.uint8)


@pytest.fixture(autouse=True)
def limit_sqlite_recovery(monkeypatch):
    """Probing 100,000 rows beyond the end of each truncated database is slow."""
    monkeypatch.setattr(sqlite, "_MAX_GAP", 10 * FRAME_COUNT)


def read_frame_indices(path):
    """Return the frame indices and the read errors, and assert each frame's pixels."""
    with open_source(path) as source:
        indices = []
        for frame, image in source.decode_frames():
            np.testing.assert_array_equal(image, IMAGES[frame.stamp - 1])
            indices.append(frame.stamp - 1)
        return indices, source.read_errors


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_intact_bag_is_read_as_directory_or_file(storage_format, tmp_path):
    for path in write_image_bag(tmp_path, storage_format, IMAGES):
        assert read_frame_indices(path) == (list(range(FRAME_COUNT)), [])


@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_truncated_bag_yields_earlier_frames_and_an_error(storage_format, tmp_path):
    path, file = write_image_bag(tmp_path, storage_format, IMAGES)
    file.write_bytes(file.read_bytes()[: int(0.7 * file.stat().st_size)])
    indices, errors = read_frame_indices(path)
    assert indices == list(range(len(indices)))
    assert len(indices) >= 0.7 * FRAME_COUNT - 4  # A compressed block holds up to three frames.
    assert "truncated" in errors[0]


def test_truncation_in_the_last_database_page_is_reported(tmp_path):
    path, file = write_image_bag(tmp_path, "sqlite", IMAGES)
    file.write_bytes(file.read_bytes()[:-100])
    with Bag(path) as bag:
        assert "truncated" in bag.read_errors[0]


@pytest.fixture(scope="module", params=["mcap", "mcap, zstd chunks", "sqlite", "ros1"])
def intact_file(request, tmp_path_factory):
    file = write_image_bag(tmp_path_factory.mktemp("bag"), request.param, IMAGES)[1]
    return file, file.read_bytes()


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1), st.booleans())
def test_truncation_never_crashes_or_drops_frames_silently(intact_file, fraction, zero_filled):
    file, data = intact_file
    length = int(fraction**3 * len(data))
    file.write_bytes(data[:length] + bytes((len(data) - length) * zero_filled))
    try:
        with open_source(file) as source:
            count = sum(1 for _ in source.decode_frames())
    except HrldetError as error:
        assert file.name in str(error)
    else:
        assert count == FRAME_COUNT or source.read_errors


def test_damaged_chunk_loses_only_its_own_frames(tmp_path):
    path, file = write_image_bag(tmp_path, "mcap, zstd chunks", IMAGES)
    data = bytearray(file.read_bytes())
    start = data.index(b"\x28\xb5\x2f\xfd", len(data) // 3)
    data[start : start + 4] = bytes(4)
    file.write_bytes(data)
    indices, errors = read_frame_indices(path)
    assert indices == sorted(set(indices))
    assert (indices[0], indices[-1]) == (0, FRAME_COUNT - 1)
    assert f"read {len(indices)} of the {FRAME_COUNT}" in errors[-1]


def test_write_ahead_log_is_read_without_modifying_the_bag(tmp_path):
    path, file = write_image_bag(tmp_path, "sqlite", IMAGES)
    recorder = sqlite3.connect(file, isolation_level=None)
    rows = recorder.execute("SELECT * FROM messages WHERE id > 30").fetchall()
    recorder.executescript("DELETE FROM messages WHERE id > 30; PRAGMA journal_mode = WAL")
    recorder.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
    copy = shutil.copytree(path, tmp_path / "left", ignore=shutil.ignore_patterns("*-shm"))
    recorder.close()
    before = {entry.name: entry.read_bytes() for entry in copy.iterdir()}
    assert read_frame_indices(copy) == (list(range(FRAME_COUNT)), [])
    assert {entry.name: entry.read_bytes() for entry in copy.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("sqlite3_talker", 20),
        ("sqlite3_talker/talker.db3", 20),
        ("db3_zstd", 6),
        ("sqlite3_empty", 0),
    ],
)
def test_real_ros2_bags_yield_all_messages(data_directory, name, count):
    with Bag(data_directory / f"bags/ros2_{name}") as bag:
        assert (len(list(bag.read_messages(bag.topics))), bag.read_errors) == (count, [])


def test_split_bag_reports_missing_metadata_or_storage_file(data_directory, tmp_path):
    def read_bag(path):
        with Bag(path) as bag:
            times = [message.time for message in bag.read_messages(bag.topics)]
            return times, bag.notes, bag.read_errors

    def copy_without(pattern, name):
        return shutil.copytree(original, tmp_path / name, ignore=shutil.ignore_patterns(pattern))

    original = data_directory / "bags/ros2_mcap_wbag"
    expected, notes, errors = read_bag(original)
    assert (expected, notes, errors) == (sorted(expected), [], [])
    actual, notes, _ = read_bag(copy_without("*.yaml", "a"))
    assert actual == expected
    assert "metadata.yaml" in notes[0]
    assert f"of the {len(expected)} messages" in read_bag(copy_without("*_2.mcap", "b"))[2][0]


@pytest.mark.parametrize("name", ["ros1_image_raw.bag", "ros1_image_compressed.bag"])
def test_real_camera_topics_are_decoded_except_depth(data_directory, name):
    with Bag(data_directory / "bags" / name) as bag:
        topics = bag.list_topic_names(*messages.IMAGE_TYPES)
    with pytest.raises(HrldetError, match=topics[-1]), open_source(data_directory / "bags" / name):
        pass
    for topic in topics:
        with open_source(data_directory / "bags" / name, topic) as source:
            decoded_count = sum(image.std() > 5 for _, image in source.decode_frames())
        if "/depth/" in topic:
            assert decoded_count == 0
            assert "is a depth image" in source.read_errors[0]
        else:
            assert decoded_count == source.frame_count
