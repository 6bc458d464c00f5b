"""Every public name of release 0.3.0 still exists. New names are allowed.

fixtures/public_names_0_3_0.yaml holds what these tests collect from that release, except Python
names that it did not document.
"""

import contextlib
import inspect
import json
import pkgutil
import re
import runpy
from pathlib import Path
from unittest import mock

import cv2
import onnx
import pytest
import typer
import yaml
from helpers import read_json_lines
from script_loader import list_launch_arguments

import hrldet_ros
from hrldet_ros.cli.main import app
from hrldet_ros.runtime.stages import TENSOR_NAMES

ROOT = Path(hrldet_ros.__file__).parents[1]
SNAPSHOT = yaml.safe_load(
    (Path(__file__).parents[1] / "fixtures/public_names_0_3_0.yaml").read_text()
)


def find_missing_names(category, actual_names):
    return sorted(set(SNAPSHOT[category]) - set(actual_names))


def list_command_names(command, prefix):
    """Yield each command, option and choice, and the index of each positional argument."""
    yield prefix
    arguments = [parameter for parameter in command.params if not parameter.opts[0].startswith("-")]
    yield from (f"{prefix} ARGUMENT_{index}" for index in range(len(arguments)))
    for parameter in command.params:
        options = (*parameter.opts, *getattr(parameter, "secondary_opts", ()))
        yield from (f"{prefix} {option}" for option in options if option.startswith("-"))
    help_text = command.get_help(typer.Context(command))
    for option, choices in re.findall(r"(--[\w-]+) [<\[](\S+\|\S+)[>\]]", help_text):
        yield from (f"{prefix} {option}={choice}" for choice in choices.split("|"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_command_names(subcommand, f"{prefix} {name}")


def list_parameters(name, function):
    """Yield `name(keyword)` for each parameter, and `name(keyword at index)` if it has an index."""
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name}({parameter.name})"
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name} at {index})"


def list_key_paths(content, prefix=""):
    """Yield the path of each key in JSON `content`. Lists add nothing to a path."""
    if isinstance(content, list):
        for element in content:
            yield from list_key_paths(element, prefix)
    elif isinstance(content, dict):
        for key, value in content.items():
            yield prefix + key
            yield from list_key_paths(value, f"{prefix}{key}/")


def test_commands_and_options():
    actual_names = list_command_names(typer.main.get_command(app), "hrldet")
    assert find_missing_names("cli", actual_names) == []


def test_executables_and_extras(monkeypatch):
    monkeypatch.chdir(ROOT)
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path("setup.py")
    metadata = setup.call_args.kwargs
    actual_names = [f"[{extra}]" for extra in metadata["extras_require"]]
    for entry_point in metadata["entry_points"]["console_scripts"]:
        name, target = entry_point.split(" = ")
        assert callable(pkgutil.resolve_name(target))
        actual_names.append(name)
    assert find_missing_names("package", actual_names) == []


def test_launch_arguments():
    actual_names = list_launch_arguments(ROOT / "launch/drone.launch.py")
    assert find_missing_names("launch", actual_names) == []


def test_python_api(release_files):
    image = cv2.imread(str(release_files / "test_dataset/images/0000.png"))
    detector = hrldet_ros.load(release_files / "model", "torch")
    router = hrldet_ros.load_library(release_files / "router", "torch")
    stream = hrldet_ros.Stream(detector)
    detections = detector(image)
    instances = {"detector": detector, "router": router, "stream": stream}
    functions = instances | {name: getattr(hrldet_ros, name) for name in hrldet_ros.__all__}
    actual_names = list(functions)
    del functions["HrldetError"]
    for name, function in functions.items():
        actual_names += list_parameters(name, function)
    actual_names += [f"Stream({option})" for option in stream.settings.model_dump()]
    instances |= {"detections": detections, "work": detections.work, "route": router(image).route}
    for name, instance in instances.items():
        actual_names += [f"{name}.{attribute}" for attribute in dir(instance)]
    assert find_missing_names("python", actual_names) == []


def test_onnx_tensor_names(release_files, run_cli, tmp_path):
    sizes = ["--frame", "640x480", "--survey-size", "320"]  # Large enough for a zoom stage.
    run_cli("export", release_files / "model", "--out", tmp_path, *sizes)
    signatures = {"selector": TENSOR_NAMES["selector"]}  # Exporting it needs a whole library.
    for path in tmp_path.rglob("*.onnx"):
        graph = onnx.load(path).graph
        tensor_names = [[tensor.name for tensor in part] for part in (graph.input, graph.output)]
        signatures[re.search("survey|zoom|search", path.name)[0]] = tensor_names
    actual_names = [
        f"{stage} {direction} {index} {name}"
        for stage, signature in signatures.items()
        for direction, names in zip(("input", "output"), signature, strict=True)
        for index, name in enumerate(names)
    ]
    assert find_missing_names("onnx", actual_names) == []


def test_metric_keys(release_files, run_cli, tmp_path):
    requirements = [f"--require={metric}>=-1000000" for metric in SNAPSHOT["required_metrics"]]
    model = ["--model", release_files / "model", "--runtime", "torch", "--no-follow"]
    bag, json_path = release_files / "results/packed_bag", tmp_path / "scores.json"
    run_cli("eval", bag, *model, "--json", json_path, *requirements)
    assert find_missing_names("metrics", list_key_paths(json.loads(json_path.read_text()))) == []


def test_video_result_keys(release_files, run_cli, tmp_path):
    library = ["--library", release_files / "router", "--runtime", "torch"]
    run_cli("detect", release_files / "results/packed_bag", *library, "--out", tmp_path / "a.jsonl")
    actual_names = list_key_paths(read_json_lines(tmp_path / "a.jsonl"))
    assert find_missing_names("results", actual_names) == []


@pytest.mark.parametrize("role", ["search", "router"])
def test_node_parameters_topics_and_diagnostics(role, harness, router):
    from rcl_interfaces.srv import ListParameters

    harness.start_node(role=role)
    assert find_missing_names("diagnostics", harness.wait_for_diagnostic("nobody publishes")) == []
    request = ListParameters.Request()
    response = harness.call_service(ListParameters, "list_parameters", request, role)
    assert find_missing_names("parameters", response.result.names) == []

    def list_topics():
        topics = harness.node.get_publisher_names_and_types_by_node(f"{role}_node", "/")
        return [f"{topic} {message_types[0]}" for topic, message_types in topics]

    with contextlib.suppress(AssertionError):  # After a timeout, the assertion names the topics.
        harness.wait_until(lambda: not find_missing_names(f"{role}_topics", list_topics()))
    assert find_missing_names(f"{role}_topics", list_topics()) == []
