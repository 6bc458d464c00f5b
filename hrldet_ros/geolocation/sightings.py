"""What the map keeps of each frame: its pose, its sightings, and features of keyframes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymap3d

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.geolocation.appearance import compute_colors, encode_crop, find_relabeled_boxes
from hrldet_ros.geolocation.features import GroundFeatures, extract_features, sample_ground_rays
from hrldet_ros.geolocation.projection import CameraView
from hrldet_ros.geolocation.reference import GeodeticReference, shift_geodetic
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND
from hrldet_ros.structures.ground import GroundPositions

FRAME = np.dtype(
    [
        ("reference", float, 2),  # Latitude and longitude of the reference's anchor.
        ("anchor", float, 2),
        ("local_position", float, 2),  # Of the camera, in the pose's frame.
        ("height", float),
        ("rotation", float, (3, 3)),
        ("sigmas", float, 6),  # Ordered as `CameraView.pose_covariance`.
        ("stamp", float),  # Seconds, or NaN.
        ("time", float),  # Seconds. Nominal for stills, whose stamps are coarse or edited.
        ("run", int),
        ("is_still", bool),
        ("keyframe", int),  # Index of the last keyframe up to this frame.
        ("geodetic", float, 2),
        ("position", float, 2),  # Of the camera, in the map's frame, which all runs share.
    ]
)
SIGHTING = np.dtype(
    [
        ("frame", "i4"),
        ("track", "i4"),  # Index into `Flight.track_ids`.
        ("crop", "i4"),  # Index into `Flight.crops`.
        ("label", "i4"),  # Index into `Flight.labels`.
        ("score", "f4"),
        ("offset", "f4", 3),  # From the camera to the terrain.
        ("covariance", "f4", (2, 2)),
        ("noise", "f4", (2, 2)),  # The part that registration cannot remove.
        ("size", "f4"),  # Of the box's longer side, metres.
        ("color", "f4", 3),
        ("is_truncated", bool),
    ]
)
STILL_INTERVAL = 2.0
"""Nominal seconds between stills."""
_KEYFRAME_INTERVAL = 2.0  # Seconds.
_MAX_FRAMES_PER_KEYFRAME = 120  # For a camera whose stamps do not advance.
_KEYFRAME_DISTANCE = 0.5  # As a fraction of `Footprint.radius`.
_MIN_NOISE_SIGMA, _RANGE_NOISE = 0.15, 0.003  # Metres, and metres per metre of range.
_EDGE_MARGIN = 0.05  # As a fraction of the box's size.
_CROP_UPDATE_RATIO, _MAX_CROP_COLOR_DISTANCE = 1.2, 80
_SITE_RADIUS = 5e4  # Metres within which one tangent plane keeps north to half a degree.


@dataclass(frozen=True, eq=False)
class Footprint:
    """The ground that a frame covers, on a level plane."""

    center: Array
    """(2,) from the camera, metres."""
    radius: float
    """Root of the mean variance along two axes, metres."""


@dataclass(frozen=True, eq=False)
class Keyframe:
    frame: int
    view: CameraView
    footprint: Footprint
    features: GroundFeatures


class Crop(NamedTuple):
    """The best sighting of a track, while its color stays the same."""

    quality: float
    color: list[float]
    jpeg: bytes
    frame: int
    frame_name: str | int


@dataclass(frozen=True, eq=False)
class Flight:
    frames: Array
    """(F,) `FRAME`."""
    sightings: Array
    """(S,) `SIGHTING`, ordered by frame."""
    keyframes: list[Keyframe]
    track_ids: list[int | None]
    """None for a box of a still, which is a track of its own."""
    crops: list[Crop]
    labels: list[str]

    @property
    def keyframe_rows(self) -> Array:
        """(K,) each keyframe's index in `frames`."""
        return np.array([keyframe.frame for keyframe in self.keyframes])

    def slice_sightings(self) -> list[slice]:
        """Each frame's rows in `sightings`."""
        bounds = np.searchsorted(self.sightings["frame"], np.arange(len(self.frames) + 1)).tolist()
        return list(map(slice, bounds, bounds[1:]))


class FlightRecorder:
    """Keeps no image. Every still is a keyframe; in video, one follows each change of view."""

    def __init__(self) -> None:
        self._frames, self._sightings = bytearray(), bytearray()
        self._keyframes: list[Keyframe] = []
        self._keyframe_row = np.zeros((), FRAME)
        self._track_ids: list[int | None] = []
        self._track_indices: dict[tuple[int, int], int] = {}  # By run and track id.
        self._crops: list[Crop] = []
        self._crop_indices: dict[int, int] = {}  # By track index.
        self._label_indices: dict[str, int] = {}

    def add_frame(
        self, detections: Detections, image: Image, name: str | int, stamp: int | None, run: int
    ) -> None:
        """Frames without a `CameraView` or without a geodetic reference are ignored."""
        ground = detections.ground
        if not (ground and (view := ground.view) and (reference := view.reference)):
            return
        index, frame = len(self._frames) // FRAME.itemsize, np.zeros((), FRAME)
        frame["reference"] = reference.latitude, reference.longitude
        frame["anchor"], frame["local_position"] = reference.anchor, view.position[:2]
        frame["height"], frame["rotation"], frame["run"] = view.position[2], view.rotation, run
        variances = view.pose_covariance.diagonal() + np.eye(6)[2] * view.terrain.sigma**2
        frame["sigmas"] = np.sqrt(variances)
        frame["stamp"] = np.nan if stamp is None else stamp / NANOSECONDS_PER_SECOND
        frame["is_still"] = is_still = detections.ids is None or stamp is None
        frame["time"] = index * STILL_INTERVAL if is_still else frame["stamp"]
        if self._is_keyframe(index, frame, view):
            features = extract_features(image, view, detections.boxes)
            self._keyframes.append(Keyframe(index, view, compute_footprint(view), features))
            self._keyframe_row = frame
        frame["keyframe"] = len(self._keyframes) - 1
        self._frames += frame.tobytes()

        rows = np.flatnonzero(ground.is_located & ~find_relabeled_boxes(detections))
        sightings = _create_sightings(detections.boxes[rows], ground[rows], view)
        sightings["frame"], sightings["score"] = index, detections.scores[rows]
        sightings["color"] = compute_colors(image, detections.boxes[rows])
        labels, names = self._label_indices, detections.names
        sightings["label"] = [labels.setdefault(names[row], len(labels)) for row in rows]
        ids = [None] * len(rows) if detections.ids is None else detections.ids[rows].tolist()
        sightings["track"] = [self._get_track_index(run, track_id) for track_id in ids]
        sightings["crop"] = self._update_crops(sightings, image, detections.boxes[rows], name)
        self._sightings += sightings.tobytes()

    def create_frames(self) -> Array:
        """(F,) `FRAME`, with the columns that are computed for all frames at once."""
        frames = np.frombuffer(self._frames, FRAME).copy()
        if not len(frames):
            return frames
        offsets = frames["local_position"] - frames["anchor"]
        frames["geodetic"] = shift_geodetic(frames["reference"], offsets)
        # Distant sites get a tangent plane each, placed side by side.
        remaining, site_index = np.arange(len(frames)), 0
        while len(remaining):
            geodetic = frames["geodetic"][remaining]
            points = np.column_stack(pymap3d.geodetic2ecef(*geodetic.T, 0 * geodetic[:, 0]))
            is_far = np.linalg.norm(points - points[0], axis=1) > _SITE_RADIUS
            anchor = (4 * _SITE_RADIUS * site_index, 0.0)
            site = GeodeticReference(geodetic[0, 0], geodetic[0, 1], anchor)
            frames["position"][remaining[~is_far]] = site.to_local(geodetic[~is_far])
            remaining, site_index = remaining[is_far], site_index + 1
        return frames

    def create_flight(self) -> Flight:
        """A copy of what has been recorded, which the caller may modify."""
        sightings = np.frombuffer(self._sightings, SIGHTING).copy()
        frames, keyframes = self.create_frames(), list(self._keyframes)
        labels = list(self._label_indices)
        return Flight(frames, sightings, keyframes, self._track_ids, self._crops, labels)

    def _is_keyframe(self, index: int, frame: Array, view: CameraView) -> bool:
        previous = self._keyframe_row
        if not self._keyframes or frame["is_still"] or frame["run"] != previous["run"]:
            return True
        if not 0 <= frame["time"] - previous["time"] < _KEYFRAME_INTERVAL:
            return True
        keyframe = self._keyframes[-1]
        if index - keyframe.frame >= _MAX_FRAMES_PER_KEYFRAME:
            return True
        # The displacement of the footprint's center by translation, and by rotation.
        ray = np.append(keyframe.footprint.center, -_compute_clearance(keyframe.view))
        shift = view.position + view.rotation @ (ray @ keyframe.view.rotation)
        distance = np.linalg.norm(shift - keyframe.view.position - ray)
        return bool(distance > _KEYFRAME_DISTANCE * keyframe.footprint.radius)

    def _get_track_index(self, run: int, track_id: int | None) -> int:
        index = len(self._track_ids)
        if track_id is not None:
            index = self._track_indices.setdefault((run, track_id), index)
        if index == len(self._track_ids):
            self._track_ids.append(track_id)
        return index

    def _update_crops(
        self, sightings: Array, image: Image, boxes: Array, frame_name: str | int
    ) -> list[int]:
        """Keep each crop that is clearly its track's best so far. Returns the crops' indices."""
        qualities = sightings["score"] * np.sqrt(bx.compute_areas(boxes).clip(0))
        qualities[sightings["is_truncated"]] *= 0.3
        columns = (sightings[name].tolist() for name in ("track", "color", "frame"))
        crops, indices = self._crops, []
        for box, quality, track, color, frame in zip(
            boxes, qualities.tolist(), *columns, strict=True
        ):
            index = self._crop_indices.get(track)
            # After a change of color, the track may be on another object.
            if index is None or math.dist(color, crops[index].color) > _MAX_CROP_COLOR_DISTANCE:
                index = self._crop_indices[track] = len(crops)
            if index == len(crops) or quality > _CROP_UPDATE_RATIO * crops[index].quality:
                jpeg = encode_crop(image, box)
                crops[index : index + 1] = [Crop(quality, color, jpeg, frame, frame_name)]
            indices.append(index)
        return indices


def compute_footprint(view: CameraView) -> Footprint:
    clearance, (_, rays) = _compute_clearance(view), sample_ground_rays(view)
    if len(rays) < 3:
        return Footprint(5 * clearance * view.rotation[:2, 0], 3 * clearance)
    points = clearance * rays[:, :2] / -rays[:, 2:]
    return Footprint(points.mean(0), float(np.sqrt(points.var(0).mean())))


def compute_resolutions(view: CameraView, positions: Array, margins: Array) -> Array:
    """(N,) pixels per metre at (N, 2) `positions` in the frame of `view`. 0 outside the image, and
    within (N,) `margins` metres of its edge. Occlusion is not modeled."""
    points = np.column_stack([positions, view.terrain.compute_heights(positions)])
    pixels = view.project_to_pixels(points)
    resolutions = view.intrinsics.matrix[0, 0] / np.linalg.norm(points - view.position, axis=1)
    edge_distances = np.minimum(pixels, view.intrinsics.image_size - pixels).min(1)
    return np.where(edge_distances > margins * resolutions, resolutions, 0)


def _compute_clearance(view: CameraView) -> float:
    """The camera's height above the terrain. A DEM may end before the point below the camera."""
    terrain_height = np.nan_to_num(view.terrain.compute_heights(view.position[None])[0])
    return max(float(view.position[2] - terrain_height), 1.0)


def _create_sightings(boxes: Array, ground: GroundPositions, view: CameraView) -> Array:
    """(N,) `SIGHTING`, with the geometric columns filled in."""
    sightings = np.zeros(len(boxes), SIGHTING)
    sightings["offset"] = offsets = ground.positions - view.position
    pixel_sizes = bx.get_sizes(boxes).max(1, initial=1)
    depths = offsets @ view.rotation[:, 0]
    sightings["size"] = sizes = pixel_sizes * np.abs(depths) / view.intrinsics.matrix[0, 0]
    # The image's edge cuts a box, and moves its center across that edge.
    margins = np.minimum(boxes[:, :2], view.intrinsics.image_size - boxes[:, 2:])
    is_cut = margins < 1 + _EDGE_MARGIN * pixel_sizes[:, None]
    sightings["is_truncated"] = is_cut.any(1)
    left = view.rotation[:2, 1]
    axes = np.array([left, (-left[1], left[0])])
    truncation = np.einsum("na,ai,aj->nij", is_cut * (0.3 * sizes[:, None]) ** 2, axes, axes)
    variances = _MIN_NOISE_SIGMA**2 + _RANGE_NOISE**2 * (offsets**2).sum(1)
    sightings["noise"] = truncation + variances[:, None, None] * np.eye(2)
    if ground.independent_covariances is not None:
        sightings["noise"] += ground.independent_covariances[:, :2, :2]
    sightings["covariance"] = ground.covariances[:, :2, :2] + truncation
    return sightings
