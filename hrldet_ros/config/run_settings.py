"""All user settings. The nodes' parameters and `--params` are generated from these classes."""

import fnmatch
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_yaml
from hrldet_ros.config.choices import (
    CAMERA_TOPIC,
    DEFAULT_CONF,
    DEFAULT_IOU,
    DEFAULT_MODEL,
    Policy,
    Runtime,
)
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.config.search_settings import (
    MAX_GLIMPSES,
    MAX_PRICE,
    MAX_SURVEY_SIZE,
    MAX_WINDOWS,
    MAX_ZOOMS,
    SearchOverrides,
)
from hrldet_ros.config.settings import describe_unknown_key

DYNAMIC_PARAMETERS = ("conf", "iou", "classes", "budget_ms")
"""The settings that may change between two frames."""
PER_CAMERA_PARAMETERS = ("image", "track", "follow", *GroundSettings.model_fields)
"""The settings that each of several cameras can have for itself."""
_MAX_DEPTH = 6  # Of nested namespaces. A YAML alias can nest without end.
_IGNORED_KEYS = ("use_sim_time", "library")
_NEVER_SHARED = ("image", "mount_rpy", "mount_xyz", "gimbal", "camera_info", "camera_frame")


class StreamSettings(GroundSettings):
    conf: float = Field(default=DEFAULT_CONF, ge=0, le=1)
    """Minimum score of a reported detection."""
    iou: float = Field(default=DEFAULT_IOU, ge=0, le=1)
    """IoU above which NMS removes the weaker of two boxes of one class."""
    classes: tuple[str, ...] = ()
    """Report only these labels. Empty reports all."""
    track: bool = True
    """Assign track ids in video."""
    follow: bool = True
    """In video, start a survey about every 12 frames, and follow its objects in the others."""
    budget_ms: float = Field(default=0.0, ge=0, le=60_000)
    """Time limit per frame in milliseconds. A model scales its survey size, zooms and glimpses to
    fit, and the router selects among the detectors that fit. 0 is no limit."""


class RunSettings(StreamSettings):
    image: str = Field(default=CAMERA_TOPIC, min_length=1)
    """Topic of the camera's Image or CompressedImage. If only `<image>/compressed` carries
    frames, that is used."""
    cameras: tuple[
        Annotated[str, Field(pattern=r"^[A-Za-z]([A-Za-z0-9]|_[A-Za-z0-9])*$")], ...
    ] = ()
    """Names of several cameras that share the node, in place of `image`. Set it at the start."""
    model: str = DEFAULT_MODEL
    """A shipped model's name, or a model directory. For `search_node`."""
    library: str = ""
    """A library's directory or file. For `router_node`, where empty is `default`."""
    runtime: Runtime = "auto"
    """The inference runtime. `auto` is the first that works of `tensorrt`, `cuda`,
    `onnx-int8`, `onnx` (ONNX Runtime in full precision) and `torch` (on the CPU)."""
    threads: int = Field(default=0, ge=0, le=256)
    """ONNX Runtime's threads. 0 uses one per core, up to 8."""
    survey_size: int = Field(default=0, ge=0, le=MAX_SURVEY_SIZE)
    """Pixels of the frame's longer side in the survey's input. 0 uses the model's value."""
    zooms: int = Field(default=-1, ge=-1, le=MAX_ZOOMS)
    """Maximum number of windows surveyed again at a larger scale. -1 uses the model's value."""
    glimpses: int = Field(default=-1, ge=-1, le=MAX_GLIMPSES)
    """Maximum number of proposals that get a glimpse. -1 uses the model's value."""
    windows: int = Field(default=-1, ge=-1, le=MAX_WINDOWS)
    """Maximum number of region windows in a frame larger than 2048 pixels. -1 uses the model's
    value, which is normally no limit."""
    window_price: float = Field(default=-1.0, ge=-1, le=MAX_PRICE)
    """A lower value searches more of such a frame, and 0 all of it. -1 uses the model's value."""
    policy: Literal[""] | Policy = ""
    """What moves the boxes: `student`, `teacher`, `center` or `none`. Empty uses the model's."""
    autostart: bool = True
    """The node configures and activates itself. Turn it off under a lifecycle manager."""

    @property
    def search_overrides(self) -> SearchOverrides:
        """ROS parameters cannot be None, so an unset one has its default as a sentinel."""
        values = self.model_dump(include=set(SearchOverrides.model_fields), exclude_defaults=True)
        return SearchOverrides.parse(values, self.model)

    @property
    def named_image(self) -> str | None:
        """`image` if the user set it. A bag's only image topic needs no name."""
        return self.image if "image" in self.model_fields_set else None


def resolve_camera_settings(
    settings: RunSettings, by_camera: Mapping[str, Mapping[str, Any]], source: object
) -> dict[str, RunSettings]:
    """Apply `by_camera` to the node's `settings`. A single camera has no name."""
    if not settings.cameras:
        return {"": settings}
    for key in _NEVER_SHARED:
        if getattr(settings, key) != RunSettings.model_fields[key].default:
            raise HrldetError(f"{source}: with cameras, set {settings.cameras[0]}.{key}, not {key}")
    cameras = {}
    for name in settings.cameras:
        values = {"image": f"/{name}/image_raw", **by_camera.get(name, {})}
        if unknown := values.keys() - PER_CAMERA_PARAMETERS:
            problem = describe_unknown_key(min(unknown), PER_CAMERA_PARAMETERS)
            raise HrldetError(f"{source}: {name}: {problem}")
        cameras[name] = settings.with_changes(f"{source}: {name}", cameras=(), **values)
    return cameras


def read_params(path: Path | None, **overrides: Any) -> RunSettings:
    """Read a ROS parameter file or a flat mapping, and apply the `overrides` that are not None.

    With a library, the router's section is read. Of several cameras, the one with the overriding
    `image` is selected, or else the first.
    """
    if overrides.get("model"):
        if overrides.get("library"):
            raise HrldetError("give --model or --library, not both")
        overrides["library"] = ""
    name = "router_node" if overrides.get("library") else "search_node"
    values = (read_yaml(path) or {}) if path else {}
    if isinstance(values, dict) and (sections := _find_sections(values, "", _MAX_DEPTH)):
        matches = [part for node, part in sections if fnmatch.fnmatch(name, node.split("/")[-1])]
        if not matches:
            raise HrldetError(f"{path} has no section for {name} or /**")
        values = {k: v for part in matches for k, v in part.items() if k not in _IGNORED_KEYS}
    settings = _select_camera(values, path, overrides.get("image"))
    return settings.with_changes("the command line", **overrides)


def _select_camera(values: Any, path: Path | None, image: str | None) -> RunSettings:
    by_camera: dict[str, dict[str, Any]] = {}
    if isinstance(values, dict) and isinstance(names := values.get("cameras"), list):
        for key in list(values):  # ROS takes them nested, or joined with a dot.
            name, _, rest = key.partition(".")
            if name in names and (rest or isinstance(values[key], dict)):
                value = values.pop(key)
                by_camera.setdefault(name, {}).update({rest: value} if rest else value)
    shared = RunSettings.parse(values, path)
    cameras = list(resolve_camera_settings(shared, by_camera, path).values())
    if not image:
        return cameras[0]
    topic = "/" + image.removesuffix("/compressed").lstrip("/")
    return next((c for c in cameras if c.image.removesuffix("/compressed") == topic), shared)


def _find_sections(tree: dict[str, Any], node: str, depth: int) -> list[tuple[str, dict[str, Any]]]:
    branches = [(key, value) for key, value in tree.items() if isinstance(value, dict) and depth]
    return [
        section
        for key, value in branches
        for section in (
            [(node, value)] if key == "ros__parameters" else _find_sections(value, key, depth - 1)
        )
    ]
