"""Library files, plug-in entries, and the check that a selector belongs to its library."""

import re
import shutil

import numpy as np
import pytest
from helpers import create_detections, write_library

import hrldet_ros
from hrldet_ros import HrldetError, Stream
from hrldet_ros.config.library import Library
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY
from hrldet_ros.config.selector_directory import read_selector_spec

EARLIER_DIGESTS = {"visdrone": "e00506d56fb7269e", "hit-uav": "c217936336a7f525"}
"""Of the weights that earlier releases shipped."""


class PluginDetector:
    """Has only the members that the plug-in protocol requires."""

    name, labels, runtime = "plugin", ("car", "bus"), "test"

    def __init__(self, side):
        self._side = int(side)

    def __call__(self, image, conf=0.3, iou=0.5):
        return create_detections([(0, 0, self._side, self._side)])


def test_a_plugin_is_loaded_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    entry_points = "[hrldet_ros.detectors]\nsquares = test_library:PluginDetector\n"
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    entry = {"plugin": "squares", "options": {"side": 20}, "classes": {"CAR": "vehicle"}}
    stream = Stream(hrldet_ros.load_library(write_library(tmp_path, kind="plugin", **entry)))
    detections = stream(np.zeros((50, 50, 3), np.uint8))
    assert (detections.detector, detections.names, stream.runtime) == ("only", ["vehicle"], "test")
    assert detections.boxes.tolist() == [[0, 0, 20, 20]]
    with pytest.raises(HrldetError, match="are: squares"):
        hrldet_ros.load_library(write_library(tmp_path, kind="plugin", plugin="square"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a mapping with the key detectors"),
        ("detectors: [{name: a, model: visdrone}]", r"detectors\.0\.kind is missing"),
    ],
)
def test_an_incomplete_library_file_names_the_missing_key(text, message, tmp_path):
    (tmp_path / "library.yaml").write_text(text)
    with pytest.raises(HrldetError, match=message):
        hrldet_ros.load_library(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("glimpses: 70", "glimpses: 71", "hit-uav-fast has glimpses 71, not 70"),
        ("name: hit-uav-fast,", "name: quick,", "has the entries .*quick"),
        ("model: hit-uav}", "model: visdrone}", "hit-uav has"),
        ("people: person", "people: crowd", "classes"),
        ("glimpses: 70", "glimses: 70", "nearest valid one is glimpses"),
        ("model: hit-uav}", "model: missing}", "missing does not exist"),
    ],
)
def test_a_selector_rejects_a_changed_library(old, new, message, tmp_path):
    path = shutil.copytree(SHIPPED_DIRECTORY / "default", tmp_path / "copy") / "library.yaml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(HrldetError, match=message):
        hrldet_ros.load_library(path)


def test_a_rejected_selector_names_the_command_that_retrains_it(tmp_path):
    path = shutil.copytree(SHIPPED_DIRECTORY / "default", tmp_path / "my copy") / "library.yaml"
    path.write_text(path.read_text().replace("glimpses: 70", "glimpses: 71"))
    with pytest.raises(HrldetError, match=re.escape(f"`hrldet train router '{path}' DATASET")):
        hrldet_ros.load_library(path)


def test_one_entry_for_each_modality_needs_no_selector(
    router, aerial_image, thermal_image, tmp_path
):
    (tmp_path / "library.yaml").write_text(
        """detectors:
        - {name: day, kind: search, model: visdrone, modality: visible}
        - {name: heat, kind: search, model: hit-uav, modality: thermal}"""
    )
    own_router = hrldet_ros.load_library(tmp_path)
    assert [own_router(i).detector for i in (aerial_image, thermal_image)] == ["day", "heat"]


def test_the_shipped_selector_was_trained_for_the_shipped_weights():
    trained = read_selector_spec(SHIPPED_DIRECTORY / "default").entries
    assert trained == Library.find("default").compute_identities()


@pytest.mark.parametrize("model", EARLIER_DIGESTS)
def test_a_selector_for_earlier_weights_allows_new_defaults_but_no_changed_entry(model, tmp_path):
    def find_library(**settings):
        return Library.find(write_library(tmp_path, kind="search", model=model, **settings))

    earlier_defaults = {"survey_size": 992, "glimpses": 151, "price": 0.5}
    identity = find_library(zooms=1).compute_identities()["only"] | earlier_defaults
    trained = {"only": identity | {"weights": EARLIER_DIGESTS[model]}}
    assert find_library(zooms=1).describe_difference(trained) == ""
    assert find_library(zooms=1, glimpses=151).describe_difference(trained) == ""
    assert find_library(zooms=2).describe_difference(trained) == "only has zooms 2, not 1"
    changed = find_library(zooms=1, glimpses=20)
    assert changed.describe_difference(trained) == "only has glimpses 20, not 151"
    # The exemption applies neither to the current weights nor to unknown ones.
    assert "survey_size" in find_library(zooms=1).describe_difference({"only": identity})
    unknown = find_library().compute_identities()["only"] | {"weights": "0" * 16}
    assert "has weights" in find_library().describe_difference({"only": unknown})
