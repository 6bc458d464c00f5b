"""Start the detectors on a camera, or on a bag, with or without RViz."""

import functools
import json
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ament_index_python.packages import (
    PackageNotFoundError,
    get_package_prefix,
    get_package_share_directory,
)
from launch.actions import DeclareLaunchArgument, ExecuteProcess, OpaqueFunction
from launch.events.process import ProcessExited
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from launch import LaunchContext, LaunchDescription

PACKAGE = "hrldet_ros"
PLAYER_INCOMPLETE_STATUS = 3  # The player finished, but skipped unreadable parts of the bag.
RVIZ_START_SECONDS = 10
# These are passed to the nodes only if set, so that the nodes alone define the defaults.
NODE_ARGUMENTS = {
    "image": (str, "The camera's Image or CompressedImage topic."),
    "model": (str, "A shipped model's name, or a model directory."),
    "library": (str, "The router's library: `default`, or a library directory."),
    "budget_ms": (float, "Time budget per frame, in milliseconds."),
    "runtime": (str, "auto, onnx-int8, onnx, torch, cuda or tensorrt."),
    "conf": (float, "Score threshold."),
}
OTHER_ARGUMENTS = {
    "params": "A parameter file for the node; see config/params.yaml.",
    "bag": "A bag, video or image directory to play instead of a camera.",
}


def generate_launch_description() -> LaunchDescription:
    texts = {name: text for name, (_, text) in NODE_ARGUMENTS.items()} | OTHER_ARGUMENTS
    return LaunchDescription(
        [
            *(DeclareLaunchArgument(n, default_value="", description=t) for n, t in texts.items()),
            DeclareLaunchArgument(
                "nodes",
                default_value="both",
                choices=["both", "search", "router"],
                description="Which nodes to start. A node without subscribers does no inference.",
            ),
            DeclareLaunchArgument(
                "rviz", default_value="false", choices=["true", "false"], description="Open RViz."
            ),
            OpaqueFunction(function=_create_processes),
        ]
    )


def _create_processes(context: LaunchContext) -> list[ExecuteProcess]:
    """Validate everything first: launch orphans earlier processes if a later action raises."""
    arguments = context.launch_configurations
    overrides = {name: _parse_argument(name, arguments[name]) for name in NODE_ARGUMENTS}
    params_file = (
        str(Path(arguments["params"]).expanduser().resolve()) if arguments["params"] else ""
    )
    if params_file and not Path(params_file).is_file():
        raise RuntimeError(f"params:={arguments['params']} is not a file")
    roles = ("search", "router") if arguments["nodes"] == "both" else (arguments["nodes"],)
    node_names = [f"{role}_node" for role in roles]
    processes = [_create_rviz(roles[0])] if arguments["rviz"] == "true" else []
    if bag := arguments["bag"]:
        played_topic, default_topic = _find_image_topics(bag, params_file, arguments["image"])
        if played_topic != default_topic:
            overrides["image"] = played_topic
        processes.append(_create_player(bag, played_topic, params_file, node_names))
    values = {k: ParameterValue(v, value_type=type(v)) for k, v in overrides.items() if v != ""}
    parameters = [source for source in (params_file, values) if source]
    return [*(_create_node(name, parameters) for name in node_names), *processes]


def _parse_argument(name: str, text: str) -> str | float:
    try:
        return text and NODE_ARGUMENTS[name][0](text)
    except ValueError:
        raise RuntimeError(f"{name}:={text} is not a number") from None


def _create_node(name: str, parameters: list[object]) -> Node:
    """The node is restarted after a crash, but not if its first start fails."""
    _find_executable(PACKAGE, name)
    ready_directory = tempfile.TemporaryDirectory(prefix="hrldet_")

    def get_ready_file() -> Path:  # This reference keeps the directory until the launch ends.
        return Path(ready_directory.name, "ready")

    return Node(
        package=PACKAGE,
        executable=name,
        name=name,
        parameters=parameters,
        output="screen",
        respawn=True,
        respawn_delay=2.0,
        additional_env={"HRLDET_READY_FILE": str(get_ready_file())},
        on_exit=functools.partial(_abort_on_failure, lambda _: not get_ready_file().exists()),
    )


def _create_player(bag: str, topic: str, params_file: str, node_names: list[str]) -> ExecuteProcess:
    command = [_find_executable(PACKAGE, "hrldet"), "bag", "play", f"--topic={topic}"]
    command += [f"--params={params_file}"] if params_file else []
    return ExecuteProcess(
        cmd=[*command, "--", bag],
        name="player",
        output="screen",
        additional_env={"HRLDET_LAUNCHED_NODES": " ".join(node_names)},
        on_exit=functools.partial(
            _abort_on_failure, lambda status: status != PLAYER_INCOMPLETE_STATUS
        ),
    )


def _create_rviz(role: str) -> Node:
    """RViz shows the node of `role`. Its exit is fatal only within `RVIZ_START_SECONDS`."""
    _find_executable("rviz2", "rviz2")
    config = Path(get_package_share_directory(PACKAGE), "config", "drone.rviz")
    topics = ("image", "search_image", "markers") if role == "router" else ()
    deadline = time.monotonic() + RVIZ_START_SECONDS
    return Node(
        package="rviz2",
        executable="rviz2",
        arguments=["-d", str(config)],
        remappings=[(f"/hrldet/search/{name}", f"/hrldet/router/{name}") for name in topics],
        on_exit=functools.partial(_abort_on_failure, lambda _: time.monotonic() < deadline),
    )


def _abort_on_failure(
    is_fatal: Callable[[int], bool], event: ProcessExited, context: LaunchContext
) -> None:
    """On an exception, launch stops the other processes and exits with status 1."""
    if event.returncode and not context.is_shutdown and is_fatal(event.returncode):
        raise RuntimeError(
            f"{event.process_name} failed with exit status {event.returncode}; its error is above"
        )


def _find_executable(package: str, name: str) -> str:
    suggestion = "run `rosdep install --from-paths src -y`, and build the workspace again"
    try:
        path = Path(get_package_prefix(package), "lib", package, name)
    except PackageNotFoundError:
        raise RuntimeError(f"the package {package} is not installed: {suggestion}") from None
    if not os.access(path, os.X_OK):
        raise RuntimeError(f"{path} is not an executable file: {suggestion}")
    return str(path)


def _find_image_topics(bag: str, params_file: str, image: str) -> list[str]:
    """Run ros/startup.py on the nodes' interpreter; that of `ros2` lacks the bag libraries."""
    shebang = Path(_find_executable(PACKAGE, "hrldet")).read_text().partition("\n")[0]
    command = [*shlex.split(shebang.removeprefix("#!")), "-m", f"{PACKAGE}.ros.startup"]
    child = subprocess.run([*command, bag, params_file, image], capture_output=True, text=True)
    if child.returncode:
        raise RuntimeError(f"cannot play the bag: {child.stderr.strip()}")
    return list(json.loads(child.stdout.splitlines()[-1]))
