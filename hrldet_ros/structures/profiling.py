"""The cost of a frame: measured, and nominal on a reference machine."""

import time
from dataclasses import dataclass, field

# Milliseconds on two server cores. Only their ratios matter, and those vary little by machine.
PIXEL_MS = 16e-6
"""Per input pixel of the survey network."""
GLIMPSE_MS = 0.05
FRAME_MS = 3.0
"""The fixed overhead per frame."""


def estimate_nominal_ms(pixels: int, glimpses: int) -> float:
    return FRAME_MS + PIXEL_MS * pixels + GLIMPSE_MS * glimpses


@dataclass
class FrameProfile:
    pixels: int = 0
    """Input pixels of the survey network, including those of its windows."""
    windows: int = 0
    glimpses: int = 0
    unsearched_regions: int = 0
    """Regions that the policy chose to survey, but that a budget or `windows` left out."""
    ms: dict[str, float] = field(default_factory=dict)
    """By stage, in the order that they ran."""
    _last_time: float = field(default_factory=time.perf_counter, repr=False)

    def record_stage(self, stage: str) -> None:
        """Add the time since the previous call to `stage`."""
        previous_time, self._last_time = self._last_time, time.perf_counter()
        self.ms[stage] = self.ms.get(stage, 0.0) + 1000 * (self._last_time - previous_time)
