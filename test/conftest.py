import os
import tarfile
from pathlib import Path

import generated_inputs
import pytest
from hypothesis import settings

import hrldet_ros
from hrldet_ros.cli.main import main
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.detectors.yolo import import_ultralytics_offline
from hrldet_ros.io.images import read_image

os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
WORKER_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
RUN_ID = os.getppid() if IS_WORKER else os.getpid()
os.environ["ROS_DOMAIN_ID"] = str(1 + (RUN_ID + WORKER_INDEX) % 49)
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:  # poll() overflows above 24 days.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("deep", deadline=None, max_examples=400, phases=["generate"])
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def export_cache(tmp_path_factory):
    """One cache for all workers of a run."""
    directory = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "HRLDET_CACHE", str((directory.parent if IS_WORKER else directory) / "cache")
    )


@pytest.fixture(scope="session")
def release_files(tmp_path_factory):
    """The directory of files that release 0.3.0 wrote: see fixtures/generate_release_0_3_0.py."""
    directory = tmp_path_factory.mktemp("release_0_3_0")
    with tarfile.open(Path(__file__).parent / "fixtures/release_0_3_0.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def data_directory():
    """Public data that may not be redistributed. Only accuracy and real-file tests use it."""
    directory = Path(os.environ.get("HRLDET_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip(f"the public test data is not at {directory}; set HRLDET_DATA")
    return directory


@pytest.fixture(scope="session")
def validation_set(data_directory):
    return read_dataset(data_directory / "visdrone", "val")


@pytest.fixture(scope="session")
def real_image(validation_set):
    return read_image(validation_set.samples[0].image)


@pytest.fixture(scope="session")
def real_thermal_image(data_directory):
    return read_image(data_directory / "samples/hit-uav/JPEGImages/0_100_30_0_03306.jpg")


@pytest.fixture(scope="session")
def aerial_image():
    """A generated 1280x720 frame in which the default model detects vehicles."""
    return SyntheticScene().render_view(0.5).image


@pytest.fixture(scope="session")
def thermal_image():
    """A generated 640x512 white-hot frame."""
    return generated_inputs.create_thermal_image()


@pytest.fixture(scope="session")
def sequence_directory(tmp_path_factory):
    """Twelve consecutive generated frames, in VisDrone-MOT's layout."""
    return generated_inputs.write_sequence(tmp_path_factory.mktemp("mot"))


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    """Five generated images in VisDrone's layout, four with an ignored region."""
    return generated_inputs.write_dataset(tmp_path_factory.mktemp("small_dataset"))


@pytest.fixture(scope="session")
def detector():
    return hrldet_ros.load(runtime="onnx-int8")


@pytest.fixture(scope="session")
def fp32_detector():
    """In full precision, to compare other runtimes with."""
    return hrldet_ros.load(runtime="onnx")


@pytest.fixture(scope="session")
def router():
    return hrldet_ros.load_library(runtime="onnx-int8")


@pytest.fixture
def run_cli(capsys):
    """Runs the command, checks its exit status, and returns all that it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert ended.value.code == status, printed
        return printed

    return run


@pytest.fixture
def harness(detector):
    """Asking for `detector` fills the export cache before any node starts."""
    pytest.importorskip("rclpy")
    from ros_harness import RosTestHarness

    harness = RosTestHarness()
    yield harness
    harness.close()


@pytest.fixture
def ultralytics():
    try:
        with import_ultralytics_offline() as package:
            return package
    except ImportError:
        pytest.skip("Ultralytics is not installed")
