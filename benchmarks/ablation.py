"""The accuracy and the latency of the search detector with each of its parts removed.

python benchmarks/ablation.py VISDRONE_VAL NO_ODE_MODEL [MODEL]

NO_ODE_MODEL is the output of training/no_ode.py.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from measurement import print_row, time_call

import hrldet_ros
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.evaluation.accumulator import MetricsAccumulator
from hrldet_ros.evaluation.ground_truth import read_dataset_labels
from hrldet_ros.evaluation.modes import FrameResult
from hrldet_ros.io.sources import create_stills_source
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.structures.detections import Detector

COLUMNS = ("ap", "ap50", "p50_ms", "search_steps", "search_triggered", "seed_iou", "searched_iou")
COMPLETE_VARIANT = "Complete detector"


def load_without_planner(name: str) -> Detector:
    model = SearchModel.load(ModelDirectory.find(name).with_search_settings(price=0))
    model.planner, model.spec = None, model.spec.with_changes(name, planner=False)
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory))
        return hrldet_ros.load(directory)


def compare_variants(dataset_path: Path, no_ode_model: str, model: str) -> None:
    """The variants are interleaved on each frame, and run with no score threshold."""
    survey_size = ModelDirectory.find(model).spec.search.survey_size
    variants = {
        "Survey alone": hrldet_ros.load(model, zooms=0, glimpses=0),
        "Survey and zoom": hrldet_ros.load(model, glimpses=0),
        "No zoom": hrldet_ros.load(model, zooms=0),
        "No planner: all zooms and glimpses, by score": load_without_planner(model),
        "Glimpse and heads, no steps": hrldet_ros.load(model, policy="none"),
        "`center`, then trigger": hrldet_ros.load(model, policy="center"),
        "Agent with no ODE encoder": hrldet_ros.load(no_ode_model, survey_size=survey_size),
        COMPLETE_VARIANT: hrldet_ros.load(model),
        "ODE teacher on torch": hrldet_ros.load(model, policy="teacher"),
    }
    dataset = read_dataset(dataset_path, "val")
    ground_truth = read_dataset_labels(dataset)
    accumulators = {name: MetricsAccumulator(ground_truth, 0.3) for name in variants}
    source = create_stills_source([sample.image for sample in dataset.samples])
    for frame, image in source.decode_frames():
        for name, detector in variants.items():
            detections, ms = time_call(detector, image, 0.0)
            accumulators[name].add_result(FrameResult(frame, detections, detections, ms))
    results = {name: accumulator.compute_metrics() for name, accumulator in accumulators.items()}
    print_row("", *COLUMNS)
    for name, metrics in results.items():
        print_row(name, *(f"{metrics.get(key, np.nan):.4f}" for key in COLUMNS))
    actions = results[COMPLETE_VARIANT]["actions"]
    print({name: f"{count / sum(actions.values()):.1%}" for name, count in actions.items()})


@torch.no_grad()
def time_encoders(model: str) -> None:
    """Time one search step for a batch of 150 proposals."""
    agent = SearchModel.load(ModelDirectory.find(model)).agent
    inputs = torch.randn(150, agent.state_size), torch.zeros(150, dtype=torch.long)
    for name in ("teacher", "student"):
        encoder = agent.get_submodule(name)
        median_ms = np.median([time_call(encoder, *inputs)[1] for _ in range(200)])
        print(f"{name} encoder on torch: {median_ms:.3f} ms")


def main(dataset_path: str, no_ode_model: str, model: str = "visdrone") -> None:
    compare_variants(Path(dataset_path), no_ode_model, model)
    time_encoders(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
