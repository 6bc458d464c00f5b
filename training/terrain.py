"""Training images of open country, made from object-free terrain tiles.

VisDrone shows towns only. Terrain alone would train a model to expect no objects there, so some
images also get pasted objects, together with pasted street patches that contain none.
"""

import string
from pathlib import Path

import cv2
import numpy as np

from hrldet_ros.data.datasets.dataset import Dataset, Sample
from hrldet_ros.io.images import list_files, read_image, write_image
from hrldet_ros.ops import boxes as bx
from hrldet_ros.training.data.image_store import iterate_images

IMAGE_SIZE, SATELLITE_CELL_SIZE = (1200, 800), (520, 450)
MOSAIC_COUNT, COMPOSITE_COUNT = 30, 120
TEXT_LINE_COUNT = 6
PATCHES_PER_COMPOSITE = 16  # That many objects, and as many empty patches.
MARGIN_FRACTION = 0.3  # Of a patch's mean side. The margin is blended into the terrain.


def create_mosaic(tiles: list[np.ndarray], grid_size: int, rng: np.random.Generator) -> np.ndarray:
    """Combine `grid_size`² downscaled tiles, which simulates `grid_size` times the altitude."""
    cell_size = IMAGE_SIZE[0] // grid_size, IMAGE_SIZE[1] // grid_size

    def sample_cell() -> np.ndarray:
        tile = cv2.flip(tiles[rng.integers(len(tiles))], int(rng.integers(-1, 2)))
        return cv2.resize(tile, cell_size, interpolation=cv2.INTER_AREA)

    return np.vstack(
        [np.hstack([sample_cell() for _ in range(grid_size)]) for _ in range(grid_size)]
    )


def create_satellite_samples(rsod_directory: Path, output_directory: Path) -> list[Sample]:
    """Write 2x2 mosaics of RSOD's training images at half size, as negatives: towns, airports and
    industry at a scale where a car is a few pixels. Its overpass images are excluded."""
    paths = [p for p in list_files(rsod_directory / "images/train") if "overpass" not in p.name]
    order, samples = np.random.default_rng(0).permutation(len(paths)), []
    for index, group in enumerate(order[: len(order) // 4 * 4].reshape(-1, 4)):
        images = (read_image(paths[i]) for i in group)
        cells = [cv2.resize(i, SATELLITE_CELL_SIZE, interpolation=cv2.INTER_AREA) for i in images]
        image = np.vstack([np.hstack(cells[:2]), np.hstack(cells[2:])])
        write_image(path := output_directory / f"{index:03}.jpg", image)
        samples.append(Sample.from_rows(path, image.shape[1::-1], (), "satellite"))
    return samples


def draw_text_overlay(image: np.ndarray, rng: np.random.Generator) -> None:
    """Imitate a camera's on-screen display. Without it, a model detects letters as cars."""
    for _ in range(TEXT_LINE_COUNT):
        text = "".join(rng.choice(list(string.ascii_letters + 3 * string.digits + " .:-/"), 24))
        origin, scale = rng.integers(image.shape[1::-1]).tolist(), rng.uniform(0.4, 1.2)
        for color, thickness in (((0, 0, 0), 3), ((255, 255, 255), 1))[rng.integers(2) :]:
            cv2.putText(image, text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, color, thickness)


def paste_patch(terrain: np.ndarray, patch: np.ndarray, margin: int, region: np.ndarray) -> None:
    """Blend `patch` into the xyxy `region`, shifting its border's color toward the terrain's."""
    target = terrain[region[1] : region[3], region[0] : region[2]]
    ramps = [np.minimum(np.arange(n) + 0.5, n - 0.5 - np.arange(n)) for n in patch.shape[:2]]
    alpha = np.outer(*((ramp / margin).clip(0, 1) for ramp in ramps))[..., None]
    shift = ((target.astype(float) - patch) * (1 - alpha)).sum((0, 1)) / (1 - alpha).sum()
    target[:] = (alpha * (patch + 0.5 * shift) + (1 - alpha) * target).clip(0, 255)


def paste_objects(
    terrain: np.ndarray, sample: Sample, image: np.ndarray, rng: np.random.Generator
) -> list[tuple[float, ...]]:
    """Paste isolated objects of `sample`, and as many empty patches. Returns the label rows."""
    occupied, rows = np.vstack([sample.boxes, sample.ignored]), []
    regions = np.zeros((0, 4))
    for index in rng.permutation(len(sample.boxes)):
        box = sample.boxes[index].astype(int)
        margin = max(2, round(MARGIN_FRACTION * bx.get_sizes(box).mean()))
        padded = box + margin * np.array([-1, -1, 1, 1])
        size = bx.get_sizes(padded)
        if len(rows) == PATCHES_PER_COMPOSITE or size.max() > 250:
            continue
        empty_patch = np.tile(rng.integers(np.subtract(sample.size, size)), 2) + np.r_[0, 0, size]
        for source, object_count in ((padded, 1), (empty_patch, 0)):
            origin = rng.integers(np.subtract(terrain.shape[1::-1], size))
            region = np.r_[origin, origin + size]
            if (
                np.count_nonzero(bx.compute_intersections(source[None], occupied)) != object_count
                or (bx.clip_boxes(source, *sample.size) != source).any()
                or bx.compute_intersections(region[None], regions).any()
            ):
                break
            patch = image[source[1] : source[3], source[0] : source[2]]
            paste_patch(terrain, patch, margin, region)
            regions = np.vstack([regions, region])
            if object_count:
                rows.append((sample.classes[index], *(region + box - padded)))
    return rows


def create_terrain_samples(
    objects: Dataset, tile_directory: Path, output_directory: Path
) -> list[Sample]:
    """Write mosaics without objects, and composites with those of `objects`, as files."""
    rng, samples = np.random.default_rng(0), []
    tiles = [read_image(path) for path in list_files(tile_directory)]
    sources = iterate_images(objects.samples, 0)
    for index in range(MOSAIC_COUNT + COMPOSITE_COUNT):
        is_composite = index >= MOSAIC_COUNT
        image = create_mosaic(tiles, rng.choice((1, 1, 2) if is_composite else (3, 4, 6, 8)), rng)
        if index % 2:
            draw_text_overlay(image, rng)
        rows = paste_objects(image, *next(sources), rng) if is_composite else []
        write_image(path := output_directory / f"{index:03}.jpg", image)
        samples.append(Sample.from_rows(path, image.shape[1::-1], rows, "terrain"))
    return samples
