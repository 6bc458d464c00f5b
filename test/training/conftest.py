import cv2
import numpy as np
import pytest

from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.io.images import write_image
from hrldet_ros.ops import boxes as bx


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    """Ten generated 640x360 images with YOLO labels, no splits, and classes of no shipped model."""
    directory = tmp_path_factory.mktemp("training_dataset")
    (directory / "labels").mkdir()
    for scene_index in range(2):
        scene = SyntheticScene(200 + scene_index)
        for index, name in enumerate("abcde"):
            view, stem = scene.render_view(0.1 + 0.2 * index), "xy"[scene_index] + name
            image = cv2.resize(view.image, (640, 360), interpolation=cv2.INTER_AREA)
            write_image(directory / f"images/{stem}.jpg", image)
            size = view.image.shape[1::-1]
            boxes = bx.to_cxcywh(bx.clip_boxes(view.boxes, *size)) / np.tile(size, 2)
            rows = np.column_stack([[label != "car" for label in view.labels], boxes])
            np.savetxt(directory / f"labels/{stem}.txt", rows, "%.6g")
    (directory / "classes.txt").write_text("Light\nHeavy\n")
    return directory


@pytest.fixture(scope="session")
def dataset(dataset_directory):
    return read_dataset(dataset_directory, "train")
