"""The shipped router."""

import threading

import cv2
import numpy as np
import pytest
from helpers import read_json_lines

import hrldet_ros
from hrldet_ros import HrldetError, Stream
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY
from hrldet_ros.io.images import list_files, read_image
from hrldet_ros.ops.image_transforms import create_thumbnail, to_grayscale
from hrldet_ros.ops.palettes import create_palettes
from hrldet_ros.routing import search_models
from hrldet_ros.runtime.stages import open_selector

FRAME_PERIOD = 33_000_000


def get_model_name(detections):
    return "hit-uav" if detections.detector.startswith("hit-uav") else "visdrone"


def select_entry(router, name, monkeypatch):
    q_values = 1000.0 * np.array([entry.name == name for entry in router.detectors])
    monkeypatch.setattr(router, "compute_q_values", lambda _: q_values)


def test_frames_are_routed_by_content_not_color_or_size(router, validation_set, data_directory):
    thermal = list(map(read_image, list_files(data_directory / "samples/hit-uav/JPEGImages")))
    daylight = [read_image(sample.image) for sample in validation_set.samples[::8]]
    gray = list(map(to_grayscale, daylight))
    small = [cv2.resize(image, (640, 512), interpolation=cv2.INTER_AREA) for image in daylight]
    palettes = list(create_palettes().values())
    false_color = [cv2.LUT(i, p[:, None]) for i, p in zip(thermal, palettes, strict=False)]
    black_hot = [~image for image in thermal[::3]]
    stream = Stream(router, budget_ms=1)  # The budget must not override the modality.
    for images, expected in (
        ([*thermal[::3], *black_hot, *false_color], "hit-uav"),
        ([*daylight, *gray, *small], "visdrone"),
    ):
        assert {get_model_name(stream(image)) for image in images} == {expected}


def test_one_odd_frame_is_ignored_and_a_camera_switch_is_followed(
    router, aerial_image, thermal_image
):
    daylight = cv2.resize(aerial_image, thermal_image.shape[1::-1], interpolation=cv2.INTER_AREA)
    frames = [*[daylight] * 5, thermal_image, *[daylight] * 5, *[thermal_image] * 3]
    stream = Stream(router, track=False)
    names = [get_model_name(stream(image, i * FRAME_PERIOD)) for i, image in enumerate(frames)]
    assert names == ["visdrone"] * 12 + ["hit-uav"] * 2


def test_a_switch_between_aligned_cameras_is_followed(router, aerial_image):
    false_color = cv2.LUT(to_grayscale(aerial_image), create_palettes()["ironbow"][:, None])
    stream, frames = Stream(router, track=False), [aerial_image] * 5 + [false_color] * 2
    names = [get_model_name(stream(image, i * FRAME_PERIOD)) for i, image in enumerate(frames)]
    assert names == ["visdrone"] * 6 + ["hit-uav"]


def test_an_uncertain_still_runs_both_models(router, aerial_image, thermal_image, monkeypatch):
    cases = [
        (aerial_image, 0.5, router(aerial_image)),
        (thermal_image, -0.5, router(thermal_image)),
    ]
    for image, wrong_logit, expected in cases:
        monkeypatch.setattr(router, "compute_thermal_logit", lambda _, logit=wrong_logit: logit)
        for actual in (router(image), Stream(router)(image)):
            assert (actual.detector, actual.route.reason) == (expected.detector, "both")
            np.testing.assert_allclose(actual.boxes, expected.boxes)


def test_a_model_is_loaded_once_and_on_demand(router, aerial_image, monkeypatch):
    loaded_names, open_directory = [], search_models.open_directory

    def record_load(directory, *arguments):
        loaded_names.append(directory.name)
        return open_directory(directory, *arguments)

    monkeypatch.setattr(search_models, "open_directory", record_load)
    new_router = hrldet_ros.load_library()
    assert (loaded_names, new_router.runtime) == ([], router.runtime)
    for name in ("visdrone-fast", "visdrone"):
        select_entry(new_router, name, monkeypatch)
        assert new_router(aerial_image).detector == name
    assert loaded_names == ["visdrone"]


@pytest.mark.parametrize("load_fails", [False, True])
def test_a_live_stream_uses_a_loaded_entry_while_a_model_loads(
    router, aerial_image, load_fails, monkeypatch
):
    live_router, may_load = hrldet_ros.load_library(runtime="onnx"), threading.Event()
    entry = next(entry for entry in live_router.detectors if entry.name == "visdrone-fine")
    entry.model = search_models.LazySearchModel(*entry.model._arguments)
    entry._source = entry._source._replace(get_detector=entry.model.get_detector)
    live_router.prepare_for_live_frames()
    open_directory = search_models.open_directory

    def load_after_event(*arguments):
        assert may_load.wait(60)
        if load_fails:
            raise MemoryError("out of memory")
        return open_directory(*arguments)

    monkeypatch.setattr(search_models, "open_directory", load_after_event)
    select_entry(live_router, entry.name, monkeypatch)
    stream = Stream(live_router, track=False)
    result = stream(aerial_image, 0)
    assert (result.route.reason, get_model_name(result)) == ("loading", "visdrone")
    may_load.set()
    if load_fails:
        with pytest.raises(HrldetError, match="cannot load visdrone: out of memory"):
            entry.model.get_detector()
        assert entry.name in stream(aerial_image, FRAME_PERIOD).route.failures
    else:
        entry.model.get_detector()
        assert stream(aerial_image, FRAME_PERIOD).detector == entry.name


def test_classes_are_merged_into_one_label_set(router, thermal_image):
    assert {"person", "car", "other-vehicle"} <= set(router.labels)
    assert not {"pedestrian", "people", "Person", "Car"} & set(router.labels)
    assert "person" in router.detectors[-1](thermal_image, 0.05).names


def test_detect_and_eval_accept_a_library(run_cli, small_dataset, tmp_path):
    output_path = tmp_path / "detections.jsonl"
    run_cli("detect", small_dataset / "images", "--library", "default", "--out", output_path)
    for record in read_json_lines(output_path):
        q_values = record["route"]["q_values"]
        assert q_values[record["detector"]] == max(q_values.values())
    assert "AP50, car" in run_cli("eval", small_dataset, "--library", "default")


def test_the_selector_agrees_across_runtimes(aerial_image):
    pixels, directory = create_thumbnail(aerial_image)[None], SHIPPED_DIRECTORY / "default"
    actual, expected = (open_selector(directory, name)(pixels)[0] for name in ("onnx", "torch"))
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_an_entry_follows_in_video_and_a_switch_starts_with_a_survey(
    router, aerial_image, monkeypatch
):
    monkeypatch.setattr("hrldet_ros.routing.policy._NETWORK_INTERVAL", 1)
    stream, results = Stream(router, track=False), []
    for index, name in enumerate(["visdrone"] * 3 + ["visdrone-fast", "visdrone"]):
        select_entry(router, name, monkeypatch)
        results.append(stream(aerial_image, index * FRAME_PERIOD))
        assert (results[-1].detector, results[-1].labels) == (name, router.labels)
    assert [bool(result.work.pixels) for result in results] == [True, False, False, True, True]
    assert len(results[2]) == pytest.approx(len(results[0]), abs=2)


def test_a_search_entry_fits_a_large_frame_to_the_budget(router, aerial_image):
    image = np.tile(aerial_image, (2, 2, 1))
    complete, limited = (Stream(router, budget_ms=ms)(image) for ms in (0, 1))
    assert (limited.detector, limited.route.reason) == (complete.detector, "best")
    assert limited.work.pixels < complete.work.pixels / 4
