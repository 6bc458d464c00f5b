"""A node's parameters, declared from `RunSettings`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter

from hrldet_ros.config.run_settings import (
    PER_CAMERA_PARAMETERS,
    RunSettings,
    resolve_camera_settings,
)
from hrldet_ros.config.settings import describe_unknown_key


def declare_parameters(node: Node) -> None:
    """Dynamic typing admits `conf:=1` and an empty list; `RunSettings` validates the values."""
    fields, overrides = RunSettings.model_json_schema()["properties"], node._parameter_overrides
    known_overrides = [parameter for name, parameter in overrides.items() if name in fields]
    RunSettings.parse(_to_values(known_overrides), _describe_source(*(overrides.keys() & fields)))
    for name, field in fields.items():
        node.declare_parameter(name, field["default"], _to_descriptor(field, name == "cameras"))
    for camera in read_settings(node).cameras:
        for name in PER_CAMERA_PARAMETERS:  # An unset one inherits the node's value.
            node.declare_parameter(f"{camera}.{name}", None, _to_descriptor(fields[name]))
    for name in overrides:  # ROS ignores these silently. Only warn: they may be another node's.
        if not node.has_parameter(name):
            problem = describe_unknown_key(name, node.get_parameters_by_prefix(""))
            node.get_logger().warning(f"{_describe_source(name)}: ignored the {problem}")


def is_setting(name: str) -> bool:
    return name.rpartition(".")[2] in RunSettings.model_fields


def read_settings(node: Node, changes: Sequence[Parameter] = ()) -> RunSettings:
    """Return the node's settings with `changes` applied."""
    parameters = [*node.get_parameters(list(RunSettings.model_fields)), *changes]
    values = _to_values([p for p in parameters if p.name in RunSettings.model_fields])
    return RunSettings.parse(values, "parameters")


def read_camera_settings(node: Node, changes: Sequence[Parameter] = ()) -> dict[str, RunSettings]:
    settings = read_settings(node, changes)
    groups = {name: node.get_parameters_by_prefix(name) for name in settings.cameras}
    overrides = {name: _to_values(group.values()) for name, group in groups.items()}
    return resolve_camera_settings(settings, overrides, "parameters")


def _to_values(parameters: Iterable[Parameter]) -> dict[str, Any]:
    """ROS tools cannot send an empty list, so "" and [""] are read as one."""
    values = {}
    for parameter in parameters:
        name, value = parameter.name.rpartition(".")[2], parameter.value
        if value is not None and isinstance(RunSettings.model_fields[name].default, tuple):
            entries = [value] if isinstance(value, str | int | float) else value
            value = [entry for entry in entries if entry != ""]
        values[name] = value
    return {name: value for name, value in values.items() if value is not None}


def _to_descriptor(field: Mapping[str, Any], read_only: bool = False) -> ParameterDescriptor:
    text = " ".join(field["description"].split())
    descriptor = ParameterDescriptor(description=text, dynamic_typing=True, read_only=read_only)
    if "maximum" in field:
        low, high = field.get("minimum", field.get("exclusiveMinimum")), field["maximum"]
        if field["type"] == "integer":
            descriptor.integer_range = [IntegerRange(from_value=low, to_value=high, step=1)]
        else:
            limits = FloatingPointRange(from_value=float(low), to_value=float(high))
            descriptor.floating_point_range = [limits]
    if "enum" in field:
        descriptor.additional_constraints = " | ".join(map(repr, field["enum"]))
    return descriptor


def _describe_source(*names: str) -> str:
    """Name the parameter files that contain `names`. ROS does not record a value's origin."""
    paths = [Path(path) for flag, path in pairwise(sys.argv) if flag == "--params-file"]
    keys = [f"{name.rpartition('.')[2]}:".encode() for name in names]
    matching_paths = [str(path) for path in paths if any(key in path.read_bytes() for key in keys)]
    return " or ".join(matching_paths) or "parameters"
