"""INT8 calibration: measure activation ranges, and check the AP with them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import torch

from hrldet_ros.common.arrays import Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.detectors.search.detector import SearchDetector
from hrldet_ros.detectors.search.proposals import find_proposals
from hrldet_ros.evaluation.precision import Pair, compute_average_precision
from hrldet_ros.io.images import read_image
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.ops.image_transforms import create_search_inputs, resize_for_survey
from hrldet_ros.runtime import graphs, int8
from hrldet_ros.runtime.onnx_backend import OnnxStage
from hrldet_ros.runtime.stages import Stages
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.structures.detections import Detector
from hrldet_ros.training.data.image_store import iterate_images

MAX_AP_LOSS = 0.003
SCORED_IMAGE_COUNT = 300
_CALIBRATION_IMAGE_COUNT, _MAX_PROPOSALS = 48, 150


def calibrate_int8(model: SearchModel, training_set: Dataset, validation_set: Dataset) -> None:
    """Set `model.ranges`, unless INT8 loses more than `MAX_AP_LOSS` on `validation_set`."""
    spec, survey_size = model.spec, model.spec.search.survey_size

    def read_images() -> Iterator[Image]:
        """One at a time, since they may be large. Thermal images alternate in polarity."""
        images = islice(iterate_images(training_set.samples, 0), _CALIBRATION_IMAGE_COUNT)
        for index, (_, image) in enumerate(images):
            yield ~image if spec.thermal and index % 2 else image

    survey, search = model.copy_for_export().create_stages("none")  # Policies share convolutions.
    inputs = {"survey": [[resize_for_survey(image, survey_size)[None]] for image in read_images()]}
    fp32 = {"survey": graphs.trace_stage("survey", survey, inputs["survey"][0], any_size=True)}
    stage, inputs["search"] = OnnxStage(fp32["survey"], ThreadAllocation()), []
    for image in read_images():
        if len(boxes := find_proposals(stage, image, survey_size).boxes[:_MAX_PROPOSALS]):
            inputs["search"].append(create_search_inputs(image, boxes, spec.glimpse_side))
    if not inputs["search"]:
        return
    fp32["search"] = graphs.trace_stage("search", search, inputs["search"][0], any_size=True)
    ranges = {name: int8.measure_ranges(graph, inputs[name]) for name, graph in fp32.items()}
    quantized = {name: int8.quantize_graph(graph, ranges[name]) for name, graph in fp32.items()}
    detectors = [_create_detector(spec, stage_graphs) for stage_graphs in (fp32, quantized)]
    samples = validation_set.samples[:: 1 + len(validation_set.samples) // SCORED_IMAGE_COUNT]
    fp32_ap, int8_ap = (
        (pairs and compute_average_precision(pairs, validation_set.labels)["ap"]) or 0.0
        for pairs in detect_samples(detectors, samples)
    )
    if fp32_ap:
        print(f"8-bit arithmetic takes AP from {fp32_ap:.3f} to {int8_ap:.3f}", flush=True)
        if fp32_ap - int8_ap <= MAX_AP_LOSS:
            model.ranges = {name: torch.from_numpy(values) for name, values in ranges.items()}


def _create_detector(spec: ModelSpec, stage_graphs: Mapping[str, bytes]) -> SearchDetector:
    survey, search = (OnnxStage(stage_graphs[n], ThreadAllocation()) for n in ("survey", "search"))
    return SearchDetector("", spec, Stages(survey, search, "onnx"))


def detect_samples(detectors: Sequence[Detector], samples: Sequence[Sample]) -> list[list[Pair]]:
    """Each detector's (detections, sample) pairs, without the images that cannot be decoded."""
    results: list[list[Pair]] = [[] for _ in detectors]
    for sample in samples:
        with suppress(HrldetError):
            image = read_image(sample.image)
            for detector, pairs in zip(detectors, results, strict=True):
                pairs.append((detector(image, 0.0), sample))
    return results
