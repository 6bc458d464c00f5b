"""The wheel, and installation on top of the system's torch and OpenCV."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import cv2

ROOT = Path(__file__).parents[2]
JETSON_TORCH = "2.5.0a0+872d972.nv24.8"


def test_wheel_detects_outside_the_checkout_and_without_ros(detector, aerial_image, tmp_path):
    cv2.imwrite(str(image_path := tmp_path / "frame.png"), aerial_image)
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "demo_output")
    shutil.copytree(ROOT, source, ignore=ignored)
    build_code = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build_code], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    code = (
        "import sys; sys.modules['rclpy'] = None; import hrldet_ros.cli.main as cli; "
        "assert 'site' in cli.__file__.split('/'); cli.main()"
    )
    arguments = ["detect", image_path, "--runtime", "onnx-int8", "--out", "-"]
    line = subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path / "site")
    labels = [detection["label"] for detection in json.loads(line)["detections"]]
    assert labels and labels == detector(aerial_image).names
    package_files = {path.relative_to(source) for path in source.glob("hrldet_ros/**/*.*")}
    assert not [path for path in package_files if not (tmp_path / "site" / path).exists()]


def test_constraints_keep_the_systems_torch_opencv_and_numpy(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    system_directory = tmp_path / "system"
    for name, version in (("torch", JETSON_TORCH), ("numpy", "1.21.5")):
        (metadata_directory := system_directory / f"{name}-{version}.dist-info").mkdir(parents=True)
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (system_directory / "cv2.py").write_text("__version__ = '4.8.0'\n")
    command = [tmp_path / "env/bin/python", ROOT / "tools/keep_system.py"]
    for _ in range(2):
        output = subprocess.check_output(
            command, env={"PYTHONPATH": str(system_directory)}, text=True
        )
        assert output.split() == [f"torch=={JETSON_TORCH}", "opencv-python==4.8.0", "numpy<2"]
