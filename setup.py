"""Metadata lives here, not in pyproject.toml, because Humble's colcon reads only this file."""

import sys
from glob import glob

from setuptools import find_packages, setup

NAME = "hrldet_ros"
NOT_JETSON = "'tegra' not in platform_release"  # There they are NVIDIA's: see docs/jetson.md.

# An upper bound in python_requires would not name the remedy, and uv ignores it.
if sys.version_info >= (3, 15):
    sys.exit(
        f"error: {NAME} needs Python 3.10 to 3.14: ONNX Runtime has no build for a later one.\n"
        "Run `make setup`, which finds or downloads Python 3.14, or:\n"
        "  python3.14 -m venv .venv && .venv/bin/pip install ."
    )

setup(
    name=NAME,
    version="0.4.0",
    description="Finds tiny objects in large drone frames on a small computer, in ROS 2",
    license="Apache-2.0",
    python_requires=">=3.10,<3.15",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={
        NAME: [
            "py.typed",
            "weights/*/*",
            "evaluation/*.html",
            "pipeline/maps/templates/*",
            "ros/*.xml",
        ]
    },
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/launch", glob("launch/*.launch.py")),
        (f"share/{NAME}/config", glob("config/*")),
    ],
    install_requires=[
        "av>=17",
        "backports.zstd; python_version < '3.14'",
        "faster-coco-eval>=1.6.6",
        "jinja2>=3",
        "lap>=0.5.12",
        "lz4",
        "matplotlib>=3.6",
        "mcap>=1.6",
        "numpy>=1.24",
        "onnx>=1.16",
        "onnxruntime>=1.18",
        f"opencv-python>=4.8; {NOT_JETSON}",
        "pi-heif>=1.4",
        "pillow>=11.3",
        "platformdirs>=3",
        "pydantic>=2.7",
        "pymap3d>=3",
        "pytransform3d>=4",
        "pyyaml>=5.4",
        "rawpy>=0.27",
        "rich>=13",
        "rosbags>=0.11.9",
        "safetensors>=0.4",
        "scipy>=1.10",
        "tensorboardX>=2.6",
        "timm>=1.0.9",
        f"torch>=2.6; {NOT_JETSON}",
        "torchdiffeq>=0.2.4",
        "tqdm>=4.64",
        "typer>=0.19",
    ],
    extras_require={
        "ultralytics": ["ultralytics>=8.4.190"],
        "detr": ["transformers>=4.45"],
        "dem": ["rasterio>=1.4"],
        "cluster": ["distributed"],
        "dev": [
            "distributed",
            "hypothesis",
            "import-linter",
            "mypy",
            "playwright",
            "pycocotools",
            "pytest",
            "pytest-xdist",
            "rasterio",
            "setuptools>=70.1",
            "ruff",
            "tensorboard",
            "transformers",
            "types-PyYAML",
            "types-tqdm",
            "ultralytics",
        ],
        "bench": ["nncf", "openvino", "sahi", "trackeval", "ultralytics"],
    },
    entry_points={
        "console_scripts": [
            f"hrldet = {NAME}.cli.main:main",
            f"router_node = {NAME}.ros.router_node:main",
            f"search_node = {NAME}.ros.search_node:main",
        ],
    },
)
