"""A stage on torch."""

import torch
from torch import nn

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError


class TorchStage:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._device = next(module.parameters()).device

    def __call__(self, *inputs: Array) -> list[Array]:
        with torch.no_grad():
            outputs = self._module(*(torch.from_numpy(x).to(self._device) for x in inputs))
        return [output.cpu().numpy() for output in outputs]


def find_device(name: str) -> torch.device:
    """`cpu`, `cuda`, or `auto` for CUDA where it works."""
    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise HrldetError(
            f"torch {torch.__version__} finds no CUDA device; "
            "install the NVIDIA driver and a CUDA build of torch, or run on the CPU"
        )
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
