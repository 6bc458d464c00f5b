"""Calibration of INT8 activation ranges at the end of training."""

from dataclasses import replace

import torch

from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.runtime import int8
from hrldet_ros.training import calibration
from hrldet_ros.training.engine.optimizer import prepare_convolutions


def test_ranges_are_kept_only_if_they_preserve_the_ap(small_dataset, monkeypatch):
    def measure_narrow_ranges(*arguments, measure=int8.measure_ranges):
        return measure(*arguments) / 10

    model = SearchModel.load(ModelDirectory.find("visdrone").with_search_settings(survey_size=416))
    dataset, model.ranges = read_dataset(small_dataset, "val"), {}
    dataset = replace(dataset, samples=dataset.samples[:2])
    prepare_convolutions(model, torch.device("cpu"))  # The state in which training leaves it.
    monkeypatch.setattr(calibration, "MAX_AP_LOSS", 0.06)  # The AP of two images is noisy.
    with monkeypatch.context() as patch:
        patch.setattr(int8, "measure_ranges", measure_narrow_ranges)
        calibration.calibrate_int8(model, dataset, dataset)
    assert not model.ranges
    calibration.calibrate_int8(model, dataset, dataset)
    assert set(model.ranges) == {"survey", "search"}
