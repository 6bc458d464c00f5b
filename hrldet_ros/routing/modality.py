"""Whether a frame is from a thermal or a visible-light camera, in a still and in a stream."""

import math
from statistics import fmean

from hrldet_ros.common.arrays import Image
from hrldet_ros.config.choices import Modality
from hrldet_ros.ops.image_transforms import create_thumbnail
from hrldet_ros.runtime.stages import Stage
from hrldet_ros.structures.detections import Detections

EVIDENCE_CONF = 0.25
"""The score threshold for `compute_evidence`, whatever the caller's `conf` is."""
_QUADRANT_LOGIT = 4.0
_CERTAIN_LOGIT = 2.5  # A probability of 0.92.
_EVIDENCE_WEIGHT, _EVIDENCE_OFFSET = 2.0, 0.5
_SWITCH_FRAME_COUNT = 2
_COMPARISON_INTERVAL = 30  # Frames, so that an ambiguous scene does not halve the frame rate.


def classify_frame(classifier: Stage, image: Image) -> float:
    """The log-odds that `image` is thermal. Near 0, they are averaged with those of its quadrants,
    whose thumbnails keep more of the texture."""

    def classify_view(view: Image) -> float:
        return float(classifier(create_thumbnail(view)[None])[0][0, 0])

    if abs(logit := classify_view(image)) >= _QUADRANT_LOGIT:
        return logit
    rows, columns = ((slice((side + 1) // 2), slice(side // 2, None)) for side in image.shape[:2])
    return fmean(
        [logit, *(classify_view(image[row, column]) for row in rows for column in columns)]
    )


def list_modalities(thermal_logit: float) -> list[Modality]:
    """The more probable modality, followed by the other one if the classifier is uncertain."""
    modalities: list[Modality] = ["visible", "thermal"]
    if thermal_logit > 0:
        modalities.reverse()
    return modalities[: 1 if abs(thermal_logit) >= _CERTAIN_LOGIT else 2]


def compute_evidence(detections: Detections, modality: Modality, thermal_logit: float) -> float:
    """The log-odds scale on which two modalities' results for one frame are compared.

    A detector has few confident detections in the other camera's frames.
    """
    scores = detections.scores[detections.scores >= EVIDENCE_CONF]
    prior = thermal_logit if modality == "thermal" else 0.0
    return prior + _EVIDENCE_WEIGHT * math.log(_EVIDENCE_OFFSET + float(scores @ scores))


class ModalityFilter:
    """A stream's modality changes only when consecutive frames are classified as the other one."""

    def __init__(self) -> None:
        self.current: Modality | None = None
        self._opposing_count = self._frames_until_comparison = 0

    @property
    def is_undecided(self) -> bool:
        return self.current is None or bool(self._opposing_count)

    def select_modalities(self, thermal_logit: float | None) -> list[Modality]:
        """Those to run on this frame. `thermal_logit` is None if it was not classified."""
        self._frames_until_comparison -= 1
        modalities = [] if thermal_logit is None else list_modalities(thermal_logit)
        if self.current is None:
            return modalities
        is_opposing = bool(modalities) and modalities[0] != self.current
        is_deferred = len(modalities) > 1 and self._frames_until_comparison > 0
        self._opposing_count = self._opposing_count + 1 if is_opposing and not is_deferred else 0
        if self._opposing_count < _SWITCH_FRAME_COUNT:
            return [self.current]
        self._opposing_count = 0
        if len(modalities) > 1:
            self._frames_until_comparison = _COMPARISON_INTERVAL
        return modalities
