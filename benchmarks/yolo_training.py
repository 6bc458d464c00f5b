"""YOLO11n under Ultralytics' own trainer, as the peer for `hrldet train search`.

python benchmarks/yolo_training.py DATA_YAML OUT --size PIXELS [--imagenet] [--minutes 40]

It first times the trainer on every core, so keep the machine idle until it prints the number of
epochs that fit in `--minutes`. It then trains that many epochs with no time limit, and scores the
result on the `val` images with our metric. Image loading and scoring are outside the time budget.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torchvision.transforms import Normalize

from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.detectors.yolo import import_ultralytics_offline
from hrldet_ros.evaluation.precision import compute_average_precision
from hrldet_ros.io.images import read_image
from hrldet_ros.models.backbone import CHANNELS, MOBILENET_NAME
from hrldet_ros.structures.detections import MAX_THIRD_PARTY_DETECTIONS, Detections

BATCH_SIZE, WARM_UP_BATCHES, TIMED_BATCHES = 8, 4, 20


def create_network(class_count: int, imagenet: bool) -> nn.Module:
    """With `imagenet`, the pretrained backbone of our survey replaces layers 0 to 8."""
    from ultralytics.nn.modules import Conv
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml", nc=class_count, verbose=False)
    if imagenet:
        backbone = timm.create_model(MOBILENET_NAME, pretrained=True)
        normalize = Normalize(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
        stem = nn.Sequential(normalize, backbone.conv_stem, backbone.bn1, *backbone.blocks[:2])
        layers = [(-1, nn.Identity())] * 9
        # The neck reads layers 4 and 6, and layer 9 reads layer 8.
        stages = stem, *backbone.blocks[2:4]
        rows = zip((3, 5, 7), (-1, 3, 5), stages, CHANNELS, (128, 128, 256), strict=True)
        for index, input_index, stage, input_channels, output_channels in rows:
            layers[index] = (input_index, stage)
            layers[index + 1] = (-1, Conv(input_channels, output_channels))
        for index, (input_index, layer) in enumerate(layers):
            model.model[index] = wrapper = nn.Sequential(layer)
            wrapper.i, wrapper.f = index, input_index
        model.save = sorted({*model.save, 3, 5})
    return model


def create_trainer(settings: dict[str, Any], output_directory: Path, model: nn.Module) -> Any:
    """Return Ultralytics' trainer with validation, plots and checkpoints disabled."""
    from ultralytics.models.yolo.detect import DetectionTrainer

    class Trainer(DetectionTrainer):
        def validate(self):
            return {}, 0.0

        def final_eval(self):
            pass

        def save_model(self):
            return False

    defaults = {"model": "yolo11n.yaml", "device": "cpu", "amp": False, "cache": "ram"}
    defaults |= {"plots": False, "val": False}
    defaults |= {"project": str(output_directory.absolute()), "exist_ok": True}
    trainer = Trainer(overrides=defaults | settings)
    trainer.model = model
    return trainer


def train_network(
    options: argparse.Namespace,
    class_count: int,
    epochs: int,
    thread_count: int,
    on_batch_end: Callable[[Any], None] | None = None,
) -> nn.Module:
    settings = {"data": str(options.data), "imgsz": options.size, "epochs": epochs}
    settings |= {"batch": BATCH_SIZE, "nbs": BATCH_SIZE, "flipud": 0.5, "close_mosaic": epochs // 5}
    trainer = create_trainer(settings, options.out, create_network(class_count, options.imagenet))
    if on_batch_end:
        trainer.add_callback("on_train_batch_end", on_batch_end)
    torch.set_num_threads(thread_count)  # Ultralytics' default leaves one core idle.
    trainer.train()
    return trainer.ema.ema


def measure_batch_seconds(options: argparse.Namespace, class_count: int) -> float:
    end_times = []

    def record_end_time(_: Any) -> None:
        end_times.append(time.monotonic())
        if len(end_times) > WARM_UP_BATCHES + TIMED_BATCHES:
            raise StopIteration

    with suppress(StopIteration):
        train_network(options, class_count, 100, os.cpu_count(), record_end_time)
    return (end_times[-1] - end_times[WARM_UP_BATCHES]) / TIMED_BATCHES


def score_model(model: Any, dataset: Dataset, size: int) -> dict[str, Any]:
    """`model` is an `ultralytics.YOLO`."""
    pairs = []
    for sample in dataset.samples:
        image = read_image(sample.image)
        (result,) = model.predict(image, imgsz=size, conf=0.001, max_det=MAX_THIRD_PARTY_DETECTIONS)
        rows = result.boxes.data.numpy()
        detections = Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), dataset.labels)
        pairs.append((detections, sample))
    return compute_average_precision(pairs, dataset.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--imagenet", action="store_true")
    parser.add_argument("--minutes", type=float, default=40)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="after the timing")
    options = parser.parse_args()
    dataset = read_dataset(options.data, "train")
    class_count, batch_count = len(dataset.labels), math.ceil(len(dataset.samples) / BATCH_SIZE)
    with import_ultralytics_offline() as ultralytics:
        batch_seconds = measure_batch_seconds(options, class_count)
        epochs = math.ceil(60 * options.minutes / (batch_seconds * batch_count))
        print(f"{batch_seconds:.3f} s per batch: {epochs} epochs", flush=True)
        network = train_network(options, class_count, epochs, options.threads)
        torch.save(network.state_dict(), options.out / "peer.pt")
        model = ultralytics.YOLO("yolo11n.yaml")
        model.model = network
        metrics = score_model(model, read_dataset(options.data, "val"), options.size)
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
