"""The supervised stages' step loop. On a GPU, a step is compiled and replayed as one graph."""

import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._triton import has_triton

from hrldet_ros.training.engine import distributed
from hrldet_ros.training.engine.loop import StageLimit, TrainingLoop
from hrldet_ros.training.engine.optimizer import Optimizer

Function = TypeVar("Function", bound=Callable[..., Any])
_BOX_LOSS_WEIGHT = 2.0
_CPU_BATCH_PIXELS = 16 * 256**2
_MAX_BATCH_PIXELS = 64 * 384**2
_GPU_BYTES_PER_BATCH_PIXEL = 4000  # Of total memory: the image cache takes half of it.
_MIN_COMPILED_MINUTES, _MIN_COMPILED_STEPS = 3, 5000  # Compiling takes about a minute.
_WARM_UP_STEPS = 3
_STEPS_PER_SYNCHRONIZATION = 16  # Bounds the queue of steps, so that time limits hold.


class Compiler(Protocol):
    def __call__(self, function: Function, /) -> Function: ...


def keep_eager(function: Function, /) -> Function:
    return function


def select_compiler(device: torch.device, limit: StageLimit) -> Compiler:
    """`torch.compile` for a GPU stage that is long enough to gain from it."""
    is_long = limit.minutes >= _MIN_COMPILED_MINUTES and limit.steps >= _MIN_COMPILED_STEPS
    if device.type == "cuda" and is_long and has_triton():
        return cast(Compiler, lambda function: torch.compile(function, dynamic=False))
    return keep_eager


def get_batch_pixels(device: torch.device) -> int:
    """The number of input pixels in one survey batch."""
    if device.type == "cpu":
        return _CPU_BATCH_PIXELS
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return int(min(total_bytes // _GPU_BYTES_PER_BATCH_PIXEL, _MAX_BATCH_PIXELS))


def run_steps(
    loop: TrainingLoop,
    optimizer: Optimizer,
    refresh: Callable[[], None],
    compute_losses: Callable[[], Tensor],
    capturable: bool = True,
) -> None:
    """Minimize the (2,) class and box loss of `compute_losses` until `loop` ends.

    `refresh` runs on the host before each step. If `capturable`, `compute_losses` has static
    shapes and no host synchronization on a GPU.
    """

    def run_step() -> Tensor:
        losses = compute_losses()
        optimizer.minimize(losses[0] + _BOX_LOSS_WEIGHT * losses[1])
        return losses.detach()

    if loop.progress == 1:
        return
    step, is_cuda, start = run_step, optimizer.device.type == "cuda", time.monotonic()
    if is_cuda and capturable:
        refresh()
        optimizer.set_rate(0.0)
        step = _prepare_gpu_step(run_step)
        loop.reduce_time_limit(time.monotonic() - start)
    for progress in loop:
        with loop.count_data_wait():
            refresh()
        optimizer.set_progress(progress)
        class_loss, box_loss = step().clone()
        loop.log(class_loss=class_loss, box_loss=box_loss)
        if is_cuda and loop.step % _STEPS_PER_SYNCHRONIZATION == 0:
            torch.cuda.synchronize()


def _prepare_gpu_step(run_step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Compile, tune and capture `run_step`. Under `torchrun` it is not captured, since its
    all-reduce would then depend on the NCCL version."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    torch.backends.cudnn.benchmark = not distributed.is_distributed()
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                run_step()
        torch.cuda.synchronize()
        if distributed.is_distributed():
            return run_step
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            losses = run_step()
    finally:
        torch.backends.cudnn.benchmark = False  # Later stages have variable shapes.

    def replay_step() -> Tensor:
        graph.replay()
        return losses

    return replay_step
