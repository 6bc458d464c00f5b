"""Packing, annotating, exporting and scoring bags."""

import json
import re
import shutil

import pytest
from dataset_files import IMAGE, create_coco, write_files
from helpers import read_json_lines
from rosbags.highlevel import AnyReader

from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.io.bags.reader import Bag

ACCURACY_KEYS = ("ap", "ap50", "ap_small", "precision", "recall", "trc_return", "classes")


@pytest.fixture
def bag_path(run_cli, small_dataset, tmp_path):
    run_cli("bag", "pack", small_dataset, "--out", tmp_path / "packed")
    return tmp_path / "packed"


@pytest.fixture
def evaluate_runs(run_cli, tmp_path):
    def run_eval(*arguments):
        run_cli("eval", *arguments, "--json", tmp_path / "scores.json")
        return json.loads((tmp_path / "scores.json").read_text())["runs"]

    return run_eval


def test_a_data_set_and_its_packed_bags_have_equal_metrics(
    run_cli, evaluate_runs, small_dataset, bag_path, tmp_path
):
    run_cli("bag", "pack", small_dataset, "--raw", "--out", tmp_path / "raw")
    first, *others = evaluate_runs(small_dataset, bag_path, tmp_path / "raw")
    assert first["ap"] > 0.05
    for other in others:
        assert [other[key] for key in ACCURACY_KEYS] == [first[key] for key in ACCURACY_KEYS]
        assert other["false_alarms_per_minute"] == pytest.approx(
            600 * first["false_alarms_per_frame"]
        )


def test_annotating_copies_the_bag_and_adds_the_detections(
    run_cli, evaluate_runs, bag_path, tmp_path
):
    before = {file.name: file.read_bytes() for file in bag_path.iterdir()}
    output_path = tmp_path / "annotated"
    run_cli("bag", "annotate", bag_path, "--out", output_path, "--conf", 0)
    assert {file.name: file.read_bytes() for file in bag_path.iterdir()} == before
    with Bag(bag_path) as original, Bag(output_path) as copy:
        expected = list(original.read_messages(original.topics))
        assert list(copy.read_messages(original.topics)) == expected
    (recorded,), (replayed,) = (
        evaluate_runs(output_path, "--mode", "recorded"),
        evaluate_runs(bag_path),
    )
    assert [recorded[key] for key in ACCURACY_KEYS] == [replayed[key] for key in ACCURACY_KEYS]
    assert "exists" in run_cli("bag", "annotate", bag_path, "--out", output_path, status=2)
    assert "inside" in run_cli("bag", "annotate", bag_path, "--out", bag_path / "new", status=2)
    assert "--prefix" in run_cli(
        "bag", "annotate", output_path, "--out", tmp_path / "again", status=2
    )


@pytest.mark.parametrize("name", ["ros1_image_compressed.bag", "ros2_sqlite3_images"])
def test_rosbags_reads_an_annotated_third_party_bag(run_cli, data_directory, name, tmp_path):
    with Bag(path := data_directory / "bags" / name) as bag:
        topic = next(topic for topic in bag.topics if "depth" not in topic)
        count = sum(entry.count for entry in bag.topics.values())
    run_cli("bag", "annotate", path, "--topic", topic, "--out", tmp_path / "out")
    with AnyReader([tmp_path / "out"]) as reader:
        decoded = [reader.deserialize(raw, entry.msgtype) for entry, _, raw in reader.messages()]
    assert len(decoded) == count + bag.topics[topic].count + 1


def test_exported_frames_are_a_data_set_and_labels_for_their_bag(
    run_cli, evaluate_runs, bag_path, tmp_path
):
    output_path = tmp_path / "to_label"
    run_cli("bag", "export", bag_path, "--frames", "0,2-", "--every", 2, "--out", output_path)
    run_cli("detect", bag_path, "--out", tmp_path / "all.jsonl")
    dataset, lines = read_dataset(output_path, "train"), read_json_lines(tmp_path / "all.jsonl")
    assert [s.image.name for s in dataset.samples] == ["packed_000000.png", "packed_000003.png"]
    assert [len(s.boxes) for s in dataset.samples] == [len(lines[i]["detections"]) for i in (0, 3)]
    (run,) = evaluate_runs(bag_path, "--labels", output_path / "annotations.json")
    assert (run["scored_frames"], run["f1"]) == (2, 1)
    assert "not empty" in run_cli("bag", "export", bag_path, "--out", output_path, status=2)


def test_realtime_mode_on_a_slow_computer_drops_frames_and_recall(evaluate_runs, bag_path):
    (run,) = evaluate_runs(bag_path, "--mode", "realtime", "--speed", 0.001)
    assert (run["dropped"], run["scored_frames"], run["recall"]) == (3, 5, 0)


def test_requirements_set_the_exit_status(run_cli, bag_path):
    run_cli("eval", bag_path, "--require", "ap50>0.05", "--require", "dropped<=0")
    assert "required >= 0.99" in run_cli("eval", bag_path, "--require", "recall>=0.99", status=1)
    assert "nearest is recall" in run_cli("eval", bag_path, "--require", "recal>=0.9", status=2)


def test_the_report_is_self_contained_and_escapes_markup(run_cli, bag_path, tmp_path):
    markup_path = bag_path.rename(tmp_path / "<script>[red]")
    output = run_cli("eval", markup_path, "--model", "visdrone", "--html", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<script>[red]" in output
    assert "<script" not in page
    links = re.findall(r'(?:src|href)="(#|data:image/\w+|[^"]*)', page)
    assert {link: links.count(link) for link in links} == {
        "#": 1,
        "data:image/svg": 5,
        "data:image/jpeg": 12,
    }


def test_processes_and_a_cluster_give_the_serial_metrics(evaluate_runs, bag_path, tmp_path):
    distributed = pytest.importorskip("distributed")
    bags = [bag_path, shutil.copytree(bag_path, tmp_path / "second")]
    (serial,) = evaluate_runs(bag_path)
    local = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        parallel = evaluate_runs(*bags, "--jobs", 2) + evaluate_runs(
            *bags, "--cluster", cluster.scheduler_address
        )
    assert [run["source"] for run in parallel] == [str(bag) for bag in bags * 2]
    assert [run["ap"] for run in parallel] == pytest.approx([serial["ap"]] * 4, abs=1e-3)


def test_a_data_set_with_none_of_the_model_classes_is_rejected(run_cli, tmp_path):
    annotations = create_coco(categories=[{"id": 1, "name": "aircraft"}])
    write_files(tmp_path, {"a.jpg": IMAGE, "annotations.json": annotations})
    assert "knows only" in run_cli("eval", tmp_path, status=2)
