"""A thermal model's accuracy on white-hot, black-hot and false-color versions of its images.

python benchmarks/polarity.py HIT_UAV/normal_xml [MODEL]

False-color images are also compressed as JPEG, which blurs their colors.
"""

import sys
from pathlib import Path

from camera_variants import THERMAL_VARIANTS, compress_image

import hrldet_ros
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.evaluation.matching import compute_threshold_metrics, match_detections
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import read_image

POLARITIES, JPEG_QUALITY = ("white-hot", "black-hot"), 90


def main(dataset_path: str, model: str = "hit-uav") -> None:
    detector, training_set = hrldet_ros.load(model), read_dataset(Path(dataset_path), "train")
    splits = {
        "val": read_dataset(Path(dataset_path), "val"),
        "held-out": training_set.select_groups(detector.spec.held_out),
    }
    for split, dataset in splits.items():
        for variant in THERMAL_VARIANTS if split == "val" else POLARITIES:
            images = (THERMAL_VARIANTS[variant](read_image(s.image)) for s in dataset.samples)
            if variant not in (*POLARITIES, "16-bit"):
                images = (compress_image(image, JPEG_QUALITY) for image in images)
            pairs = [(detector(i, 0.0), s) for i, s in zip(images, dataset.samples, strict=True)]
            metrics = compute_average_precision(pairs, dataset.labels)
            matches = [match_detections(*pair) for pair in pairs]
            metrics |= compute_threshold_metrics(matches, 0.3, None)
            cells = {key: metrics[key] for key in ("ap", "ap50", "precision", "recall")}
            cells |= {name: entry["ap50"] for name, entry in metrics["classes"].items()}
            print(split, variant, *(f"{key} {value:.3f}" for key, value in cells.items()), sep=", ")


if __name__ == "__main__":
    main(*sys.argv[1:])
