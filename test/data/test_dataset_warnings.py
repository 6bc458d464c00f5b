"""`hrldet eval` and `hrldet bag pack` report what the data set's reader left out."""

import json
import shutil

from dataset_files import IMAGE, YOLO_CAR, write_files

from hrldet_ros.config.model_directory import SHIPPED_DIRECTORY


def test_commands_report_unmatched_labels_and_copies_of_training_images(run_cli, tmp_path):
    files = {"data.yaml": "names: [car]\ntrain: images/train\nval: images/val"}
    files |= {"images/train/a.jpg": 1, "images/val/copy.jpg": 1, "images/val/b.jpg": IMAGE}
    files |= {f"labels/{name}.txt": YOLO_CAR for name in ("train/a", "val/b", "val/lost")}
    dataset, scores = write_files(tmp_path / "data", files), tmp_path / "scores.json"
    for output in (
        run_cli("eval", dataset, "--json", scores),
        run_cli("bag", "pack", dataset, "--out", tmp_path / "bag"),
    ):
        assert "lost.txt: no image has this name" in output
        assert "copy.jpg (as a.jpg): left out as a copy of a training image" in output
    assert json.loads(scores.read_text())["runs"][0]["frames"] == 1


def test_eval_reports_that_it_scores_the_training_images(run_cli, tmp_path):
    model = shutil.copytree(SHIPPED_DIRECTORY / "hit-uav", tmp_path / "model")
    spec = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(spec | {"held_out": ["a"]}))
    files = {"classes.txt": "Car", "a.jpg": IMAGE, "a.txt": YOLO_CAR, "b.jpg": IMAGE}
    dataset = write_files(tmp_path / "data", files)
    arguments = "eval", dataset, "--model", model, "--runtime", "torch"  # It needs no export.
    assert "pass --split held-out" in run_cli(*arguments)
    assert "pass --split held-out" not in run_cli(*arguments, "--split", "held-out")
