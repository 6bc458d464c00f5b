"""Position and appearance of a group of sightings, and the cost of merging two groups."""

import numpy as np
from scipy.sparse import csr_array

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.adjustment import SAMPLE_COUNT, compute_jacobians, compute_slopes
from hrldet_ros.geolocation.appearance import compute_color_costs, compute_label_likelihoods
from hrldet_ros.geolocation.registration import Registration
from hrldet_ros.geolocation.sightings import Flight

MAX_COST = 8.0
"""Half a squared Mahalanobis distance: 4 standard deviations, if the appearance is the same."""


class Estimator:
    """An estimate is a structured row. All its columns but the first two are weighted means."""

    def __init__(self, flight: Flight, registration: Registration) -> None:
        self.flight, self.registration = flight, registration
        self.times = flight.frames["time"][flight.sightings["frame"]]
        """(S,) of each sighting."""
        traces = (
            np.trace(flight.sightings[column], axis1=1, axis2=2).astype(float).clip(1e-4)
            for column in ("covariance", "noise")
        )
        self.weights = 1 / (next(traces) * next(traces))
        """(S,) high for sightings that are near the camera and not cut by the image's edge."""
        self._label_likelihoods = compute_label_likelihoods(flight.labels)
        self._dtype = np.dtype(
            [
                ("weight", float),
                ("count", float),
                ("time", float),
                ("position", float, 2),
                ("noise", float, (2, 2)),
                ("slope", float, 2),
                ("height_sigma", float),
                ("log_size", float),
                ("truncation", float),
                ("color", float, 3),
                ("labels", float, (len(flight.labels),)),
                ("errors", float, (2, SAMPLE_COUNT)),
            ]
        )

    def create_estimates(self, groups: Array, rows: Array | None = None) -> Array:
        """One estimate per value of `groups`, which numbers the sightings `rows` from 0 on."""
        rows = np.arange(len(groups)) if rows is None else rows
        sightings, registration = self.flight.sightings[rows], self.registration
        weights = self.weights[rows]
        estimates = np.zeros(groups.max(initial=-1) + 1, self._dtype)
        estimates["count"] = np.bincount(groups)
        estimates["weight"] = totals = np.bincount(groups, weights)
        fractions = weights / totals[groups]
        means = csr_array((fractions, (groups, np.arange(len(rows)))), (len(totals), len(rows)))
        estimates["time"] = means @ self.times[rows]
        estimates["position"] = means @ registration.positions[rows]
        estimates["noise"] = (means @ sightings["noise"].reshape(-1, 4)).reshape(-1, 2, 2)
        estimates["slope"] = means @ compute_slopes(registration.offsets[rows])
        estimates["height_sigma"] = means @ registration.height_sigmas[rows]
        estimates["log_size"] = means @ np.log(sightings["size"].clip(1e-3))
        estimates["truncation"] = means @ sightings["is_truncated"]
        estimates["color"] = means @ sightings["color"]
        np.add.at(estimates["labels"], (groups, sightings["label"]), fractions)
        best = rows[find_group_maxima(groups, weights)]
        best_frames = self.flight.sightings["frame"][best]
        keyframes = self.flight.frames["keyframe"][best_frames]
        jacobians, errors = compute_jacobians(registration.offsets[best]), estimates["errors"]
        for axis in range(8):  # One product over all axes would need 4 times the memory.
            samples = registration.adjustment.error_samples[keyframes, axis]
            errors += jacobians[:, :, axis, None] * samples[:, None]
        return estimates

    def compute_appearance_costs(self, first: Array, second: Array) -> Array:
        """Negative log-likelihoods from the label, size and color of broadcastable estimates."""
        likelihoods = (first["labels"] @ self._label_likelihoods * second["labels"]).sum(-1)
        truncation = np.maximum(first["truncation"], second["truncation"])
        size_errors = (first["log_size"] - second["log_size"]) / (0.35 + truncation)
        color_costs = compute_color_costs(first["color"], second["color"]) * (1 - truncation / 2)
        return np.asarray(size_errors**2 / 2 + color_costs - np.log(likelihoods.clip(1e-9)))

    def compute_costs(self, first: Array, second: Array) -> Array:
        """Negative log-likelihoods that broadcastable estimates are of one static object."""
        position_costs = compute_position_costs(
            first["position"] - second["position"], compute_relative_covariances(first, second)
        )
        return np.asarray(position_costs + self.compute_appearance_costs(first, second))


def merge_estimates(first: Array, second: Array) -> Array:
    """(N,) estimates of the union of two (N,) groups."""
    a, b = (array.view(float).reshape(len(array), -1) for array in (first, second))
    merged = a + (b - a) * (b[:, :1] / (a[:, :1] + b[:, :1]))
    merged[:, :2] = a[:, :2] + b[:, :2]
    return np.asarray(merged.view(first.dtype)[:, 0])


def compute_relative_covariances(first: Array, second: Array) -> Array:
    """(..., 2, 2) of the difference of two estimates' positions. Shared errors cancel."""
    errors = first["errors"] - second["errors"]
    covariances = errors @ errors.swapaxes(-1, -2) / SAMPLE_COUNT
    for estimates in (first, second):
        # Half of a box's error repeats from frame to frame.
        covariances += estimates["noise"] * (0.5 + 0.5 / estimates["count"])[..., None, None]
    height_sigmas = np.maximum(first["height_sigma"], second["height_sigma"])
    parallax = (first["slope"] - second["slope"]) * height_sigmas[..., None]
    return np.asarray(covariances + parallax[..., None] * parallax[..., None, :])


def compute_position_costs(differences: Array, covariances: Array) -> Array:
    """Half the squared Mahalanobis length of (..., 2) `differences`."""
    x, y = differences[..., 0], differences[..., 1]
    xx, xy, yy = covariances[..., 0, 0], covariances[..., 0, 1], covariances[..., 1, 1]
    return np.asarray((yy * x**2 - 2 * xy * x * y + xx * y**2) / (2 * (xx * yy - xy**2)))


def find_group_maxima(groups: Array, values: Array) -> Array:
    """For each value of `groups`, in ascending order, the index of the largest of `values`."""
    order = np.lexsort((-values, groups))
    return np.asarray(order[np.unique(groups[order], return_index=True)[1]])


def split_groups(groups: Array) -> list[Array]:
    """For each value of `groups`, in ascending order, its indices."""
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(groups) else []
