"""A model's stages, called with NumPy arrays.

Imports are lazy, because torch alone costs more memory than the whole ONNX path.
"""

import io
import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import Policy
from hrldet_ros.config.model_directory import ModelDirectory
from hrldet_ros.config.selector_directory import (
    MODALITY_WEIGHTS_PATH,
    SELECTOR_SPEC_FILE,
    SELECTOR_WEIGHTS_FILE,
    THUMBNAIL_SIDE,
)
from hrldet_ros.runtime.cache import ArtifactCache
from hrldet_ros.runtime.export_failures import (
    INVALID_MODEL_STATUS,
    InvalidModelError,
    find_failure,
    record_failure,
)
from hrldet_ros.runtime.onnx_backend import OnnxStage
from hrldet_ros.runtime.selection import RUNTIMES, RuntimeSpec, resolve_runtime
from hrldet_ros.runtime.thread_allocation import ThreadAllocation

Stage = Callable[..., Sequence[Array]]
"""The `forward` of a stage in `models`, on NumPy arrays."""
TENSOR_NAMES = {
    "survey": (["pixels"], ["boxes", "scores", "prospects"]),
    "zoom": (["pixels"], ["boxes", "scores", "prospects"]),
    "search": (["pixels", "seeds"], ["boxes", "scores", "paths", "actions"]),
    "context": (["pixels"], ["boxes", "scores", "prospects", "context"]),
    "regions": (["states"], ["q_values"]),
    "selector": (["pixels"], ["q_values"]),
    "modality": (["pixels"], ["thermal_logits"]),
}
"""The names of each stage's inputs and outputs. Users' programs depend on them."""
_THUMBNAIL_FILES = {
    "selector": (SELECTOR_SPEC_FILE, SELECTOR_WEIGHTS_FILE),
    "modality": (MODALITY_WEIGHTS_PATH.name,),
}


class Stages(NamedTuple):
    survey: Stage
    search: Stage
    runtime: str
    regions: Stage | None = None


def get_model_cache_key(directory: ModelDirectory, policy: Policy) -> bytes:
    """All that a model's exports depend on."""
    settings = directory.spec.model_dump_json(exclude={"search"})
    return f"{policy} {settings}".encode() + directory.weights_path.read_bytes()


def get_thumbnail_cache_key(name: str, directory: Path) -> bytes:
    """Of the stage `name`, which is `selector` or `modality`."""
    return b"".join((directory / filename).read_bytes() for filename in _THUMBNAIL_FILES[name])


def open_stages(
    directory: ModelDirectory, runtime: RuntimeSpec, threads: ThreadAllocation, retry_export: bool
) -> Stages:
    """On torch or ONNX Runtime. Without `retry_export`, a recorded export failure is raised."""
    policy = directory.spec.search.policy
    if runtime.backend == "torch":
        from hrldet_ros.models.search_model import SearchModel
        from hrldet_ros.runtime.torch_backend import TorchStage

        model = SearchModel.load(directory).to(runtime.device)
        stages: list[Stage] = [*map(TorchStage, model.create_dynamic_stages(policy))]
    else:
        variant = f"{policy}-int8" if runtime.precision == "int8" else policy
        cache_key = get_model_cache_key(directory, policy)
        names = ("survey", "search", "regions")[: 2 + directory.spec.regions]
        graphs = _get_graphs(directory.path, variant, cache_key, names, retry_export)
        allocations = threads, threads, ThreadAllocation(1)  # The policy is too small for more.
        stages = [OnnxStage(*pair) for pair in zip(graphs, allocations, strict=False)]
    return Stages(stages[0], stages[1], runtime.name, *stages[2:])


def open_selector(directory: Path, runtime: str) -> Stage:
    return _open_thumbnail_stage("selector", directory, runtime)


def open_modality_classifier(runtime: str) -> Stage:
    return _open_thumbnail_stage("modality", MODALITY_WEIGHTS_PATH.parent, runtime)


def _open_thumbnail_stage(name: str, directory: Path, runtime: str) -> Stage:
    """On its engine if one is built. Otherwise on one CPU thread: it is too small to use more.

    If its ONNX export fails, it runs on torch, unless `runtime` is `onnx`.
    """
    fastest, cache_key = resolve_runtime(runtime)[0], get_thumbnail_cache_key(name, directory)
    if fastest.backend == "tensorrt":
        from hrldet_ros.runtime.tensorrt_backend import Engine, get_engine_name, open_engine_cache

        engine_name = get_engine_name(name, (1, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3))
        if path := open_engine_cache(cache_key).find_artifact(engine_name):
            with suppress(HrldetError):
                return Engine(path.read_bytes(), TENSOR_NAMES[name]).run_on_arrays
    if fastest != RUNTIMES["torch"]:
        is_required = fastest == RUNTIMES["onnx"]
        try:
            (graph,) = _get_graphs(directory, name, cache_key, (name,), is_required)
            return OnnxStage(graph, ThreadAllocation(1))
        except HrldetError as error:
            if is_required or isinstance(error, InvalidModelError):
                raise
    from hrldet_ros.models.selector import load_thumbnail_network
    from hrldet_ros.runtime.torch_backend import TorchStage

    return TorchStage(load_thumbnail_network(name, directory))


def _get_graphs(
    directory: Path, variant: str, cache_key: bytes, stages: Sequence[str], retry_export: bool
) -> list[bytes]:
    """From the cache, or exported now. `variant` is `POLICY`, `POLICY-int8` or a stage."""
    cache, names = ArtifactCache(variant, cache_key), [f"{stage}.onnx" for stage in stages]
    with cache.hold_lock():  # Of two nodes that start together, one exports.
        with suppress(OSError):
            if len(paths := [*filter(None, map(cache.find_artifact, names))]) == len(names):
                return [path.read_bytes() for path in paths]
        if not retry_export and (message := find_failure(cache)):
            raise HrldetError(message)
        graphs = [*map(_run_export(directory.absolute(), variant, cache).read, names)]
        with suppress(OSError):  # A full or read-only cache costs only time, at the next start.
            for name, graph in zip(names, graphs, strict=True):
                cache.store_artifact(name, graph)
    return graphs


def _run_export(directory: Path, variant: str, cache: ArtifactCache) -> zipfile.ZipFile:
    """In a child process, so that torch's memory goes back to the system. No disk is needed."""
    command = [sys.executable, "-m", "hrldet_ros.runtime.onnx_conversion", str(directory), variant]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    child = subprocess.run(command, capture_output=True, env=environment, cwd="/")
    if child.returncode:
        output = child.stderr.decode(errors="replace").strip()
        # A traceback's frames are indented, and would fill a diagnostic message.
        reason = re.sub(r"(?m)^(Traceback |  ).*\n", "", output)[-1000:] or child.returncode
        message = f"cannot export {directory.name} to ONNX: {reason}"
        if child.returncode == INVALID_MODEL_STATUS:
            raise InvalidModelError(message)
        record_failure(cache, child.returncode, message)
        raise HrldetError(message)
    return zipfile.ZipFile(io.BytesIO(child.stdout))
