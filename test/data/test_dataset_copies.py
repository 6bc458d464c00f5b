"""Copies of one image stay in the same split."""

import tempfile
from collections import defaultdict
from pathlib import Path

import pytest
from dataset_files import IMAGE, YOLO_CAR, create_coco, create_voc, write_files
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros import HrldetError
from hrldet_ros.data.datasets.copies import find_copies
from hrldet_ros.data.datasets.formats import read_dataset


def write_yolo(directory, images):
    """`images` maps `<split>/<stem>` to the image's seed or `IMAGE`."""
    files = {"data.yaml": "names: [car]\ntrain: images/train\nval: images/val"}
    for name, seed in images.items():
        files |= {f"images/{name}.png": seed, f"labels/{name}.txt": YOLO_CAR}
    return write_files(directory, files)


def list_stems(dataset):
    return [sample.image.stem for sample in dataset.samples]


def test_roboflow_copies_and_identical_files_are_held_out_together(tmp_path):
    images = {f"train/{source}_jpg.rf.{copy}f": IMAGE for source in "abcd" for copy in range(3)}
    images |= {"train/a_jpg.rf.0f": 1, "train/b_jpg.rf.2f": 1, "train/x": 2, "train/y": 2}
    dataset = read_dataset(write_yolo(tmp_path, images), "train")
    held_out = {
        "".join(
            stem[0] for stem in list_stems(dataset.select_groups(dataset.choose_groups(0.1, seed)))
        )
        for seed in range(30)
    }
    assert held_out == {"aaabbb", "ccc", "ddd", "xy"}


def test_videos_keep_their_names_when_they_share_a_frame(tmp_path):
    images = {f"train/000000{v}_0000{i}_d_000000{i}": IMAGE for v in (1, 2) for i in range(3)}
    images |= {"train/0000001_00000_d_0000000": 1, "train/0000002_00002_d_0000002": 1, "train/a": 1}
    groups = [
        sample.group for sample in read_dataset(write_yolo(tmp_path, images), "train").samples
    ]
    assert groups == ["0000001"] * 3 + ["0000002"] * 2 + ["0000001"] * 2


@pytest.mark.parametrize("pattern", ["frame_{:06d}", "{:x}0a1b2c3-harbor_frame_{:04d}"])
def test_single_video_is_segmented_with_its_copies_grouped(pattern, tmp_path):
    images = {
        f"train/{pattern.format(*[i // 2] * (pattern[0] == '{'), i)}": i % 19 for i in range(20)
    }
    groups = [
        sample.group for sample in read_dataset(write_yolo(tmp_path, images), "train").samples
    ]
    assert [int(group[-1]) for group in groups] == [index // 2 for index in range(19)] + [0]


def test_stored_image_names_select_the_same_images(tmp_path):
    """A model of release 0.3.0 lists Roboflow's copies and CVAT's frames one by one."""
    names = ["a_jpg.rf.0f", "a_jpg.rf.1f", "frame_000001", "frame_000002"]
    dataset = read_dataset(write_yolo(tmp_path, {f"train/{n}": IMAGE for n in names}), "train")
    assert (
        list_stems(dataset.select_groups(["a_jpg.rf.0f.png", "train/frame_000002.png"]))
        == names[::3]
    )


def test_copies_of_training_images_are_removed_from_validation(tmp_path):
    images = {"train/a": 1, "train/b_jpg.rf.0f": IMAGE, "train/same_name": IMAGE}
    images |= {"val/renamed": 1, "val/b_jpg.rf.1f": IMAGE, "val/same_name": IMAGE}
    validation = read_dataset(write_yolo(tmp_path, images), "val")
    assert list_stems(validation) == ["same_name"]
    assert [item.message.rpartition("/")[2] for item in validation.warnings] == [
        "b_jpg.rf.1f.png (as b_jpg.rf.0f.png): left out as a copy of a training image",
        "renamed.png (as a.png): left out as a copy of a training image",
    ]
    assert len(read_dataset(tmp_path, "train").samples) == 3


@pytest.mark.parametrize("path", [".", "valid", "valid/_annotations.coco.json"])
def test_copies_are_found_from_any_path_to_the_split(path, tmp_path):
    document = create_coco()
    document["images"].append({"id": 2, "file_name": "b.jpg"})
    files = {"train/a.jpg": 1, "train/a.xml": create_voc(), "valid/a.jpg": IMAGE, "valid/b.jpg": 1}
    write_files(tmp_path, files | {"valid/_annotations.coco.json": document})
    assert list_stems(read_dataset(tmp_path / path, "val")) == ["a"]


def test_validation_split_of_only_copies_raises_in_lenient_mode(tmp_path):
    write_yolo(tmp_path, {"train/a": 1, "train/b": 2, "val/c": 1})
    with pytest.raises(HrldetError, match="each of the 1 images is also in the train split"):
        read_dataset(tmp_path, "val", lenient=True)
    (warning,) = read_dataset(tmp_path, "val").warnings
    assert "also in the train split" in warning


@given(st.lists(st.tuples(st.sampled_from([10, 4096, 9000]), st.integers(0, 3)), max_size=12))
def test_files_are_copies_exactly_if_their_bytes_are_equal(contents):
    expected = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.bmp") for index in range(len(contents))]
        for index, (size, variant) in enumerate(contents):
            data = bytearray(size)
            data[(0, size // 2, size - 1, 1)[variant]] = 1
            paths[index].write_bytes(data)
            expected[size, variant].append(index)
        assert sorted(find_copies(paths)) == sorted(v for v in expected.values() if len(v) > 1)
