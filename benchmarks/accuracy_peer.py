"""Train the accuracy peer: YOLO11n with an ImageNet backbone, under Ultralytics' own trainer.

python benchmarks/accuracy_peer.py VISDRONE_TRAIN OUT --minutes N [--device cuda --batch 128]

It trains on tiles, which are sampled as our survey's crops are: mostly near objects, and weighted
toward rare classes. The trainer's mosaic and scale augmentations then cover frame widths of 560 to
1,680 pixels. As for our models, videos that also occur in the validation set are excluded. The
weights are written to OUT/peer.pt.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from yolo_training import create_network, create_trainer

from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.detectors.yolo import import_ultralytics_offline
from hrldet_ros.io.images import read_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import PADDING_VALUE
from hrldet_ros.training.data.image_store import compute_class_weights

sys.path.append(str(Path(__file__).parents[1] / "training"))
from visdrone import VALIDATION_VIDEOS

FRAME_WIDTH, TILE_SIDE, TILES_PER_IMAGE = 1120, 320, 8
MOSAIC_FRACTION = 0.85  # Of the time limit.
FULL_CHROMA = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444
JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 98, *FULL_CHROMA)


def write_tile_dataset(dataset: Dataset, directory: Path) -> Path:
    """Return the path of its data.yaml. Ignored regions are filled, since YOLO labels have none."""
    class_weights = compute_class_weights(dataset)
    image_weights = np.sqrt([class_weights[sample.classes].sum() + 1 for sample in dataset.samples])
    tile_counts = np.ceil(TILES_PER_IMAGE * image_weights / image_weights.mean()).astype(int)
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True, exist_ok=True)

    def write_tiles(index: int) -> None:
        sample, rng = dataset.samples[index], np.random.default_rng(index)
        image, scale = read_image(sample.image), FRAME_WIDTH / max(sample.size)
        for x1, y1, x2, y2 in sample.ignored.astype(int):
            image[y1:y2, x1:x2] = PADDING_VALUE
        image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        boxes, size = scale * sample.boxes, image.shape[1::-1]
        box_weights = class_weights[sample.classes]
        for tile_index in range(tile_counts[index]):
            center = rng.uniform(0, size)
            if len(boxes) and rng.random() > 0.25:
                center = bx.get_centers(rng.choice(boxes, p=box_weights / box_weights.sum()))
                center = center + rng.uniform(-0.4, 0.4, 2) * TILE_SIDE
            x, y = np.clip(center - TILE_SIDE / 2, 0, np.subtract(size, TILE_SIDE)).astype(int)
            clipped = bx.clip_boxes(boxes - [x, y, x, y], TILE_SIDE, TILE_SIDE)
            is_kept = bx.compute_areas(clipped) > 0.4 * bx.compute_areas(boxes)
            rows = np.column_stack([sample.classes, bx.to_cxcywh(clipped) / TILE_SIDE])[is_kept]
            name = f"{sample.image.stem}_{tile_index}"
            tile = image[y : y + TILE_SIDE, x : x + TILE_SIDE]
            cv2.imwrite(directory / f"images/{name}.jpg", tile, JPEG_OPTIONS)
            np.savetxt(directory / f"labels/{name}.txt", rows, "%g")

    with ThreadPoolExecutor(os.cpu_count()) as executor:
        list(executor.map(write_tiles, range(len(tile_counts))))
    (directory / "unused_val.txt").write_text(str(next((directory / "images").iterdir())))
    layout = {"path": str(directory), "train": "images", "val": "unused_val.txt"}
    (data_yaml := directory / "data.yaml").write_text(
        json.dumps(layout | {"names": dataset.labels})
    )
    return data_yaml


def train_peer(data_yaml: Path, class_count: int, options: argparse.Namespace) -> None:
    device, batch_size, step_count = options.device, options.batch, 0
    settings = {"data": str(data_yaml), "imgsz": TILE_SIDE, "time": options.minutes / 60}
    settings |= {"batch": batch_size, "nbs": batch_size, "optimizer": "AdamW", "momentum": 0.9}
    settings |= {"lr0": 0.002, "warmup_epochs": 0.5, "warmup_bias_lr": 0.0, "close_mosaic": 0}
    settings |= {"device": device, "amp": device != "cpu"}
    settings |= {"cache": False, "workers": max(1, os.cpu_count() - 4)}

    def close_mosaic_when_due(trainer) -> None:
        """A time limit keeps changing the epoch count, so a fixed `close_mosaic` can be skipped."""
        epoch_fraction = (trainer.epoch + 0.5) / trainer.epochs
        if epoch_fraction > MOSAIC_FRACTION and not trainer.args.close_mosaic:
            trainer.args.close_mosaic = trainer.epochs - trainer.epoch

    def count_step(_) -> None:
        nonlocal step_count
        step_count += 1

    # The AMP check would download a model.
    with (
        import_ultralytics_offline(),
        mock.patch("ultralytics.engine.trainer.check_amp", lambda _: True),
    ):
        trainer = create_trainer(settings, options.out, create_network(class_count, imagenet=True))
        trainer.add_callback("on_train_epoch_start", close_mosaic_when_due)
        trainer.add_callback("on_train_batch_end", count_step)
        torch.set_num_threads(os.cpu_count())
        trainer.train()
    torch.save(trainer.ema.ema.cpu().state_dict(), options.out / "peer.pt")
    pixel_count = step_count * batch_size * TILE_SIDE**2
    print(f"{step_count} steps, {pixel_count / 1e9:.1f} billion input pixels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=16)
    options = parser.parse_args()
    dataset = read_dataset(options.data, "train").exclude_groups(VALIDATION_VIDEOS)
    data_yaml = write_tile_dataset(dataset, options.out.absolute() / "tiles")
    train_peer(data_yaml, len(dataset.labels), options)


if __name__ == "__main__":
    main()
