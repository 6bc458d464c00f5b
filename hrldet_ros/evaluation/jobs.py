"""Evaluates one model on one dataset, bag or video, and runs such jobs in parallel."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import cv2
from tqdm import tqdm

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.data.datasets.dataset import Dataset
from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.data.datasets.summary import abridge_notes
from hrldet_ros.data.recording import LABELS_TOPIC
from hrldet_ros.evaluation import ground_truth, modes
from hrldet_ros.evaluation.accumulator import MetricsAccumulator
from hrldet_ros.evaluation.ground_truth import GroundTruth
from hrldet_ros.evaluation.mapping import open_mapper
from hrldet_ros.evaluation.modes import FrameResult
from hrldet_ros.evaluation.visualizations import Visualization, draw_examples
from hrldet_ros.io import messages
from hrldet_ros.io.bags.reader import is_bag
from hrldet_ros.io.sources import Source, create_stills_source, open_source
from hrldet_ros.io.video import CODECS
from hrldet_ros.pipeline.loading import load_from_settings
from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.routing.entries import map_label
from hrldet_ros.routing.router import Router
from hrldet_ros.structures.detections import Detector, create_class_mapping

Mode = Literal["every", "recorded", "realtime"]


@dataclass(frozen=True)
class EvaluationJob:
    path: Path
    settings: RunSettings
    mode: Mode = "every"
    split: str = "val"
    """The dataset split. `held-out` is the part of `train` that was excluded from training."""
    topic: str | None = None
    labels: str | None = None
    """A bag's topic, or a COCO file."""
    detections: str | None = None
    """The topic that the `recorded` mode scores."""
    speed: float = 1.0
    with_visualizations: bool = False
    progress: bool = True


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]
    """JSON-serializable."""
    visualizations: list[Visualization]
    plan: dict[str, Any] | None = None
    """The report's map data; None unless the source is a bag with geolocation telemetry."""


def run_evaluation(job: EvaluationJob) -> Evaluation:
    conf, visualize = job.settings.conf, job.with_visualizations
    with _open_inputs(job) as (source, labels, labels_topic):
        if job.mode == "recorded":
            runtime, (name, results) = "", _read_recorded_results(job, source, labels, labels_topic)
        else:
            detector = load_from_settings(job.settings)
            name, runtime, labels = detector.name, detector.runtime, _align_labels(labels, detector)
            results = _run_detector(job, source, detector)
        accumulator = MetricsAccumulator(labels, conf)
        mapper = open_mapper(source, job.settings) if visualize else None
        disable = None if job.progress else True
        for result in tqdm(results, name, source.frame_count, False, unit="frame", disable=disable):
            accumulator.add_result(result)
            if (detections := result.frame_detections) is not None and not detections.route:
                runtime = detections.runtime or runtime  # A stage without an engine runs on `cuda`.
            if mapper:
                mapper.add_result(result)
        metrics: dict[str, Any] = {"source": str(job.path), "model": name, "runtime": runtime}
        metrics |= {"mode": job.mode} | accumulator.compute_metrics()
        visualizations = draw_examples(accumulator.examples, source, conf) if visualize else []
        plan = mapper.create_plan() if mapper else None
        metrics |= {"losses": source.read_errors, "notes": source.notes}
        return Evaluation(metrics, visualizations, plan)


def run_evaluations(
    jobs: Sequence[EvaluationJob], processes: int = 1, cluster: str = ""
) -> list[Evaluation]:
    """Return results in job order. `cluster` is a Dask scheduler that shares the file system."""
    if not cluster and min(processes, len(jobs)) == 1:
        return [run_evaluation(job) for job in jobs]
    jobs = [replace(job, progress=False, path=job.path.absolute()) for job in jobs]
    if cluster:
        try:
            from distributed import Client
        except ImportError as error:
            raise HrldetError("--cluster needs Dask: pip install distributed") from error
        with Client(cluster) as client:
            return list(client.gather(client.map(run_evaluation, jobs, pure=False)))
    thread_count = max(1, cv2.getNumberOfCPUs() // min(processes, len(jobs)))
    for index, job in enumerate(jobs):
        settings = job.settings.with_changes("--jobs", threads=job.settings.threads or thread_count)
        jobs[index] = replace(job, settings=settings)
    other_children = set(multiprocessing.active_children())
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        try:
            evaluations = pool.map(run_evaluation, jobs)
            return list(tqdm(evaluations, total=len(jobs), unit="run", disable=None))
        except BrokenExecutor as error:
            message = "a --jobs process was killed; if memory ran out, lower --jobs"
            raise HrldetError(message) from error
        except BaseException:  # Leaving the block would wait for all running jobs.
            for worker in set(multiprocessing.active_children()) - other_children:
                worker.terminate()
            raise


def is_recording(path: Path) -> bool:
    """Whether `path` is a bag or a video, and not a dataset."""
    return is_bag(path) or path.suffix.lower() in CODECS


@contextmanager
def _open_inputs(job: EvaluationJob) -> Iterator[tuple[Source, GroundTruth, str | None]]:
    if not is_recording(job.path):
        if job.mode != "every" or job.labels:
            raise HrldetError(f"--mode and --labels are for bags, and {job.path} is not a bag")
        dataset = _read_split(job)
        source = create_stills_source([sample.image for sample in dataset.samples])
        source.notes += abridge_notes(dataset.warnings)
        yield source, ground_truth.read_dataset_labels(dataset), None
        return
    with open_source(job.path, job.topic) as source:
        bag, topic = source.bag, job.labels or LABELS_TOPIC
        if job.labels and job.labels.lower().endswith(".json"):
            yield source, ground_truth.read_coco_labels(Path(job.labels)), None
        elif bag and (job.labels or topic in bag.list_topic_names(messages.DETECTIONS)):
            topic = bag.select_topic(topic, (messages.DETECTIONS,), "--labels")
            yield source, ground_truth.read_topic_labels(bag, topic), topic
        elif job.labels:
            raise HrldetError(f"a video's labels are a COCO .json file; found {job.labels}")
        else:
            yield source, ground_truth.NO_LABELS, None


def _read_split(job: EvaluationJob) -> Dataset:
    """If the model was trained on a dataset with no `val` split, `val` is its held-out images."""
    dataset = read_dataset(job.path, "train" if job.split == "held-out" else job.split)
    is_implicit_val = job.split == "val" and not (dataset.is_split or job.settings.library)
    if not (is_implicit_val or job.split == "held-out"):
        return dataset
    model = job.settings.model
    spec = ModelDirectory.find(model).spec
    held_out = dataset.select_groups(spec.held_out)
    if not is_implicit_val:
        if not held_out.samples:
            raise HrldetError(f"{model} held out no images of {job.path}")
        return held_out
    if held_out.compute_digest() == spec.held_out_digest:
        dataset = held_out
        note = f"{model} was trained on {job.path}, so only its held-out images are scored"
    elif spec.held_out and set(spec.held_out) < {sample.group for sample in dataset.samples}:
        note = (  # Edited labels, a model with no digest, or other images with the same names.
            f"{job.path} has no val split, and has every group that {model} held out. "
            "If the model was trained on it, pass --split held-out"
        )
    else:
        return dataset
    return replace(dataset, warnings=(note, *dataset.warnings))


def _read_recorded_results(
    job: EvaluationJob, source: Source, labels: GroundTruth, labels_topic: str | None
) -> tuple[str, Iterator[FrameResult]]:
    """Return the name of the scored topic, and one result per frame."""
    if not source.bag:
        raise HrldetError(f"{job.path} is not a bag, so it has no recorded detections")
    topics = source.bag.list_topic_names(messages.DETECTIONS)
    candidates = [t for t in topics if t != labels_topic and not t.endswith("/ground")]
    if not (job.detections or candidates):
        raise HrldetError(f"{job.path} holds no recorded Detection2DArray to score")
    requested = job.detections or (candidates[0] if len(candidates) == 1 else None)
    topic = source.bag.select_topic(requested, (messages.DETECTIONS,), "--detections")
    recorded = ground_truth.read_topic(source.bag, topic)
    names = sorted({name for _, detections in recorded.values() for name in detections.labels})
    if names and labels.names and len({_are_numeric(names), _are_numeric(labels.names)}) > 1:
        raise HrldetError(
            f"{topic} has the classes {', '.join(names[:10])}, but the labels are "
            f"{', '.join(labels.names[:10])}; record the LabelInfo that names the numeric IDs"
        )
    return topic, modes.read_recorded_results(source, recorded)


def _are_numeric(class_names: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in class_names)


def _run_detector(job: EvaluationJob, source: Source, detector: Detector) -> Iterator[FrameResult]:
    settings = job.settings
    overrides = settings.model_dump(include={"iou", "budget_ms", "follow"})
    stream = Stream(detector, conf=0, track=False, **overrides)
    if job.mode == "realtime":
        return modes.simulate_real_time(source, stream, job.speed)
    return modes.run_every_frame(source, stream)


def _align_labels(labels: GroundTruth, detector: Detector) -> GroundTruth:
    """Apply a library's class mapping to `labels`, and require a class in common."""
    if isinstance(detector, Router):
        labels = labels.rename_classes([map_label(name, detector.classes) for name in labels.names])
    if labels.names and (create_class_mapping(labels.names, detector.labels) < 0).all():
        raise HrldetError(
            f"the labels are {', '.join(labels.names)}, "
            f"but {detector.name} knows only {', '.join(detector.labels)}"
        )
    return labels
