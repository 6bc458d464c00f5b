"""The static input shapes of the networks, for a CUDA graph or an exported graph."""

from typing import NamedTuple

from hrldet_ros.config.model_directory import ModelSpec
from hrldet_ros.config.search_settings import SearchSettings
from hrldet_ros.detectors.search.proposals import MAX_PROPOSALS
from hrldet_ros.detectors.search.region_evidence import WINDOW_BATCH_SIZE
from hrldet_ros.detectors.search.regions import MAX_SINGLE_LEVEL_SIDE
from hrldet_ros.detectors.search.zoom import WINDOW_PIXELS
from hrldet_ros.models.survey import CELLS_PER_PROPOSAL, STRIDE
from hrldet_ros.ops import image_transforms as transforms
from hrldet_ros.structures.profiling import FrameProfile


class StageShapes(NamedTuple):
    """The shape of each stage's pixels for frames of one size. Empty if the stage does not run."""

    survey: tuple[int, ...]
    zoom: tuple[int, ...]
    search: tuple[int, ...]

    @classmethod
    def from_frame_size(cls, spec: ModelSpec, width: int, height: int) -> "StageShapes":
        search, side = spec.search, spec.glimpse_side
        columns, rows = transforms.compute_survey_sizes(width, height, search.survey_size)[-1]
        # A tiny frame gives fewer proposals than `search.glimpses`.
        proposal_count = min(MAX_PROPOSALS, columns * rows // STRIDE**2 // CELLS_PER_PROPOSAL)
        count = min(search.glimpses, proposal_count)
        zooms = search.zooms and transforms.compute_zoom_scale(width, height, search.survey_size)
        zoom = (search.zooms, *transforms.ZOOM_WINDOW_SIZE[::-1], 3) if zooms else ()
        return cls((rows, columns, 3), zoom, (count, side, side, 3) if count else ())

    def create_profile(self) -> FrameProfile:
        zooms, glimpses = sum(self.zoom[:1]), sum(self.search[:1])
        pixel_count = self.survey[0] * self.survey[1] + zooms * WINDOW_PIXELS
        return FrameProfile(pixel_count, zooms, glimpses)


def get_dynamic_survey_name(spec: ModelSpec) -> str:
    """The stage that surveys a batch in the region search."""
    return "context" if spec.regions else "zoom"


def get_batch_size(spec: ModelSpec, stage: str, image_shape: tuple[int, ...]) -> int:
    """The static batch size of `stage` in the region search and in follow mode."""
    if stage == "search":
        return max(spec.search.glimpses, 1)
    return WINDOW_BATCH_SIZE if image_shape[1::-1] == transforms.ZOOM_WINDOW_SIZE else 1


def list_static_shapes(
    spec: ModelSpec, search_config: SearchSettings, width: int, height: int
) -> list[tuple[str, tuple[int, ...]]]:
    """The name and input shape of every stage that a frame of this size can run on a GPU."""
    frame_spec = spec.model_copy(update={"search": search_config})
    shapes = StageShapes.from_frame_size(frame_spec, width, height)
    if max(width, height) <= MAX_SINGLE_LEVEL_SIDE:
        return [(name, shape) for name, shape in shapes._asdict().items() if shape]
    name, window_shape = get_dynamic_survey_name(spec), (*transforms.ZOOM_WINDOW_SIZE[::-1], 3)
    stages = [(name, shapes.survey), (name, window_shape), ("search", shapes.search[1:])]
    return [(name, (get_batch_size(spec, name, shape), *shape)) for name, shape in stages if shape]
