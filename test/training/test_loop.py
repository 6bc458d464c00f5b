"""Checkpoints and schedules of the training loop."""

import pytest
import torch

from hrldet_ros import HrldetError
from hrldet_ros.training.engine.loop import StageLimit, TrainingLoop, interpolate_cosine


def create_parts(*names):
    return {name: torch.nn.Linear(1, 1) for name in names}


def test_interrupted_stage_resumes_at_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("hrldet_ros.training.engine.loop._CHECKPOINT_SECONDS", -1.0)

    def count_steps(interrupted_step):
        layer = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(layer.bias)
        loop = TrainingLoop(tmp_path / "stage.pt", StageLimit(steps=10), {"layer": layer})
        restored_count = layer.bias.item()
        for _ in loop:
            if loop.step == interrupted_step:
                break
            layer.bias.data += 1
        return restored_count, layer.bias.item()

    assert [count_steps(step) for step in (4, None, None)] == [(0, 4), (4, 10), (10, 10)]


@pytest.mark.parametrize("names", [("a", "renamed"), ("a",), ("a", "b", "added")])
def test_checkpoint_with_other_part_names_is_refused(tmp_path, names):
    checkpoint = tmp_path / "stage.pt"
    list(TrainingLoop(checkpoint, StageLimit(steps=1), create_parts("a", "b")))
    saved_bytes = checkpoint.read_bytes()
    with pytest.raises(HrldetError, match=r"stage\.pt has the parts \['a', 'b'\], expected \['a'"):
        TrainingLoop(checkpoint, StageLimit(steps=2), create_parts(*names))
    assert checkpoint.read_bytes() == saved_bytes


def test_damaged_checkpoint_is_refused(tmp_path):
    (checkpoint := tmp_path / "stage.pt").write_bytes(b"truncated")
    with pytest.raises(HrldetError, match=r"stage\.pt is damaged"):
        TrainingLoop(checkpoint, StageLimit(steps=1), create_parts("a"))


def test_cosine_schedule():
    assert [interpolate_cosine(1, 0.05, p) for p in (0, 0.5, 1)] == pytest.approx([1, 0.525, 0.05])
