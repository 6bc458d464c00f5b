from pathlib import Path

import numpy as np
import pytest
from dataset_files import FORMATS, VOC_OBJECT, write_blank_image, write_example_dataset

from hrldet_ros import HrldetError
from hrldet_ros.data.datasets.dataset import SkippedItem, SkipReason
from hrldet_ros.data.datasets.file_names import get_video_name
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.data.datasets.summary import abridge_notes, summarize_dataset

BOXES = [[10, 20, 40, 60], [180, 50, 200, 100]]
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", " \n\n"),
    "no last newline": lambda text: text.rstrip(),
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("format_name", FORMATS)
def test_all_formats_give_the_same_boxes(format_name, variant, tmp_path):
    dataset = read_dataset(
        write_example_dataset(tmp_path, format_name, TEXT_VARIANTS[variant]), "val"
    )
    (sample,) = dataset.samples
    names = ["vehicle", "ship"] if format_name == "nwpu" else ["car", "van"]
    assert [dataset.labels[index] for index in sample.classes] == names
    assert not dataset.skipped
    np.testing.assert_allclose(sample.boxes, BOXES, atol=1e-3)


@pytest.mark.parametrize(
    ("format_name", "old", "new", "message"),
    [
        ("visdrone", "180,", "x,", r"é\.txt:2: found 'x'"),
        ("visdrone", "180,", "#DIV/0!,", r"é\.txt:2: found '#DIV/0!'"),
        ("visdrone", "1,5", "1,12", r"é\.txt:2: .*category"),
        ("voc", "<xmax>40", "<xmax>4", r"é\.xml:3: expected a name"),
        ("mot", "1,8,", "1,", r"v\.txt:2: expected frame,id"),
        ("nwpu", "),2", "),11", r"é\.txt:2: expected"),
        ("coco", '"width": 200', '"width": 100', "labels are for 100x100"),
        ("voc", "</annotation>", "", "not readable XML"),
        ("yolo", "0.125", "125", r"é\.txt:1: expected normalized"),
        ("yolo", "1 1.0", "2 1.0", "class 2"),
        ("yolo", "val: images", "val: gone", "does not exist"),
        ("coco", '"category_id": 9', '"category_id": 8', "annotation 1"),
    ],
)
def test_invalid_label_error_names_its_location(format_name, old, new, message, tmp_path):
    with pytest.raises(HrldetError, match=message):
        read_dataset(
            write_example_dataset(tmp_path, format_name, lambda text: text.replace(old, new)), "val"
        )


def test_real_datasets_have_their_known_counts(data_directory):
    train = read_dataset(data_directory / "visdrone", "train")
    assert len(train.samples) == 499
    assert any(len(sample.ignored) for sample in train.samples)
    thermal = read_dataset(data_directory / "samples/hit-uav", "val")
    assert str(thermal) == "25 images with 24 Bicycle, 53 Car, 5 OtherVehicle, 91 Person"
    assert sum(len(sample.ignored) for sample in thermal.samples) == 3  # DontCare and difficult.
    rsod = read_dataset(data_directory / "samples/rsod-yolo/data.yaml", "train")
    assert all(rsod.labels[s.classes[0]] in s.image.name for s in rsod.samples)
    nwpu = read_dataset(data_directory / "samples/nwpu", "train")
    assert [len(s.boxes) > 0 for s in nwpu.samples] == [True] * 10 + [False] * 2
    assert "11 storagetank" in str(read_dataset(data_directory / "samples/dior", "train"))
    assert "12 images with 288 pedestrian" in str(
        read_dataset(data_directory / "visdrone-mot", "train")
    )


def test_lenient_mode_skips_and_reports_each_invalid_item(tmp_path):
    valid_rows = "10,20,30,40,1,4,0,0\n" * 20
    write_example_dataset(
        tmp_path, "visdrone", lambda _: valid_rows + "oops\n300,20,5,5,1,4,0,0\n1,2,3,4,1,11,0,0\n"
    )
    write_blank_image(tmp_path / "images/unlabelled.png")
    (tmp_path / "images/broken.jpg").write_bytes(b"not a JPEG")
    (tmp_path / "annotations/lost.txt").write_text(valid_rows)
    with pytest.raises(HrldetError, match="broken"):
        read_dataset(tmp_path, "train")
    dataset = read_dataset(tmp_path, "train", lenient=True)
    assert [item.reason for item in dataset.skipped] == [
        SkipReason.UNREADABLE_IMAGE,
        SkipReason.INVALID_LABEL,
        SkipReason.UNSCORED_CLASS,
        SkipReason.EMPTY_BOX,
        SkipReason.MISSING_IMAGE,
    ]
    text = summarize_dataset(dataset)
    for expected in (
        "2 images with",
        "1 images without objects",
        "car                   0       0       0      20       0       0      20",
        "broken.jpg: its 10 bytes are not a complete, supported image",
        "é.txt:21: found 'oops'",
        "é.txt:22: the box has no area inside the 200x100 image",
        "é.txt:23: category 11",
        "lost.txt: no image has this name",
    ):
        assert expected in text


def test_notes_are_abridged_by_reason_and_not_by_wording():
    notes = [SkippedItem(SkipReason.INVALID_LABEL, f"a: {'x' * count}") for count in range(13)]
    notes += [SkippedItem(SkipReason.EMPTY_BOX, notes[0].message), "a plain warning"]
    assert abridge_notes(notes) == [*map(str, notes[:10] + notes[13:]), "3 more like these"]


def test_lenient_mode_raises_above_the_error_rate_limit(tmp_path):
    write_example_dataset(
        tmp_path, "yolo", lambda text: text.replace("0.4", "40").replace("0.75", "75")
    )
    with pytest.raises(HrldetError, match="the first of 2 errors"):
        read_dataset(tmp_path, "val", lenient=True)


def test_dronevehicle_infrared_labels_merge_class_spellings(tmp_path):
    spellings = ("feright car", "feright_car", "feright", "freight car", "*")
    objects = "".join(VOC_OBJECT.format(name, 1, 2, 30, 40) for name in spellings)
    objects += "<object><name>car</name><point><x>5</x><y>5</y></point></object>"
    write_example_dataset(tmp_path, "dronevehicle")
    write_blank_image(tmp_path / "val/valimgr/1.jpg")
    (tmp_path / "val/vallabelr").mkdir()
    (tmp_path / "val/vallabelr/1.xml").write_text(f"<annotation>{objects}</annotation>")
    dataset = read_dataset(tmp_path / "val/valimgr", "train")
    assert str(dataset) == "1 images with 0 bus, 0 car, 4 freight car, 0 truck, 0 van"
    assert [item.message.split("/")[-1][:7] for item in dataset.skipped] == ["1.xml:6", "1.xml:5"]


@pytest.mark.parametrize(
    ("name", "video"),
    [
        ("0000002_00005_d_0000014", "0000002"),
        ("1_60_60_0_00511", "1_60_60_0"),
        ("harbour_frame_000123", "harbour"),
        ("DJI_0042_mp4-0007_jpg.rf.5f3a", "DJI_0042"),
        ("0000002_00005_d_0000014_jpg.rf.5f3a", "0000002"),
        ("3fa2b1c9-harbour_frame_0012", "harbour"),
        ("20260501-harbour_frame_0012", "20260501-harbour"),
        ("P0006__1024__824___0", "P0006"),
        ("DJI_0042", None),
    ],
)
def test_video_name_is_parsed_from_the_file_name(name, video):
    assert get_video_name(Path(f"{name}.jpg")) == video


def test_holdout_is_deterministic_and_groups_frames_by_directory(tmp_path):
    write_example_dataset(tmp_path, "yolo")
    for video in "abcd":
        for frame in range(3):
            write_blank_image(tmp_path / f"images/{video}/{frame}.jpg")
    dataset = read_dataset(tmp_path, "val")
    assert {sample.group for sample in dataset.samples} == {*"abcd", "é"}
    assert dataset.choose_groups(0.4, 1) == dataset.choose_groups(0.4, 1)
    assert len(dataset.select_groups(["a", "é.JPG"]).samples) == 4
