"""Which parts of HRL-Det a run uses, and each preset's settings."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import Preset
from hrldet_ros.config.model_directory import ModelSpec

PARTS = (
    "ode", "sde", "hjb", "adjoint",
    "paper-reward", "step-reward", "shaping", "lyapunov", "early-stop",
    "soft", "temperature", "kl", "masking",
    "traces", "priorities", "polyak", "curriculum",
)  # fmt: skip
"""docs/method.md gives each one's equations."""
_NEEDS_ODE = frozenset({"sde", "hjb", "adjoint"})


@dataclass(frozen=True)
class AgentMethod:
    parts: frozenset[str]
    batch_size: int = 256
    images_per_round: int = 32
    """A round is one batch of searches. Each image gives 16 proposals."""
    updates_per_round: int = 6
    replay_capacity: int = 150_000
    """Steps in the replay buffer, counting each search at full length."""
    warm_up_steps: int = 0
    epsilon: tuple[float, float] = (0.6, 0.1)
    jitter: tuple[float, float] = (0.08, 0.02)
    """Eq. 28's sigma: the displacement of proposals, as a fraction of their size."""
    beta: tuple[float, float] = (0.4, 1.0)
    polyak: float = 0.1
    learning_rate: float = 5e-3
    weight_decay: float = 0.01
    hindsight: bool = False
    """Whether the trigger's Q-value is also regressed on its reward in every state."""

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def apply_to_spec(self, spec: ModelSpec) -> ModelSpec:
        """`spec` with the parts that also affect inference."""
        flags = {"masking": "masking" in self, "early_stop": "early-stop" in self}
        return spec.with_changes("the method", encoder="ode" if "ode" in self else "none", **flags)

    def switch_parts(self, on: Iterable[str] = (), off: Iterable[str] = ()) -> "AgentMethod":
        on, off = set(on), set(off)
        if unknown := (on | off) - set(PARTS):
            raise HrldetError(f"{min(unknown)!r} is not a part of the method: {', '.join(PARTS)}")
        if "ode" in off:
            off |= _NEEDS_ODE
        if conflicts := on & off:
            raise HrldetError(f"{min(conflicts)} cannot be on: it, or the ode it needs, is off")
        return replace(self, parts=(self.parts | on) - off)


_FLIGHT = AgentMethod(
    frozenset({"ode", "adjoint", "step-reward", "shaping", "priorities", "polyak", "curriculum"})
)
METHODS: dict[Preset, AgentMethod] = {
    "flight": _FLIGHT,
    "large": _FLIGHT,
    "paper": AgentMethod(  # Section 4.2.
        frozenset(PARTS),
        batch_size=64,
        images_per_round=1,
        updates_per_round=32,
        replay_capacity=100_000,
        warm_up_steps=5_000,
        epsilon=(1.0, 0.05),
        polyak=0.005,
        learning_rate=1e-4,
        weight_decay=1e-5,
        hindsight=True,
    ),
}
