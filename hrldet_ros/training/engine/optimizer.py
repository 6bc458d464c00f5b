"""The optimizer and the mixed-precision settings that all stages share."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.models.backbone import MobileNetBackbone
from hrldet_ros.models.glimpse import Glimpse
from hrldet_ros.models.paper_glimpse import PaperGlimpse
from hrldet_ros.models.survey import Survey
from hrldet_ros.training.engine import distributed
from hrldet_ros.training.engine.loop import interpolate_cosine

_WARM_UP_FRACTION = 0.03
_SLOW_RATE_FACTOR = 0.1


class Optimizer:
    """AdamW with gradient clipping, a linear warm-up to the learning `rate`, and cosine decay.

    Biases and normalization scales have no weight decay. The submodule `slow` has a lower rate.
    """

    def __init__(
        self, module: nn.Module, rate: float, weight_decay: float, slow: nn.Module | None = None
    ) -> None:
        self._rate, self.device = rate, next(module.parameters()).device
        self._parameters = [p for p in module.parameters() if p.requires_grad]
        slow_parameters, groups = set(slow.parameters() if slow else ()), []
        for is_slow, decays in product((False, True) if slow else (False,), (True, False)):
            members = [p for p in self._parameters if (p in slow_parameters) == is_slow]
            rate_factor = _SLOW_RATE_FACTOR if is_slow else 1.0
            options = {"weight_decay": weight_decay * decays, "share": rate_factor}
            groups.append({"params": [p for p in members if (p.ndim > 1) == decays], **options})
        is_cuda = self.device.type == "cuda"
        self._adamw = torch.optim.AdamW(groups, fused=True, capturable=is_cuda)
        for group in self._adamw.param_groups:  # A tensor, which a CUDA graph reads at each replay.
            group["lr"] = torch.zeros((), device=self.device)
        # It also skips a step whose gradients are not finite, without host synchronization.
        self._scaler = torch.GradScaler("cuda", enabled=is_cuda)

    def minimize_at_progress(
        self, loss: Tensor, progress: float, others: Sequence["Optimizer"] = ()
    ) -> None:
        """One update of this optimizer and `others`, at the learning rate for `progress`."""
        for optimizer in (self, *others):
            optimizer.set_progress(progress)
        self.minimize(loss, others)

    def set_progress(self, progress: float) -> None:
        warm_up_factor = min(1.0, 0.05 + progress / _WARM_UP_FRACTION)
        self.set_rate(warm_up_factor * interpolate_cosine(self._rate, self._rate / 100, progress))

    def set_rate(self, rate: float) -> None:
        for group in self._adamw.param_groups:
            group["lr"].fill_(rate * group["share"])

    def minimize(self, loss: Tensor, others: Sequence["Optimizer"] = ()) -> None:
        """One step at the current rate. A CUDA graph can capture it."""
        for optimizer in (self, *others):
            optimizer._adamw.zero_grad()
        self._scaler.scale(loss).backward()
        for optimizer in (self, *others):
            optimizer._apply_gradients(self._scaler)
        self._scaler.update()

    def _apply_gradients(self, scaler: torch.GradScaler) -> None:
        if not (gradients := [p.grad for p in self._parameters if p.grad is not None]):
            return
        distributed.average_tensors(gradients)
        scaler.unscale_(self._adamw)
        norm = nn.utils.clip_grad_norm_(self._parameters, 10.0, foreach=True)
        if not (scaler.is_enabled() or norm.isfinite()):
            raise HrldetError("training diverged; repeat the command to resume from the checkpoint")
        scaler.step(self._adamw)

    def state_dict(self) -> dict[str, Any]:
        return self._adamw.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only the moments: the groups' options depend on the device, which may have changed."""
        groups = self._adamw.state_dict()["param_groups"]
        self._adamw.load_state_dict({"state": state["state"], "param_groups": groups})


def create_convolution_optimizer(
    network: Survey | Glimpse, device: torch.device, rate: float, weight_decay: float
) -> Optimizer:
    """Move `network` to `device` for training. Its slow layers are the paper preset's backbone, or
    else a fused stem, which stays frozen on a CPU: its gradients would double a step's time."""
    prepare_convolutions(network.train(), device)
    if not isinstance(network.trunk, MobileNetBackbone):
        slow = network.trunk if isinstance(network, PaperGlimpse) else None
        return Optimizer(network, rate, weight_decay, slow)
    stem = network.trunk.stem.requires_grad_(True)  # So that checkpoints match on both devices.
    optimizer = Optimizer(network, rate, weight_decay, stem)
    stem.requires_grad_(device.type == "cuda")
    return optimizer


@torch.compiler.assume_constant_result
def _select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Emulated, bfloat16 is slower than float32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None


def use_mixed_precision(device: torch.device) -> torch.autocast:
    dtype = _select_autocast_dtype(device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


class _Float32Conv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return super().forward(input.float()).to(input.dtype)


def prepare_convolutions(module: nn.Module, device: torch.device) -> None:
    """Move a convolutional network to `device`, in the form that trains fastest there."""
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cpu":
        # oneDNN has no fast bfloat16 gradient for most depthwise kernels.
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups > 1:
                layer.__class__ = _Float32Conv
