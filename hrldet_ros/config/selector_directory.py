"""A selector on disk, beside the library that it was trained for."""

from pathlib import Path
from typing import Any, Literal

from hrldet_ros.common.files import read_json
from hrldet_ros.config.choices import Extractor, SelectorSize
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY
from hrldet_ros.config.settings import Settings

SELECTOR_SPEC_FILE, SELECTOR_WEIGHTS_FILE = "selector.json", "selector.safetensors"
MODALITY_WEIGHTS_PATH = SHIPPED_DIRECTORY / "default/modality.safetensors"
THUMBNAIL_SIDE = 128
"""Pixels on each side of the selector's input."""


class SelectorSpec(Settings):
    """`selector.json`."""

    format: Literal[1] = 1
    size: SelectorSize = "small"
    extractor: Extractor = "post-norm"
    entries: dict[str, dict[str, Any]]
    """What each Q-value stands for, in order: an entry's settings, classes and weights' hash."""
    margin: float = 0.0
    """The accumulated reward advantage that a stream needs to switch detectors."""
    costs: dict[str, float] = {}  # noqa: RUF012
    """Each entry's mean milliseconds in training: the first estimate for a time budget."""
    training: dict[str, Any] = {}  # noqa: RUF012
    """The reward, price and method that it was trained with. Informational."""


def read_selector_spec(directory: Path) -> SelectorSpec:
    path = directory / SELECTOR_SPEC_FILE
    return SelectorSpec.parse(read_json(path), path)
