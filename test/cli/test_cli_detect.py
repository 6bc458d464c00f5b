"""`hrldet detect`."""

import json
import shutil

import cv2
import numpy as np
import pytest
from helpers import read_json_lines

import hrldet_ros
from hrldet_ros.config.run_settings import read_params
from hrldet_ros.data import synthetic_flight
from hrldet_ros.data.synthetic_scene import PIXELS_PER_METER, VIEW_SIZE, SyntheticScene
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.images import list_files, read_image, write_image
from hrldet_ros.io.sources import open_source


def test_an_image_gives_one_record_and_one_drawing(run_cli, detector, aerial_image, tmp_path):
    write_image(image_path := tmp_path / "frame.png", aerial_image)
    run_cli("detect", image_path, "--out", tmp_path / "a.jsonl", "--draw", tmp_path / "a.png")
    (line,) = read_json_lines(tmp_path / "a.jsonl")
    assert list(line) == ["frame", "detector", "ms", "detections"]
    assert (line["frame"], line["detector"]) == ("frame.png", "visdrone")
    assert line["detections"] == detector(aerial_image).records()
    assert 0 < (read_image(tmp_path / "a.png") != aerial_image).mean() < 0.2


def test_search_options_reach_the_detector(run_cli, aerial_image, tmp_path):
    write_image(tmp_path / "frame.png", aerial_image)
    options = "--runtime", "torch", "--survey-size", 512, "--zooms", 0, "--glimpses", 9
    output = run_cli("detect", tmp_path / "frame.png", *options, "--policy", "none", "--out", "-")
    actual, _ = json.JSONDecoder().raw_decode(output)
    detector = hrldet_ros.load(runtime="torch", survey_size=512, zooms=0, glimpses=9, policy="none")
    assert actual["detections"] == detector(aerial_image).records() != []


def test_a_corrupt_file_is_named_and_the_rest_are_processed(run_cli, small_dataset, tmp_path):
    directory = shutil.copytree(small_dataset / "images", tmp_path / "stills")
    (directory / "0.jpg").write_bytes(b"not an image")
    output = run_cli(
        "detect", directory, "--classes", "car", "--out", tmp_path / "a.jsonl", status=3
    )
    lines = read_json_lines(tmp_path / "a.jsonl")
    assert "0.jpg" in output
    assert len(lines) == 5
    assert {entry["label"] for line in lines for entry in line["detections"]} == {"car"}


def test_a_video_gets_track_ids_and_an_annotated_video(run_cli, sequence_directory, tmp_path):
    images = [read_image(file) for file in list_files(sequence_directory)[:4]]
    codec = cv2.VideoWriter.fourcc(*"MJPG")
    writer = cv2.VideoWriter(str(tmp_path / "in.avi"), codec, 25, images[0].shape[1::-1])
    for image in images:
        writer.write(image)
    writer.release()
    run_cli(
        "detect", tmp_path / "in.avi", "--out", tmp_path / "a.jsonl", "--draw", tmp_path / "a.mp4"
    )
    lines = read_json_lines(tmp_path / "a.jsonl")
    assert [line["frame"] for line in lines] == [0, 1, 2, 3]
    assert set.intersection(*({entry["id"] for entry in line["detections"]} for line in lines))
    with open_source(tmp_path / "a.mp4") as drawn:
        assert [frame.stamp for frame in drawn.frames] == [0, 40e6, 80e6, 120e6]


def test_a_rejected_command_changes_neither_inputs_nor_earlier_results(
    run_cli, small_dataset, tmp_path
):
    directory = shutil.copytree(small_dataset / "images", tmp_path / "stills")
    image, results = list_files(directory)[0], tmp_path / "a.jsonl"
    before = image.read_bytes()
    results.write_text("earlier")
    for arguments in (
        [image, "--draw", image],
        [directory, "--draw", directory],
        [image, "--draw", directory],
    ):
        assert "overwrite" in run_cli("detect", *arguments, status=2)
    assert "does not exist" in run_cli("detect", tmp_path / "typo", "--out", results, status=2)
    assert (image.read_bytes(), results.read_text()) == (before, "earlier")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--conf", "30"], "conf"),
        (["--classes", "cars"], "the classes are"),
        (["--runtime", "gpu"], "'cuda'"),
        (["--map", "a.csv"], "no frame has a GNSS fix"),
    ],
)
def test_bad_options_are_explained(run_cli, small_dataset, arguments, message):
    assert message in run_cli("detect", small_dataset / "images", *arguments, status=2)


def test_params_reads_the_section_of_the_search_node(run_cli, tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(
        "/**: {ros__parameters: {conf: 0.5, iou: 0.4, use_sim_time: true}}\n"
        "drone: {search_node: {ros__parameters: {iou: 0.6, track: false}}}\n"
        "camera: {ros__parameters: {exposure: 3}}\n"
    )
    settings = read_params(path, conf=0.1)
    assert (settings.conf, settings.iou, settings.track) == (0.1, 0.6, False)
    path.write_text("mount_ryp: [0, 90, 0]")
    assert "nearest valid one is mount_rpy" in run_cli("detect", "x", "--params", path, status=2)


def test_the_map_of_a_flight_has_one_feature_per_object(run_cli, tmp_path):
    write_bag(
        tmp_path / "flight", synthetic_flight.TOPICS, synthetic_flight.generate_flight_messages(40)
    )
    (tmp_path / "params.yaml").write_text("mount_rpy: [0, 90, 0]\nconf: 0.5")
    map_path = tmp_path / "objects.geojson"
    run_cli("detect", tmp_path / "flight", "--params", tmp_path / "params.yaml", "--map", map_path)
    vehicles = {
        tuple(np.round((box[:2] + box[2:]) / 2 + view.center - np.divide(VIEW_SIZE, 2)))
        for view in SyntheticScene().render_flight(40)
        for box in view.boxes
    }
    expected = np.array(list(vehicles)) / PIXELS_PER_METER * (1, -1)
    features = json.loads(map_path.read_text())["features"]
    degrees = np.array([feature["geometry"]["coordinates"] for feature in features])
    meters_per_degree = 75_490, 111_179  # At ORIGIN.
    actual = (degrees - synthetic_flight.ORIGIN[::-1]) * meters_per_degree
    distances = np.linalg.norm(actual[:, None] - expected, axis=2).min(1)
    assert len(features) == pytest.approx(len(vehicles), rel=0.25)
    assert np.median(distances) < 0.3
