"""The ONNX graphs of the `onnx` runtimes, which accept frames of any size.

As a program it writes them to standard output as a zip file, unless they disagree with torch.
"""

import io
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import cast

import numpy as np
from torch import Tensor, nn

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import Policy
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.models.selector import load_thumbnail_network
from hrldet_ros.ops import image_transforms
from hrldet_ros.runtime import int8, parity
from hrldet_ros.runtime.export_failures import (
    INVALID_MODEL_STATUS,
    REJECTED_STATUS,
    InvalidModelError,
)
from hrldet_ros.runtime.graphs import trace_stage
from hrldet_ros.runtime.onnx_backend import OnnxStage
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.runtime.torch_backend import TorchStage
from hrldet_ros.structures.region_state import STATE_SIZE


@contextmanager
def _mark_invalid_model() -> Iterator[None]:
    try:
        yield
    except HrldetError as error:
        raise InvalidModelError(str(error)) from error


def _export_graphs(directory: Path, variant: str) -> Iterator[tuple[str, bytes]]:
    view = SyntheticScene().render_view(0.5)
    if variant in ("selector", "modality"):
        pixels = image_transforms.create_thumbnail(view.image)[None]
        with _mark_invalid_model():
            network = load_thumbnail_network(variant, directory)
        yield variant, _export_stage(variant, network, [pixels], [pixels.repeat(2, 0)])
        return
    with _mark_invalid_model():
        model = SearchModel.load(ModelDirectory.find(directory))
    policy, _, precision = variant.partition("-")
    survey, search, *regions = model.create_dynamic_stages(cast(Policy, policy))
    ranges = model.ranges if precision else {}
    small, large = (image_transforms.resize_for_survey(view.image, n)[None] for n in (320, 640))
    name = "context" if regions else "survey"
    yield "survey", _export_stage(name, survey, [small], [large.repeat(2, 0)], ranges.get("survey"))
    if regions:
        states = np.random.default_rng(0).random((5, STATE_SIZE), np.float32)
        yield "regions", _export_stage("regions", regions[0], [states[:2]], [states])
    inputs = image_transforms.create_search_inputs(view.image, view.boxes, model.spec.glimpse_side)
    traced = [column[:3] for column in inputs]
    yield "search", _export_stage("search", search, traced, inputs, ranges.get("search"))


def _export_stage(
    name: str,
    stage: nn.Module,
    trace_inputs: Sequence[Array],
    check_inputs: Sequence[Array],
    ranges: Tensor | None = None,
) -> bytes:
    """`check_inputs` has other sizes than `trace_inputs`, to detect a frozen shape."""
    graph = trace_stage(name, stage, trace_inputs, any_size=True)
    expected = TorchStage(stage)(*check_inputs)
    actual = OnnxStage(graph, ThreadAllocation(1))(*check_inputs)
    parity.check_errors([parity.compute_stage_error(expected, actual)], "fp32", f"{name}.onnx")
    if ranges is not None:  # Training checked its accuracy. This checks the machine's kernels.
        graph = int8.quantize_graph(graph, ranges.numpy())
        actual = OnnxStage(graph, ThreadAllocation(1))(*check_inputs)
        parity.check_errors([parity.compute_median_error(expected, actual)], "int8", f"{name}.onnx")
    return graph


if __name__ == "__main__":
    content = io.BytesIO()
    try:
        with redirect_stdout(sys.stderr), zipfile.ZipFile(content, "w") as archive:
            for name, graph in _export_graphs(Path(sys.argv[1]), sys.argv[2]):
                archive.writestr(f"{name}.onnx", graph)
    except HrldetError as error:
        print(error, file=sys.stderr)
        sys.exit(INVALID_MODEL_STATUS if isinstance(error, InvalidModelError) else REJECTED_STATUS)
    sys.stdout.buffer.write(content.getvalue())
