"""Axis-aligned bounds of the shapes that labeling tools write. All values are in pixels."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]
"""x1, y1, x2, y2."""


def enclose_points(coordinates: Sequence[float]) -> Box:
    """Return the bounds of `coordinates`, which alternate x and y."""
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(box: Box, degrees: float, pivot: tuple[float, float] | None = None) -> Box:
    """Return the bounds of `box` rotated clockwise about `pivot`, by default its center."""
    if not degrees:
        return box
    x1, y1, x2, y2 = box
    pivot_x, pivot_y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (x1, x2) for y in (y1, y2)]
    xs = [pivot_x + dx * cos - dy * sin for dx, dy in offsets]
    ys = [pivot_y + dx * sin + dy * cos for dx, dy in offsets]
    return min(xs), min(ys), max(xs), max(ys)


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Box:
    """Return the bounds of an ellipse that is rotated about its center (`x`, `y`)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height
