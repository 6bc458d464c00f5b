"""The convolutional backbones of the survey and the glimpse."""

import timm
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from hrldet_ros.ops.image_transforms import PADDING_VALUE, PIXEL_SCALE

MOBILENET_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"
CHANNELS = (64, 96, 128)
"""Of the maps at strides 8, 16 and 32."""
_STEM = (("conv_stem", "bn1"), *((f"blocks.0.{i}.conv", f"blocks.0.{i}.bn1") for i in (0, 1)))
_CPU_CACHE_PIXELS = 1 << 16


def create_conv_block(in_channels: int, out_channels: int, kernel_size: int = 1) -> nn.Sequential:
    """Convolution, batch norm and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


def normalize_pixels(pixels: Tensor) -> Tensor:
    """(B, H, W, 3) from 0 to 255, to (B, 3, H, W) near ImageNet's scale. Gray becomes 0."""
    centered = pixels.permute(0, 3, 1, 2).to(torch.float32) - PADDING_VALUE
    return centered * (1 / PIXEL_SCALE)


class MobileNetBackbone(nn.Module):
    """MobileNetV4-Conv-S from raw pixels up to `levels` feature maps, the first at stride 8.

    The stem, down to stride 4, has its batch normalization fused, and is trained only on a GPU.
    """

    def __init__(self, levels: int, imagenet: bool = False) -> None:
        super().__init__()
        source = timm.create_model(MOBILENET_NAME, pretrained=imagenet).eval()
        layers = dict(source.named_modules())
        stem = [fuse_conv_bn_eval(layers[weights], layers[norm]) for weights, norm in _STEM]
        stem[0].weight.data = stem[0].weight.data.flip(1)  # Trained on RGB, fed BGR.
        self.stem = nn.Sequential(*(part for c in stem for part in (c, nn.ReLU(inplace=True))))
        self.stem.requires_grad_(False)
        self.channels = CHANNELS[:levels]
        self.stages = nn.ModuleList(layers["blocks"][1 : 1 + levels]).train()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """pixels: (B, H, W, 3) uint8 BGR."""
        if self.training and pixels.is_cpu:  # Small chunks fit in the CPU's cache.
            count = max(1, _CPU_CACHE_PIXELS // (pixels.shape[1] * pixels.shape[2]))
            x = torch.cat([self._run_stem(part) for part in pixels.split(count)])
        else:
            x = self._run_stem(pixels)
        return _run_stages(self.stages, x)

    def _run_stem(self, pixels: Tensor) -> Tensor:
        return self.stem(normalize_pixels(pixels))


class ResNetBackbone(nn.Module):
    """A timm ResNet up to stride 16, with the interface of `MobileNetBackbone`.

    A third level is two new convolutions: ResNet's own last stage would triple the weights' size.
    """

    def __init__(self, name: str, levels: int, imagenet: bool = False) -> None:
        super().__init__()
        layers = dict(timm.create_model(name, pretrained=imagenet).named_children())
        layers["conv1"].weight.data = layers["conv1"].weight.data.flip(1)  # RGB to BGR input.
        stem_names = "conv1", "bn1", "act1", "maxpool", "layer1"
        self.stem = nn.Sequential(*(layers[layer_name] for layer_name in stem_names))
        coarse = nn.Sequential(nn.MaxPool2d(2), *(create_conv_block(256, 256, 3) for _ in range(2)))
        self.channels = (128, 256, 256)[:levels]
        self.stages = nn.ModuleList([layers["layer2"], layers["layer3"], coarse][:levels])

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """pixels: (B, H, W, 3) uint8 BGR."""
        return _run_stages(self.stages, self.stem(normalize_pixels(pixels)))


def create_backbone(name: str, levels: int, imagenet: bool) -> MobileNetBackbone | ResNetBackbone:
    """The first `levels` stages of the timm model `name`, with pretrained weights if `imagenet`."""
    if name == MOBILENET_NAME:
        return MobileNetBackbone(levels, imagenet)
    return ResNetBackbone(name, levels, imagenet)


def _run_stages(stages: nn.ModuleList, x: Tensor) -> list[Tensor]:
    maps = []
    for stage in stages:
        x = stage(x)
        maps.append(x)
    return maps
