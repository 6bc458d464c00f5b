"""`hrldet bench`."""

import pytest


def parse_rows(output):
    return {line[:20].strip(): line[20:].split() for line in output.splitlines()}


@pytest.mark.parametrize(
    ("options", "stage"), [([], "follow"), (["--library", "default"], "selector")], ids=str
)
def test_each_stage_is_timed(run_cli, options, stage):
    output = run_cli("bench", "--frames", 4, "--frame", "1280x720", *options)
    rows = parse_rows(output)
    assert {"decode", "survey", "search", "message", stage} <= set(rows)
    assert rows["frame to boxes"][0] == "4"
    assert "give your own footage" in output


def test_policy_selects_the_runtime_that_is_reported(run_cli):
    output = run_cli("bench", "--frames", 1, "--survey-size", 128, "--policy", "teacher")
    assert output.startswith(("visdrone on torch,", "visdrone on cuda,"))


def test_stills_are_not_followed_and_a_truncated_file_is_named(run_cli, small_dataset, tmp_path):
    rows = parse_rows(run_cli("bench", small_dataset / "images", "--budget-ms", 20))
    assert rows["survey"][0] == "5"
    assert "follow" not in rows
    (tmp_path / "truncated.jpg").write_bytes(b"\xff\xd8")
    assert "truncated.jpg" in run_cli("bench", tmp_path, status=2)
