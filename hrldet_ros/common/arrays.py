"""Array type aliases. Shapes and units are in each docstring."""

import sys
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Image = NDArray[Any]
"""(H, W, 3) uint8 in OpenCV's BGR order."""
ArrayOrTensor = Any
"""A NumPy array or a torch tensor, for arithmetic that the CPU and the GPU paths share."""


def get_array_module(array: ArrayOrTensor) -> Any:
    """`numpy` or `torch`, without importing torch."""
    return sys.modules[type(array).__module__.partition(".")[0]]
