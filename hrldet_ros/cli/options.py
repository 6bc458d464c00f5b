"""Options and exit statuses that several commands share. None keeps the value of the settings."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.limits import check_size
from hrldet_ros.config.choices import Policy

REQUIREMENT_MISSED, REFUSED, INCOMPLETE = 1, 2, 3

Source = Annotated[
    str, typer.Argument(help="An image, a directory of images, a video, a camera, a URL or a bag.")
]
Model = Annotated[
    str | None, typer.Option(help="A shipped model (visdrone, hit-uav) or a model directory.")
]
Library = Annotated[str | None, typer.Option(help="Route over `default` or a library directory.")]
Runtime = Annotated[
    str | None, typer.Option(help="auto, onnx-int8, onnx, torch (on the CPU), cuda or tensorrt.")
]
Conf = Annotated[float | None, typer.Option(help="Score threshold.")]
Budget = Annotated[float | None, typer.Option(help="Time limit per frame, milliseconds.")]
Topic = Annotated[str | None, typer.Option(help="A bag's image topic, if it has several.")]
Params = Annotated[
    Path | None, typer.Option(help="The node's parameter file: thresholds, camera mount and so on.")
]
Dem = Annotated[
    str | None, typer.Option(help="A GeoTIFF of the terrain's altitude, in place of flat ground.")
]
SurveySize = Annotated[int | None, typer.Option(help="Longer side of the survey, pixels.")]
Follow = Annotated[
    bool | None, typer.Option(help="In video, follow objects between surveys. On by default.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace existing files, unless they are inputs.")
]
Split = Annotated[str, typer.Option(help="The data set's split, if it has several.")]
Command = Callable[..., None]

SEARCH_OPTIONS = {
    "survey_size": SurveySize,
    "zooms": Annotated[int | None, typer.Option(min=0, help="Maximum number of zoom windows.")],
    "glimpses": Annotated[int | None, typer.Option(min=0, help="Maximum number of glimpses.")],
    "windows": Annotated[int | None, typer.Option(min=0, help="Maximum number of region windows.")],
    "window_price": Annotated[
        float | None, typer.Option(min=0, help="Lower searches more of a large frame; 0 is all.")
    ],
    "policy": Annotated[Policy | None, typer.Option(help="What moves the boxes in a glimpse.")],
}
RUN_OPTIONS = {"runtime": Runtime, "budget_ms": Budget, "follow": Follow, **SEARCH_OPTIONS}


def add_options(**options: Any) -> Callable[[Command], Command]:
    """Add `options`, by name and annotation, to a command that receives them as `**overrides`."""

    def decorate_command(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for name, annotation in options.items():
            parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            parameters.append(parameter.replace(annotation=annotation))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate_command


def print_warnings(lines: Iterable[str]) -> None:
    for line in lines:
        print(f"warning: {line}", file=sys.stderr)


def report_read_errors(read_errors: list[str], notes: Iterable[str] = ()) -> None:
    """Print `notes` and `read_errors`, and exit with `INCOMPLETE` if there are `read_errors`."""
    print_warnings([*notes, *read_errors])
    if read_errors:
        raise typer.Exit(INCOMPLETE)


def parse_frame_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,8})[xX]([1-9]\d{0,8})", text.strip())):
        raise HrldetError(f"--frame takes a size such as 1920x1080; found {text!r}")
    check_size(int(match[1]), int(match[2]), "--frame")
    return int(match[1]), int(match[2])
