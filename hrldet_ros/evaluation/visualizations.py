"""Annotated example frames for the report."""

from typing import NamedTuple

import cv2

from hrldet_ros.common.arrays import Image
from hrldet_ros.evaluation.accumulator import Example
from hrldet_ros.io.drawing import draw_attention, draw_boxes, draw_search
from hrldet_ros.io.sources import Source

_GREEN, _PINK, _ORANGE, _GRAY = (80, 220, 80), (255, 80, 255), (0, 165, 255), (150, 150, 150)
_MAX_SIDE = 1400


class Visualization(NamedTuple):
    caption: str
    views: dict[str, bytes]
    """JPEGs by title."""


def draw_examples(examples: list[Example], source: Source, conf: float) -> list[Visualization]:
    visualizations = []
    for example in examples:
        if (image := source.decode_frame(example.frame)) is None:
            continue
        caption, views = f"Frame {example.frame.name}", {}
        if (sample := example.ground_truth) and (matches := example.matches):
            is_false, missed = matches.compute_error_masks(conf)
            caption += f": {missed.sum()} of {len(missed)} missed, {is_false.sum()} false alarms"
            canvas = image.copy()
            views["Detected (green), missed (orange), false alarm (pink), ignored (gray)"] = canvas
            draw_boxes(canvas, sample.ignored, _GRAY)
            draw_boxes(canvas, sample.boxes[~missed], _GREEN)
            draw_boxes(canvas, sample.boxes[missed], _ORANGE)
            draw_boxes(canvas, matches.boxes[is_false], _PINK)
        if trace := example.trace:
            views["Search: proposal (blue), path (yellow), end (red)"] = draw_search(image, trace)
            views["Attention: density of search steps"] = draw_attention(image, trace)
        if jpegs := {title: _encode_jpeg(view) for title, view in views.items()}:
            visualizations.append(Visualization(caption, jpegs))
    return visualizations


def _encode_jpeg(image: Image) -> bytes:
    scale = min(1.0, _MAX_SIDE / max(image.shape))
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", resized, (cv2.IMWRITE_JPEG_QUALITY, 80))[1].tobytes()
