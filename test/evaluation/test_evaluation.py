import contextlib
import io

import numpy as np
import pytest
from helpers import create_detections, create_sample
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hrldet_ros.evaluation import modes
from hrldet_ros.evaluation.matching import compute_threshold_metrics, match_detections
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.sources import Source
from hrldet_ros.structures.frame import Frame

NAMES = ("car", "bus")


def compute_reference_precision(pairs, class_count):
    annotations, results = [], []
    for image_id, (detections, sample) in enumerate(pairs):
        rows = [(box, label, 0) for box, label in zip(sample.boxes, sample.classes, strict=True)]
        rows += [(region, label, 1) for region in sample.ignored for label in range(class_count)]
        for (x1, y1, x2, y2), label, crowd in rows:
            entry = {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(label)}
            entry |= {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            annotations.append(entry | {"iscrowd": crowd})
        for index, (x1, y1, x2, y2) in enumerate(detections.boxes.tolist()):
            results.append(
                {"image_id": image_id, "category_id": int(detections.classes[index])}
                | {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": float(detections.scores[index])}
            )
    labels = COCO()
    labels.dataset = {"info": {}, "annotations": annotations}
    labels.dataset["images"] = [{"id": image_id} for image_id in range(len(pairs))]
    labels.dataset["categories"] = [{"id": label} for label in range(class_count)]
    with contextlib.redirect_stdout(io.StringIO()):
        labels.createIndex()
        evaluator = COCOeval(labels, labels.loadRes(results), "bbox")
        evaluator.params.maxDets = [500]
        evaluator.evaluate()
        evaluator.accumulate()
    return np.ma.masked_less(evaluator.eval["precision"][..., 0], 0)


def generate_pair(rng):
    """Labels of every COCO size, an ignored region, noisy detections and false positives."""
    corners, sizes = rng.uniform(0, 900, (60, 2)), np.exp(rng.uniform(2, 5.2, (60, 1)))
    boxes, classes = np.hstack([corners, corners + sizes]), rng.integers(0, len(NAMES), 60)
    rows = np.column_stack([classes, boxes])[:40].tolist()
    noisy_boxes = boxes + rng.normal(0, 0.08, (60, 4)) * sizes
    scores = np.sort(rng.random(50))[::-1]
    order = 10 + rng.permutation(50)
    detections = create_detections(noisy_boxes[order], scores, classes[order])
    return detections, create_sample([*rows, [-1, 0, 0, 400, 400]])


def test_ap_agrees_with_pycocotools():
    rng = np.random.default_rng(0)
    pairs = [generate_pair(rng) for _ in range(6)]
    actual = compute_average_precision(pairs, NAMES)
    precision = compute_reference_precision(pairs, len(NAMES))
    expected = {"ap": precision[..., 0], "ap50": precision[0, ..., 0], "ap75": precision[5, ..., 0]}
    expected |= {
        f"ap_{s}": precision[..., i] for i, s in enumerate(("small", "medium", "large"), 1)
    }
    for key, values in expected.items():
        assert 0 < actual[key] == pytest.approx(values.mean(), abs=1e-6)
    assert actual["classes"]["bus"]["ap"] == pytest.approx(precision[:, :, 1, 0].mean(), abs=1e-6)


@pytest.mark.parametrize(("regions", "expected"), [([[-1, 500, 500, 600, 600]], 1.0), ([], 0.5)])
def test_detection_in_an_ignored_region_is_not_a_false_positive(regions, expected):
    detections = create_detections([[510, 510, 520, 520], [0, 0, 10, 10]], [0.9, 0.8])
    sample = create_sample([[0, 0, 0, 10, 10], *regions])
    assert compute_average_precision([(detections, sample)], NAMES)["ap"] == pytest.approx(expected)
    matches = match_detections(detections, sample)
    assert compute_threshold_metrics([matches], 0.3, None)["precision"] == expected


@pytest.mark.parametrize(
    ("boxes", "label_rows", "expected"), [([], [[0, 0, 0, 9, 9]], 0), ([0, 0, 9, 9], [], None)]
)
def test_ap_is_zero_without_detections_and_none_without_labels(boxes, label_rows, expected):
    pair = create_detections(boxes), create_sample(label_rows)
    assert compute_average_precision([pair], NAMES)["ap"] == expected


def test_threshold_metrics_equal_known_values():
    sample = create_sample(
        [[0, 0, 0, 10, 10], [0, 20, 0, 30, 10], [1, 40, 0, 50, 10], [0, 60, 0, 70, 10]]
    )
    # An exact match, its duplicate, a match at IoU 0.8, a wrong class, and a match below `conf`.
    boxes = [[0, 0, 10, 10], [0, 0, 10, 10], [20, 0, 28, 10], [40, 0, 50, 10], [60, 0, 70, 10]]
    matches = match_detections(create_detections(boxes, [0.9, 0.8, 0.7, 0.4, 0.1]), sample)
    metrics = compute_threshold_metrics([matches], conf=0.25, minutes=0.5)
    assert (metrics["precision"], metrics["recall"], metrics["f1"]) == (0.5, 0.5, 0.5)
    assert metrics["trc_return"] == pytest.approx(100 * (0.8 - 0.6 - 2 * 0.75))
    assert metrics["false_alarms_per_minute"] == 4
    assert metrics["mean_iou"] == pytest.approx(0.9)


def test_real_time_mode_drops_frames_and_scores_the_latest_finished_result(monkeypatch):
    clock = [0]
    monkeypatch.setattr(modes.time, "perf_counter_ns", lambda: clock[0])

    def detect_in_25_ms(index, stamp):
        clock[0] += 25_000_000
        return create_detections([index, 0, 99, 99])

    frames = (Frame(i, lambda i=i: i, received=i * 10_000_000) for i in range(9))
    results = list(modes.simulate_real_time(Source(frames, 9), detect_in_25_ms, speed=1))
    # Busy from 0 ms with frame 0, from 25 with 2, from 50 with 5, from 75 with 7, from 100 with 8.
    assert [result.ms for result in results] == [25, None, 30, None, None, 25, None, 30, 45]
    scored_indices = [result.scored_detections.boxes[:, 0].tolist() for result in results]
    assert scored_indices == [[], [], [], [0], [0], [2], [2], [2], [5]]
