"""Stage 5: regress the planner on the measured gain of every zoom and glimpse.

The choices in one frame do not affect the next frame, so this is a contextual bandit.
"""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.detectors.search import proposals
from hrldet_ros.detectors.search.pipeline import SearchPipeline
from hrldet_ros.detectors.search.scores import fuse_scores, scale_survey_scores
from hrldet_ros.detectors.search.zoom import ZoomGrid
from hrldet_ros.models.planner import Planner
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import compute_survey_scale
from hrldet_ros.runtime.torch_backend import TorchStage
from hrldet_ros.structures.profiling import FrameProfile
from hrldet_ros.training.data.image_store import compute_class_weights, iterate_images
from hrldet_ros.training.engine.loop import StageLimit, TrainingLoop
from hrldet_ros.training.engine.optimizer import Optimizer
from hrldet_ros.training.rl.utility import compute_box_utility

_LEARNING_RATE, _UPDATES_PER_STEP, _BATCH_SIZE = 5e-3, 4, 6
_MAX_IMAGES, _MAX_PROPOSALS = 1000, 200


class _ProposalUtilities(NamedTuple):
    """Every proposal of one survey, evaluated with and without its glimpse."""

    boxes: Array
    sizes: Array
    """(N, 2) in the survey's input pixels."""
    scores: Array
    fused_scores: Array
    """(N,) the highest class score after the glimpse."""
    without_glimpse: Array
    """(N,) from `compute_box_utility`."""
    with_glimpse: Array


class _Example(NamedTuple):
    """Inputs and targets for one image's proposals: at the survey's scale, then at the zoom's."""

    sizes: Tensor
    scores: Tensor
    fused_scores: Tensor
    glimpse_gains: Tensor
    in_columns: Tensor
    in_rows: Tensor
    """From `ZoomGrid.compute_containment`, for the proposals at the survey's scale."""
    zoom_gains: Tensor
    """(rows, columns) of the grid of windows."""


class _ExampleBuilder:
    def __init__(self, model: SearchModel, dataset: Dataset, device: torch.device) -> None:
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        survey, search = map(TorchStage, model.create_stages(model.spec.search.policy))
        self._survey, self._size, self._device = survey, model.spec.search.survey_size, device
        self._pipeline = SearchPipeline(survey, survey, search, model.spec.glimpse_side)
        self._weights = np.sqrt(compute_class_weights(dataset))

    def create_example(self, sample: Sample, image: Image) -> _Example:
        """One pass over the whole frame at the zoom's scale approximates all its zoom windows."""
        levels = [self._evaluate_proposals(sample, image, self._size)]
        containment, zoom_gains = (np.zeros((1, 0)),) * 2, np.zeros((1, 1))
        if grid := ZoomGrid.from_frame_size(*sample.size, self._size):
            zoomed_size = round(grid.scale * max(sample.size))
            levels.append(self._evaluate_proposals(sample, image, zoomed_size))
            for sign, level in ((1, levels[1]), (-1, levels[0])):
                in_columns, in_rows = containment = grid.compute_containment(level.boxes)
                zoom_gains = zoom_gains + sign * (in_rows * level.with_glimpse) @ in_columns.T
        joined = _ProposalUtilities(*map(np.concatenate, zip(*levels, strict=True)))
        gains = joined.with_glimpse - joined.without_glimpse
        columns = joined.sizes, joined.scores, joined.fused_scores, gains, *containment, zoom_gains
        return _Example(*(torch.from_numpy(c.astype(np.float32)).to(self._device) for c in columns))

    def _evaluate_proposals(self, sample: Sample, image: Image, size: int) -> _ProposalUtilities:
        candidates = proposals.find_proposals(self._survey, image, size)
        boxes, scores, planner_outputs = candidates.select_rows(slice(_MAX_PROPOSALS))
        refined, glimpse_scores = boxes, scores
        if len(boxes):
            outputs = self._pipeline.search_glimpses(image, boxes, FrameProfile())
            refined, glimpse_scores = outputs[:2]
        fused_scores = fuse_scores(scores, glimpse_scores)
        scaled_scores = scale_survey_scores(scores, planner_outputs[:, proposals.SCORE_FACTOR])
        before = compute_box_utility(boxes, scaled_scores, sample, self._weights)
        after = compute_box_utility(refined, fused_scores, sample, self._weights)
        sizes = bx.get_sizes(boxes) * np.float32(compute_survey_scale(*sample.size, size))
        return _ProposalUtilities(boxes, sizes, scores, fused_scores.max(1), before, after)


def train_planner(
    model: SearchModel, dataset: Dataset, checkpoint: Path, limit: StageLimit, seed: int = 0
) -> None:
    planner = model.planner
    assert planner
    optimizer = Optimizer(planner, _LEARNING_RATE, 0.01)
    builder = _ExampleBuilder(model, dataset, planner.out.bias.device)
    loop = TrainingLoop(checkpoint, limit, {"planner": planner, "optimiser": optimizer})
    images = islice(iterate_images(dataset.samples, seed + loop.step), _MAX_IMAGES)
    rng, examples = np.random.default_rng([seed, loop.step]), list[_Example]()
    for progress in loop:
        examples += (builder.create_example(sample, image) for sample, image in islice(images, 1))
        for _ in range(_UPDATES_PER_STEP):
            batch = (examples[index] for index in rng.integers(len(examples), size=_BATCH_SIZE))
            losses = torch.stack([_compute_losses(planner, example) for example in batch]).mean(0)
            optimizer.minimize_at_progress(losses.sum(), progress)
        loop.log(zoom_loss=losses[0], glimpse_loss=losses[1], score_loss=losses[2])


def _compute_losses(planner: Planner, example: _Example) -> Tensor:
    """(3,) zoom, glimpse and score loss. A window's gain is the sum over its proposals."""
    outputs = planner(example.sizes, example.scores)
    zoom_gains = outputs[: example.in_rows.shape[1], proposals.ZOOM_GAIN]
    window_gains = (example.in_rows * zoom_gains) @ example.in_columns.T
    zoom_loss = 10 * (window_gains - example.zoom_gains).square().mean()
    glimpse_loss = (outputs[:, proposals.GLIMPSE_GAIN] - example.glimpse_gains).square().sum()
    scores = outputs[:, proposals.SCORE_FACTOR] * example.scores.amax(1)
    return torch.stack([zoom_loss, glimpse_loss, (scores - example.fused_scores).square().sum()])
