"""The router's networks, which take a thumbnail: the selector, which is ResLNet (TRC-ODF, section
3.2.1) and gives a Q-value for each detector, and the modality classifier."""

import itertools
from pathlib import Path

from torch import Tensor, nn

from hrldet_ros.config import selector_directory
from hrldet_ros.config.choices import Extractor
from hrldet_ros.config.selector_directory import (
    MODALITY_WEIGHTS_PATH,
    SELECTOR_WEIGHTS_FILE,
    THUMBNAIL_SIDE,
    SelectorSpec,
)
from hrldet_ros.models.backbone import CHANNELS, MobileNetBackbone, normalize_pixels
from hrldet_ros.models.storage import load_weights

REWARD_UNIT = 100.0
_SIZES = {"small": (4, (16, 24, 32, 32)), "paper": (1, (16, 32, 64, 128, 256))}
"""The stem's stride, and the channels after it and after each block B."""


class ResidualBlock(nn.Module):
    """Block A keeps its input's shape. Block B `downsamples` by 2, with a pooled shortcut."""

    def __init__(self, in_channels: int, channels: int, downsamples: bool, kind: Extractor) -> None:
        super().__init__()
        layers = [_create_layer_norm(in_channels)] if kind == "pre-norm" else []
        for layer_channels, stride in ((in_channels, 1 + downsamples), (channels, 1)):
            norm = nn.BatchNorm2d(channels) if kind == "batch-norm" else nn.Identity()
            layers += [nn.Conv2d(layer_channels, channels, 3, stride, 1), norm, nn.ReLU()]
        self.residual = nn.Sequential(*layers)
        self.shortcut = nn.Sequential()
        if downsamples:
            self.shortcut.extend([nn.AvgPool2d(2), nn.Conv2d(in_channels, channels, 3, 1, 1)])
        self.norm = _create_layer_norm(channels) if kind == "post-norm" else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.residual(x) + self.shortcut(x))


class _FrozenExtractor(nn.Module):
    """Pooled ImageNet features, with which a few dozen images are enough to train the head."""

    def __init__(self, imagenet: bool) -> None:
        super().__init__()
        self.trunk = MobileNetBackbone(len(CHANNELS), imagenet).requires_grad_(False)
        self.norm = nn.BatchNorm1d(CHANNELS[-1], affine=False)
        self.dropout = nn.Dropout(0.7)  # Without it, the head memorizes the noise in the rewards.

    def forward(self, pixels: Tensor) -> Tensor:
        return self.dropout(self.norm(self.trunk.eval()(pixels)[-1].mean((2, 3))))


class Selector(nn.Module):
    def __init__(self, spec: SelectorSpec, imagenet: bool = False) -> None:
        """With `imagenet`, the extractor of that name downloads its weights."""
        super().__init__()
        stride, widths = _SIZES[spec.size]
        width = widths[-1]
        layers: list[nn.Module]
        self._takes_pixels = spec.extractor == "imagenet"
        if spec.extractor == "imagenet":
            layers, width = [_FrozenExtractor(imagenet)], CHANNELS[-1]
        elif spec.extractor == "mlp":
            input_size = 3 * (THUMBNAIL_SIDE // stride) ** 2
            layers = [nn.AvgPool2d(stride), nn.Flatten(), nn.Linear(input_size, 64), nn.ReLU()]
            width = 64
        else:
            layers = [nn.Conv2d(3, widths[0], stride + 2, stride, 1), nn.ReLU()]
            for in_channels, out_channels in itertools.pairwise(widths):
                layers.append(ResidualBlock(in_channels, out_channels, True, spec.extractor))
                if spec.size == "paper":
                    layers.append(ResidualBlock(out_channels, out_channels, False, spec.extractor))
            if spec.size == "small":
                layers.append(ResidualBlock(width, width, False, spec.extractor))
            layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.features = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, len(spec.entries)))

    @classmethod
    def load(cls, directory: Path) -> "Selector":
        selector = cls(selector_directory.read_selector_spec(directory))
        load_weights(selector, directory / SELECTOR_WEIGHTS_FILE)
        return selector.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        """(B, 128, 128, 3) uint8 to (B, entries), in units of the reward."""
        inputs = pixels if self._takes_pixels else normalize_pixels(pixels)
        return (REWARD_UNIT * self.head(self.features(inputs)),)


class ModalityClassifier(nn.Module):
    def __init__(self, imagenet: bool = False) -> None:
        super().__init__()
        self.trunk = MobileNetBackbone(2, imagenet)
        self.head = nn.Linear(self.trunk.channels[-1], 1)

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        """(B, 128, 128, 3) uint8 to (B, 1) logits, positive for a thermal camera."""
        return (self.head(self.trunk(pixels)[-1].mean((2, 3))),)


def load_thumbnail_network(name: str, directory: Path) -> nn.Module:
    """`name` is `selector` or `modality`."""
    if name == "selector":
        return Selector.load(directory)
    load_weights(classifier := ModalityClassifier(), directory / MODALITY_WEIGHTS_PATH.name)
    return classifier.eval()


def _create_layer_norm(channels: int) -> nn.Module:
    """Over one image's whole map, so it needs no batch statistics."""
    return nn.GroupNorm(1, channels)
