"""A model on disk: a directory with its settings and its weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_json
from hrldet_ros.config.choices import Preset
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.config.settings import Settings

SHIPPED_DIRECTORY = Path(__file__).parents[1] / "weights"
SPEC_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"
_RETRAINED = {
    "c217936336a7f525": "hit-uav",
    "e00506d56fb7269e": "visdrone",
    "d78008ac6d10156b": "visdrone",
}
"""Digests of the weights that shipped models had in earlier releases."""


class ModelSpec(Settings):
    """`model.json`."""

    format: Literal[1] = 1
    preset: Preset = "flight"
    labels: tuple[str, ...] = Field(min_length=1)
    glimpse_side: int = Field(default=48, ge=32, le=512, multiple_of=16)
    max_steps: int = Field(default=5, ge=1, le=20)
    encoder: Literal["ode", "none"] = "ode"
    masking: bool = False
    """Whether actions that return to an earlier stage's boxes are masked (Eq. 23)."""
    early_stop: bool = False
    """Whether a search also ends when its estimated Lyapunov value is low."""
    thermal: bool = False
    """Whether it is trained on white-hot, black-hot and false-color versions of its images."""
    grayscale: bool = False
    """Whether a false-color frame is converted back to gray before the search."""
    overhead: bool = False
    """Whether it is trained on images in all eight orientations, for a camera that looks down."""
    planner: bool = False
    """Whether it predicts the gains of zooms and glimpses. If not, they follow the scores."""
    regions: bool = False
    """Whether it has a context head and a region policy. If not, a threshold selects regions."""
    int8: bool = False
    """Whether its weights include the activation ranges for INT8 quantization."""
    search: SearchSettings = SearchSettings()
    held_out: tuple[str, ...] = ()
    """The videos or stills of its data set that no stage was trained on."""
    held_out_digest: str = ""
    """Of those images' names and labels. `hrldet eval` recognizes the training data by it."""


@dataclass(frozen=True)
class ModelDirectory:
    path: Path
    spec: ModelSpec

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def weights_path(self) -> Path:
        return self.path / WEIGHTS_FILE

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.weights_path.read_bytes()).hexdigest()[:16]

    def with_search_settings(self, **search: Any) -> "ModelDirectory":
        """A copy in which the `search` values that are not None replace the model's."""
        settings = self.spec.search.with_changes(self.name, **search)
        return ModelDirectory(self.path, self.spec.model_copy(update={"search": settings}))

    @classmethod
    def find(cls, model: str | Path) -> "ModelDirectory":
        """A shipped model by name, or any other by its path (`./visdrone` is a path)."""
        shipped = list_shipped_models()
        path = SHIPPED_DIRECTORY / model if model in shipped else Path(model).expanduser().resolve()
        if not ((path / SPEC_FILE).is_file() and (path / WEIGHTS_FILE).is_file()):
            raise HrldetError(
                f"{model} is neither a shipped model ({', '.join(shipped)}) "
                f"nor a directory with {SPEC_FILE} and {WEIGHTS_FILE}"
            )
        return cls(path, ModelSpec.parse(read_json(path / SPEC_FILE), path / SPEC_FILE))


def list_shipped_models() -> list[str]:
    return sorted(spec.parent.name for spec in SHIPPED_DIRECTORY.glob(f"*/{SPEC_FILE}"))


def get_replacement_digest(digest: Any) -> Any:
    """The digest of the shipped weights that replaced those with `digest`, or else `digest`.

    So selectors and unfinished runs that were made with the earlier weights still open.
    """
    name = _RETRAINED.get(str(digest))
    return ModelDirectory.find(name).digest if name else digest
