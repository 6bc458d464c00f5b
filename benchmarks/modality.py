"""How often the default router sends a still to the wrong camera's model.

python benchmarks/modality.py VISDRONE_VAL VISDRONE_TRAIN HIT_UAV/normal_xml

VISDRONE_TRAIN has all training images; its held-out videos add night scenes. Each variant is scored
as it is, and after resizing to one of `SIZES` and JPEG compression.
"""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
from camera_variants import THERMAL_VARIANTS, VISIBLE_VARIANTS, Transform, compress_image
from measurement import print_row

import hrldet_ros
from hrldet_ros.common.arrays import Image
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.io.images import read_image
from hrldet_ros.routing.modality import list_modalities
from hrldet_ros.routing.router import Router

sys.path.append(str(Path(__file__).parents[1] / "training"))
from visdrone import HELD_OUT_VIDEOS

SIZES, JPEG_QUALITY = ((320, 256), (640, 512), (1280, 720), (960, 540)), 60
NIGHT_MEAN_VALUE = 60


def find_modality(router: Router, image: Image) -> tuple[str, bool]:
    """The modality of the entry that takes `image`, and whether both were run to decide it."""
    modalities = list_modalities(router.compute_thermal_logit(image))
    if len(modalities) == 1:
        return modalities[0], False
    name = router(image).detector
    return next(entry.modality for entry in router.detectors if entry.name == name), True


def print_errors(
    title: str,
    router: Router,
    samples: Sequence[Sample],
    variants: Mapping[str, Transform],
    expected: str,
) -> None:
    errors, uncertain, night_count = Counter[str](), Counter[str](), 0
    for index, sample in enumerate(samples):
        original = read_image(sample.image)
        night_count += original[::8, ::8].mean() < NIGHT_MEAN_VALUE
        for name, transform in variants.items():
            image = transform(original)
            resized = cv2.resize(image, SIZES[index % len(SIZES)], interpolation=cv2.INTER_AREA)
            for view in (image, compress_image(resized, JPEG_QUALITY)):
                modality, ran_both = find_modality(router, view)
                errors[name] += modality != expected
                uncertain[name] += ran_both
    print(f"{title}: {len(samples)} images, of which {night_count} are dark")
    for name in variants:
        print_row(name, 2 * len(samples), errors[name], uncertain[name])


def main(visible_path: Path, training_path: Path, thermal_path: Path) -> None:
    router, held_out = hrldet_ros.load_library(), ModelDirectory.find("hit-uav").spec.held_out
    print_row("Variant", "Stills", "Wrong model", "Ran both")
    visible = read_dataset(visible_path, "val").samples
    print_errors("VisDrone val", router, visible, VISIBLE_VARIANTS, "visible")
    visible = read_dataset(training_path, "train").select_groups(HELD_OUT_VIDEOS).samples
    print_errors("VisDrone, held-out videos", router, visible, VISIBLE_VARIANTS, "visible")
    thermal = read_dataset(thermal_path, "train").select_groups(held_out).samples
    print_errors("HIT-UAV, held-out flights", router, thermal, THERMAL_VARIANTS, "thermal")
    for split in ("val", "test"):
        thermal = read_dataset(thermal_path, split).samples
        print_errors(f"HIT-UAV {split}", router, thermal, THERMAL_VARIANTS, "thermal")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
