"""Cached outputs of the shipped model's survey and glimpse, to train and score agents and heads."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.model_directory import ModelDirectory, ModelSpec
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.detectors.search.detector import SearchDetector
from hrldet_ros.evaluation.accumulator import MetricsAccumulator
from hrldet_ros.evaluation.ground_truth import read_dataset_labels
from hrldet_ros.evaluation.modes import FrameResult
from hrldet_ros.io.images import read_image
from hrldet_ros.models.glimpse import Observation
from hrldet_ros.models.planner import compute_default_outputs
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.ops import image_transforms
from hrldet_ros.runtime.selection import RUNTIMES
from hrldet_ros.runtime.stages import Stage, Stages, open_stages
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.structures.detections import Detections
from hrldet_ros.structures.frame import Frame
from hrldet_ros.training.data.proposals import PROPOSALS_PER_IMAGE, ProposalSampler
from hrldet_ros.training.trainers.agent import SampleObservations

IMAGES_PER_BATCH = 10


def find_base_model() -> ModelDirectory:
    """Return `visdrone` with no zoom, up to 150 glimpses and up to 5 search steps."""
    shipped = ModelDirectory.find("visdrone")
    model = shipped.with_search_settings(survey_size=960, zooms=0, glimpses=150, price=0)
    return ModelDirectory(model.path, model.spec.with_changes("the benchmark", max_steps=5))


def create_detector(
    spec: ModelSpec, survey_outputs: Sequence[Array], search: Stage
) -> SearchDetector:
    """Return a detector for the one image whose cached `survey_outputs` are given."""
    return SearchDetector("frozen", spec, Stages(lambda _: survey_outputs, search, "torch"))


class TrainingObservations:
    """Observations of proposals in `image_count` training images, divided among `jitters`."""

    @torch.no_grad()
    def __init__(self, dataset_path: Path, jitters: Sequence[float], image_count: int) -> None:
        model = SearchModel.load(find_base_model())
        dataset = read_dataset(dataset_path, "train").exclude_groups(model.spec.held_out)
        torch.manual_seed(0)
        sampler, batches = ProposalSampler(model, dataset, torch.device("cpu")), []
        for jitter in jitters:
            for _ in range(image_count // len(jitters) // IMAGES_PER_BATCH):
                sampler.refresh(IMAGES_PER_BATCH)
                batch = sampler.sample_batch(IMAGES_PER_BATCH, jitter)
                observation = model.glimpse.compute_observation(batch.pixels, batch.proposals)
                batches.append((*observation, batch.labels, batch.classes))
        self._columns = [torch.cat(column) for column in zip(*batches, strict=True)]

    def sample_batch(
        self, size: int, rng: np.random.Generator
    ) -> tuple[Observation, Tensor, Tensor]:
        """Return `size` observations, their target boxes, and their classes (-1 if unmatched)."""
        rows = torch.from_numpy(rng.integers(len(self._columns[0]), size=size))
        *fields, target_boxes, classes = (column[rows] for column in self._columns)
        return Observation(*fields), target_boxes, classes

    def create_agent_sampler(self, seed: int) -> SampleObservations:
        """The sampler ignores the requested jitter, since the cached proposals have their own."""
        rng = np.random.default_rng(seed)

        def sample_observations(image_count: int, _: float) -> tuple[Observation, Tensor, Tensor]:
            observation, boxes, classes = self.sample_batch(PROPOSALS_PER_IMAGE * image_count, rng)
            return observation, boxes, classes >= 0

        return sample_observations


class ValidationSet:
    """The decoded validation images, and the shipped survey network to run on them."""

    def __init__(self, dataset_path: Path) -> None:
        self._dataset = read_dataset(dataset_path, "val")
        self.images = [read_image(sample.image) for sample in self._dataset.samples]
        stages = open_stages(find_base_model(), RUNTIMES["onnx"], ThreadAllocation(1), True)
        self._survey = stages.survey

    def run_surveys(self, survey_size: int) -> list[tuple[Array, Array, Array]]:
        """The planner's outputs get their defaults, since they apply only to the shipped heads."""
        outputs = []
        for image in self.images:
            pixels = image_transforms.resize_for_survey(image, survey_size)
            boxes, scores = self._survey(pixels[None])[:2]
            planner_outputs = compute_default_outputs(torch.from_numpy(scores).amax(2, True))
            outputs.append((boxes, scores, planner_outputs.numpy()))
        return outputs

    def compute_metrics(self, detect: Callable[[int, Image], Detections]) -> dict[str, Any]:
        """`detect(index, image)` must apply no score threshold."""
        accumulator = MetricsAccumulator(read_dataset_labels(self._dataset), 0.3)
        for index, sample in enumerate(self._dataset.samples):
            detections = detect(index, self.images[index])
            frame = Frame(index, None, file=sample.image)
            accumulator.add_result(FrameResult(frame, detections, detections, 0.0))
        return accumulator.compute_metrics()
