"""A module's weights as an FP16 safetensors file."""

from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import write_atomically

_EXTRA_PREFIX = "extra."


def load_weights(module: nn.Module, path: Path) -> dict[str, Tensor]:
    """Returns the `extras` that `save_weights` stored."""
    try:
        stored = safetensors.torch.load_file(path)
        extras = {name: tensor for name, tensor in stored.items() if name.startswith(_EXTRA_PREFIX)}
        module.load_state_dict({k: v for k, v in stored.items() if k not in extras})
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise HrldetError(
            f"{path} is damaged, or is not the model that its settings describe: {error!s:.300}"
        ) from error
    if non_finite := [name for name, tensor in stored.items() if not tensor.isfinite().all()]:
        raise HrldetError(f"{path} is damaged: {non_finite[0]} holds numbers that are not finite")
    return {name.removeprefix(_EXTRA_PREFIX): tensor.float() for name, tensor in extras.items()}


def save_weights(module: nn.Module, path: Path, extras: dict[str, Tensor] | None = None) -> None:
    """`extras` are tensors that are not in the module's state dict."""
    tensors = module.state_dict() | {_EXTRA_PREFIX + k: v for k, v in (extras or {}).items()}
    weights = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in tensors.items()
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(weights))
