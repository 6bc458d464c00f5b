"""A robust sparse adjustment of the keyframes' poses, with the telemetry as the prior.

A correction has 8 components: the 6 of `CameraView.pose_covariance`, and the gradient of the ground
relative to the assumed terrain. Without the gradient, a hillside would be taken for a camera tilt.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

from hrldet_ros.common.arrays import Array
from hrldet_ros.geolocation.links import Link
from hrldet_ros.geolocation.sightings import Flight

SAMPLE_COUNT = 24
MIN_SIGMAS = np.array([0.02, 0.02, 0.02, 3e-4, 3e-4, 3e-4, 1e-4, 1e-4])
_GRADIENT_SIGMA, _TYPICAL_GRADIENT = 0.1, 0.02
_ITERATION_COUNT = 8
_MIN_DESCENT = 0.05  # Sine of a ray's depression.
_TIE_HEIGHT_SIGMA = 0.03  # As a fraction of the camera's height.
_CORRELATION_TIME = 30.0  # Of the telemetry's errors, seconds.


@dataclass(frozen=True, eq=False)
class Adjustment:
    corrections: Array
    """(K, 8)."""
    error_samples: Array
    """(K, 8, `SAMPLE_COUNT`) joint samples of the error that remains. Linked keyframes share most
    of it, so the difference of two keyframes' samples measures how well they are registered."""
    excess_variance: float
    """By how much the position's variance per axis exceeds the stated one, square metres."""


def apply_corrections(offsets: Array, corrections: Array) -> tuple[Array, Array]:
    """Correct (N, 3) `offsets` by (8,) or (N, 8) `corrections`.

    Returns (N, 2) positions relative to the uncorrected camera, and (N, 3) corrected offsets.
    """
    offsets = np.array(offsets, float)
    min_descents = _MIN_DESCENT * np.linalg.norm(offsets, axis=1)
    offsets[:, 2] = np.minimum(offsets[:, 2], -min_descents)
    rays = Rotation.from_rotvec(np.array(corrections[..., 3:6])).apply(offsets)
    descents = np.maximum(-rays[:, 2], min_descents / 2)
    rays[:, 2] = -descents
    descents = np.maximum(descents + (rays[:, :2] * corrections[..., 6:]).sum(1), descents / 2)
    heights = np.maximum(corrections[..., 2] - offsets[:, 2], -0.2 * offsets[:, 2])
    rays *= (heights / descents)[:, None]
    return rays[:, :2] + corrections[..., :2], rays


def compute_slopes(offsets: Array) -> Array:
    """(..., 2) how far the projection of a point moves per metre of the point's height."""
    return np.asarray(offsets[..., :2] / -offsets[..., 2:])


def compute_jacobians(offsets: Array) -> Array:
    """(..., 2, 8) of ground positions with respect to the correction."""
    jacobians = np.zeros((*offsets.shape[:-1], 2, 8))
    jacobians[..., :2], jacobians[..., 2] = np.eye(2), compute_slopes(offsets)
    jacobians[..., 3:6] = np.cross(offsets[..., None, :], jacobians[..., :3])
    jacobians[..., 6:] = -jacobians[..., 2:3] * offsets[..., None, :2]
    return jacobians


def adjust_keyframes(flight: Flight, links: list[Link], jitter: Array) -> Adjustment:
    """Iteratively reweighted Gauss-Newton. `jitter` (8,) is the white part of a video's errors."""
    frames = flight.frames[flight.keyframe_rows]
    sigmas = np.pad(frames["sigmas"], ((0, 0), (0, 2)), constant_values=_TYPICAL_GRADIENT)
    sigmas = np.maximum(sigmas, np.maximum(jitter, MIN_SIGMAS))
    corrections, rng = np.zeros((len(frames), 8)), np.random.default_rng(0)
    if not links:
        samples = _sample_telemetry_errors(frames, sigmas, jitter, rng)
        return Adjustment(corrections, samples, _compute_excess_variance(frames, sigmas))

    counts = [len(link.ties) for link in links]
    ends = np.repeat([(link.first, link.second) for link in links], counts, axis=0).T
    offsets = np.concatenate([link.get_offsets(flight) for link in links], axis=1)
    tie_sigmas = np.repeat([link.sigma for link in links], counts)
    link_indices = np.repeat(np.arange(len(links)), counts)
    is_linked = np.bincount(ends.ravel(), minlength=len(frames)) > 0
    # The terrain's error is common to many frames, so their height priors are not independent.
    # They are relaxed if the flight is long enough for GNSS to give the scale.
    cameras = frames["position"]
    extent = np.linalg.norm(cameras[is_linked].std(0))
    height = max(np.median(np.abs(offsets[..., 2])), 1)
    prior_scales = np.ones((len(frames), 8))
    prior_scales[is_linked, 2] = np.clip(6 * extent / height, 1, 4)
    prior_scales[is_linked, 6:] = _GRADIENT_SIGMA / _TYPICAL_GRADIENT
    for iteration in range(_ITERATION_COUNT):
        jacobians, residuals = _linearize_ties(offsets, ends, cameras, corrections, tie_sigmas)
        # The robust kernel narrows gradually, from the telemetry's error to a tie's.
        kernel_variance = 4 * 4.0 ** max(_ITERATION_COUNT - 4 - iteration, 0)
        weights = 1 / (1 + residuals**2 / kernel_variance)
        # A false link fails as a whole, although some of its residuals are small.
        link_weights = np.bincount(link_indices, weights.min(1)) / counts
        roots = np.sqrt(weights * np.minimum(2 * link_weights, 1)[link_indices, None])
        matrix = _assemble_matrix(jacobians * roots[..., None], ends, len(frames))
        prior_weights = (1 / ((prior_scales * sigmas) ** 2 + corrections**2 / 9)).ravel()
        normal_matrix = (matrix.T @ matrix + sparse.diags_array(prior_weights)).tocsc()
        solver = splu(normal_matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        gradient = matrix.T @ (roots * residuals).ravel() + prior_weights * corrections.ravel()
        corrections -= solver.solve(gradient).reshape(-1, 8)
        if iteration == _ITERATION_COUNT // 2 and is_linked.sum() >= 8:
            # A tilt and a translation move the footprint alike, so their sum is measured.
            shifts = corrections[is_linked] @ compute_jacobians(np.array([0, 0, -height])).T
            variance = (1.48 * np.median(np.abs(shifts))) ** 2 - (height * sigmas[:, 3:5]) ** 2
            stated_variances = sigmas[:, :2] ** 2
            sigmas[:, :2] = np.sqrt(np.maximum(stated_variances, variance))

    # The solution is linear in its inputs, so solving for their errors gives its own.
    telemetry_errors = _sample_telemetry_errors(frames, sigmas, jitter, rng)
    tie_errors = 1.5 * rng.standard_normal((matrix.shape[0], SAMPLE_COUNT), np.float32)
    inputs = prior_weights[:, None] * telemetry_errors.reshape(-1, SAMPLE_COUNT)
    samples = solver.solve(inputs + matrix.T @ tie_errors).reshape(-1, 8, SAMPLE_COUNT)
    return Adjustment(corrections, samples, _compute_excess_variance(frames, sigmas))


def _linearize_ties(
    offsets: Array, ends: Array, cameras: Array, corrections: Array, tie_sigmas: Array
) -> tuple[Array, Array]:
    """Whitened Jacobians (2, T, 2, 8) and residuals (T, 2): along the baseline, and across it."""
    points, rays = np.zeros((2, len(tie_sigmas), 2)), np.zeros_like(offsets)
    for end in (0, 1):
        points[end], rays[end] = apply_corrections(offsets[end], corrections[ends[end]])
    residuals = points[0] - points[1] + cameras[ends[0]] - cameras[ends[1]]
    # Linearizing both rays at their midpoint keeps the noise from shrinking the whole block.
    rays[..., :2] += np.multiply.outer((-0.5, 0.5), residuals)
    # A tie's unknown height displaces it along the baseline only.
    parallax = compute_slopes(rays[0]) - compute_slopes(rays[1])
    angles = np.arctan2(parallax[:, 1], parallax[:, 0])
    along = np.column_stack([np.cos(angles), np.sin(angles)])
    height_sigmas = _TIE_HEIGHT_SIGMA * -rays[..., 2].mean(0)
    along_sigmas = np.hypot(tie_sigmas, height_sigmas * np.linalg.norm(parallax, axis=1))
    across = along[:, ::-1] * (-1, 1)
    whitening = np.stack([along / along_sigmas[:, None], across / tie_sigmas[:, None]], axis=1)
    jacobians = whitening @ compute_jacobians(rays)
    jacobians[1] *= -1
    return jacobians, (whitening @ residuals[..., None])[..., 0]


def _assemble_matrix(jacobians: Array, ends: Array, keyframe_count: int) -> sparse.bsr_array:
    """(2 T, 8 K), from the (2, T, 2, 8) blocks at the (2, T) keyframes `ends`."""
    tie_count = ends.shape[1]
    blocks = jacobians.swapaxes(0, 1).reshape(-1, 2, 8)
    structure = ends.T.ravel(), np.arange(0, 2 * tie_count + 1, 2)
    return sparse.bsr_array((blocks, *structure), shape=(2 * tie_count, 8 * keyframe_count))


def _sample_telemetry_errors(
    frames: Array, sigmas: Array, jitter: Array, rng: np.random.Generator
) -> Array:
    """(K, 8, `SAMPLE_COUNT`). How much of the error is a slow drift is unknown, so the samples
    have both the full drift and a white part."""
    drift, white = rng.standard_normal((2, len(frames), 8, SAMPLE_COUNT))
    correlations = np.exp(-np.abs(np.diff(frames["time"])) / _CORRELATION_TIME)
    correlations[np.diff(frames["run"]) != 0] = 0
    for index, correlation in enumerate(correlations, 1):
        drift[index] = correlation * drift[index - 1] + (1 - correlation**2) ** 0.5 * drift[index]
    # A camera's misalignment turns with the vehicle.
    left = frames["rotation"][:, :2, 1]
    drift[:, 3:5] = np.stack([left, left[:, ::-1] * (-1, 1)], axis=2) @ drift[:, 3:5]
    white_sigmas = np.where(frames["is_still"][:, None], 0.7 * sigmas, np.hypot(jitter, sigmas / 8))
    return np.asarray(sigmas[..., None] * drift + white_sigmas[..., None] * white)


def _compute_excess_variance(frames: Array, sigmas: Array) -> float:
    return float(np.median(sigmas[:, :2] ** 2 - frames["sigmas"][:, :2] ** 2))
