"""Keeping the copies of one image, and the frames of one video, in the same split."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hrldet_ros.data.datasets.dataset import Sample
from hrldet_ros.data.datasets.file_names import UNNAMED_VIDEO, get_roboflow_source

_SEGMENT_COUNT = 10
_BLOCK_BYTES = 4096


class _FileStat(NamedTuple):
    size: int
    device: int
    inode: Hashable


def find_copies(images: Sequence[Path], query_count: int | None = None) -> list[list[int]]:
    """Return the indices of each set of byte-identical files or Roboflow copies of one source.

    Only files of equal size are opened, and only those with an equal middle block are fully read.
    With `query_count`, sets that hold none of the first `query_count` images may be missing.
    """
    indices = range(len(images))
    stats = [_stat_file(image) for image in images]
    same_file = _split_sets([indices], stats.__getitem__)
    index_by_stat = {stat: index for index, stat in enumerate(stats) if stat}
    sizes = {index: stat.size for stat, index in index_by_stat.items()}
    query_sizes = {stat.size for stat in stats[:query_count] if stat}
    identical = _split_sets([[i for i in sizes if sizes[i] in query_sizes]], sizes.__getitem__)
    identical = _split_sets(identical, lambda i: _hash_middle_block(images[i], sizes[i]))
    identical = _split_sets(identical, lambda i: sizes[i] <= _BLOCK_BYTES or _hash_file(images[i]))
    augmented = _split_sets([indices], lambda i: get_roboflow_source(images[i].stem))

    parents = list(indices)  # A union-find forest, since an image may be in several sets.

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, *others in (*same_file, *identical, *augmented):
        for index in others:
            parents[find_root(index)] = find_root(first)
    linked = {index for part in (*same_file, *identical, *augmented) for index in part}
    return _split_sets([sorted(linked)], find_root)


def assign_groups(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """Return `samples` with one group for each set of copies, and a single video in segments."""
    regrouped, copies = list(samples), find_copies([sample.image for sample in samples])
    unnamed = [index for index, sample in enumerate(samples) if sample.group == UNNAMED_VIDEO]
    _assign_segments(regrouped, sorted(unnamed, key=lambda index: samples[index].image))
    _merge_groups(regrouped, copies)
    if len({sample.group for sample in regrouped}) == 1:
        _assign_segments(regrouped, range(len(regrouped)))
        _merge_groups(regrouped, copies)
    return tuple(regrouped)


def find_training_copies(images: Sequence[Path], training: Sequence[Path]) -> dict[int, Path]:
    """Map the index of each of `images` that has a copy in `training` to that copy."""
    count = len(images)
    return {
        index: training[indices[-1] - count]
        for indices in find_copies([*images, *training], count)
        for index in indices
        if index < count <= indices[-1]
    }


def _assign_segments(samples: list[Sample], indices: Sequence[int]) -> None:
    for position, index in enumerate(indices):
        segment = position * _SEGMENT_COUNT // len(indices)
        samples[index] = replace(samples[index], group=f"{samples[index].group} part {segment}")


def _merge_groups(samples: list[Sample], copies: Iterable[list[int]]) -> None:
    """Move each set of `copies` into the largest of its groups, so that videos keep their names."""
    sizes = Counter(sample.group for sample in samples)
    for indices in copies:
        group = min((samples[i].group for i in indices), key=lambda name: (-sizes[name], name))
        for index in indices:
            if samples[index].group != group:
                samples[index] = replace(samples[index], group=group)


def _split_sets(
    sets: Iterable[Sequence[int]], get_key: Callable[[int], Hashable]
) -> list[list[int]]:
    """Divide each of `sets` by `get_key`, dropping single indices and those whose key is None."""
    parts: dict[Hashable, list[int]] = defaultdict(list)
    for set_index, indices in enumerate(sets):
        for index in indices:
            if (value := get_key(index)) is not None:
                parts[set_index, value].append(index)
    return [part for part in parts.values() if len(part) > 1]


def _stat_file(path: Path) -> _FileStat | None:
    try:
        stat = path.stat()
        # Some file systems report the inode 0 for every file.
        return _FileStat(stat.st_size, stat.st_dev, stat.st_ino or path)
    except OSError:  # A broken link in a split that was only listed.
        return None


def _hash_middle_block(path: Path, size: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)  # A file object would double the cost.
    try:
        block = os.pread(descriptor, _BLOCK_BYTES, max(0, (size - _BLOCK_BYTES) // 2))
    finally:
        os.close(descriptor)
    return hashlib.sha256(block).digest()


def _hash_file(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
