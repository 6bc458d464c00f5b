"""The recipe of the shipped selector. Run it whenever a shipped model or the library changes.

python training/default_library.py VISDRONE_TRAIN HIT_UAV/normal_xml OUT

VISDRONE_TRAIN has all 6,471 training images. Only videos that the models never saw are used.
The rewards include measured times, so run it on one idle core. Then copy OUT/selector.* to
hrldet_ros/weights/default/.
"""

import sys
from pathlib import Path

from visdrone import HELD_OUT_VIDEOS

from hrldet_ros.config.choices import RouterTraining
from hrldet_ros.config.library import Library
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.training.engine.loop import StageLimit
from hrldet_ros.training.router_training import select_held_out, train_router

SETTINGS = RouterTraining(reward="trc-pooled", price=0.2, views=1)
"""At this price, the router's mean time is near that of the `visdrone` entry. Resized views would
bias it toward the fast entries, because a thumbnail does not show a frame's resolution."""
STEP_COUNT = 300
SEEN_VIDEOS = (
    "0000037", "0000048", "0000071", "0000072", "0000102", "0000107", "0000134", "0000137",
    "0000150", "0000157", "0000171", "0000300",
)  # fmt: skip
"""Those of `HELD_OUT_VIDEOS` that have frames among the shipped `visdrone`'s 463 images."""


def main(daylight_path: Path, thermal_path: Path, output_directory: Path) -> None:
    library, daylight = Library.find("default"), read_dataset(daylight_path, "train")
    datasets = [
        daylight.select_groups(HELD_OUT_VIDEOS).exclude_groups(SEEN_VIDEOS),
        select_held_out(read_dataset(thermal_path, "train"), library),
    ]
    print(*(f"{len(dataset.samples)} images" for dataset in datasets), sep=", ")
    print(train_router(library, datasets, output_directory, StageLimit(steps=STEP_COUNT), SETTINGS))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
