"""A library file: its detectors, and how their classes map into one set of labels."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_yaml
from hrldet_ros.config.choices import Modality
from hrldet_ros.config.model_directory import (
    SHIPPED_DIRECTORY,
    ModelDirectory,
    get_replacement_digest,
    list_shipped_models,
)
from hrldet_ros.config.search_settings import SearchOverrides, SearchSettings
from hrldet_ros.config.settings import Settings

LIBRARY_FILE, DEFAULT_LIBRARY = "library.yaml", "default"


class _Entry(Settings):
    name: str = Field(min_length=1)
    classes: dict[str, str] = {}  # noqa: RUF012
    """Renames this entry's classes, before the library's own `classes`."""
    tile: int = Field(default=0, ge=0, le=8192)
    """If set, the detector also sees the frame in overlapping squares of this many pixels."""
    modality: Modality = "any"
    """The camera whose frames it may take."""


class SearchEntry(_Entry, SearchOverrides):
    kind: Literal["search"]
    model: str


class UltralyticsEntry(_Entry):
    kind: Literal["ultralytics"]
    weights: str
    size: int = Field(default=640, ge=32, le=8192, multiple_of=32)
    export: str = ""
    """The same model for another runtime, to run in place of `weights`."""


class TorchvisionEntry(_Entry):
    kind: Literal["torchvision"]
    weights: str
    architecture: str = Field(default="fasterrcnn_resnet50_fpn", pattern="^fasterrcnn_")
    names: tuple[str, ...] = ()
    """The classes after the background. Empty takes COCO's."""
    size: int = Field(default=1333, ge=32, le=8192)


class DetrEntry(_Entry):
    kind: Literal["detr"]
    model: str
    """A directory, or the name of a model in the local Hugging Face cache."""
    size: int = Field(default=1333, ge=32, le=8192)


class PluginEntry(_Entry):
    kind: Literal["plugin"]
    plugin: str
    """An entry point in the group `hrldet_ros.detectors`, which is called with `options`."""
    options: dict[str, Any] = {}  # noqa: RUF012


ThirdPartyEntry = UltralyticsEntry | TorchvisionEntry | DetrEntry | PluginEntry
Entry = SearchEntry | ThirdPartyEntry
_PATH_KEYS = ("model", "weights", "export")


class LibrarySpec(Settings):
    format: Literal["1"] = "1"
    detectors: tuple[Annotated[Entry, Field(discriminator="kind")], ...] = Field(min_length=1)
    classes: dict[str, str] = {}  # noqa: RUF012
    """Renames classes, in any case, of every entry and of a data set's labels."""
    labels: tuple[str, ...] = ()
    """The labels to report. Empty takes all that the entries have."""
    held_out: tuple[str, ...] = ()
    """Videos or stills of the detectors' data that they were not trained on."""

    @model_validator(mode="before")
    @classmethod
    def _check_structure(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("expected a mapping with the key detectors, a list of entries")
        entries = values.get("detectors")
        for index, entry in enumerate(entries if isinstance(entries, list) else ()):
            if isinstance(entry, dict) and "kind" not in entry:
                raise ValueError(
                    f"detectors.{index}.kind is missing; expected search, ultralytics, "
                    "torchvision, detr or plugin"
                )
        return values

    @model_validator(mode="after")
    def _check_unique_names(self) -> "LibrarySpec":
        names = [entry.name for entry in self.detectors]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two detectors are called {duplicates[0]}")
        return self

    @property
    def has_modalities(self) -> bool:
        """Whether a frame's modality decides which entries may take it."""
        return len({entry.modality for entry in self.detectors}) > 1

    @property
    def needs_selector(self) -> bool:
        """Whether two entries can take the same frame."""
        modalities = sorted(entry.modality for entry in self.detectors)
        return len(modalities) > 1 and modalities != ["thermal", "visible"]


@dataclass(frozen=True)
class Library:
    path: Path
    spec: LibrarySpec
    """Its entries' paths are absolute."""

    @classmethod
    def find(cls, library: str | Path) -> "Library":
        """`default`, a YAML file, or a directory with `library.yaml`."""
        is_shipped = library == DEFAULT_LIBRARY
        path = SHIPPED_DIRECTORY / library if is_shipped else Path(library).expanduser()
        path = (path / LIBRARY_FILE if path.is_dir() else path).absolute()
        if not path.is_file():
            raise HrldetError(
                f"{library} is not `default`, a YAML file or a directory with {LIBRARY_FILE}"
            )
        spec = LibrarySpec.parse(read_yaml(path), path)
        entries = tuple(_resolve_paths(entry, path.parent) for entry in spec.detectors)
        return cls(path, spec.model_copy(update={"detectors": entries}))

    @property
    def name(self) -> str:
        return self.path.parent.name if self.path.name == LIBRARY_FILE else self.path.stem

    def compute_identities(self) -> dict[str, dict[str, Any]]:
        """What determines each entry's detections, by name. File paths and runtimes are omitted."""
        identities = {}
        for entry in self.spec.detectors:
            identity = entry.model_dump(mode="json", exclude={"name", *_PATH_KEYS})
            identity.update(classes=entry.classes | self.spec.classes, labels=[*self.spec.labels])
            if isinstance(entry, SearchEntry):
                directory = ModelDirectory.find(entry.model).with_search_settings(
                    **entry.search_values
                )
                identity |= directory.spec.search.model_dump()
                identity["weights"] = directory.digest
            elif not isinstance(entry, PluginEntry):
                location = entry.model if isinstance(entry, DetrEntry) else entry.weights
                identity["weights"] = (
                    _compute_digest(Path(location)) if Path(location).exists() else location
                )
            identities[entry.name] = identity
        return identities

    def describe_difference(self, trained: dict[str, dict[str, Any]]) -> str:
        """How the identities differ from those that a selector was `trained` for, if they do."""
        actual = self.compute_identities()
        if set(trained) != set(actual):
            return f"it has the entries {', '.join(actual)}, not {', '.join(trained)}"
        for entry in self.spec.detectors:
            expected, exempt = trained[entry.name], set[str]()
            weights = expected.get("weights")
            if isinstance(entry, SearchEntry) and get_replacement_digest(weights) != weights:
                # Retrained shipped weights come with new defaults. The user's own values count.
                exempt = SearchSettings.model_fields.keys() - entry.search_values.keys()
            for key, value in expected.items():
                actual_value = actual[entry.name].get(key)
                if key not in exempt and actual_value not in (value, get_replacement_digest(value)):
                    return f"{entry.name} has {key} {actual_value}, not {value}"
        return ""


def _resolve_paths(entry: Entry, directory: Path) -> Entry:
    """Resolve paths against `directory`. The name of a shipped or a Hugging Face model is kept."""
    changes = {}
    for key in _PATH_KEYS:
        if value := getattr(entry, key, ""):
            path = directory / Path(value).expanduser()
            is_hub_name = isinstance(entry, DetrEntry) and not path.exists()
            if not (
                is_hub_name or (isinstance(entry, SearchEntry) and value in list_shipped_models())
            ):
                if not path.exists():
                    problem = f"{path} does not exist, and is never downloaded"
                    raise HrldetError(f"{entry.name}: {problem}")
                changes[key] = str(path.resolve())
    return entry.model_copy(update=changes)


def _compute_digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
        if file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
