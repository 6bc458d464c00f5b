"""`hrldet export` and `hrldet doctor`."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer

from hrldet_ros.cli import options as o
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import DEFAULT_MODEL, ExportFormat, Precision

_MAX_IMAGES = 32
_DEFAULT_FRAME_SIZE = (1920, 1080)


@o.add_options(**o.SEARCH_OPTIONS)
def export_graphs(
    model: Annotated[str, typer.Argument(help="A model, or a library such as `default`.")],
    out: Annotated[Path, typer.Option(help="A directory for the files.")],
    format: ExportFormat = "onnx",
    precision: Annotated[
        Precision | None,
        typer.Option(help="By default fp32 for ONNX, and fp16 for an engine."),
    ] = None,
    frame: Annotated[
        str | None, typer.Option(help="WIDTHxHEIGHT. By default that of --images, or 1920x1080.")
    ] = None,
    images: Annotated[
        str | None, typer.Option(help="Your footage, to check with and to calibrate int8 on.")
    ] = None,
    topic: o.Topic = None,
    overwrite: o.Overwrite = False,
    **overrides: Any,
) -> None:
    """Write ONNX graphs, or build TensorRT engines that the nodes then use."""
    from hrldet_ros.config.library import Library
    from hrldet_ros.config.model_directory import SPEC_FILE, ModelDirectory, list_shipped_models
    from hrldet_ros.export.exporter import Exporter
    from hrldet_ros.io.sources import open_source
    from hrldet_ros.pipeline.outputs.guard import OutputGuard
    from hrldet_ros.pipeline.outputs.inputs import Inputs

    size, frames = o.parse_frame_size(frame) if frame else None, []
    if images:
        with open_source(images, topic) as source:
            stride = max(1, (source.frame_count or 0) // _MAX_IMAGES)
            sampled = itertools.islice(source.frames, 0, None, stride)
            decoded = (image for image in map(source.decode_frame, sampled) if image is not None)
            frames = list(itertools.islice(decoded, _MAX_IMAGES))
        o.print_warnings([*source.notes, *source.read_errors])
        if not frames:
            raise HrldetError(f"{images} has no frames")
    size = size or ((frames[0].shape[1], frames[0].shape[0]) if frames else _DEFAULT_FRAME_SIZE)
    path = Path(model).expanduser()
    is_library = not (model in list_shipped_models() or (path / SPEC_FILE).exists()) and (
        path.exists() or model == "default"
    )
    models, libraries = ([], [model]) if is_library else ([model], [])
    inputs = Inputs(sources=[images], models=models, libraries=libraries)
    precision = precision or ("fp32" if format == "onnx" else "fp16")
    guard = OutputGuard("export", inputs, overwrite)
    exporter = Exporter(out, format, precision, size, guard, frames)
    if not is_library:
        directory = ModelDirectory.find(model).with_search_settings(**overrides)
        exporter.reserve_files([directory.name])
        results = exporter.export_model(directory, directory.name)
    elif any(value is not None for value in overrides.values()):
        raise HrldetError("a library's entries set their own search settings; omit the options")
    else:
        library = Library.find(model)
        exporter.reserve_files([library.name, *(entry.name for entry in library.spec.detectors)])
        results = exporter.export_library(library)
    for output_path, error in results:
        print(f"{output_path}: within {error:.2g} of torch", flush=True)


def check_machine(
    model: Annotated[str, typer.Option(help="The model to time and check.")] = DEFAULT_MODEL,
    frame: Annotated[str, typer.Option(help="The camera's WIDTHxHEIGHT.")] = "1920x1080",
) -> None:
    """Check ROS, DDS, the GPU and each runtime. Exits with 1 if there is a problem."""
    from hrldet_ros.diagnostics.environment_checks import check_environment

    is_healthy = True
    for result in check_environment(model, o.parse_frame_size(frame)):
        print(result, flush=True)
        is_healthy &= not result.suggestion
    if not is_healthy:
        raise typer.Exit(o.REQUIREMENT_MISSED)
