"""The objects that earlier searches found in a video, propagated from frame to frame."""

import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.choices import DEFAULT_CONF
from hrldet_ros.detectors.search import templates
from hrldet_ros.detectors.search.pipeline import MIN_SCORE, RawPredictions
from hrldet_ros.detectors.search.proposals import PROPOSAL_NMS_IOU
from hrldet_ros.detectors.search.scores import fuse_scores
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.box_pairs import compute_paired_iou, find_intersecting_pairs, select_mutual_best
from hrldet_ros.ops.similarity import transform_boxes

_MIN_ALIGNED_SCORE = 0.1  # A box that scores less only moves with the camera.
_MIN_GLIMPSE_SCORE = 0.2
_ALIGNMENT_SECONDS = 0.09  # Between alignments of a stationary box. A moving one is due each frame.
_MAX_ALIGNED_COUNT = 400  # Per frame.
_MOVING_SPEED, _MAX_SPEED = 0.5, 24.0  # Box sizes per second.
_VELOCITY_GAIN = 0.7
_LOST_SCORE_RATIO = 0.6
_MISSED_SCORE_FACTOR = 0.6
_MIN_AVERAGED_IOU = 0.7  # Below, a new box replaces the followed one.
_MIN_PARTIAL_IOU = 0.25  # Between the visible part of an entering object and all of it.
_BORDER_MARGIN = 0.12  # Box sizes.


class FollowedObjects:
    """One row per object. A box stays aligned with the template of its last detection, so its
    position errors do not accumulate. Boxes are (N, 4) xyxy in frame pixels."""

    def __init__(self, image: Image, predictions: RawPredictions) -> None:
        self._frame_size = np.array(image.shape[1::-1], np.float32)
        self._rows = _create_rows(predictions)
        self._rows["template"] = templates.create_templates(image, predictions.boxes)

    @property
    def predictions(self) -> RawPredictions:
        rows = self._rows
        scores = rows["scores"] * (1 - rows["occlusion"][:, None])
        return RawPredictions(rows["box"], scores, rows["survey_scores"], None)

    def advance_frame(self, image: Image, motion: Array, seconds: float) -> None:
        """Move the boxes by the camera's `motion` and their velocities, and align those due."""
        rows = self._rows
        was_at_border, best_scores = self._compute_margins() < _BORDER_MARGIN, rows["scores"].max(1)
        rows["box"] = transform_boxes(rows["box"], motion) + np.tile(rows["velocity"] * seconds, 2)
        rows["unaligned_seconds"] += seconds
        is_urgent = _is_moving(rows) | ~rows["has_velocity"]
        overdue_seconds = rows["unaligned_seconds"] - _ALIGNMENT_SECONDS * ~is_urgent
        is_inside = self._compute_margins().min(1) > -_BORDER_MARGIN  # Or no template can match.
        due = np.flatnonzero(
            is_inside & (best_scores >= _MIN_ALIGNED_SCORE) & (overdue_seconds >= 0)
        )
        priorities = overdue_seconds[due] + _ALIGNMENT_SECONDS * best_scores[due]
        self._align_rows(image, due[np.argsort(-priorities, kind="stable")[:_MAX_ALIGNED_COUNT]])
        margins = self._compute_margins()
        # A box that leaves the border may cover only the part of its object that was visible.
        is_entering = (was_at_border & (margins >= _BORDER_MARGIN)).any(1)
        rows["is_changed"] |= is_entering
        rows["is_partial"] |= is_entering
        self._rows = rows.compress((margins.min(1) > -0.5) & (best_scores >= MIN_SCORE))

    def _compute_margins(self) -> Array:
        """(N, 4) the distance of each side from the frame's border, in box sizes."""
        boxes = self._rows["box"]
        distances = np.hstack([boxes[:, :2], self._frame_size - boxes[:, 2:]])
        return np.asarray(distances / np.tile(bx.get_sizes(boxes).clip(1), 2))

    def _align_rows(self, image: Image, indices: Array) -> None:
        rows = self._rows.take(indices)
        seconds = rows["unaligned_seconds"][:, None]
        max_shift = _MAX_SPEED * float(np.median(seconds)) if len(rows) else 0
        shifts, similarities = templates.find_shifts(
            image, rows["box"], rows["template"], max_shift
        )
        rows["box"] += np.tile(shifts, 2)
        gains = np.where(rows["has_velocity"], _VELOCITY_GAIN, 1)[:, None]
        rows["velocity"] += gains * shifts / seconds
        rows["is_changed"] = similarities < templates.UNCHANGED_SIMILARITY
        rows["occlusion"] *= rows["is_changed"]
        rows["unaligned_seconds"], rows["has_velocity"] = 0, True
        self._rows.put(indices, rows)

    def find_changed_rows(self) -> Array:
        """The rows that need a glimpse, because they differ from their templates. Best first."""
        best_scores = self._rows["scores"].max(1)
        rows = np.flatnonzero(self._rows["is_changed"] & (best_scores >= _MIN_GLIMPSE_SCORE))
        return rows[np.argsort(-best_scores[rows], kind="stable")]

    def apply_glimpses(self, image: Image, indices: Array, refined: Array, scores: Array) -> float:
        """Correct the rows at `indices`. Returns the fraction of the confident objects now lost."""
        rows = self._rows.take(indices)
        confident_count = int((self._rows["scores"].max(1) >= DEFAULT_CONF).sum())
        scores, best_scores = fuse_scores(rows["survey_scores"], scores), rows["scores"].max(1)
        is_lost = scores.max(1) < _LOST_SCORE_RATIO * best_scores
        rows["occlusion"] = is_lost * (1 - scores.max(1) / best_scores)
        rows["scores"][~is_lost] = (rows["scores"] + scores)[~is_lost] / 2
        # Half a step, since a box that starts from its own last result drifts.
        gains = np.where(rows["is_partial"], 1, 0.5) * ~is_lost
        rows["box"] += gains[:, None] * (refined - rows["box"])
        rows["template"][~is_lost] = templates.create_templates(image, rows["box"][~is_lost])
        rows["is_changed"] = False
        self._rows.put(indices, rows)
        return int((is_lost & (best_scores >= DEFAULT_CONF)).sum()) / max(confident_count, 1)

    def compute_swept_boxes(self, seconds: float) -> Array:
        """The areas that the reliable objects have crossed in the last `seconds`."""
        rows = self._rows[["box", "velocity"]][self._is_reliable()]
        shifts = rows["velocity"] * seconds
        return np.asarray(rows["box"] - np.hstack([shifts.clip(0), shifts.clip(max=0)]))

    def compute_median_side(self) -> float:
        """Of the confident objects, or 1 without any."""
        boxes = self._rows["box"][self._rows["scores"].max(1) >= DEFAULT_CONF]
        return float(np.median(bx.compute_areas(boxes))) ** 0.5 if len(boxes) else 1.0

    def is_unknown(self, boxes: Array) -> Array:
        """(N,) false for those of `boxes` that a reliable object explains."""
        _, known, iou = find_intersecting_pairs(self._rows["box"][self._is_reliable()], boxes)
        return ~np.isin(np.arange(len(boxes)), known[iou > PROPOSAL_NMS_IOU])

    def _is_reliable(self) -> Array:
        """(N,) false for a low score, and for a box that the frame's border may have truncated."""
        is_whole = (self._compute_margins().min(1) >= _BORDER_MARGIN) & ~self._rows["is_partial"]
        return np.asarray(is_whole & (self._rows["scores"].max(1) >= _MIN_GLIMPSE_SCORE))

    def mark_keyframe(self) -> None:
        """Remember the boxes of the current frame, in which a sweep starts."""
        self._rows["keyframe_box"], self._rows["is_missed"] = self._rows["box"], True

    def add_keyframe_predictions(
        self, image: Image, keyframe: Image, motion: Array, predictions: RawPredictions
    ) -> None:
        """Merge a sweep's `predictions`. `motion` is the camera's, from `keyframe` to `image`."""
        if keyframe is not image:
            boxes = transform_boxes(predictions.boxes, motion)
            old, new, _ = _match_boxes(self._rows, "keyframe_box", predictions)
            known = self._rows[["box", "keyframe_box"]][old]
            boxes[new] = predictions.boxes[new] + known["box"] - known["keyframe_box"]
            is_checked = predictions.scores.max(1) >= _MIN_ALIGNED_SCORE
            expected = templates.create_templates(keyframe, predictions.boxes[is_checked])
            shifts, similarities = templates.find_shifts(image, boxes[is_checked], expected, 1.0)
            boxes[is_checked] += np.tile(shifts, 2)
            # An unknown object may have moved or gone since, so its template must confirm it.
            is_kept = ~is_checked
            is_kept[is_checked] = similarities >= templates.MATCHED_SIMILARITY
            is_kept[new] = True
            scores, survey_scores = predictions.scores[is_kept], predictions.survey_scores[is_kept]
            predictions = RawPredictions(boxes[is_kept], scores, survey_scores, None)
        self.add_predictions(image, predictions)

    def add_predictions(self, image: Image, predictions: RawPredictions) -> None:
        """Merge `predictions` for `image`. A followed object keeps its velocity, and gets the mean
        of its old and new box and scores, which is less noisy than either."""
        rows = _create_rows(predictions)
        old, new, duplicates = _match_boxes(self._rows, "box", predictions)
        known, found = self._rows.take(old), rows.take(new)
        is_averaged = compute_paired_iou(known["box"], found["box"])[:, None] > _MIN_AVERAGED_IOU
        box_changes = (found["box"] - known["box"]) * np.where(is_averaged, 0.5, 1)
        known["box"] += box_changes
        known["keyframe_box"] += box_changes * known["keyframe_box"].any(1, keepdims=True)
        for name in ("scores", "survey_scores"):
            known[name] = (known[name] + found[name]) / 2
        known["is_missed"] = known["is_changed"] = known["is_partial"] = known["occlusion"] = 0
        rows.put(new, known)
        rows["template"] = templates.create_templates(image, rows["box"])
        self._rows = np.concatenate([rows, np.delete(self._rows, duplicates)])

    def decay_missed_objects(self) -> None:
        """Lower the scores of the objects that no search has found since `mark_keyframe`."""
        rows, is_missed = self._rows, self._rows["is_missed"]
        factors = np.where(is_missed, np.minimum(_MISSED_SCORE_FACTOR, 1 - rows["occlusion"]), 1)
        for name in ("scores", "survey_scores"):
            rows[name] *= factors[:, None]
        rows["occlusion"] *= ~is_missed
        rows["is_changed"] |= is_missed


def _create_rows(predictions: RawPredictions) -> Array:
    class_count = predictions.scores.shape[1]
    fields = [
        ("box", "f4", (4,)),
        ("keyframe_box", "f4", (4,)),  # Zeros for an object that was found after the keyframe.
        ("velocity", "f4", (2,)),  # Pixels per second, excluding the camera's motion.
        ("unaligned_seconds", "f4", ()),
        ("occlusion", "f4", ()),  # The fraction of its score that it lacks until it is seen again.
        ("scores", "f4", (class_count,)),
        ("survey_scores", "f4", (class_count,)),
        ("template", "u1", (templates.SIDE, templates.SIDE)),
        *((name, "?", ()) for name in ("has_velocity", "is_changed", "is_partial", "is_missed")),
    ]
    rows = np.zeros(len(predictions.boxes), np.dtype(fields, align=True))
    rows["box"], rows["scores"], rows["survey_scores"] = predictions[:3]
    return rows


def _is_moving(rows: Array) -> Array:
    is_fast = np.abs(rows["velocity"]) > _MOVING_SPEED * bx.get_sizes(rows["box"])
    return np.asarray(is_fast[:, 0] | is_fast[:, 1])


def _match_boxes(
    rows: Array, field: str, predictions: RawPredictions
) -> tuple[Array, Array, Array]:
    """Indices of the matches in `rows` and `predictions`, and of all `rows` that they replace."""
    old, new, iou = find_intersecting_pairs(rows[field], predictions.boxes)
    is_match = iou > np.where(rows["is_partial"][old], _MIN_PARTIAL_IOU, PROPOSAL_NMS_IOU)
    old, new, iou = old[is_match], new[is_match], iou[is_match]
    weights = iou * rows["scores"][old].max(1) * predictions.scores[new].max(1)
    pairs = select_mutual_best(old, new, weights)
    return old[pairs], new[pairs], old
