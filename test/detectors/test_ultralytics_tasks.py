"""Ultralytics models of tasks other than detection, as library entries and as `--from`."""

import numpy as np
import onnx
import pytest
import torch
from helpers import write_library

import hrldet_ros
from hrldet_ros import HrldetError
from hrldet_ros.detectors.yolo import import_ultralytics_offline

WIDTH, HEIGHT, INPUT_SIZE = 128, 96, 64
IMAGE = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def save_model(ultralytics, architecture, path):
    """Save an untrained model that finds objects of class 0; export it if `path` is an .onnx."""
    torch.manual_seed(0)
    with import_ultralytics_offline():
        model = ultralytics.YOLO(f"{architecture}.yaml")
        head = model.model.model[-1]
        for branch in getattr(head, "cv3", ()):
            branch[-1].bias.data[0] = 2
        if architecture.endswith("-seg"):  # Objects with an empty mask are dropped.
            head.proto.cv3.bn.bias.data[:] = 1
            for branch in head.cv4:
                branch[-1].bias.data[:] = 1
        model.save(path.with_suffix(".pt"))
        if path.suffix == ".onnx":
            model = ultralytics.YOLO(path.with_suffix(".pt"))
            model.export(format="onnx", imgsz=INPUT_SIZE, simplify=False)
    return path


def load_entry(path):
    entry = {"kind": "ultralytics", "weights": path.name, "size": INPUT_SIZE}
    return hrldet_ros.load_library(write_library(path.parent, **entry))


def predict_boxes(ultralytics, path):
    with import_ultralytics_offline():
        (result,) = ultralytics.YOLO(path).predict(IMAGE, imgsz=INPUT_SIZE, conf=0.3, iou=0.55)
    if result.obb is None:
        return result.boxes.xyxy.numpy()
    corners = result.obb.xyxyxyxy.numpy().clip(0, (WIDTH, HEIGHT))
    return np.hstack([corners.min(1), corners.max(1)])


def assert_same_boxes(actual, expected):
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(np.sort(actual, 0), np.sort(expected, 0), atol=0.1)


@pytest.mark.parametrize("task", ["obb", "pose", "seg"])
def test_models_with_boxes_give_axis_aligned_boxes(ultralytics, task, tmp_path):
    export = save_model(ultralytics, f"yolo11n-{task}", tmp_path / "model.onnx")
    for path in (export, export.with_suffix(".pt")):
        detections = load_entry(path)(IMAGE, 0.3, 0.55)
        assert_same_boxes(detections.boxes, predict_boxes(ultralytics, path))
        assert set(detections.classes) == {0}


def test_the_head_decides_the_task_of_a_checkpoint_without_arguments(ultralytics, tmp_path):
    path = save_model(ultralytics, "yolo11n-obb", tmp_path / "model.pt")
    with import_ultralytics_offline():
        network = ultralytics.YOLO(path).model
    del network.task, network.args
    torch.save({"model": network}, tmp_path / "bare.pt")
    actual = load_entry(tmp_path / "bare.pt")(IMAGE, 0.3, 0.55).boxes
    assert_same_boxes(actual, predict_boxes(ultralytics, path))


def test_classifiers_and_exports_of_unknown_task_are_refused(ultralytics, tmp_path):
    export = save_model(ultralytics, "yolo11n-cls", tmp_path / "model.onnx")
    for path in (export, export.with_suffix(".pt")):
        with pytest.raises(HrldetError, match="has the task classify, which gives no boxes"):
            load_entry(path)
    graph = onnx.load(export)
    del graph.metadata_props[:]
    onnx.save(graph, export)
    with pytest.raises(HrldetError, match="has no Ultralytics metadata"):
        load_entry(export)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ("yolo11n-obb", "has the task obb"),
        ("yolo26n-seg", "has the task segment"),
        ("yolo11n-cls", "has the task classify"),
        ("pose.pt", "has the task pose"),
        ("yolo11q", "cannot load --from yolo11q"),
    ],
)
def test_training_refuses_other_tasks_before_writing(
    ultralytics, run_cli, small_dataset, start, message, tmp_path
):
    if start.endswith(".pt"):
        start = save_model(ultralytics, "yolo11n-pose", tmp_path / start)
    output_directory = tmp_path / "out"
    arguments = "train", "detector", small_dataset, "--out", output_directory, "--from", start
    assert message in run_cli(*arguments, status=2)
    assert not output_directory.exists()
