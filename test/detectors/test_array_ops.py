"""`CpuOps` and `GpuOps` on the same inputs. `GpuOps` also runs on CUDA if there is a device."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.array_ops import CPU_OPS
from hrldet_ros.detectors.search.gpu_graphs import FrameGraph
from hrldet_ros.detectors.search.gpu_ops import GpuOps
from hrldet_ros.detectors.search.pipeline import SearchPipeline
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.profiling import FrameProfile

DEVICES = [torch.device(name) for name in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]
pytestmark = pytest.mark.parametrize("device", DEVICES, ids=str)


def run_on_both(device, operation, *arguments):
    """Return the CPU's result, the GPU's, and the `GpuOps`."""
    ops = GpuOps(device)
    tensors = [
        torch.from_numpy(x.astype(np.float32) if x.dtype == np.uint8 else x).to(device)
        if isinstance(x, np.ndarray)
        else x
        for x in arguments
    ]
    actual = getattr(ops, operation)(*tensors).cpu().numpy()
    return getattr(CPU_OPS, operation)(*arguments), actual, ops


@pytest.mark.parametrize(
    ("operation", "arguments"),
    [
        ("resize_image", ([(736, 416)],)),
        ("resize_image", ([(640, 384), (320, 192)],)),
        ("crop_zoom_windows", (np.float32([(0, 0), (853, 436)]), 0.9)),
        ("crop_zoom_windows", (np.float32([(100, 50)]), 0.4)),
        ("crop_glimpses", (np.float32([(-9, -5, 30, 40), (600.5, 300, 700, 420.2)]), 48)),
    ],
)
def test_resampled_pixels_agree(device, aerial_image, operation, arguments):
    expected, actual, _ = run_on_both(device, operation, aerial_image, *arguments)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 3
    assert np.abs(actual - expected).mean() < 0.3


@given(seed=st.integers(0, 999))
def test_top_k_agrees_on_the_valid_rows_including_ties(device, seed):
    values = np.random.default_rng(seed).integers(20, size=100).astype(np.float32)
    expected, actual, _ = run_on_both(device, "select_top_k", values, 60, 10)
    assert actual[values[actual] >= 10].tolist() == expected.tolist()


@given(seed=st.integers(0, 999), by_class=st.booleans())
def test_nms_agrees_on_random_boxes(device, seed, by_class):
    rng = np.random.default_rng(seed)
    boxes = bx.from_centers_and_sizes(rng.uniform(0, 100, (300, 2)), rng.uniform(10, 30, (300, 2)))
    classes = rng.integers(3, size=300) if by_class else None
    arguments = boxes, np.arange(300) < 250, 0.42, classes
    expected, actual, ops = run_on_both(device, "run_nms", *arguments)
    assert all(ops.nms_flags)
    assert actual.tolist() == expected.tolist()


def test_nms_reports_valid_boxes_beyond_its_capacity(device):
    boxes = np.float32([(20 * index, 0, 20 * index + 10, 10) for index in range(2100)])
    ops = run_on_both(device, "run_nms", boxes, np.ones(2100, bool), 0.5, None)[2]
    assert not any(ops.nms_flags)


def test_a_chain_of_40_overlaps_keeps_every_second_box_in_both_pipelines(device):
    """The chain needs 40 iterations, so the graph's result must be replaced by the exact one."""
    boxes = np.float32([[(20 + 3 * index, 50, 10, 10) for index in range(40)]])
    outputs = boxes, np.linspace(0.9, 0.1, 40, dtype="f4")[None, :, None], np.ones((1, 40, 3), "f4")
    tensors = [torch.from_numpy(output[0]).to(device) for output in outputs]
    image = np.zeros((256, 256, 3), np.uint8)
    search_config = SearchSettings(survey_size=256, glimpses=0)

    pipeline = SearchPipeline(lambda _: outputs, None, None, 48)
    expected = pipeline.predict_raw(image, search_config, FrameProfile()).boxes
    assert expected.tolist() == bx.from_cxcywh(boxes[0, ::2]).tolist()
    graph = FrameGraph([lambda _: tensors, None, None], 48, search_config, (256, 256), device)
    for _ in range(4):  # Eager calls, then replays.
        (actual, _, _, is_kept), _ = graph(image, 0.55)
        assert actual[is_kept].tolist() == expected.tolist()
