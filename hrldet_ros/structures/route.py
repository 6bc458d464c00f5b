"""The router's decision for one frame."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Route:
    reason: str
    """`best`, `kept` (by hysteresis), `both`, `budget`, `loading` or `fallback`."""
    q_values: dict[str, float]
    """By entry of the frame's modality, in units of the reward."""
    selector_ms: float
    detector_ms: float = 0.0
    failures: dict[str, str] = field(default_factory=dict)
    """The entries that failed on this frame or shortly before, with their errors."""
