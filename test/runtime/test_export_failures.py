"""What `auto` does after a failed ONNX export, and what each export format requires."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest

import hrldet_ros
from hrldet_ros import HrldetError
from hrldet_ros.config.choices import ExportFormat
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY, ModelDirectory
from hrldet_ros.models.search_model import SearchModel
from hrldet_ros.runtime import export_failures, selection, stages
from hrldet_ros.runtime.cache import ArtifactCache
from hrldet_ros.runtime.export_requirements import EXPORT_REQUIREMENTS, check_export_requirements
from hrldet_ros.runtime.torch_backend import TorchStage

TRACEBACK = b'Traceback (most recent call last):\n  File "export.py"\n    run()\nOSError: no GPU\n'


class FakeExporter:
    """Replaces the export process. Variants in `exit_statuses` fail; the others succeed."""

    def __init__(self, archives):
        self.archives, self.exit_statuses, self.variants = archives, {}, []

    def run(self, command, **_options):
        self.variants.append(variant := command[-1])
        status = self.exit_statuses.get(variant, 0)
        return subprocess.CompletedProcess(command, status, self.archives.get(variant), TRACEBACK)


@pytest.fixture(scope="module")
def archives(detector, fp32_detector, tmp_path_factory):
    """The output of the real export process for each variant, rebuilt from the session's cache."""
    cache_key, contents = stages.get_model_cache_key(ModelDirectory.find("visdrone"), "student"), {}
    for variant in ("student", "student-int8"):
        directory = tmp_path_factory.mktemp(variant)
        for name in ("survey.onnx", "search.onnx", "regions.onnx"):
            shutil.copy(ArtifactCache(variant, cache_key).find_artifact(name), directory / name)
        shutil.make_archive(directory, "zip", directory)
        contents[variant] = directory.with_suffix(".zip").read_bytes()
    return contents


@pytest.fixture
def exporter(archives, tmp_path, monkeypatch):
    fake = FakeExporter(archives)
    monkeypatch.setenv("HRLDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "has_gpu", lambda: False)
    monkeypatch.setattr(stages, "subprocess", fake)
    return fake


def load_detector(runtime="auto"):
    return hrldet_ros.load(runtime=runtime, policy="student", survey_size=128, glimpses=4)


def advance_clock(monkeypatch, seconds):
    clock = SimpleNamespace(time=lambda: time.time() + seconds)
    monkeypatch.setattr(export_failures, "time", clock)


def test_a_rejected_export_is_repeated_only_on_request(exporter, monkeypatch):
    exporter.exit_statuses = {"student-int8": export_failures.REJECTED_STATUS}
    first = load_detector()
    advance_clock(monkeypatch, 1e8)
    second = load_detector()
    assert exporter.variants == ["student-int8", "student"]
    assert (second.runtime, second.suggestion) == ("onnx", first.suggestion)
    assert second(np.zeros((9, 9, 3), np.uint8)).suggestion == first.suggestion
    assert "onnx-int8 failed (cannot export visdrone to ONNX: OSError: no GPU)" in first.suggestion

    exporter.exit_statuses = {}
    assert load_detector("onnx-int8").runtime == "onnx-int8"
    recovered = load_detector()
    assert (recovered.runtime, recovered.suggestion) == ("onnx-int8", "")


def test_a_reinstalled_library_invalidates_the_record(exporter, tmp_path, monkeypatch):
    (library_file := tmp_path / "export_library.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(export_failures, "_EXPORT_MODULES", ("export_library",))
    exporter.exit_statuses = {"student-int8": export_failures.REJECTED_STATUS}
    load_detector()
    exporter.exit_statuses = {}
    assert load_detector().runtime == "onnx"
    os.utime(library_file, (1, 1))
    assert load_detector().runtime == "onnx-int8"


@pytest.mark.parametrize("clock_direction", [1, -1])
def test_the_record_of_a_crash_expires(exporter, clock_direction, monkeypatch):
    exporter.exit_statuses = {"student-int8": 1}
    load_detector()
    exporter.exit_statuses = {}
    assert load_detector().runtime == "onnx"
    advance_clock(monkeypatch, clock_direction * 2 * export_failures.RETRY_SECONDS)
    assert load_detector().runtime == "onnx-int8"


def test_a_killed_export_is_not_recorded(exporter):
    exporter.exit_statuses = {"student-int8": -signal.SIGKILL}
    assert load_detector().runtime == "onnx"
    exporter.exit_statuses = {}
    assert load_detector().runtime == "onnx-int8"


def test_torch_runs_where_no_export_works(exporter):
    exporter.exit_statuses = dict.fromkeys(("student-int8", "student", "selector"), 1)
    for _ in range(2):
        assert load_detector().runtime == "torch"
        selector = stages.open_selector(SHIPPED_DIRECTORY / "default", "onnx-int8")
        assert isinstance(selector, TorchStage)
    assert exporter.variants == ["student-int8", "student", "selector"]
    with pytest.raises(HrldetError, match="cannot export visdrone"):
        load_detector("onnx")
    with pytest.raises(HrldetError, match="cannot export default"):
        stages.open_selector(SHIPPED_DIRECTORY / "default", "onnx")


def test_a_damaged_model_is_an_error_after_one_attempt(exporter):
    exporter.exit_statuses = {"student-int8": export_failures.INVALID_MODEL_STATUS}
    with pytest.raises(export_failures.InvalidModelError):
        load_detector()
    assert exporter.variants == ["student-int8"]


@pytest.mark.parametrize("fault", ["damaged weights", "wrong ranges"])
def test_the_export_process_classifies_a_failure_by_its_exit_status(fault, tmp_path):
    model = SearchModel.load(ModelDirectory.find("visdrone"))
    model.ranges["survey"] /= 10
    model.save(tmp_path)
    status, message = export_failures.REJECTED_STATUS, "differs from torch"
    if fault == "damaged weights":
        os.truncate(ModelDirectory.find(tmp_path).weights_path, 1000)
        status, message = export_failures.INVALID_MODEL_STATUS, "model.safetensors is damaged"
    command = [sys.executable, "-m", "hrldet_ros.runtime.onnx_conversion", tmp_path, "none-int8"]
    child = subprocess.run(command, capture_output=True, text=True)
    assert (child.returncode, message in child.stderr) == (status, True)


def test_all_missing_requirements_of_a_format_are_named_together(monkeypatch):
    assert set(EXPORT_REQUIREMENTS) == set(get_args(ExportFormat))
    monkeypatch.setattr(importlib.util, "find_spec", {"onnx": True, "onnxruntime": True}.get)
    check_export_requirements("onnx")
    with pytest.raises(HrldetError, match=r"tensorrt lacks these modules: tensorrt \([^;]*\)$"):
        check_export_requirements("tensorrt")
    expected = "pip install tensorrt.*install torch2trt from.*pip install onnx-graphsurgeon"
    with pytest.raises(HrldetError, match=expected):
        check_export_requirements("torch2trt")
