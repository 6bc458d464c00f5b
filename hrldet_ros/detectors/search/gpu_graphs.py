"""CUDA graphs with NumPy inputs and outputs: of a whole frame, and of one network."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.gpu_ops import GpuOps
from hrldet_ros.detectors.search.pipeline import RawPredictions, SearchPipeline
from hrldet_ros.detectors.search.proposals import Network
from hrldet_ros.runtime.gpu import CudaGraphRunner
from hrldet_ros.structures.profiling import FrameProfile
from hrldet_ros.structures.trace import SearchTrace

CACHED_GRAPHS = 8


class FrameGraph:
    """The pipeline and its buffers, for one single-level frame size and one `search_config`."""

    def __init__(
        self,
        networks: Sequence[Network],
        glimpse_side: int,
        search_config: SearchSettings,
        frame_size: tuple[int, int],
        device: torch.device,
    ) -> None:
        survey, zoom, search = networks
        self._ops, self._search_config = GpuOps(device), search_config

        def run_survey(pixels: Tensor) -> list[Tensor]:  # Its engine has no batch axis.
            return [column[None] for column in survey(pixels[0])]

        self._pipeline = SearchPipeline(run_survey, zoom, search, glimpse_side, self._ops)
        self._frame = torch.zeros(*frame_size[::-1], 3, dtype=torch.uint8, device=device)
        self._staging = torch.empty_like(self._frame, device="cpu", pin_memory=self._frame.is_cuda)
        self._iou = torch.zeros((), device=device)
        self.runner = CudaGraphRunner(self.run_pipeline)

    def __call__(self, image: Image, iou: float) -> tuple[list[Array], RawPredictions] | None:
        """The outputs of `merge_predictions` and of `predict_raw`. None if the frame has more
        objects than static shapes hold."""
        np.copyto(self._staging.numpy(), image)
        self._frame.copy_(self._staging, non_blocking=True)
        self._iou.fill_(iou)
        flags, *outputs = self.runner()
        is_exact, is_saturated = flags.tolist()
        if is_saturated:
            return None
        if not is_exact:
            self._ops.uses_host_nms = True
            try:
                outputs = self.run_pipeline()[1:]
            finally:
                self._ops.uses_host_nms = False
        arrays, trace = [output.cpu().numpy().copy() for output in outputs], None
        if arrays[7:] and (is_searched := arrays[7]).any():
            trace = SearchTrace(arrays[8][is_searched], arrays[9][is_searched])
        boxes, scores, survey_scores = (column[arrays[6].any(1)] for column in arrays[4:7])
        return arrays[:4], RawPredictions(boxes, scores, survey_scores, trace)

    @torch.no_grad()
    def run_pipeline(self) -> list[Tensor]:
        image, ops = self._frame.float(), self._ops
        ops.nms_flags, ops.conditions = [self._iou >= 0], []
        raw = self._pipeline.predict_raw(image, self._search_config, FrameProfile())
        outputs = [*self._pipeline.merge_predictions(image, raw, 0.0, self._iou), *raw[:3]]
        if raw.trace:
            outputs += [raw.is_searched, raw.trace.paths, raw.trace.actions]
        flags = torch.stack(ops.nms_flags).all(), torch.stack(ops.conditions).any()
        return [torch.stack(flags), *outputs]


class NetworkGraph:
    """Runs a network on batches of any size, by repeating rows up to a static size.

    `get_batch_size` and `get_network` receive the shape of the pixels, without and with that size.
    """

    def __init__(
        self,
        get_batch_size: Callable[[tuple[int, ...]], int],
        get_network: Callable[[tuple[int, ...]], Network],
        device: torch.device,
    ) -> None:
        self._get_batch_size, self._get_network, self._device = get_batch_size, get_network, device
        self._get_graph = functools.lru_cache(CACHED_GRAPHS)(self._create_graph)

    @torch.no_grad()
    def __call__(self, *inputs: Array) -> list[Array]:
        count, batch_size, parts = len(inputs[0]), self._get_batch_size(inputs[0].shape[1:]), []
        shapes = tuple((batch_size, *column.shape[1:]) for column in inputs)
        buffers, runner = self._get_graph(shapes, self._get_network(shapes[0]))
        for start in range(0, count, batch_size):
            rows = np.arange(start, start + batch_size).clip(max=count - 1)
            for buffer, column in zip(buffers, inputs, strict=True):
                buffer.copy_(torch.from_numpy(column[rows]).to(self._device))
            parts.append([output[: count - start].cpu().numpy().copy() for output in runner()])
        return [np.concatenate(column) for column in zip(*parts, strict=True)]

    def _create_graph(
        self, shapes: tuple[tuple[int, ...], ...], network: Network
    ) -> tuple[list[Tensor], CudaGraphRunner]:
        buffers = [torch.zeros(shape, device=self._device) for shape in shapes]
        return buffers, CudaGraphRunner(lambda: network(*buffers))
