"""Ultralytics, torchvision and DETR models as library entries, with their real packages."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import save_untrained_model, write_library

import hrldet_ros
from hrldet_ros import HrldetError
from hrldet_ros.detectors.yolo import import_ultralytics_offline
from hrldet_ros.ops import boxes as bx


def load_entry(directory, **entry):
    return hrldet_ros.load_library(write_library(directory, **entry))


@pytest.mark.parametrize("architecture", ["yolo11n", "rtdetr-l"])
def test_an_ultralytics_entry_matches_the_package(
    ultralytics, architecture, aerial_image, tmp_path
):
    save_untrained_model(ultralytics, architecture, tmp_path / "model.pt")
    router = load_entry(tmp_path, kind="ultralytics", weights="model.pt", size=160)
    with import_ultralytics_offline():
        model = ultralytics.YOLO(tmp_path / "model.pt")
        (expected,) = model.predict(aerial_image, imgsz=160, conf=0.005, iou=0.55, max_det=500)
    actual = router(aerial_image, 0.0)
    assert len(actual) == len(expected.boxes) > 0
    np.testing.assert_allclose(np.sort(actual.boxes, 0), np.sort(expected.boxes.xyxy, 0), atol=0.1)


def test_ultralytics_opens_no_connection_and_keeps_the_thread_counts(ultralytics, tmp_path):
    save_untrained_model(ultralytics, "yolo11n", tmp_path / "model.pt")
    code = """
import os, sys, cv2, numpy, torch, hrldet_ros
for name in [name for name in os.environ if name.startswith(("YOLO", "ULTRA", "OMP"))]:
    del os.environ[name]
attempts, network_events = [], ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname")
def deny_access(event, details):
    if event in network_events or (event == "subprocess.Popen" and "install" in str(details[1])):
        attempts.append(details)
        raise OSError("refused by the test")
sys.addaudithook(deny_access)
cv2.setNumThreads(3), torch.set_num_threads(3)
hrldet_ros.load_library(sys.argv[1])(numpy.zeros((99, 99, 3), "u1"))
print(attempts, cv2.getNumThreads(), torch.get_num_threads(), os.environ.get("OMP_NUM_THREADS"))
"""
    path = write_library(tmp_path, kind="ultralytics", weights="model.pt", size=160)
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "[] 3 3 None\n"


@pytest.mark.parametrize("kind", ["ultralytics", "torchvision"])
def test_a_weights_file_never_runs_code(ultralytics, kind, tmp_path):
    class CodeRunningPickle:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "model.pt").write_bytes(pickle.dumps(CodeRunningPickle(), 2))
    options = {"architecture": "fasterrcnn_mobilenet_v3_large_fpn"} if kind == "torchvision" else {}
    with pytest.raises(HrldetError, match="cannot load only"):
        load_entry(tmp_path, kind=kind, weights="model.pt", **options)
    assert not (tmp_path / "ran").exists()


def test_a_faster_rcnn_entry_matches_torchvision(aerial_image, tmp_path):
    from torchvision import models

    torch.manual_seed(0)
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    model = models.get_model(name, weights_backbone=None, num_classes=3, min_size=160, max_size=160)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    entry = {"architecture": name, "names": ["a", "b"], "size": 160}
    router = load_entry(tmp_path, kind="torchvision", weights="model.pth", **entry)
    pixels = torch.from_numpy(aerial_image[..., ::-1].copy()).permute(2, 0, 1) / 255
    with torch.no_grad():
        (expected,) = model.eval()([pixels])
    actual = router(aerial_image, 0.05)
    assert actual.scores[0] == pytest.approx(expected["scores"][0].item())
    assert actual.names[0] == " ab"[expected["labels"][0]]


def test_pretrained_detr_detects_cars(real_image, validation_set, tmp_path):
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("facebook/detr-resnet-50", allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"DETR's weights cannot be downloaded: {error}")
    router = load_entry(tmp_path, kind="detr", model="facebook/detr-resnet-50", size=640)
    cars = router(real_image, 0.7).only(["car"])
    assert bx.find_best_matches(cars.boxes, validation_set.samples[0].boxes)[1].max() > 0.6
