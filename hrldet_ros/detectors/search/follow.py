"""Follow mode: schedules the sweeps, change windows and glimpses of a video's frames."""

import numpy as np

from hrldet_ros.common.arrays import Image
from hrldet_ros.config.choices import DEFAULT_CONF
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.changes import CHECK_SECONDS, ChangeMap
from hrldet_ros.detectors.search.fine_motion import MotionRefiner
from hrldet_ros.detectors.search.followed_objects import FollowedObjects
from hrldet_ros.detectors.search.pipeline import RawPredictions, SearchPipeline
from hrldet_ros.detectors.search.proposals import suppress_proposals
from hrldet_ros.detectors.search.regions import MAX_SINGLE_LEVEL_SIDE
from hrldet_ros.detectors.search.sweep import Sweep
from hrldet_ros.detectors.search.zoom import WINDOW_PIXELS, ZoomGrid
from hrldet_ros.ops import image_transforms as transforms
from hrldet_ros.ops.similarity import compose_transforms
from hrldet_ros.structures.processor import FrameStep
from hrldet_ros.structures.profiling import FrameProfile
from hrldet_ros.structures.trace import SearchTrace

SWEEP_FRAMES, _SWEEP_SECONDS = 12, 0.39
"""A sweep is due this long after the start of the previous one."""
_MAX_VIEW_SHIFT = 0.07  # Fraction of the image that may move into view before a sweep is due.
_MAX_LOST_FRACTION = 0.2
_OBJECT_SIDE = 32.0  # The median size of the known objects in a change window's pixels.


class Follower:
    """One camera's state. Its results depend only on the frames and their `FrameStep`s."""

    def __init__(self, pipeline: SearchPipeline) -> None:
        self._pipeline = pipeline
        self._shot: _Shot | None = None

    def predict_raw(
        self, step: FrameStep, image: Image, search_config: SearchSettings, profile: FrameProfile
    ) -> RawPredictions:
        shot, self._shot = self._shot, None  # After an exception, the next frame is a still.
        if shot and step.motion is not None and step.has_video_rate and search_config.glimpses:
            predictions = shot.follow_frame(step, image, search_config, profile)
        else:
            window_limit = min(step.window_limit, search_config.windows)
            if step.dropped_count and step.has_video_rate and search_config.glimpses:
                # A complete search would drop more frames, and lose the camera's motion again.
                window_limit = min(window_limit, count_frame_windows(search_config))
            search_config = search_config.model_copy(update={"windows": window_limit})
            predictions = self._pipeline.predict_raw(image, search_config, profile)
            shot = _Shot(self._pipeline, image, predictions, profile.unsearched_regions)
        self._shot = shot
        return predictions


class _Shot:
    """The frames from one complete search to the next cut."""

    def __init__(
        self, pipeline: SearchPipeline, image: Image, predictions: RawPredictions, unsearched: int
    ) -> None:
        self._pipeline, self._unsearched_regions = pipeline, unsearched
        self._objects, self._changes = FollowedObjects(image, predictions), ChangeMap(image)
        self._refiner = MotionRefiner(image)
        self._sweep: Sweep | None = None
        self._motion, self._seconds, self._frame_count = np.eye(2, 3), 0.0, 0
        """Since the keyframe of the last sweep."""
        self._is_sweep_forced = unsearched > 0

    def follow_frame(
        self, step: FrameStep, image: Image, search_config: SearchSettings, profile: FrameProfile
    ) -> RawPredictions:
        motion = self._refiner.refine_motion(image, np.asarray(step.motion))
        self._motion = compose_transforms(self._motion, motion)
        self._seconds, self._frame_count = self._seconds + step.seconds, self._frame_count + 1
        self._objects.advance_frame(image, motion, step.seconds)
        self._changes.advance_frame(motion, step.seconds)
        profile.record_stage("follow")
        window_limit = max(min(count_frame_windows(search_config), step.window_limit), 1)
        trace = None
        if not self._sweep and self._is_sweep_due(image):
            trace = self._start_sweep(image, search_config, profile)
        else:
            if self._changes.seconds >= CHECK_SECONDS:
                limit = window_limit * 2 // 3 if self._sweep else 1
                self._search_changes(
                    image, min(limit, search_config.windows), search_config, profile
                )
            if self._sweep:
                self._advance_sweep(self._sweep, image, window_limit, profile)
        profile.unsearched_regions = self._unsearched_regions
        limit = max(search_config.glimpses - profile.glimpses, search_config.glimpses // 4)
        if len(rows := self._objects.find_changed_rows()[:limit]):
            boxes = self._objects.predictions.boxes[rows]
            refined, scores, glimpse_trace = self._pipeline.search_glimpses(image, boxes, profile)
            lost_fraction = self._objects.apply_glimpses(image, rows, refined, scores)
            trace = trace or glimpse_trace
            self._is_sweep_forced |= lost_fraction > _MAX_LOST_FRACTION
        profile.record_stage("follow")
        return self._objects.predictions._replace(trace=trace)

    def _is_sweep_due(self, image: Image) -> bool:
        frame_size = np.array(image.shape[1::-1])
        corners = frame_size * [(0, 0), (0, 1), (1, 0), (1, 1)]
        shifts = corners @ self._motion[:, :2].T + self._motion[:, 2] - corners
        has_moved = (np.abs(shifts) / frame_size).sum(1).mean() > _MAX_VIEW_SHIFT
        is_old = self._frame_count >= SWEEP_FRAMES or self._seconds >= _SWEEP_SECONDS
        return bool(is_old or has_moved or self._is_sweep_forced)

    def _start_sweep(
        self, image: Image, search_config: SearchSettings, profile: FrameProfile
    ) -> SearchTrace | None:
        self._motion, self._seconds, self._frame_count = np.eye(2, 3), 0.0, 0
        self._sweep = Sweep(self._pipeline, image, search_config, profile)
        self._is_sweep_forced = False
        self._objects.mark_keyframe()
        if self._sweep.is_spread:
            return None
        self._changes.reset(image)
        return self._advance_sweep(self._sweep, image, 0, profile)

    def _advance_sweep(
        self, sweep: Sweep, image: Image, window_limit: int, profile: FrameProfile
    ) -> SearchTrace | None:
        if predictions := sweep.run_step(window_limit - profile.windows, profile):
            self._objects.add_keyframe_predictions(image, sweep.keyframe, self._motion, predictions)
        if sweep.is_done:
            self._objects.decay_missed_objects()
            self._sweep, self._unsearched_regions = None, sweep.unsearched_regions
        profile.record_stage("follow")
        return predictions.trace if predictions else None

    def _search_changes(
        self, image: Image, window_limit: int, search_config: SearchSettings, profile: FrameProfile
    ) -> None:
        """Survey the windows of this frame in which most has changed."""
        frame_size, scale = np.float32(image.shape[1::-1]), self._select_scale(image, search_config)
        window_size = np.divide(transforms.ZOOM_WINDOW_SIZE, scale).round().astype(np.float32)
        explained_boxes = self._objects.compute_swept_boxes(self._changes.seconds)
        self._changes.compare_frame(image, explained_boxes)
        centers = self._changes.take_windows(window_size, window_limit)
        profile.record_stage("follow")
        if not len(centers):
            return
        if (window_size > frame_size).any():  # The survey of such a frame costs as little.
            self._is_sweep_forced = True
            return
        corners = (centers - window_size / 2).clip(0, frame_size - window_size).round().astype("f4")
        outputs = self._pipeline.zoom(transforms.crop_zoom_windows(image, corners, scale))
        grid = ZoomGrid(corners[:, 0], corners[:, 1], window_size, frame_size, scale)
        proposals = suppress_proposals(grid.to_proposals(corners, *outputs[:3]))
        profile.windows += len(corners)
        profile.pixels += len(corners) * WINDOW_PIXELS
        profile.record_stage("changes")
        is_new = self._changes.is_changed(proposals.boxes) & self._objects.is_unknown(
            proposals.boxes
        )
        proposals = proposals.select_rows(is_new)
        half_config = search_config.model_copy(update={"glimpses": search_config.glimpses // 2})
        predictions = self._pipeline.refine_proposals(image, proposals, half_config, profile)
        self._objects.add_predictions(image, predictions)
        self._changes.adapt_threshold(bool((predictions.scores >= DEFAULT_CONF).any()))

    def _select_scale(self, image: Image, search_config: SearchSettings) -> float:
        """Between the survey's scale and the finest one of a complete search."""
        sizes = *image.shape[1::-1], search_config.survey_size
        coarsest = transforms.compute_survey_scale(*sizes)
        finest = transforms.compute_zoom_scale(*sizes) if search_config.zooms else 0
        finest = max(finest, coarsest, max(image.shape) > MAX_SINGLE_LEVEL_SIDE)
        return float(np.clip(_OBJECT_SIDE / self._objects.compute_median_side(), coarsest, finest))


def count_frame_windows(search_config: SearchSettings) -> int:
    """How many windows cost as much as the survey and the zooms of a 1080p frame."""
    width, height = transforms.compute_survey_sizes(1920, 1080, search_config.survey_size)[-1]
    return round(width * height / WINDOW_PIXELS) + search_config.zooms
