"""An output is complete, or the exit status is nonzero."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from fake_detector import replace_loader
from helpers import read_json_lines

from hrldet_ros.common.interrupts import defer_stop_signals, exit_on_stop_signals
from hrldet_ros.io.sources import open_source
from hrldet_ros.io.video import VideoWriter
from hrldet_ros.pipeline import bag_edits
from hrldet_ros.pipeline.stream import Stream

FRAME_COUNT, SIGNAL_FRAME = 12, 5
DETECT = "detect input.mp4"
TIMEOUT_SECONDS = 120
SCRIPT = """
import sys
sys.path.append({test_directory!r})
import fake_detector
fake_detector.loading.load_from_settings = lambda *_, **__: fake_detector.ConstantDetector()
{prelude}
from hrldet_ros.cli.main import main
main()
"""


@pytest.fixture(autouse=True)
def input_video(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replace_loader(monkeypatch)
    images = np.random.default_rng(0).integers(0, 256, (FRAME_COUNT, 96, 128, 3), np.uint8)
    with closing(VideoWriter(Path("input.mp4"))) as writer:
        for index, image in enumerate(images):
            writer.write(image, index * 10**8)


def run_process(command, prelude="", **options):
    """Run `hrldet` in a new interpreter, after the Python code `prelude`."""
    script = SCRIPT.format(test_directory=str(Path(__file__).parents[1]), prelude=prelude)
    arguments = [sys.executable, "-B", "-c", script, *command.split()]
    return subprocess.run(
        arguments, stderr=subprocess.PIPE, text=True, timeout=TIMEOUT_SECONDS, **options
    )


def count_frames(path):
    with open_source(path) as source:
        return sum(1 for _ in source.decode_frames())


def raise_signal_on_call(monkeypatch, owner, name, call_index, signal_number):
    original, calls = getattr(owner, name), []

    def wrapper(*arguments):
        calls.append(None)
        if len(calls) == call_index + 1:
            signal.raise_signal(signal_number)
        return original(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.parametrize(
    ("signal_number", "owner", "name", "expected_count"),
    [
        (signal.SIGTERM, Stream, "__call__", SIGNAL_FRAME),
        (signal.SIGHUP, Stream, "__call__", SIGNAL_FRAME),
        (signal.SIGTERM, VideoWriter, "write", SIGNAL_FRAME + 1),
    ],
)
def test_stop_signal_leaves_complete_frames(
    run_cli, monkeypatch, signal_number, owner, name, expected_count
):
    previous_handler = signal.signal(signal_number, signal.SIG_DFL)  # `nohup` ignores SIGHUP.
    raise_signal_on_call(monkeypatch, owner, name, SIGNAL_FRAME, signal_number)
    command = f"{DETECT} --out a.jsonl --draw a.mp4".split()
    run_cli(*command, status=128 + signal_number)
    assert signal.signal(signal_number, previous_handler) == signal.SIG_DFL
    assert count_frames("a.mp4") == len(read_json_lines(Path("a.jsonl"))) == expected_count
    run_cli(*command)
    assert count_frames("a.mp4") == FRAME_COUNT


def test_stop_signal_keeps_the_previous_directory(run_cli, monkeypatch):
    command = ["bag", "export", "input.mp4", "--frames", "0-2", "--out", "frames"]
    run_cli(*command)
    before = {path: path.stat().st_ino for path in Path().rglob("*")}
    raise_signal_on_call(monkeypatch, bag_edits, "write_image", 1, signal.SIGTERM)
    run_cli(*command, status=128 + signal.SIGTERM)
    assert {path: path.stat().st_ino for path in Path().rglob("*")} == before


def test_ignored_and_repeated_signals_do_not_interrupt_cleanup():
    previous_handler, steps = signal.signal(signal.SIGHUP, signal.SIG_IGN), []
    with pytest.raises(SystemExit) as exit_request, exit_on_stop_signals():
        try:
            signal.raise_signal(signal.SIGHUP)
            with defer_stop_signals():
                signal.raise_signal(signal.SIGTERM)
                steps.append("deferred")
            steps.append("unreachable")
        finally:
            signal.raise_signal(signal.SIGTERM)
            steps.append("cleanup")
    signal.signal(signal.SIGHUP, previous_handler)
    assert (steps, exit_request.value.code) == (["deferred", "cleanup"], 128 + signal.SIGTERM)


def test_command_can_be_repeated_after_sigkill(run_cli):
    prelude = """
import os, itertools, hrldet_ros.pipeline.stream as module
call, counter = module.Stream.__call__, itertools.count()
module.Stream.__call__ = lambda *a: call(*a) if next(counter) < 10 else os.kill(os.getpid(), 9)
"""
    command = f"{DETECT} --out a.jsonl --draw a.avi"
    assert run_process(command, prelude).returncode == -signal.SIGKILL
    assert len(read_json_lines(Path("a.jsonl"))) == 10
    run_cli(*command.split())
    assert count_frames("a.avi") == FRAME_COUNT


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"{DETECT} --out", "a.jsonl"),
        (f"{DETECT} --draw", "a.mp4"),
        (f"{DETECT} --draw", "drawn"),
        ("bag pack input.mp4 --out", "bag"),
    ],
)
def test_full_disk_is_an_error_and_leaves_no_partial_record(command, name):
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    result = run_process(f"{command} {name}", prelude)
    assert (result.returncode, name in result.stderr) == (2, True), result.stderr
    if name == "a.jsonl":
        assert all(json.loads(line) for line in Path(name).read_text().split("\n")[:-1])
        assert Path(name).read_text()[-1:] in ("", "\n")
    elif name != "a.mp4":
        assert [path for path in Path().rglob("*") if path.is_file()] == [Path("input.mp4")]


def test_closed_pipe_has_its_own_exit_status_and_keeps_the_report():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    for command in (f"{DETECT} --out -", "eval input.mp4 --json a.json"):
        result = run_process(command, stdout=write_descriptor)
        assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")
    os.close(write_descriptor)
    assert json.loads(Path("a.json").read_text())["runs"][0]["frames"] == FRAME_COUNT


def test_unwritable_standard_output_is_an_error():
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5))"
    with Path("stdout.txt").open("w") as file:
        result = run_process(DETECT, prelude, stdout=file)
    assert (result.returncode, "File too large" in result.stderr) == (2, True)
