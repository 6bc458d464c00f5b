"""Training replaces and adopts no file that another program has written."""

import pytest


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("train search data", "model.json"),
        ("train search data", "curves.png"),
        ("train search data", "checkpoints/survey.pt"),
        ("distill visdrone data", "checkpoints/distill.jsonl"),
        ("train detector data", "0-generalist.pt"),
        ("train router default data", "selector.json"),
    ],
)
def test_foreign_file_is_refused_before_training(run_cli, tmp_path, command, file_name):
    (path := tmp_path / file_name).parent.mkdir(exist_ok=True)
    path.write_text("user data")
    assert f"{path} exists" in run_cli(*command.split(), "--out", tmp_path, status=2)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert path.read_text() == "user data"
