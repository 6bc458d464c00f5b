"""The number of mapped objects against the true count, on simulated out-and-back surveys.

python benchmarks/merging.py cli SEED...        # A bag and stills through `hrldet detect`.
python benchmarks/merging.py synthetic SEED...  # Harder sites, with a synthetic detector.
"""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from measurement import HRLDET_COMMAND
from scipy.spatial.transform import Rotation

from hrldet_ros.config.choices import DEFAULT_CONF
from hrldet_ros.data import synthetic_flight
from hrldet_ros.io.bags.records import Message
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.image_messages import create_compressed_image_message
from hrldet_ros.io.messages import create_header, create_message, serialize_message

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
import drone_files
import survey_simulation as simulation

VIDEO_RATE, STILL_RATE = 10, 0.5
ERROR_MODELS = ("correlated", "independent")
SCENARIOS = {
    "town": {},
    "town, a constant bias per pass": {"error_model": "bias"},
    "town, 3 moving cars": {"moving_count": 3},
    "town, camera 40 degrees from nadir": {"pitch": 50},
    "town, return heading 180 degrees off": {"return_heading_error": 180},
    "identical cars": {"layout": "parking"},
    "identical cars, independent error": {"layout": "parking", "error_model": "independent"},
    "identical cars, 15% slope": {"layout": "parking", "ground_slope": 0.15},
    "featureless, scattered objects": {"layout": "water"},
    "featureless, 3 moving cars": {"layout": "water", "moving_count": 3},
    "featureless, identical cars": {"layout": "rows"},
}


def create_messages(frames: Iterable[simulation.SimulatedFrame]) -> Iterator[Message]:
    mount = Rotation.from_euler("xyz", synthetic_flight.MOUNT_RPY, degrees=True)
    for frame in frames:
        view, stamp = frame.view, frame.stamp
        camera, world = create_header(stamp, "camera"), create_header(stamp, "map")
        body = Rotation.from_matrix(view.rotation) * mount.inv()
        position = create_message("geometry_msgs/msg/Point", *view.position)
        orientation = create_message("geometry_msgs/msg/Quaternion", *body.as_quat())
        pose = create_message("geometry_msgs/msg/Pose", position, orientation)
        status = create_message("sensor_msgs/msg/NavSatStatus", 0, 1)
        fix = (status, *view.reference.to_geodetic(view.position[None])[0], 0.0, np.zeros(9), 0)
        matrix = view.intrinsics.matrix - 0.5 * np.outer((1, 1, 0), (0, 0, 1))
        matrices = matrix.ravel(), np.eye(3).ravel(), (matrix @ np.eye(3, 4)).ravel()
        roi = create_message("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False)
        info = (*view.intrinsics.image_size[::-1], "plumb_bob", np.zeros(5), *matrices, 0, 0, roi)
        for topic, fields in (
            (synthetic_flight.POSE, (world, pose)),
            (synthetic_flight.FIX, (world, *fix)),
            (synthetic_flight.INFO, (camera, *info)),
        ):
            message = create_message(topic.message_type, *fields)
            yield Message(topic.name, stamp, serialize_message(message))
        jpeg = cv2.imencode(".jpg", frame.image)[1].tobytes()
        data = create_compressed_image_message(jpeg, camera)
        yield Message(synthetic_flight.IMAGE.name, stamp, data)


def write_stills(directory: Path, frames: Iterable[simulation.SimulatedFrame]) -> None:
    for index, frame in enumerate(frames):
        flip = np.diag([1, -1, -1])
        north_east_down = np.eye(3)[[1, 0, 2]] * (1, 1, -1) @ frame.view.rotation @ flip
        angles = Rotation.from_matrix(north_east_down).as_euler("ZYX", degrees=True)
        camera = drone_files.Camera(
            *frame.view.position, tuple(angles), origin=synthetic_flight.ORIGIN
        )
        # The closest integer focal length; the simulated one is 19.5 mm.
        path = drone_files.write_still(
            directory / f"{index:04d}.jpg", camera, FocalLengthIn35mmFilm=20
        )
        with PIL.Image.open(path) as template:
            metadata = {key: template.info[key] for key in ("exif", "xmp")}
        PIL.Image.fromarray(frame.image[..., ::-1]).save(path, quality=95, **metadata)


def score_detect_command(survey: simulation.Survey, directory: Path) -> str:
    site, visible_ids = simulation.Site(survey.layout, survey.seed), set()

    def generate_frames() -> Iterator[simulation.SimulatedFrame]:
        for frame in simulation.simulate_frames(survey, site):
            is_inside = (frame.boxes[:, :2] > 0) & (frame.boxes[:, 2:] < survey.image_size)
            visible_ids.update(frame.indices[is_inside.all(1)].tolist())
            yield frame

    source, output_path = directory / "flight", directory / "objects.csv"
    command = [*HRLDET_COMMAND, "detect", source, "--map", output_path]
    if survey.frame_rate == VIDEO_RATE:
        write_bag(source, synthetic_flight.TOPICS, create_messages(generate_frames()))
        (params := directory / "params.yaml").write_text(
            f"/**:\n  ros__parameters:\n    mount_rpy: {list(synthetic_flight.MOUNT_RPY)}\n"
        )
        command += ["--params", params]
    else:
        write_stills(source, generate_frames())
    subprocess.run(command, check=True, capture_output=True)
    with output_path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    geodetic = np.array([(row["latitude"], row["longitude"]) for row in rows], float)
    positions, ground_truth = simulation.REFERENCE.to_local(geodetic), site.positions
    # Registration leaves the map shifted and slightly rotated.
    paired_rows, expected_rows = simulation.match_to_ground_truth(positions, ground_truth)
    transform = cv2.estimateAffine2D(
        positions[paired_rows], ground_truth[expected_rows], ransacReprojThreshold=1
    )[0]
    aligned = positions @ transform[:, :2].T + transform[:, 2]
    extents = (np.abs(aligned[:, None] - ground_truth) / (site.sizes / 2 + 0.5)).max(2)
    vehicles = np.where(extents.min(1) < 1, extents.argmin(1), -1)
    # A vehicle that is truncated in every frame is not scored, nor are its rows.
    is_scored = np.isin(vehicles, [-1, *visible_ids])
    is_confident = np.array([float(row["score"]) >= DEFAULT_CONF for row in rows])
    columns = [str(len(visible_ids))]
    for selected in (vehicles[is_scored], vehicles[is_scored & is_confident]):
        matched_count, false_count = len(visible_ids.intersection(selected)), np.sum(selected < 0)
        duplicate_count = len(selected) - matched_count - false_count
        columns.append(
            f"{len(selected)} ({len(selected) / len(visible_ids) - 1:+.1%}): "
            f"{duplicate_count}, {false_count}, {len(visible_ids) - matched_count}"
        )
    return " | ".join([*columns, str(sum(row["is_moving"] == "True" for row in rows))])


def measure_command(seeds: list[int]) -> None:
    print("source | error | seed | true | rows: duplicates, false alarms, missed | ", end="")
    print(f"the same for score >= {DEFAULT_CONF} | moving")
    for rate, error_model, seed in product((STILL_RATE, VIDEO_RATE), ERROR_MODELS, seeds):
        with tempfile.TemporaryDirectory() as directory:
            survey = simulation.Survey("town", seed, rate, error_model)
            result = score_detect_command(survey, Path(directory))
        source = "bag" if rate == VIDEO_RATE else "stills"
        print(f"{source} | {error_model} | {seed} | {result}", flush=True)


def measure_scenarios(seeds: list[int]) -> None:
    print("scenario | source | static/true (moving) per seed | worst | inside the 95% ellipse")
    for (name, fields), rate in product(SCENARIOS.items(), (STILL_RATE, VIDEO_RATE)):
        counts, errors, squared_errors = [], [], []
        for seed in seeds:
            survey = simulation.Survey(seed=seed, frame_rate=rate, **fields)
            objects, ground_truth = simulation.map_survey(survey)
            static = [map_object for map_object in objects if not map_object.is_moving]
            counts.append(f"{len(static)}/{len(ground_truth)} ({len(objects) - len(static)})")
            errors.append(len(static) / len(ground_truth) - 1)
            squared_errors.extend(simulation.compute_squared_errors(static, ground_truth))
        source = "video" if rate == VIDEO_RATE else "stills"
        coverage = np.mean(np.array(squared_errors) < 5.99)
        summary = f"{max(errors, key=abs):+.1%} | {coverage:.1%}"
        print(f"{name} | {source} | {', '.join(counts)} | {summary}", flush=True)


if __name__ == "__main__":
    {"cli": measure_command, "synthetic": measure_scenarios}[sys.argv[1]](
        [int(seed) for seed in sys.argv[2:]]
    )
