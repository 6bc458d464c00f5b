"""Data-parallel training under `torchrun`. Each rank samples its own batches; only rank 0 writes.

Without `torchrun` there is one process, and these functions do nothing.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch import distributed as dist

T = TypeVar("T")


@contextmanager
def join_process_group(device: torch.device) -> Iterator[torch.device]:
    """Yields this rank's device with an explicit index, since the current device is per thread."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def get_rank() -> int:
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def broadcast_from_rank_zero(compute_value: Callable[[], T]) -> T:
    """Call `compute_value` on rank 0 and return its result on every rank."""
    values = [compute_value() if get_rank() == 0 else None]
    if is_distributed():
        dist.broadcast_object_list(values)
    return cast(T, values[0])


def average_tensors(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor, in place, by its mean over all ranks."""
    if not (is_distributed() and tensors):
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors]) / dist.get_world_size()
    dist.all_reduce(flat)
    for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))


def average_statistics(module: nn.Module) -> None:
    """Average the running statistics of batch norm, which each rank computes separately."""
    average_tensors([buffer for name, buffer in module.named_buffers() if ".running_" in name])
