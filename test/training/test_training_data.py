"""The image cache, augmentation and batch samplers, on generated images."""

import os
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from hrldet_ros import HrldetError
from hrldet_ros.data.datasets.dataset import IGNORED, Dataset, Sample
from hrldet_ros.io.images import read_image, write_image
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.ops import boxes as bx
from hrldet_ros.training.data import colors, windows
from hrldet_ros.training.data.background import add_background_images
from hrldet_ros.training.data.crops import CropBatch, CropSampler
from hrldet_ros.training.data.image_store import PADDING, ImageStore, compute_image_weights
from hrldet_ros.training.data.proposals import ProposalSampler
from hrldet_ros.training.engine import stage_allocation
from hrldet_ros.training.engine.steps import keep_eager
from hrldet_ros.training.trainers.survey import compute_survey_loss

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def write_sample(path, image, rows=()):
    write_image(path, image)
    return Sample.from_rows(path, image.shape[1::-1], rows, path.stem)


def write_noise_dataset(directory, image_count, seed=0):
    rng = np.random.default_rng(seed)
    images = (rng.integers(256, size=(*rng.integers(20, 60, 2), 3)) for _ in range(image_count))
    samples = (
        write_sample(directory / f"{index}.png", image.astype(np.uint8), [(0, 1, 2, 9, 12)])
        for index, image in enumerate(images)
    )
    return Dataset(("thing",), tuple(samples))


def get_cached_image(store, index):
    width, height = store.sizes[index].tolist()
    return store.pixels[store.offsets[index] :][: 3 * width * height].view(height, width, 3).numpy()


@pytest.mark.parametrize("capacity_bytes", [1, 30_000, 100_000, 10**7])
def test_the_cache_serves_every_image_intact_within_its_capacity(tmp_path, capacity_bytes):
    dataset = write_noise_dataset(tmp_path, 40, seed=capacity_bytes)
    expected = [read_image(sample.image) for sample in dataset.samples]
    store, sampled_indices = ImageStore(dataset, np.ones(40), CPU, capacity_bytes), set()
    assert len(store.pixels) <= max(capacity_bytes, *(image.size for image in expected))
    for _ in range(100):
        store.refresh(64)
        for index in store.sample_images(64).unique().tolist():
            np.testing.assert_array_equal(get_cached_image(store, index), expected[index])
            sampled_indices.add(index)
    assert sampled_indices == set(range(40))


def test_a_truncated_image_is_skipped_with_one_warning(tmp_path, capsys):
    dataset = write_noise_dataset(tmp_path, 6)
    os.truncate(dataset.samples[0].image, 100)
    store, sampled_indices = ImageStore(dataset, np.ones(6), CPU, 12_000), set()
    for _ in range(40):
        store.refresh(64)
        sampled_indices.update(store.sample_images(16).tolist())
    assert sampled_indices == {1, 2, 3, 4, 5}
    assert capsys.readouterr().err.count("0.png") == 1
    with pytest.raises(HrldetError, match="none of the 1 training images"):
        ImageStore(replace(dataset, samples=dataset.samples[:1]), np.ones(1), CPU).refresh(1)


def test_labels_are_padded_to_one_length(tmp_path):
    image = np.zeros((50, 50, 3), np.uint8)
    rows = [(0, 10, 10, 20, 30), (IGNORED, 0, 0, 4, 4)]
    samples = write_sample(tmp_path / "a.png", image), write_sample(tmp_path / "b.png", image, rows)
    store = ImageStore(Dataset(("thing",), samples), np.ones(2), CPU)
    labels = store.gather_labels(torch.tensor([1, 0]))
    assert labels.classes.tolist() == [[0, IGNORED], [PADDING, PADDING]]
    assert labels.boxes[0].tolist() == [[15, 20, 10, 20], [2, 2, 4, 4]]
    assert labels.weights.tolist() == [[1, 0], [0, 0]]


@pytest.mark.parametrize("seed", range(3))
def test_the_cpu_and_gpu_kernels_give_the_same_crops(tmp_path, monkeypatch, seed):
    torch.manual_seed(seed)
    store = ImageStore(write_noise_dataset(tmp_path, 5, seed), np.ones(5), CPU)
    store.refresh(1)
    indices = store.sample_images(24)
    is_overhead = torch.rand(24) < 0.5
    crops = windows.orient_randomly(40 * torch.rand(24, 2), 5 + 60 * torch.rand(24, 2), is_overhead)
    arguments = store.pixels, store.offsets[indices], store.sizes[indices], crops, 32, 24
    expected = windows.resample_windows(*arguments)
    monkeypatch.setattr(windows, "warp_with_opencv", windows.warp_with_gather)
    error = (windows.resample_windows(*arguments).float() - expected).abs()
    assert error.max() <= 8  # OpenCV 4 rounds positions to 1/32 pixel.
    assert error.mean() < 1

    transforms = colors.ColorSampler(thermal=bool(seed), device=CPU).sample_transforms(24)
    actual = colors.recolor_with_gather(expected, *transforms)
    error = (actual.float() - colors.recolor_with_opencv(expected, *transforms)).abs()
    assert error.mean() < 0.1  # OpenCV multiplies in fixed point.


def test_a_whole_image_window_reproduces_the_image(tmp_path):
    store = ImageStore(write_noise_dataset(tmp_path, 1), np.ones(1), CPU)
    store.refresh(1)
    full_window = windows.Windows(store.sizes / 2, store.sizes.float().diag_embed())
    size = store.sizes[0].tolist()
    (crop,) = windows.resample_windows(store.pixels, store.offsets, store.sizes, full_window, *size)
    np.testing.assert_array_equal(crop, get_cached_image(store, 0))


def test_thermal_augmentation_has_both_polarities_and_false_color():
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 1, 256, 1).repeat(400, 1, 1, 3)
    for thermal, colored_fraction, inverted_fraction in ((False, 0, 0), (True, 0.3, 0.5)):
        images = colors.ColorSampler(thermal, CPU).recolor_images(ramp)[:, 0].float()
        is_colored = (images.amax(2) - images.amin(2)).amax(1) > 60
        is_inverted = images[~is_colored, 0, 0] > images[~is_colored, -1, 0]
        assert is_colored.float().mean() == pytest.approx(colored_fraction, abs=0.06)
        assert is_inverted.float().mean() == pytest.approx(inverted_fraction, abs=0.08)


def sample_crops(sampler):
    sampler.refresh()
    return sampler.sample_batch()


def test_crops_contain_unclipped_objects_of_5_and_500_pixels(tmp_path):
    rows = [(0, 50, 50, 55, 55), (1, 300, 200, 800, 700)]
    sample = write_sample(tmp_path / "a.png", np.zeros((765, 1360, 3), np.uint8), rows)
    dataset = Dataset(("small", "large"), (sample,))
    spec = stage_allocation.create_spec(dataset, None)
    sampler = CropSampler(dataset, spec, CPU, keep_eager)
    batches = [sample_crops(sampler) for _ in range(16)]
    scale = spec.search.survey_size / max(sample.size)
    for label, side in enumerate((5, 500)):
        sides = torch.cat([batch.boxes[batch.classes == label, 2] for batch in batches])
        assert sides.max() > side * scale > 3


def test_ignored_regions_are_masked_from_the_loss(tmp_path):
    image = np.zeros((400, 400, 3), np.uint8)
    image[100:220, 100:260] = 255
    rows = [(0, 300, 300, 320, 320), (IGNORED, 100, 100, 260, 220)]
    dataset = Dataset(("thing",), (write_sample(tmp_path / "a.png", image, rows),))
    spec = stage_allocation.create_spec(dataset, None, 416)
    batch = sample_crops(CropSampler(dataset, spec, CPU, keep_eager))
    cells = batch.pixels[:, 4::8, 4::8].float().mean(3)
    is_white = cells > 0.98 * cells.amax((1, 2), keepdim=True).clamp(min=180)
    assert is_white.sum() > 500
    assert batch.loss_mask[is_white].float().mean() < 0.03  # The corners of a rolled region.
    assert batch.loss_mask[cells < 60].float().mean() > 0.9


def test_overhead_augmentation_has_all_orientations_with_matching_labels(tmp_path):
    image = np.zeros((400, 400, 3), np.uint8)
    image[190:210, 170:230], image[190:198, 170:190] = 100, 255
    dataset = Dataset(
        ("bar",), (write_sample(tmp_path / "a.png", image, [(0, 170, 190, 230, 210)]),)
    )
    spec = stage_allocation.create_spec(dataset, None, 416).with_changes("test", overhead=True)
    crop_sampler = CropSampler(dataset, spec, CPU, keep_eager)
    batches = [sample_crops(crop_sampler) for _ in range(8)]
    proposal_sampler = ProposalSampler(SearchModel(spec).eval(), dataset, CPU)
    proposal_sampler.refresh(8)
    glimpses = proposal_sampler.sample_batch(8, label_fraction=1.0)
    for pairs in (
        [pair for b in batches for pair in zip(b.pixels[b.crop_indices], b.boxes, strict=True)],
        zip(glimpses.pixels, 48 * glimpses.labels, strict=True),
    ):
        orientations = Counter()
        for pixels, box in pairs:
            x1, y1, x2, y2 = bx.from_cxcywh(box).round().int().tolist()
            inside = pixels[y1:y2, x1:x2].float().mean(2).numpy()
            if min(x1, y1) > 0 and max(x2, y2) < len(pixels):
                assert np.median(inside) > pixels[y1 - 1, x1 - 1].float().mean()
                y, x = np.divide(np.unravel_index(inside.argmax(), inside.shape), inside.shape)
                orientations[x < 0.5, y < 0.5, x2 - x1 > y2 - y1] += 1
        assert len(orientations) == 8


@pytest.mark.parametrize("size, cell_count", [(6, 4), (100, 4), (130, 11), (240, 21)])
def test_a_large_label_is_assigned_more_cells(size, cell_count):
    output = torch.zeros(1, 5, 32, 32, requires_grad=True)
    box, first = torch.tensor([[125.0, 126.7, size, size]]), torch.zeros(1, dtype=torch.long)
    batch = CropBatch(output, torch.ones(1, 32, 32, dtype=torch.bool), first, box, first)
    compute_survey_loss(output, batch)[1].backward()
    assert output.grad[0].any(0).sum() == cell_count


def test_padding_rows_do_not_change_the_survey_loss():
    output, mask = torch.randn(2, 7, 16, 16), torch.rand(2, 16, 16) < 0.9
    boxes = torch.cat([128 * torch.rand(30, 2), 4 + 40 * torch.rand(30, 2)], 1)
    classes = torch.cat([torch.randint(3, (12,)), torch.full((18,), -1)])
    columns = torch.randint(2, (30,)), boxes, classes
    expected = compute_survey_loss(output, CropBatch(output, mask, *(c[:12] for c in columns)))
    torch.testing.assert_close(
        compute_survey_loss(output, CropBatch(output, mask, *columns)), expected
    )


def test_background_images_are_negatives_that_are_never_held_out(tmp_path):
    dataset = write_noise_dataset(tmp_path / "labelled", 4)
    write_noise_dataset(tmp_path / "terrain/shore", 30)
    extended = add_background_images(dataset, [tmp_path / "terrain", tmp_path / "terrain/shore"])
    assert [len(sample.boxes) for sample in extended.samples] == [1] * 4 + [0] * 30
    assert len(extended.exclude_groups(["0"]).samples) == 33
    weights = compute_image_weights(extended, 0.5)
    assert weights[4:].sum() / weights.sum() == pytest.approx(0.12)


@pytest.mark.parametrize(
    "name, message",
    [("labelled", "1 labelled objects"), ("empty", "no images"), ("absent", "not a directory")],
)
def test_an_unusable_background_directory_is_refused(tmp_path, name, message):
    dataset = write_noise_dataset(tmp_path / "labelled", 1)
    (tmp_path / "empty").mkdir()
    with pytest.raises(HrldetError, match=message):
        add_background_images(dataset, [tmp_path / name])
