"""A bounded buffer of stamped values, and interpolation of poses with an error estimate."""

import bisect
import threading
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy.spatial.transform import Rotation

from hrldet_ros.common.arrays import Array
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

T = TypeVar("T")
CAPACITY = 4096
RESET_THRESHOLD = NANOSECONDS_PER_SECOND
"""A stamp that is earlier than the last by more than this starts a new run."""
_MAX_SINGLE_POSE_AGE = 0.02  # Seconds. A single pose has no known velocity.
_MAX_PERIOD_SECONDS, _ALLOWED_PERIODS = 2.0, 1.5
_WINDOW = 6  # Samples on each side from which the period and the acceleration are estimated.
VEHICLE_ACCELERATION = np.array([0.3, 0.3, 0.15, *np.radians([3.0, 3.0, 3.0])])
"""Standard deviations, in m/s² and rad/s², of unpredictable acceleration, as in a maneuver."""
GIMBAL_ACCELERATION = np.array([0, 0, 0, *np.radians([0.7, 0.7, 2.5])])
_TILT_AXES = slice(3, 5)
_TILT_GAIN = 0.75
_ROUGHNESS_EXPONENT = 0.7  # 1 for a constant acceleration, 0.5 for a random walk.


class History(Generic[T]):
    """One thread may add while another reads."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.capacity = capacity
        self._stamps: list[int] = []
        self._values: list[T] = []
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._stamps)

    def add(self, stamp: int, value: T) -> None:
        with self._lock:
            if self._stamps and stamp < self._stamps[-1] - RESET_THRESHOLD:
                self._stamps, self._values = [], []
            index = bisect.bisect_left(self._stamps, stamp)
            end = index + (self._stamps[index : index + 1] == [stamp])
            self._stamps[index:end], self._values[index:end] = [stamp], [value]
            del self._stamps[: -self.capacity], self._values[: -self.capacity]

    def get_neighbors(self, stamp: int, count: int) -> list[tuple[int, T]]:
        """Up to `count` entries at or before `stamp` and as many after it, oldest first."""
        with self._lock:
            index = bisect.bisect_right(self._stamps, stamp)
            rows = slice(max(0, index - count), index + count)
            return list(zip(self._stamps[rows], self._values[rows], strict=True))

    def get_latest(self, stamp: int) -> tuple[int, T] | None:
        """The last entry at or before `stamp`, or else the first one."""
        return next(iter(self.get_neighbors(stamp, 1)), None)


class Pose(NamedTuple):
    position: Array
    """(3,) metres."""
    quaternion: Array
    """(4,) x, y, z, w."""
    epoch: int = 0
    """Changes at a discontinuity. Poses of different epochs are never interpolated."""
    position_sigma: float = 0.0
    """The estimator's own horizontal standard deviation, metres; 0 if it reports none."""


@dataclass(frozen=True)
class Motion:
    """A pose at one stamp. Its 6-vectors are a translation and a rotation about `position`, in
    the parent frame's axes."""

    position: Array
    rotation: Rotation
    twist: Array
    """(6,) metres and radians per second."""
    covariance: Array
    """(6, 6) of the interpolation or extrapolation error."""
    epoch: int = 0
    position_sigma: float = 0.0

    @classmethod
    def from_constant(cls, position: Array, rotation: Rotation) -> "Motion":
        return cls(position, rotation, np.zeros(6), np.zeros((6, 6)))

    def compute_total_covariance(self, timing_sigma: float) -> Array:
        """`covariance` plus the effect of a stamp error of `timing_sigma` seconds."""
        return self.covariance + timing_sigma**2 * np.outer(self.twist, self.twist)

    def compose(self, child: "Motion") -> "Motion":
        """The motion of a frame whose motion relative to this one is `child`."""
        matrix = self.rotation.as_matrix()
        offset = matrix @ child.position
        own, other = create_lever_jacobian(offset), np.kron(np.eye(2), matrix)
        return Motion(
            self.position + offset,
            self.rotation * child.rotation,
            own @ self.twist + other @ child.twist,
            own @ self.covariance @ own.T + other @ child.covariance @ other.T,
            self.epoch,
            self.position_sigma,
        )


def create_lever_jacobian(offset: Array) -> Array:
    """(6, 6) from a rigid body's twist at one point to its twist at `offset` from that point."""
    jacobian, (x, y, z) = np.eye(6), offset
    jacobian[:3, 3:] = [[0, z, -y], [-z, 0, x], [y, -x, 0]]
    return jacobian


def interpolate_motion(
    poses: History[Pose], stamp: int, max_age: float, acceleration_sigmas: Array
) -> Motion | None:
    """None if `stamp` is further from every pose than `max_age` seconds and than 1.5 periods.

    `acceleration_sigmas` is as `VEHICLE_ACCELERATION`.
    """
    if not (entries := poses.get_neighbors(stamp, _WINDOW)):
        return None
    times = np.array([entry[0] - stamp for entry in entries]) / NANOSECONDS_PER_SECOND
    nearest = int(np.abs(times).argmin())
    age, pose = abs(times[nearest]), entries[nearest][1]
    period = float(np.median(np.diff(times))) if len(times) > 1 else 0.0
    if period <= _MAX_PERIOD_SECONDS:
        max_age = max(max_age, _ALLOWED_PERIODS * period)
    if age > max_age:
        return None
    if age > 1.5 * period > 0:  # Over a shorter baseline than `age`, velocity is mostly noise.
        step = round(age * NANOSECONDS_PER_SECOND)
        stamps = (entries[nearest][0] + index * step for index in range(-_WINDOW, _WINDOW + 1))
        entries = sorted(dict(filter(None, map(poses.get_latest, stamps))).items())
    entries = [entry for entry in entries if entry[1].epoch == pose.epoch]
    times = np.array([entry[0] - stamp for entry in entries]) / NANOSECONDS_PER_SECOND
    nearest = int(np.abs(times).argmin())
    rotations = Rotation.from_quat([entry[1].quaternion for entry in entries])
    intervals = np.diff(times)
    # The interval that contains `stamp`, or else the one on the other side of the nearest pose.
    options = (nearest, nearest - 1) if times[nearest] <= 0 else (nearest - 1, nearest)
    usable = [i for i in options if 0 <= i < len(intervals) and intervals[i] <= 2 * max_age]
    twist, covariance = np.zeros(6), np.zeros((6, 6))
    if usable:
        translations = np.diff([entry[1].position for entry in entries], axis=0)
        rotation_steps = (rotations[1:] * rotations[:-1].inv()).as_rotvec()
        twists = np.hstack([translations, rotation_steps]) / intervals[:, None]
        twist = twists[usable[0]]
        covariance = _estimate_error(times, twists, usable[0], acceleration_sigmas)
        if usable[0] != options[0]:
            twist = _damp_tilt_rate(twist, twists)
    elif age > _MAX_SINGLE_POSE_AGE:
        return None
    displacement = -times[nearest] * twist
    position = pose.position + displacement[:3]
    rotation = Rotation.from_rotvec(displacement[3:]) * rotations[nearest]
    return Motion(position, rotation, twist, covariance, pose.epoch, pose.position_sigma)


def describe_staleness(name: str, poses: History[Pose], stamp: int) -> str:
    """Why `interpolate_motion` returned None for `poses`, which is not empty."""
    age = min(abs(t - stamp) for t, _ in poses.get_neighbors(stamp, 1)) / NANOSECONDS_PER_SECOND
    if len(poses) == 1 and age < _MAX_PERIOD_SECONDS:
        return f"{name} has only one sample so far"
    suggestion = "; do they share a clock?" if age > 60 else ""
    return f"{name} is stale for the image's stamp{suggestion}"


def _damp_tilt_rate(twist: Array, twists: Array) -> Array:
    """For extrapolation. Gusts change the tilt faster than a slow topic samples it, and then the
    last rate predicts only as much as the autocorrelation of the (N, 6) `twists` shows."""
    previous, following = twists[:-1, _TILT_AXES], twists[1:, _TILT_AXES]
    damped, power = twist.copy(), ((previous**2).sum() + (following**2).sum()) / 2
    if power:
        damped[_TILT_AXES] *= max(0.0, (previous * following).sum() / power)
    return damped


def _estimate_error(times: Array, twists: Array, index: int, acceleration_sigmas: Array) -> Array:
    """(6, 6) covariance at time 0 of the line through the samples `index` and `index + 1`.

    Its error is `acceleration * t0 * t1 / 2`. The acceleration's second moment comes from the
    changes of the (N - 1, 6) `twists` between the (N,) `times`, the nearest weighing most.
    """
    start, end = times[index : index + 2]
    interval, factor = end - start, abs(start * end) / 2
    covariance = np.zeros((6, 6))
    if twists.any():  # Exactly constant values are a static transform's.
        covariance += np.diag((factor * acceleration_sigmas) ** 2)
    if len(twists) > 1:
        accelerations = np.diff(twists, axis=0) / ((times[2:] - times[:-2]) / 2)[:, None]
        weights = 1 / (1 + (times[1:-1] / interval) ** 2)
        # Motion that is faster than the sample rate leaves a larger error close to a sample.
        factor = max(factor, interval**2 * (factor / interval**2) ** _ROUGHNESS_EXPONENT)
        moments = (accelerations.T * weights) @ accelerations / weights.sum()
        # The next gust or bank may be about the other horizontal axis.
        tilt_variance = _TILT_GAIN * moments.diagonal()[_TILT_AXES].mean()
        moments[_TILT_AXES, _TILT_AXES] += tilt_variance * np.eye(2)
        covariance += factor**2 * moments
    return covariance
