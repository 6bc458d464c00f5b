"""Merges the sightings of a flight into one `MapObject` per physical object."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.geolocation.reference import shift_geodetic
from hrldet_ros.geolocation.sightings import Flight, FlightRecorder
from hrldet_ros.structures.detections import Detections


@dataclass(frozen=True, eq=False)
class MapObject:
    """One row of the map. Stamps are in seconds, and None if the frames had no stamp."""

    run: int
    id: int
    """Unique within `run`."""
    label: str
    score: float
    latitude: float
    longitude: float
    sigma_m: float
    """Square root of the trace of `covariance`."""
    east: float
    north: float
    seen_at: float | None
    first_seen: float | None
    last_seen: float | None
    sightings: int
    is_moving: bool
    covariance: Array
    """(2, 2) east and north, square metres."""
    crop: bytes
    """The best sighting with its surroundings, as JPEG."""
    crop_frame_name: str | int


class ObjectMap:
    """Collects frames, and merges their sightings on request. It keeps crops, but no frames."""

    def __init__(self) -> None:
        self._recorder = FlightRecorder()
        self._track_keys: set[tuple[int, int]] = set()
        self._located_track_keys: set[tuple[int, int]] = set()

    def add_frame(
        self,
        detections: Detections,
        image: Image,
        frame_name: str | int,
        stamp: int | None,
        run: int,
    ) -> None:
        """Record one frame, with or without detections. `stamp` is in nanoseconds."""
        if (ids := detections.ids) is not None:
            self._track_keys.update((run, track_id) for track_id in ids.tolist())
            if ground := detections.ground:
                located_ids = ids[np.isfinite(ground.geodetic[:, 0])].tolist()
                self._located_track_keys.update((run, track_id) for track_id in located_ids)
        self._recorder.add_frame(detections, image, frame_name, stamp, run)

    @property
    def flight_path(self) -> list[tuple[float, float]]:
        """The camera's latitude and longitude for each frame that had them."""
        return list(map(tuple, self._recorder.create_frames()["geodetic"].tolist()))

    def count_omitted(self) -> int:
        """The number of tracks that never had a latitude and a longitude."""
        return len(self._track_keys) - len(self._located_track_keys)

    def compute_objects(self) -> list[MapObject]:
        """The objects of all frames so far, in the order of their first sightings."""
        from hrldet_ros.geolocation.merging import merge_sightings  # SciPy is slow to import.

        flight = self._recorder.create_flight()
        if not len(flight.sightings):
            return []
        merged = merge_sightings(flight)
        frames, sightings = flight.frames, flight.sightings
        best_frames = frames[sightings["frame"][merged.best_rows]]
        offsets = merged.positions - best_frames["position"]
        geodetic = shift_geodetic(best_frames["geodetic"], offsets).round(8).tolist()
        # A fix is noisier than the local pose, so the shift between their frames is averaged.
        shifts = frames["local_position"] - frames["position"]
        objects, ids = [], self._assign_ids(flight, [rows[0] for rows in merged.sighting_rows])
        for index, rows in enumerate(merged.sighting_rows):
            members = sightings[rows]
            runs, stamps = frames["run"][members["frame"]], frames["stamp"][members["frame"]]
            # A track that switched objects may have its crop of the other one.
            member_frames = set(members["frame"].tolist())
            crops = (
                flight.crops[crop_index] for crop_index in sorted(set(members["crop"].tolist()))
            )
            crop = max(crops, key=lambda crop: (crop.frame in member_frames, crop.quality))
            shift = shifts[members["frame"][runs == runs[0]]].mean(0)
            east, north = (merged.positions[index] + shift).round(2).tolist()
            objects.append(
                MapObject(
                    run=int(runs[0]),
                    id=ids[index],
                    label=flight.labels[
                        np.bincount(members["label"], members["score"] + 1e-6).argmax()
                    ],
                    score=round(float(members["score"].max() * merged.support[index]), 3),
                    latitude=geodetic[index][0],
                    longitude=geodetic[index][1],
                    sigma_m=round(float(np.trace(merged.covariances[index])) ** 0.5, 2),
                    east=east,
                    north=north,
                    seen_at=_round_stamp(best_frames["stamp"][index]),
                    first_seen=_round_stamp(stamps[0]),
                    last_seen=_round_stamp(stamps[-1]),
                    sightings=len(rows),
                    is_moving=bool(merged.is_moving[index]),
                    covariance=merged.covariances[index],
                    crop=crop.jpeg,
                    crop_frame_name=crop.frame_name,
                )
            )
        return objects

    def _assign_ids(self, flight: Flight, first_rows: list[int]) -> list[int]:
        """The track id of each of the sightings `first_rows`, or a new id if that one is taken."""
        new_ids = count(max((track_id for _, track_id in self._track_keys), default=0) + 1)
        ids, used_tracks = [], set()
        for track in flight.sightings["track"][first_rows].tolist():
            track_id = flight.track_ids[track]
            ids.append(next(new_ids) if track_id is None or track in used_tracks else track_id)
            used_tracks.add(track)
        return ids


def _round_stamp(seconds: float) -> float | None:
    return None if np.isnan(seconds) else round(float(seconds), 3)
