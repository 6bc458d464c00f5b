"""A second glimpse against plain regression and against more first glimpses, at equal time.

python benchmarks/second_glimpse.py VAL
"""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

from large_frames import Results
from measurement import print_row

import hrldet_ros
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.io.images import read_image

VARIANTS = (
    ("none", 130, 0), ("none", 160, 0), ("none", 130, 30),
    ("student", 130, 0), ("student", 160, 0), ("student", 130, 30), ("student", 100, 30),
)  # fmt: skip
"""`policy`, `glimpses` and `second_glimpses`. The policy `none` is plain regression."""


def main(dataset_path: Path) -> None:
    dataset, results = read_dataset(dataset_path, "val"), defaultdict(Results)
    detectors = {policy: hrldet_ros.load(policy=policy) for policy in ("none", "student")}
    for sample in dataset.samples:
        image = read_image(sample.image)
        for policy, glimpses, second_glimpses in VARIANTS:
            values = {"glimpses": glimpses, "second_glimpses": second_glimpses}
            config = detectors[policy].spec.search.with_changes("benchmark", **values)
            detect = partial(detectors[policy], conf=0.0, search_config=config)
            results[policy, glimpses, second_glimpses].run_detector(detect, [(sample, image)])
    columns = "Recall", "Precision", "AP", "AP50", "ms", "Nominal ms"
    print_row("policy", "glimpses", "second_glimpses", *columns)
    for variant, result in results.items():
        print_row(*variant, *result.format_cells(dataset.labels))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
