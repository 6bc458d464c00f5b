"""Simulation: the fraction of true ground positions inside the reported 95% ellipse.

python benchmarks/uncertainty.py [FLIGHT_COUNT] [SEED]

A multirotor flies at 6 to 14 m/s and 50 to 100 m, in gusts, and banks into its turns. Each flight
draws its sensor biases and its terrain height from the standard deviations of the settings. Each
message adds white noise and arrives 20 to 80 ms late. The projection shares no code with the
package's, and the locator's settings do not include the motion, the rates or the latency.
"""

import itertools
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.locator import Locator

IMAGE_SIZE, FOCAL_LENGTH = (1920, 1080), 1400.0
TIME_STEP, DURATION, START_TIME = 0.01, 12.0, 1000.0
TIMES = np.arange(0, DURATION, TIME_STEP)
CHI_SQUARED_95 = 5.991
SENSORS = {
    "default": {},
    "survey": {
        "tilt_sigma": 0.3,
        "heading_sigma": 0.5,
        "position_sigma": 0.05,
        "height_sigma": 0.1,
        "terrain_sigma": 0.3,
        "timing_sigma": 0.005,
    },
}
"""With `survey` sensors, the error of 1 Hz telemetry is mostly that of interpolation."""


class Scenario(NamedTuple):
    pose_rate: float
    gimbal_rate: float
    """0 for a fixed camera."""
    is_turning: bool
    is_live: bool
    """A live node has only the messages that have arrived. Replay reads ahead."""
    sensors: str = "default"
    gimbal_clock_offset: float = 0.0


class Result(NamedTuple):
    coverage: float
    located_fraction: float
    median_error: float
    """Meters."""
    milliseconds: float
    """CPU time for one frame."""


def generate_noise(rng, sigma, correlation_seconds):
    """Smooth Gaussian noise at `TIMES`."""
    width = correlation_seconds / TIME_STEP
    noise = gaussian_filter1d(rng.normal(size=len(TIMES)), width, mode="wrap")
    return sigma * noise * (2 * np.sqrt(np.pi) * width) ** 0.5


def generate_maneuver(rng, low, high):
    """A rate that is zero, then for 2 to 6 s between `low` and `high` in either direction."""
    start = rng.uniform(4, 9)
    is_active = (start < TIMES) & (start + rng.uniform(2, 6) > TIMES)
    return gaussian_filter1d(is_active * rng.uniform(low, high) * rng.choice([-1, 1]), 30)


def simulate_motion(rng, is_turning):
    """At `TIMES`: the position, and yaw, pitch and roll of the body and of a following gimbal."""
    speed = rng.uniform(6, 14) + generate_noise(rng, 0.3, 1.0)
    yaw_rate = generate_noise(rng, 0.02, 0.5) + is_turning * generate_maneuver(rng, 0.2, 0.5)
    yaw = rng.uniform(-np.pi, np.pi) + np.cumsum(yaw_rate) * TIME_STEP
    velocity = [speed * np.cos(yaw), speed * np.sin(yaw), generate_noise(rng, 0.2, 1.0)]
    position = np.cumsum(velocity, axis=1).T * TIME_STEP + (0, 0, rng.uniform(50, 100))
    pitch = 0.01 * speed + generate_noise(rng, np.radians(1.5), 0.3)
    roll = -np.arctan(speed * yaw_rate / 9.81) + generate_noise(rng, np.radians(1.5), 0.3)
    pan = np.cumsum(is_turning * generate_maneuver(rng, 0.1, 0.3)) * TIME_STEP
    gimbal = [pan, np.radians(rng.uniform(50, 90)) + generate_noise(rng, 0.001, 0.2), 0 * pan]
    return position, np.column_stack([yaw, pitch, roll]), np.column_stack(gimbal)


def sample_series(series, times):
    return np.column_stack([np.interp(times, TIMES, column) for column in series.T])


def create_header(seconds):
    stamp = SimpleNamespace(sec=0, nanosec=to_nanoseconds(seconds))
    return SimpleNamespace(stamp=stamp, frame_id="map")


def to_nanoseconds(seconds):
    return round((START_TIME + seconds) * 1e9)


def create_vector(values):
    return SimpleNamespace(**dict(zip("xyzw", values, strict=False)))


def create_camera_info():
    (width, height), roi = IMAGE_SIZE, SimpleNamespace(x_offset=0, y_offset=0, width=0, height=0)
    k = [FOCAL_LENGTH, 0, (width - 1) / 2, 0, FOCAL_LENGTH, (height - 1) / 2, 0, 0, 1]
    fields = {"k": k, "d": (), "distortion_model": "", "binning_x": 0, "binning_y": 0, "roi": roi}
    return SimpleNamespace(header=create_header(0), width=width, height=height, **fields)


def generate_messages(rng, scenario, settings, position, body, gimbal):
    """(receive time, role, message) of the pose and the gimbal, in the order of arrival."""
    position_bias = rng.normal(0, [settings.position_sigma] * 2 + [settings.height_sigma])
    tilt_bias = Rotation.from_rotvec([*rng.normal(0, settings.tilt_sigma, 2), 0], degrees=True)
    heading_bias = Rotation.from_euler("z", rng.normal(0, settings.heading_sigma), degrees=True)
    records = []
    for role, rate, angles in (
        ("pose", scenario.pose_rate, body),
        ("gimbal", scenario.gimbal_rate, gimbal),
    ):
        if not rate:
            continue
        times = np.arange(rng.uniform(0, 1 / rate), DURATION, 1 / rate)[-200:]
        noise = rng.normal(0, np.radians(0.05), (len(times), 3))
        rotations = tilt_bias * Rotation.from_euler("ZYX", sample_series(angles, times) + noise)
        quaternions = (heading_bias * rotations if role == "pose" else rotations).as_quat()
        points = sample_series(position, times) + position_bias + rng.normal(0, 0.02, noise.shape)
        for seconds, point, quaternion in zip(times, points, quaternions, strict=True):
            if role == "pose":
                pose = {"position": create_vector(point), "orientation": create_vector(quaternion)}
                content = {"header": create_header(seconds), "pose": SimpleNamespace(**pose)}
            else:
                header = create_header(seconds + scenario.gimbal_clock_offset)
                content = {"header": header, "quaternion": create_vector(quaternion)}
            records.append((seconds + rng.uniform(0.02, 0.08), role, SimpleNamespace(**content)))
    return sorted(records, key=lambda record: record[0])


def simulate_flight(rng, scenario):
    """Yield, for each frame, the (N, 2) errors, their covariances and the CPU time; or None."""
    mount_pitch = rng.uniform(55, 90)
    mount = {"mount_rpy": (0, mount_pitch, 0)}
    if scenario.gimbal_rate:
        mount = {"gimbal": "/gimbal", "gimbal_frame": "heading_flu"}
    settings = GroundSettings(**mount, **SENSORS[scenario.sensors])
    position, body, gimbal = simulate_motion(rng, scenario.is_turning)
    records = generate_messages(rng, scenario, settings, position, body, gimbal)
    terrain_height, locator = rng.normal(0, settings.terrain_sigma), Locator(settings)
    locator.telemetry.add_message("camera_info", create_camera_info())
    for exposure in np.sort(rng.uniform(7.5, 10.4, 3)):
        stamp = to_nanoseconds(exposure + rng.normal(0, settings.timing_sigma))
        locator.add_image_header(stamp, "camera", to_nanoseconds(exposure + 0.03))
        while records and records[0][0] < exposure + (0.06 if scenario.is_live else 1.5):
            receive_time, role, message = records.pop(0)
            locator.telemetry.add_message(role, message, to_nanoseconds(receive_time))
        origin, angles, gimbal_angles = (
            sample_series(series, [exposure])[0] for series in (position, body, gimbal)
        )
        camera = Rotation.from_euler("ZYX", angles)
        camera *= Rotation.from_euler("y", mount_pitch, degrees=True)
        if scenario.gimbal_rate:
            camera = Rotation.from_euler("ZYX", gimbal_angles + np.array([angles[0], 0, 0]))
        pixels = rng.uniform(0, 1, (4, 2)) * IMAGE_SIZE
        right, down = ((pixels - np.divide(IMAGE_SIZE, 2)) / FOCAL_LENGTH).T
        rays = camera.apply(np.column_stack([np.ones(4), -right, -down]))
        expected = origin + rays * (terrain_height - origin[2]) / rays[:, 2:]
        centers = pixels + rng.normal(0, 3, (4, 2))
        boxes, start = np.hstack([centers - 15, centers + 15]), time.process_time()
        try:
            ground = locator.locate_boxes(boxes, IMAGE_SIZE, stamp)
        except HrldetError:
            yield None
            continue
        rows, seconds = ground.is_located & (rays[:, 2] < 0), time.process_time() - start
        yield (ground.positions - expected)[rows, :2], ground.covariances[rows, :2, :2], seconds


def measure_coverage(scenario, flight_count, seed=0):
    rng = np.random.default_rng(seed)
    frames = [frame for _ in range(flight_count) for frame in simulate_flight(rng, scenario)]
    errors, covariances, seconds = zip(*filter(None, frames), strict=True)
    errors, covariances = np.concatenate(errors), np.concatenate(covariances)
    distances = np.einsum("ni,nij,nj->n", errors, np.linalg.inv(covariances), errors)
    return Result(
        np.mean(distances < CHI_SQUARED_95),
        len(seconds) / len(frames),
        np.median(np.linalg.norm(errors, axis=1)),
        1000 * np.median(seconds),
    )


def main(flight_count=300, seed=0):
    modes = "Straight, replay | Straight, live | Turning, replay | Turning, live"
    print(f"Coverage and median error\n| Sensors | Pose and gimbal rate, Hz | {modes} |")
    rates = ((30, 0, 0), (1, 0, 0), (30, 10, 0), (30, 10, 2), (30, 1, 0), (1, 10, 0), (1, 1, 0))
    results = []
    for sensors, (pose_rate, gimbal_rate, offset) in itertools.product(SENSORS, rates):
        row = [
            measure_coverage(
                Scenario(pose_rate, gimbal_rate, *flags, sensors, offset), flight_count, seed
            )
            for flags in itertools.product((False, True), repeat=2)
        ]
        results += row
        name = f"{pose_rate}, {gimbal_rate or 'fixed'}{' on its own clock' * bool(offset)}"
        cells = [f"{result.coverage:.1%}, {result.median_error:.1f} m" for result in row]
        print(f"| {' | '.join([sensors, name, *cells])} |", flush=True)
    print(f"Located: at least {min(result.located_fraction for result in results):.1%} of frames")
    print(f"CPU time: {np.median([result.milliseconds for result in results]):.2f} ms a frame")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
