"""`ArrayOps` in torch, with static shapes and no host synchronization, as a CUDA graph requires."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hrldet_ros.common.arrays import Array
from hrldet_ros.detectors.search.array_ops import CPU_OPS, Size
from hrldet_ros.ops import boxes as bx
from hrldet_ros.ops.image_transforms import PADDING_VALUE, ZOOM_WINDOW_SIZE, compute_resize_steps

_NMS_ITERATIONS = 16
_MAX_NMS_BOXES = 2048  # The overlap matrix is quadratic in this.


class GpuOps:
    """Images are float tensors, and invalid rows remain as padding.

    `run_nms` has a fixed iteration count and capacity, and appends to `nms_flags` whether its
    result is exact. If one is false, repeat the frame with `uses_host_nms`, outside the graph.
    If one of `conditions` is true, repeat it with `CpuOps`.
    """

    def __init__(self, device: torch.device) -> None:
        self.nms_flags: list[Tensor] = []
        self.conditions: list[Tensor] = []
        self.uses_host_nms = False
        self._device = device
        self._constants: dict[bytes, Tensor] = {}

    def create_constant(self, values: Array) -> Tensor:
        """Cached, so that only the first frame copies to the device."""
        if (key := values.tobytes()) not in self._constants:
            self._constants[key] = torch.from_numpy(values).to(self._device)
        return self._constants[key]

    def resize_image(self, image: Tensor, sizes: Sequence[Size]) -> Tensor:
        return _resize_batch(image[None], sizes)[0]

    def crop_zoom_windows(self, image: Tensor, corners: Tensor, scale: float) -> Tensor:
        first_size, *later_sizes = compute_resize_steps(ZOOM_WINDOW_SIZE, scale)
        width, height = (round(side / scale) for side in ZOOM_WINDOW_SIZE)
        windows = torch.cat([corners, corners[:, :1] + width, corners[:, 1:] + height], 1)
        return _resize_batch(_sample_windows(image, windows, first_size), later_sizes)

    def crop_glimpses(self, image: Tensor, windows: Tensor, side: int) -> Tensor:
        return _sample_windows(image, windows, (side, side)).round()

    def count_rows(self, is_valid: Tensor) -> int:
        return len(is_valid)

    def read_condition(self, condition: Tensor) -> bool:
        self.conditions.append(condition)
        return False

    def select_top_k(self, values: Tensor, count: int, minimum: float) -> Tensor:
        return values.argsort(descending=True, stable=True)[:count]

    def run_nms(
        self, boxes: Tensor, is_valid: Tensor, iou: float | Tensor, classes: Tensor | None
    ) -> Tensor:
        if self.uses_host_nms:
            host_classes = None if classes is None else classes.cpu().numpy()
            arrays = boxes.cpu().numpy(), is_valid.cpu().numpy()
            return torch.from_numpy(CPU_OPS.run_nms(*arrays, float(iou), host_classes)).to(is_valid)
        boxes, is_candidate = boxes[:_MAX_NMS_BOXES], is_valid[:_MAX_NMS_BOXES]
        overlap_matrix = bx.compute_iou(boxes, boxes) > iou
        if classes is not None:
            overlap_matrix &= classes[: len(boxes), None] == classes[: len(boxes)]
        is_kept, is_converged = iterate_nms(overlap_matrix, is_candidate)
        self.nms_flags.append(is_converged & ~is_valid[_MAX_NMS_BOXES:].any())
        return F.pad(is_kept, (0, len(is_valid) - len(is_kept)))


def iterate_nms(overlap_matrix: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """The (..., N) keep mask for the (..., N, N) `overlap_matrix`, best row first, and whether it
    has converged to greedy NMS. Each iteration resolves one link of every chain of overlaps."""
    suppresses, is_kept = overlap_matrix.triu(1).float(), is_valid
    for _ in range(_NMS_ITERATIONS):
        previous = is_kept
        is_kept = is_valid & ((previous.float()[..., None, :] @ suppresses)[..., 0, :] == 0)
    return is_kept, (is_kept == previous).all()


def _resize_batch(images: Tensor, sizes: Sequence[Size]) -> Tensor:
    planes = images.permute(0, 3, 1, 2)
    for width, height in sizes:
        planes = F.interpolate(planes, (height, width), mode="bilinear")
    return planes.permute(0, 2, 3, 1).round()


def _sample_windows(image: Tensor, windows: Tensor, size: Size) -> Tensor:
    """(N, height, width, 3) bilinear samples of the xyxy `windows`, `PADDING_VALUE` outside."""
    coordinates = []
    for axis, count in enumerate(size):
        centers = (torch.arange(count, device=image.device) + 0.5) / count
        pixels = torch.lerp(windows[:, axis, None], windows[:, axis + 2, None], centers)
        coordinates.append((2 * pixels / image.shape[1 - axis] - 1).unsqueeze(1 + axis))
    grid = torch.stack(torch.broadcast_tensors(*coordinates), -1)
    planes = image.permute(2, 0, 1)[None] - PADDING_VALUE
    samples = F.grid_sample(planes, grid.flatten(0, 1)[None], align_corners=False) + PADDING_VALUE
    return samples[0].permute(1, 2, 0).unflatten(0, grid.shape[:2])
