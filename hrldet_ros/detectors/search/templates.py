"""Finds boxes again in a later frame by their pixels. The cost is per box, not per frame pixel.

A template is a (SIDE, SIDE) uint8 grayscale resampling of a box. Boxes are (N, 4) xyxy.
"""

import cv2
import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.ops import boxes as bx

SIDE = 12
UNCHANGED_SIMILARITY, MATCHED_SIMILARITY = 0.85, 0.6
"""A similarity is 1 between identical patches, and 0 between uncorrelated ones."""
_MIN_SEARCH_SIMILARITY = 0.75  # Higher, since a search has many chances of a false match.
_SEARCH_MARGIN = 0.05  # By which a distant match must exceed the one at the predicted position.
_MAX_SHIFT, _MAX_SEARCH_COUNT = 2.0, 64
_MIN_SPACING = 0.75  # Frame pixels between samples.
_NOISE_ENERGY = 2 * 6.0**2 * SIDE**2  # So that two flat patches are similar despite sensor noise.
_ITERATIONS, _CONVERGED_STEP, _MAX_STEP = 3, 0.25, 2.0  # Steps are in samples.
_BATCH_SIZE = 4096  # `cv2.remap` takes fewer than 32,767 rows.


def create_templates(image: Image, boxes: Array, side: int = SIDE) -> Array:
    """(N, side, side). A `side` above `SIDE` adds context at the same spacing."""
    offsets = np.arange(side, dtype=np.float32) - (side - 1) / 2
    centers = bx.get_centers(boxes) - 0.5  # OpenCV counts from pixel centers.
    axes = (centers[..., None] + _compute_spacings(boxes)[..., None] * offsets).astype(np.float32)
    patches = np.empty((len(boxes), side * side), np.uint8)
    for start in range(0, len(boxes), _BATCH_SIZE):
        x, y = axes[start : start + _BATCH_SIZE].transpose(1, 0, 2)
        maps = np.tile(x, side), y.repeat(side, 1)
        pixels = cv2.remap(image, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        patches[start : start + _BATCH_SIZE] = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
    return patches.reshape(-1, side, side)


def find_shifts(
    image: Image, boxes: Array, templates: Array, max_shift: float
) -> tuple[Array, Array]:
    """(N, 2) pixels from `boxes` to their `templates` in `image`, and the (N,) similarities.

    The first `_MAX_SEARCH_COUNT` boxes that a local alignment does not explain are searched
    within `max_shift` times their size. The shift of a box without a match is 0.
    """
    aligned, similarities = align_boxes(image, boxes, templates)
    if len(rows := np.flatnonzero(similarities < UNCHANGED_SIMILARITY)[:_MAX_SEARCH_COUNT]):
        found = _search_boxes(image, boxes[rows], templates[rows], min(max_shift, _MAX_SHIFT))
        found, candidates = align_boxes(image, found, templates[rows])
        is_better = candidates > (similarities[rows] + _SEARCH_MARGIN).clip(_MIN_SEARCH_SIMILARITY)
        rows = rows[is_better]
        aligned[rows], similarities[rows] = found[is_better], candidates[is_better]
    return (aligned - boxes)[:, :2] * (similarities >= MATCHED_SIMILARITY)[:, None], similarities


def align_boxes(image: Image, boxes: Array, templates: Array) -> tuple[Array, Array]:
    """Shift `boxes` by inverse compositional Lucas-Kanade steps. Also returns the similarities."""
    boxes, similarities = boxes.copy(), np.zeros(len(boxes), np.float32)
    if not len(boxes):
        return boxes, similarities
    expected, rows = _subtract_means(templates), np.arange(len(boxes))
    maps = np.zeros((len(boxes), 2, SIDE, SIDE), np.float32)  # 0 at the border.
    halves = expected.reshape(-1, SIDE, SIDE) / 2
    maps[:, 0, :, 1:-1] = halves[:, :, 2:] - halves[:, :, :-2]
    maps[:, 1, 1:-1] = halves[:, 2:] - halves[:, :-2]
    gradients = maps.reshape(-1, 2, SIDE**2)
    damping = _NOISE_ENERGY / 8 * np.eye(2, dtype=np.float32)
    solvers = np.linalg.inv(np.einsum("nik,njk->nij", gradients, gradients) + damping) @ gradients
    for _ in range(_ITERATIONS):
        patches = _subtract_means(create_templates(image, boxes[rows]))
        errors = expected - patches
        energies = _sum_squares(patches) + _sum_squares(expected) + _NOISE_ENERGY
        similarities[rows] = 1 - _sum_squares(errors) / energies
        steps = np.einsum("nik,nk->ni", solvers, errors).clip(-_MAX_STEP, _MAX_STEP)
        boxes[rows] += np.tile(steps * _compute_spacings(boxes[rows]), 2)
        if not (is_active := np.abs(steps).max(1) > _CONVERGED_STEP).any():
            break
        rows, expected, solvers = rows[is_active], expected[is_active], solvers[is_active]
    return boxes, similarities


def _search_boxes(image: Image, boxes: Array, templates: Array, max_shift: float) -> Array:
    """Shift `boxes` to the maximum of the normalized cross-correlation."""
    radius = round(max_shift * SIDE)
    peaks = [
        cv2.minMaxLoc(cv2.matchTemplate(region, template, cv2.TM_CCOEFF_NORMED))[3]
        for region, template in zip(
            create_templates(image, boxes, SIDE + 2 * radius), templates, strict=True
        )
    ]
    return boxes + np.tile((np.float32(peaks) - radius) * _compute_spacings(boxes), 2)


def _subtract_means(patches: Array) -> Array:
    values = patches.reshape(-1, SIDE**2).astype(np.float32)
    return np.asarray(values - values.mean(1, keepdims=True))


def _sum_squares(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def _compute_spacings(boxes: Array) -> Array:
    return np.maximum(bx.get_sizes(boxes) / (SIDE - 1), _MIN_SPACING)
