"""The links, the generated table and the examples of the documentation."""

import glob
import re
import runpy
import shlex
from contextlib import closing
from pathlib import Path

import pytest
from drone_files import Camera, format_cues, write_still, write_video

from hrldet_ros.config.run_settings import read_params
from hrldet_ros.data import synthetic_flight
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.io.images import read_image, write_image
from hrldet_ros.io.video import VideoWriter

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]
SKIPPED_COMMANDS = ("--format tensorrt", "hrldet doctor", "bag play", "torchrun", "my_model")
"""These need a GPU, never end, or are slow and have their own tests."""
SUBSTITUTIONS = {
    r"--minutes \d+": "--minutes 0.02",
    "--specialist each": "--specialist car --size 64",
    "(train router .*)": r"\1 --minutes 0.01 --views 1",
    "(hrldet export .*)": r"\1 --survey-size 256 --glimpses 10",
    "(bench --frame .*)": r"\1 --frames 3",
    "--frames 100-900(.*) bus": r"--frames 0-2\1 car",
    "--model runs/mine --library": "--library",
    "--require 'recall>=0.6' (.*)<50": r"\1<0",
}
"""They shorten the commands, and adapt them to the generated inputs."""


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)


def test_the_parameter_table_is_current():
    tool = runpy.run_path(str(ROOT / "tools/parameter_table.py"))
    assert tool["PAGE_PATH"].read_text(encoding="utf-8") == tool["render_page"](), "run that tool"


def test_link_targets_exist():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("hrldet_ros/**/*.md")):
        text = page.read_text(encoding="utf-8")
        for target in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]+)', text):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_example_parameters_are_valid():
    assert read_params(ROOT / "config/params.yaml").requests_positions


@pytest.fixture(scope="module")
def example_directory(small_dataset, thermal_image, tmp_path_factory):
    """A directory with the files that the examples name."""
    directory = tmp_path_factory.mktemp("examples")
    messages = synthetic_flight.generate_flight_messages(3)
    write_bag(directory / "flight", synthetic_flight.TOPICS, messages)
    image_paths = sorted((small_dataset / "images").iterdir())
    with closing(VideoWriter(directory / "flight.mp4")) as video:
        for index, path in enumerate(image_paths[:3]):
            video.write(read_image(path), index * 10**8)
    write_still(directory / "survey/DJI_0001.JPG", Camera())
    write_video(directory / "DJI_0002.MP4", [Camera()], [], 10)
    cue = "[latitude: 47.4000{}] [longitude: 8.5] [rel_alt: 50] [focal_len: 24]"
    (directory / "DJI_0002.SRT").write_text(format_cues([cue.format(1), cue.format(9)], 1))
    write_image(directory / "empty_fields/field.jpg", thermal_image)
    links = {"frame.jpg": image_paths[0], "params.yaml": ROOT / "config/params.yaml"}
    links |= dict.fromkeys(("my_data", "VisDrone/val"), small_dataset)
    links |= dict.fromkeys(("flight_bag", "flights/first"), directory / "flight")
    for name, target in links.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).symlink_to(target)
    return directory


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(page, run_cli, example_directory, monkeypatch, request):
    monkeypatch.chdir(example_directory)
    for line in "".join(read_code_blocks(page, "sh")).splitlines():
        if "hrldet " not in line or any(command in line for command in SKIPPED_COMMANDS):
            continue
        if "train detector" in line:
            request.getfixturevalue("ultralytics")
        for pattern, replacement in SUBSTITUTIONS.items():
            line = re.sub(pattern, replacement, line)
        words = shlex.split(line[line.index("hrldet ") :], comments=True)[1:]
        arguments = [match for word in words for match in glob.glob(word) or [word]]
        run_cli(*arguments, status=int("p95_ms<0" in line))
    for code in read_code_blocks(page, "python"):
        exec(code, variables := {})
        assert len(variables["detections"].ids) > 0
