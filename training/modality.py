"""The recipe of the shipped modality classifier. Run it again to resume.

python training/modality.py VISDRONE_TRAIN BACKGROUND HIT_UAV/normal_xml OUT

Then copy OUT/modality.safetensors to hrldet_ros/weights/default/. Both classes get the same changes
of tone, resolution and compression, so that only content and false color distinguish them.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn import functional as F
from visdrone import HELD_OUT_VIDEOS, SYNTHETIC_VIEW_COUNT, VALIDATION_VIDEOS

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.memory import configure_allocator
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.selector_directory import MODALITY_WEIGHTS_PATH
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.io.images import list_files, read_image
from hrldet_ros.models.selector import ModalityClassifier
from hrldet_ros.models.storage import save_weights
from hrldet_ros.ops.image_transforms import create_thumbnail, to_grayscale
from hrldet_ros.ops.palettes import create_palettes, interpolate_palette
from hrldet_ros.training.engine.loop import StageLimit, TrainingLoop
from hrldet_ros.training.engine.optimizer import Optimizer, prepare_convolutions

STEP_COUNT, BATCH_SIZE, STORED_WIDTH = 4500, 48, 640
Generator = np.random.Generator


def shrink_image(image: Image, index: int) -> Image:
    """Every other image is not low-pass filtered, as in the thumbnail of a large frame."""
    scale, method = STORED_WIDTH / image.shape[1], (cv2.INTER_AREA, cv2.INTER_LINEAR)[index % 2]
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=method)


def crop_randomly(image: Image, rng: Generator) -> Image:
    if rng.random() < 0.25:
        return image[:, :: rng.choice([1, -1])].copy()
    size = np.array(image.shape[:2])
    crop_size = (size * min(1, rng.uniform(0.35, 1.3)) * rng.uniform(0.8, 1, 2)).astype(int)
    top, left = rng.integers(0, size - crop_size + 1)
    crop = image[top : top + crop_size[0], left : left + crop_size[1]]
    scale = min(1, rng.uniform(0.4, 1.4))
    crop = cv2.resize(crop, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.transpose(crop) if rng.random() < 0.15 else cv2.flip(crop, rng.choice([1, 1, 0]))


def change_tone(image: Image, rng: Generator) -> Image:
    """A camera's gain control, sharpening or blur."""
    if rng.random() < 0.2:
        return image
    levels, sample = np.arange(256.0), image[::8, ::8]
    if (choice := rng.random()) < 0.25:  # Like the tone mapping of a 16-bit frame.
        levels = np.interp(levels, np.percentile(sample, (1, 99)) + np.array([0, 1]), (0, 255))
    elif choice < 0.35:
        levels = 255 * np.bincount(sample.ravel(), minlength=256).cumsum() / sample.size
    if rng.random() < 0.6:
        levels = 255 * (levels / 255) ** np.exp(rng.uniform(-0.5, 0.5))
        levels = levels * np.exp(rng.uniform(-0.6, 0.2)) + rng.uniform(-10, 25)
    image = cv2.LUT(image, levels.clip(0, 255).astype(np.uint8))
    if rng.random() < 0.3:
        weight = rng.uniform(-1, 1.5)
        image = cv2.addWeighted(image, 1 + weight, cv2.blur(image, (3, 3)), -weight, 0)
    return image


def sample_palette(rng: Generator, allows_random: bool) -> Array:
    if allows_random and rng.random() < 0.35:
        count = rng.integers(4, 9)
        hues = rng.uniform(0, 180) + rng.choice([-1, 1]) * rng.uniform(15, 45, count).cumsum()
        hsv = np.c_[hues % 180, rng.uniform(170, 255, count), rng.uniform(140, 255, count)]
        colors = cv2.cvtColor(hsv[None].astype(np.uint8), cv2.COLOR_HSV2BGR)[0]
        return interpolate_palette(np.array([[0] * 3, *colors, [255] * 3])[rng.integers(2) :])
    palettes = list(create_palettes().values())
    return palettes[rng.integers(len(palettes))]


def create_thermal_view(gray: Image, rng: Generator, is_real: bool) -> Image:
    """False color on a visible-light image stands in for the scenes of other thermal cameras."""
    gray = change_tone(crop_randomly(gray, rng), rng)
    gray = ~gray if rng.random() < 0.35 else gray
    if is_real and rng.random() < 0.85:
        return cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR)
    return cv2.applyColorMap(gray, np.ascontiguousarray(sample_palette(rng, is_real)[:, None]))


def create_visible_view(image: Image, rng: Generator) -> Image:
    image = crop_randomly(image, rng)
    if (choice := rng.random()) < 0.5:
        image = to_grayscale(image)
    elif choice < 0.7:  # A monochrome sensor with another spectral response.
        image = cv2.transform(image, np.tile(rng.dirichlet(np.ones(3)), (3, 1)))
    elif choice < 0.85:
        saturation, balance = rng.uniform(0.5, 1.8), np.diag(np.exp(rng.uniform(-0.2, 0.2, 3)))
        image = cv2.transform(image, balance @ (saturation * np.eye(3) + (1 - saturation) / 3))
    image = change_tone(image, rng)
    return cv2.convertScaleAbs(image, alpha=rng.uniform(0.15, 0.6)) if rng.random() < 0.1 else image


def add_camera_artifacts(image: Image, rng: Generator) -> Image:
    """The thumbnail, after a text overlay, a border, JPEG compression and noise."""
    if rng.random() < 0.15:
        origin = [int(rng.uniform(0, side)) for side in image.shape[1::-1]]
        color = [(255, 255, 255), (0, 255, 0), (0, 0, 255)][rng.integers(3)]
        cv2.putText(image, f"ALT {rng.uniform(0, 999):.2f}", origin, 0, rng.uniform(0.3, 1), color)
    if rng.random() < 0.12:
        rows, columns = (image.shape[:2] * rng.uniform(-0.1, 0.22, 2).clip(0)).astype(int)
        color = [int(rng.choice([0, 255]))] * 3
        image = cv2.copyMakeBorder(image, rows, rows, columns, columns, 0, value=color)
    if rng.random() < 0.3:
        options = cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 95))
        image = cv2.imdecode(cv2.imencode(".jpg", image, options)[1], cv2.IMREAD_COLOR)
    image = create_thumbnail(image)
    if rng.random() < 0.2:
        noise = rng.standard_normal((*image.shape[:2], 1), np.float32) * rng.uniform(1, 7)
        image = (image + noise).clip(0, 255).astype(np.uint8)
    return image


def sample_view(
    visible: Sequence[Image], thermal: Sequence[Image], is_thermal: bool, rng: Generator
) -> Image:
    image = visible[rng.integers(len(visible))]
    if not is_thermal:
        view = create_visible_view(image, rng)
    elif rng.random() < 0.04:
        view = create_thermal_view(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), rng, is_real=False)
    else:
        view = create_thermal_view(thermal[rng.integers(len(thermal))], rng, is_real=True)
    return add_camera_artifacts(view, rng)


def main(
    visible_path: Path, tile_directory: Path, thermal_path: Path, output_directory: Path
) -> None:
    configure_allocator()
    dataset = read_dataset(visible_path, "train")
    samples = dataset.exclude_groups(VALIDATION_VIDEOS + HELD_OUT_VIDEOS).samples[::2]
    paths = [*(sample.image for sample in samples), *list_files(tile_directory)]
    visible = [shrink_image(read_image(path), index) for index, path in enumerate(paths)]
    for seed in range(1, SYNTHETIC_VIEW_COUNT + 1):
        visible.append(shrink_image(SyntheticScene(seed).render_view(0.5).image, seed))
    held_out = ModelDirectory.find("hit-uav").spec.held_out
    samples = read_dataset(thermal_path, "train").exclude_groups(held_out).samples
    thermal = [read_image(sample.image)[..., 0].copy() for sample in samples]

    torch.manual_seed(0)
    classifier, labels = ModalityClassifier(imagenet=True), torch.arange(BATCH_SIZE) % 2
    prepare_convolutions(classifier.train(), torch.device("cpu"))
    optimizer = Optimizer(classifier, rate=1.5e-3, weight_decay=0.05)
    parts = {"classifier": classifier, "optimiser": optimizer}
    loop = TrainingLoop(output_directory / "modality.pt", StageLimit(steps=STEP_COUNT), parts, 0)
    for progress in loop:
        rng = np.random.default_rng(loop.step)
        pixels = np.stack([sample_view(visible, thermal, label, rng) for label in labels.tolist()])
        logits = classifier(torch.from_numpy(pixels))[0][:, 0]
        loss = F.binary_cross_entropy_with_logits(logits, labels.float())
        optimizer.minimize_at_progress(loss, progress)
        loop.log(loss=loss, accuracy=((logits > 0) == labels).float().mean())
    save_weights(classifier, output_directory / MODALITY_WEIGHTS_PATH.name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
