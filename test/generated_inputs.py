"""Generated images and data sets, for the tests that do not assert accuracy."""

import cv2
import numpy as np

from hrldet_ros.data.datasets.visdrone import LABELS
from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.io.images import write_image
from hrldet_ros.ops import boxes as bx


def list_label_rows(view):
    """VisDrone's columns: left, top, width, height, score, category, truncation, occlusion."""
    boxes = bx.to_xywh(bx.clip_boxes(view.boxes, *view.image.shape[1::-1])).round().astype(int)
    categories = [1 + LABELS.index(label) for label in view.labels]
    return [(*box, 1, category, 0, 0) for box, category in zip(boxes, categories, strict=True)]


def write_dataset(directory):
    for name in ("images", "annotations"):
        (directory / name).mkdir()
    for index in range(5):
        view, stem = SyntheticScene(100 + index).render_view(0.5), f"{index:07}_00001_d_0000001"
        rows = list_label_rows(view) + [(20, 10, 200, 60, 0, 0, 0, 0)] * (index > 0)
        write_image(directory / f"images/{stem}.jpg", view.image)
        np.savetxt(directory / f"annotations/{stem}.txt", rows, "%d", ",")
    return directory


def write_sequence(directory):
    """Return the directory of the frames. The camera moves about 6 pixels a frame."""
    scene, rows, name = SyntheticScene(), [], "uav0000001_00000_v"
    frame_directory, track_ids = directory / "sequences" / name, {}
    frame_directory.mkdir(parents=True)
    (directory / "annotations").mkdir()
    for number in range(1, 13):
        view = scene.render_view(0.45 + 0.004 * number)
        write_image(frame_directory / f"{number:07}.jpg", view.image)
        positions = (view.boxes[:, :2] + view.center).round().tolist()
        for position, row in zip(positions, list_label_rows(view), strict=True):
            rows.append((number, track_ids.setdefault(tuple(position), len(track_ids)), *row))
    np.savetxt(directory / f"annotations/{name}.txt", rows, "%d", ",")
    return frame_directory


def create_thermal_image():
    """Warm, person-sized ellipses on cool terrain."""
    rng = np.random.default_rng(0)
    terrain = cv2.resize(rng.normal(70, 12, (16, 20)), (640, 512), interpolation=cv2.INTER_CUBIC)
    for x, y in rng.integers(30, (610, 480), (12, 2)).tolist():
        cv2.ellipse(terrain, (x, y), (4, 9), 0, 0, 360, 215, -1)
        cv2.circle(terrain, (x, y - 10), 3, 245, -1)
    image = cv2.GaussianBlur(terrain, (0, 0), 1) + rng.normal(0, 3, terrain.shape)
    return cv2.cvtColor(image.clip(0, 255).astype(np.uint8), cv2.COLOR_GRAY2BGR)
