"""What every detector returns, and the protocol that they all follow."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from hrldet_ros.common.arrays import Array, Image
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.limits import check_size
from hrldet_ros.config.choices import DEFAULT_CONF, DEFAULT_IOU
from hrldet_ros.structures.ground import GroundPositions
from hrldet_ros.structures.profiling import FrameProfile
from hrldet_ros.structures.route import Route
from hrldet_ros.structures.trace import SearchTrace

MAX_DETECTIONS = 100_000
"""In one frame. Beyond it, the lowest scores are dropped."""
MAX_THIRD_PARTY_DETECTIONS = 500
"""In one call of a third-party network, whose time grows with it. `tile` gives more calls."""


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one frame, as columns, best score first."""

    boxes: Array
    """(N, 4) xyxy, frame pixels."""
    scores: Array
    """(N,) from 0 to 1."""
    classes: Array
    """(N,) indices into `labels`."""
    labels: tuple[str, ...]
    """Every label that the detector knows."""
    detector: str = ""
    """Name of the detector that found them."""
    ids: Array | None = None
    """(N,) track ids, if a `Stream` tracks them."""
    ground: GroundPositions | None = None
    """Their positions, if a `Stream` has the camera's pose."""
    trace: SearchTrace | None = None
    """The box search's steps for every searched proposal, including those not reported."""
    route: Route | None = None
    """Why a router chose `detector`."""
    work: FrameProfile | None = None
    """The pixels, glimpses and time that the box search used for this frame."""
    runtime: str = ""
    """The runtime that ran this frame, if the detector reports it."""
    suggestion: str = ""
    """How the user can make such frames faster, if the detector knows."""

    def __post_init__(self) -> None:
        count = len(self.scores)
        if self.boxes.shape != (count, 4) or self.classes.shape != (count,):
            raise HrldetError(
                f"{count} scores need boxes of shape ({count}, 4) and as many classes; "
                f"found {self.boxes.shape} and {self.classes.shape}"
            )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array | slice) -> "Detections":
        """Select rows by a mask, an index array or a slice."""
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            classes=self.classes[rows],
            ids=None if self.ids is None else self.ids[rows],
            ground=None if self.ground is None else self.ground[rows],
        )

    @property
    def names(self) -> list[str]:
        """Each detection's label."""
        return [self.labels[index] for index in self.classes.tolist()]

    def only(self, names: Iterable[str]) -> "Detections":
        return self[np.isin(self.classes, find_label_indices(names, self.labels))]

    def records(self) -> list[dict[str, Any]]:
        """One JSON-ready dict per detection."""
        scores = self.scores.astype(float).round(4).tolist()
        boxes = self.boxes.astype(float).round(2).tolist()
        records = [
            {"label": name, "score": score, "box": box}
            for name, score, box in zip(self.names, scores, boxes, strict=True)
        ]
        if self.ids is not None:
            for record, track_id in zip(records, self.ids.tolist(), strict=True):
                record["id"] = track_id
        if self.ground is not None:
            for record, position in zip(records, self.ground.to_records(), strict=True):
                record["ground"] = position
        return records


class Detector(Protocol):
    """Maps a frame to `Detections`, with no state between calls, so that cameras can share it."""

    @property
    def name(self) -> str: ...
    @property
    def labels(self) -> tuple[str, ...]: ...
    @property
    def runtime(self) -> str: ...
    def __call__(
        self, image: Image, conf: float = DEFAULT_CONF, iou: float = DEFAULT_IOU
    ) -> Detections: ...


def uses_gpu(detector: Detector) -> bool:
    """The attribute is optional, so that plug-ins need not have it."""
    return bool(getattr(detector, "uses_gpu", False))


def find_label_indices(names: Iterable[str], labels: tuple[str, ...]) -> list[int]:
    names = list(names)
    if unknown := [name for name in names if name not in labels]:
        raise HrldetError(f"unknown class {unknown[0]!r}; the classes are {', '.join(labels)}")
    return [labels.index(name) for name in names]


def create_class_mapping(names: Iterable[str], labels: tuple[str, ...]) -> Array:
    """Each name's index in `labels`, ignoring case unless it matches exactly; -1 if absent."""
    exact = {label: index for index, label in enumerate(labels)}
    folded = {label.casefold(): index for label, index in exact.items()}
    return np.array([exact.get(name, folded.get(name.casefold(), -1)) for name in names], int)


def check_frame(image: Image, conf: float, iou: float) -> None:
    """Raise unless `image` is BGR within the size limit, and both thresholds are in [0, 1]."""
    if not (0 <= conf <= 1 and 0 <= iou <= 1):
        raise HrldetError(f"conf and iou must lie from 0 to 1; found {conf} and {iou}")
    expected = "expected an (H, W, 3) uint8 BGR array, as cv2.imread gives"
    if not isinstance(image, np.ndarray):
        raise HrldetError(f"found {type(image).__name__}; {expected}")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise HrldetError(f"found a {image.dtype} array of shape {image.shape}; {expected}")
    check_size(image.shape[1], image.shape[0], "the frame")
