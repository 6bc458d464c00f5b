"""Detections at the default threshold in images that no shipped model was trained on.

python benchmarks/false_positives.py BRIGHTON_BEACH/images RSOD [MODEL]

The eight Brighton Beach stills are model-labelled as free of people and vehicles. RSOD's satellite
images of oil tanks and playgrounds may show a few real vehicles, so that count is an upper bound.
"""

import sys
from pathlib import Path

import hrldet_ros
from hrldet_ros.io.images import read_image

EMPTY_STILLS = [f"DJI_{number:04}.JPG" for number in (18, 19, 20, 21, 22, 23, 25, 29)]
PERSON_LABELS = ("pedestrian", "people")


def main(brighton_directory: str, rsod_directory: str, model: str = "visdrone") -> None:
    detector = hrldet_ros.load(model)
    image_sets = {
        "Brighton Beach": [Path(brighton_directory, name) for name in EMPTY_STILLS],
        "RSOD oil tanks": sorted(Path(rsod_directory).rglob("oiltank*.jpg")),
        "RSOD playgrounds": sorted(Path(rsod_directory).rglob("playground*.jpg")),
    }
    for name, paths in image_sets.items():
        labels = [label for path in paths for label in detector(read_image(path)).names]
        person_count = sum(label in PERSON_LABELS for label in labels)
        print(
            f"{name}, {len(paths)} images: {len(labels) / len(paths):.2f} detections per image, "
            f"{person_count / len(paths):.2f} of them people"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
