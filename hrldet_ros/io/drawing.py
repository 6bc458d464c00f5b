"""Visualizations of detections and search traces. Only `draw_boxes` changes its input."""

from collections import Counter

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.trace import SearchTrace

Color = tuple[int, int, int]  # BGR.
_PROPOSAL_COLOR, _PATH_COLOR, _FINAL_COLOR = (255, 160, 40), (0, 230, 255), (60, 60, 255)
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_PALETTE = (
    (70, 70, 255), (200, 120, 255), (255, 130, 170), (0, 235, 255), (0, 150, 255),
    (90, 255, 90), (255, 255, 255), (170, 210, 150), (255, 235, 0), (255, 0, 255),
)  # fmt: skip


def get_class_color(index: int) -> Color:
    return _PALETTE[index % len(_PALETTE)]


def draw_detections(image: Image, detections: Detections) -> Image:
    """Draw each box in its class color with its track ID, and a legend of the class counts.

    A caption on every box would hide the tiny objects next to it.
    """
    canvas, scale = image.copy(), max(1.0, max(image.shape) / 1600)
    classes = detections.classes.tolist()
    ids = [None] * len(detections) if detections.ids is None else detections.ids.tolist()
    for box, index, track_id in zip(detections.boxes, classes, ids, strict=True):
        draw_boxes(canvas, box[None], color := get_class_color(index))
        if track_id is not None:
            corner = round(float(box[0])), round(float(box[1]) - 3)
            cv2.putText(canvas, str(track_id), corner, _FONT, 0.4 * scale, color)
    for row, (index, count) in enumerate(sorted(Counter(classes).items())):
        text, height = f"{count} {detections.labels[index]}", round(24 * scale)
        width = cv2.getTextSize(text, _FONT, 0.6 * scale, 1)[0][0] + height // 2
        canvas[row * height : (row + 1) * height, :width] //= 4
        corner, color = (height // 4, round((row + 0.75) * height)), get_class_color(index)
        cv2.putText(canvas, text, corner, _FONT, 0.6 * scale, color, 1, cv2.LINE_AA)
    return canvas


def draw_search(image: Image, trace: SearchTrace | None) -> Image:
    """Draw proposals in blue, the path of each box's center in yellow, and final boxes in red."""
    canvas = cv2.convertScaleAbs(image, alpha=0.7)
    if trace is not None:
        draw_boxes(canvas, trace.paths[:, 0], _PROPOSAL_COLOR)
        draw_boxes(canvas, trace.paths[trace.steps > 1, -1], _FINAL_COLOR)
        center_paths = (bx.get_centers(trace.paths) * 16).astype(np.int32)
        cv2.polylines(canvas, list(center_paths), False, _PATH_COLOR, 2, cv2.LINE_AA, 4)
    return canvas


def draw_attention(image: Image, trace: SearchTrace | None) -> Image:
    """Overlay a heat map that counts the search steps whose box covers each pixel."""
    stride = max(1, max(image.shape) // 480)
    heatmap = np.zeros((image.shape[0] // stride + 1, image.shape[1] // stride + 1), np.float32)
    if trace is not None:
        visited = trace.paths[np.arange(trace.paths.shape[1]) < trace.steps[:, None]]
        for x1, y1, x2, y2 in (visited / stride).clip(0).astype(int).tolist():
            heatmap[y1 : y2 + 1, x1 : x2 + 1] += 1
    heatmap = np.sqrt(cv2.GaussianBlur(heatmap, (0, 0), 1.5) / max(heatmap.max(), 1))
    levels = cv2.resize(cv2.convertScaleAbs(heatmap, alpha=255), image.shape[1::-1])
    return cv2.addWeighted(image, 0.4, cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), 0.75, 0)


def draw_boxes(canvas: Image, boxes: Array, color: Color) -> None:
    """Draw (N, 4) xyxy boxes in place."""
    thickness = max(1, round(max(canvas.shape) / 1100))
    for x1, y1, x2, y2 in boxes.round().astype(int).tolist():
        cv2.rectangle(canvas, (x1, y1), (x2, y2), color, thickness)
