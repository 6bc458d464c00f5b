"""The CUDA device and stream, FP16 convolutions, and CUDA graph capture."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

WARM_UP_CALLS = 2


def get_device() -> torch.device:
    return torch.device("cuda")


def get_device_name() -> str:
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()} (compute {major}.{minor})"


def get_stream_handle() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def cast_convolutions_to_fp16(module: nn.Module) -> None:
    """Convolutions take nearly all the time. Boxes and the agent stay in float32."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.half().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].half(),))


class CudaGraphRunner:
    """Runs `function`, which reads fixed buffers, as one CUDA graph after `WARM_UP_CALLS`.

    Capturing costs more than a few eager calls. Each call overwrites the previous outputs.
    """

    def __init__(self, function: Callable[[], Sequence[Tensor]]) -> None:
        self._function, self._call_count = function, 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: Sequence[Tensor] = ()

    @property
    def is_warm(self) -> bool:
        """Whether the next call will take its usual time."""
        return self._call_count > WARM_UP_CALLS

    def __call__(self) -> Sequence[Tensor]:
        self._call_count += 1
        if self._call_count <= WARM_UP_CALLS or not self._outputs[0].is_cuda:
            self._outputs = self._function()
            return self._outputs
        if not self._graph:
            self._capture_graph()
        assert self._graph
        self._graph.replay()
        return self._outputs

    def _capture_graph(self) -> None:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # Libraries allocate a workspace for each new stream.
            self._function()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = self._function()
        self._graph, self._outputs = graph, outputs
