"""Which existing files an output may replace."""

import errno
import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from fake_detector import replace_loader
from helpers import read_json_lines

from hrldet_ros import HrldetError
from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY
from hrldet_ros.io.bags.reader import Bag
from hrldet_ros.pipeline.outputs.guard import OutputGuard
from hrldet_ros.pipeline.outputs.inputs import Inputs

RELEASE_0_3_OUTPUTS = {
    "a.jsonl": '{"frame": "a.jpg", "detector": "visdrone", "ms": 2, "detections": []}\n{"frame": ',
    "a.json": '{"format": 1, "runs": [{"source": "flight", "ap": 0.25}]}\n',
    "a.html": '<!doctype html>\n<html lang="en">\n<head>\n<title>hrldet evaluation</title>\n',
}


@pytest.fixture
def run_command(run_cli):
    return lambda command, status=0: run_cli(*command.split(), status=status)


@pytest.fixture(autouse=True)
def example_directory(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    replace_loader(monkeypatch)
    for seed, name in enumerate(("data/images/a.jpg", "data/images/b.jpg", "originals/b.jpg")):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(name, np.random.default_rng(seed).integers(0, 256, (64, 96, 3), np.uint8))
    for name, text in {
        "data/labels/a.txt": "0 0.5 0.5 0.2 0.2\n",
        "data/labels/b.txt": "0 0.5 0.5 0.2 0.2\n",
        "data/data.yaml": "train: images\nval: images\nnames: [Car]\n",
        "config/data.yaml": "path: ../data\ntrain: images\nval: images\nnames: [Car]\n",
        "library.yaml": "detectors: [{name: only, kind: search, model: ./model}]",
        "params.yaml": "model: ./model",
        "notes.txt": "notes",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    shutil.copytree(SHIPPED_DIRECTORY / "hit-uav", "model")
    run_command("bag pack data/images --out bag")
    Path("symlink.jpg").symlink_to("data/images/a.jpg")
    Path("linked").symlink_to("data/images")
    os.link("data/images/a.jpg", "hardlink.jpg")
    os.link("data/labels/a.txt", "label_hardlink.txt")


@pytest.fixture
def forbid_model_loading(example_directory, monkeypatch):
    replace_loader(monkeypatch, lambda: pytest.fail("a model was loaded before the path check"))


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "detect data/images/a.jpg --draw data/images",
        "detect data/images/a.jpg --draw symlink.jpg",
        "detect data/images/a.jpg --draw hardlink.jpg",
        "detect data/images --draw linked",
        "detect data/images --out absent/../data/images/b.jpg",
        "detect linked --out hardlink.jpg",
        "detect . --out notes.txt",
        "detect bag --out bag/metadata.yaml",
        "detect bag/metadata.yaml --out bag/bag.mcap",
        "detect bag/bag.mcap --out bag/metadata.yaml",
        "detect bag --params params.yaml --out params.yaml",
        "detect bag --params params.yaml --out model/model.safetensors",
        "detect bag --library library.yaml --out library.yaml",
        "detect bag --library library.yaml --out model/model.json",
        "eval data --json data/labels/a.txt",
        "eval data --html label_hardlink.txt",
        "eval config/data.yaml --json data/labels/b.txt",
        "eval config/data.yaml --html data/images/b.jpg",
        "eval data --model hit-uav --model model --json model/model.json",
        "eval bag --labels notes.txt --json notes.txt",
        "bag annotate bag --out bag",
        "bag annotate bag/bag.mcap --out bag",
        "bag export bag --out bag/frames",
    ],
)
def test_input_is_not_replaced_with_overwrite(run_command, forbid_model_loading, command):
    before = read_tree()
    assert "input" in run_command(f"{command} --overwrite", status=2)
    assert read_tree() == before


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("detect bag --out a.mp4 --draw a.mp4", "both write"),
        ("detect data/images --out drawn/a.jpg --draw drawn", "both write"),
        ("detect bag --out drawn --draw drawn", "as a directory"),
        ("eval data --json a --html linked/../../a", "both write"),
        ("detect bag --out data", "is a directory"),
        ("detect bag --out notes.txt/a.jsonl", "is a file"),
        ("detect bag --draw notes.txt", "is a file"),
        ("export hit-uav --out notes.txt", "is a file"),
        ("bag pack data --out notes.txt", "as a file"),
        ("bag pack data --out originals", "does not write"),
        ("bag export bag --out data", "does not write"),
    ],
)
def test_unusable_path_is_refused_before_work(
    run_command, forbid_model_loading, command, expected_message
):
    before = read_tree()
    assert expected_message in run_command(f"{command} --overwrite", status=2)
    assert read_tree() == before


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("detect data/images --draw originals", "originals/b.jpg"),
        ("detect bag --draw originals", "originals/000001.jpg"),
        ("detect bag --draw flight.mp4", "flight.mp4"),
        ("detect bag --out a.jsonl", "a.jsonl"),
        ("eval data --json a.json", "a.json"),
        ("bag pack data --out other", "other/metadata.yaml"),
        ("bag export bag --out frames", "frames/annotations.json"),
    ],
)
def test_only_unmodified_own_output_is_replaced_without_overwrite(run_command, command, target):
    target = Path(target)
    target.parent.mkdir(exist_ok=True)
    target.write_text("user data")
    before = read_tree()
    assert "--overwrite" in run_command(command, status=2)
    assert read_tree() == before

    run_command(f"{command} --overwrite")
    assert target.read_bytes() != b"user data"
    run_command(command)

    edited = target.read_bytes() + b" "
    target.write_bytes(edited)
    run_command(command, status=2)
    assert target.read_bytes() == edited


def test_export_refuses_a_foreign_file_before_work(run_command):
    (path := Path("originals/hit-uav-search-150x48x48x3-fp32.onnx")).write_text("user data")
    assert "--overwrite" in run_command("export hit-uav --out originals", status=2)
    assert sorted(Path("originals").iterdir()) == [Path("originals/b.jpg"), path]


def test_own_output_is_protected_as_an_input_and_from_other_options(run_command):
    run_command("detect data/images --draw drawn --out drawn/a.jsonl")
    assert "input" in run_command("detect drawn --draw drawn --overwrite", status=2)
    assert "--overwrite" in run_command("eval data --json drawn/a.jsonl", status=2)
    run_command("detect drawn --out drawn/a.jsonl")
    assert len(read_json_lines(Path("drawn/a.jsonl"))) == 2


def test_bag_from_another_source_requires_overwrite(run_command):
    assert "--overwrite" in run_command("bag pack originals --out bag", status=2)
    run_command("bag pack originals --out bag --overwrite")
    with Bag(Path("bag")) as bag:
        assert ([topic.count for topic in bag.topics.values()], bag.read_errors) == ([1], [])
    assert sorted(path.name for path in Path("bag").iterdir()) == ["bag.mcap", "metadata.yaml"]


def test_results_of_release_0_3_and_empty_files_are_replaced(run_command):
    for name, text in (RELEASE_0_3_OUTPUTS | {"empty.mp4": ""}).items():
        Path(name).write_text(text)
    run_command("detect bag --out a.jsonl --draw empty.mp4")
    run_command("eval data --json a.json --html a.html")
    assert [line["frame"] for line in read_json_lines(Path("a.jsonl"))] == [0, 1]
    assert json.loads(Path("a.json").read_text())["runs"][0]["frames"] == 2
    assert "Latency" in Path("a.html").read_text()


def write_text(path, text, overwrite=False):
    output = OutputGuard("test", Inputs(), overwrite).reserve_file("--out", Path(path))
    with output.stage_write() as temporary_path:
        temporary_path.write_text(text)


def test_file_system_without_extended_attributes(monkeypatch, tmp_path):
    def raise_unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "setxattr", raise_unsupported)
    monkeypatch.setenv("HRLDET_CACHE", str(tmp_path / "cache"))
    write_text("a.txt", "first")
    write_text("a.txt", "second")
    assert Path("a.txt").read_text() == "second"
    Path("a.txt").write_text("edited by the user")
    with pytest.raises(HrldetError, match="--overwrite"):
        write_text("a.txt", "third")


def test_replacement_keeps_symbolic_links_permissions_and_other_hard_links():
    Path("link.txt").symlink_to("notes.txt")
    os.link("notes.txt", "backup.txt")
    Path("notes.txt").chmod(0o600)
    write_text("link.txt", "new", overwrite=True)
    assert (Path("notes.txt").read_text(), Path("backup.txt").read_text()) == ("new", "notes")
    assert Path("link.txt").is_symlink()
    assert Path("notes.txt").stat().st_mode & 0o777 == 0o600


def test_file_created_during_the_work_is_not_replaced():
    output = OutputGuard("test", Inputs(), False).reserve_file("--out", Path("a.txt"))
    Path("a.txt").write_text("user data")
    with pytest.raises(HrldetError, match="--overwrite"), output.stage_write() as path:
        path.write_text("new")
    assert Path("a.txt").read_text() == "user data"


def test_output_removed_during_the_work_is_an_error():
    output = OutputGuard("test", Inputs(), False).reserve_file("--out", Path("a.txt"))
    with pytest.raises(HrldetError, match="removed"), output.open_lines() as write_line:
        write_line("first")
        Path("a.txt").unlink()


def test_run_directory_is_refused_only_without_a_run_marker():
    def reserve_directory():
        guard = OutputGuard("train", Inputs())
        guard.reserve_run_directory("--out", Path("originals"), ["*.jpg"], ["checkpoints/run.json"])

    with pytest.raises(HrldetError, match=r"b\.jpg exists.*or delete it"):
        reserve_directory()
    Path("originals/checkpoints").mkdir()
    Path("originals/checkpoints/run.json").write_text("{}")
    reserve_directory()


def test_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text("pipe", "content")
        assert (reader.read(), Path("pipe").is_fifo()) == ("content", True)
