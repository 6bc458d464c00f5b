"""Print pip constraints that keep the system's torch, OpenCV and NumPy, such as a Jetson's.

Run it with the Python of a virtual environment that sees the system's packages. Without the
constraints, pip would shadow them with PyPI's builds, which lack GPU and GStreamer support.
"""

import importlib.metadata
import importlib.util
import sys
import sysconfig
from pathlib import Path

MIN_OPENCV_VERSION = (4, 8)
IS_JETSON = Path("/etc/nv_tegra_release").exists()


def get_version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def register_opencv():
    """Create the dist-info directory that apt's OpenCV lacks, so that pip sees it as installed."""
    if get_version("opencv-python") or not importlib.util.find_spec("cv2"):
        return
    import cv2

    version = cv2.__version__.partition("-")[0]
    if tuple(map(int, version.split(".")[:2])) >= MIN_OPENCV_VERSION:
        dist_info = Path(sysconfig.get_path("purelib"), f"opencv_python-{version}.dist-info")
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: opencv-python\nVersion: {version}\n"
        )
        importlib.invalidate_caches()
    elif IS_JETSON:
        sys.exit(f"OpenCV {version} is too old: sudo apt install nvidia-opencv libopencv-python")


def main():
    if IS_JETSON and not (get_version("torch") and get_version("torchvision")):
        sys.exit("Install NVIDIA's torch and torchvision first: see docs/jetson.md")
    register_opencv()
    for name in ("torch", "torchvision", "opencv-python"):
        if version := get_version(name):
            print(f"{name}=={version}")
    if (get_version("numpy") or "").startswith("1."):
        print("numpy<2")  # Extensions compiled against NumPy 1 crash under NumPy 2.


if __name__ == "__main__":
    main()
