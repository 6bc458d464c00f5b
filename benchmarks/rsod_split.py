"""Write RSOD without its duplicates, split 3:2, as a YOLO data set that both trainers can read.

python benchmarks/rsod_split.py RSOD OUT
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import yaml

from hrldet_ros.ops import boxes as bx

sys.path.append(str(Path(__file__).parents[1] / "training"))
from rsod import CLASS_NAMES, split_rsod


def main(rsod_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True)
    for split, dataset in zip(("train", "val"), split_rsod(rsod_directory), strict=True):
        (image_directory := output_directory / "images" / split).mkdir(parents=True)
        (label_directory := output_directory / "labels" / split).mkdir(parents=True)
        for sample in dataset.samples:
            shutil.copy(sample.image, image_directory)
            # Write the clipped boxes: Ultralytics drops an image whose boxes exceed its bounds.
            boxes = bx.to_cxcywh(sample.boxes) / np.tile(sample.size, 2)
            rows = np.column_stack([sample.classes, boxes])
            np.savetxt(label_directory / f"{sample.image.stem}.txt", rows, "%.6g")
    layout = {"train": "images/train", "val": "images/val", "names": CLASS_NAMES}
    (output_directory / "data.yaml").write_text(yaml.safe_dump(layout))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
