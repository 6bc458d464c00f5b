"""`hrldet detect`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from hrldet_ros.cli import options as o
from hrldet_ros.common.errors import HrldetError


@o.add_options(model=o.Model, library=o.Library, conf=o.Conf, **o.RUN_OPTIONS)
def detect_objects(
    source: o.Source,
    topic: o.Topic = None,
    out: Annotated[Path | None, typer.Option(help="One JSON line per frame; - for stdout.")] = None,
    draw: Annotated[Path | None, typer.Option(help="An image, a video or a directory.")] = None,
    maps: Annotated[
        list[Path] | None,
        typer.Option("--map", help="Each object once: .geojson, .csv, .kml or .html. Repeatable."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(help="The map as a report with a plan and each object's crop.")
    ] = None,
    dem: o.Dem = None,
    gimbal_pitch: Annotated[
        float | None, typer.Option(help="Degrees, if the files lack it. -90 is straight down.")
    ] = None,
    heading: Annotated[
        str | None,
        typer.Option(help="Degrees clockwise from north, or `course`, if the files lack it."),
    ] = None,
    height: Annotated[
        float | None, typer.Option(help="Metres above the ground, if the files lack it.")
    ] = None,
    fov: Annotated[
        float | None, typer.Option(help="Field of view along the image's longer side, degrees.")
    ] = None,
    takeoff_point: Annotated[
        str | None, typer.Option(help="LAT,LON. It aligns --dem with the recorded heights.")
    ] = None,
    takeoff_altitude: Annotated[
        float | None, typer.Option(help="Metres, for --dem or files with only an altitude.")
    ] = None,
    srt: Annotated[
        str | None, typer.Option(help="A video's DJI log, if it has another name.")
    ] = None,
    srt_offset: Annotated[
        float | None, typer.Option(help="The log's time at a trimmed video's start, seconds.")
    ] = None,
    gps_order: Annotated[
        str | None, typer.Option(help="lat,lon or lon,lat, if a log's GPS(...) is ambiguous.")
    ] = None,
    classes: Annotated[str | None, typer.Option(help="Only these labels, comma-separated.")] = None,
    track: Annotated[
        bool | None, typer.Option(help="Track ids in video and bags. On by default.")
    ] = None,
    params: o.Params = None,
    overwrite: o.Overwrite = False,
    **overrides: Any,
) -> None:
    """Detect objects in images, a video, a camera or a bag."""
    from collections import Counter

    from tqdm import tqdm

    from hrldet_ros.config.run_settings import read_params
    from hrldet_ros.geolocation.drone_options import DroneOptions
    from hrldet_ros.io.drone.subtitles import find_subtitle_file
    from hrldet_ros.io.live_sources import is_live
    from hrldet_ros.io.sources import open_source
    from hrldet_ros.pipeline.annotated_frames import open_drawing
    from hrldet_ros.pipeline.loading import load_from_settings
    from hrldet_ros.pipeline.maps.outputs import MapOutputs
    from hrldet_ros.pipeline.maps.positions import BagPositions, open_drone_positions
    from hrldet_ros.pipeline.outputs.guard import OutputGuard
    from hrldet_ros.pipeline.outputs.inputs import Inputs
    from hrldet_ros.pipeline.outputs.writers import open_stdout_lines
    from hrldet_ros.pipeline.replay import ReplaySummary, is_results_file, replay_source
    from hrldet_ros.pipeline.stream import Stream

    settings = read_params(
        params,
        image=topic,
        classes=[name.strip() for name in classes.split(",")] if classes else None,
        track=track,
        dem=dem,
        takeoff_point=takeoff_point.split(",") if takeoff_point else None,
        **overrides,
    )
    drone_options = DroneOptions.parse_options(
        gimbal_pitch=gimbal_pitch,
        heading=heading,
        height=height,
        fov=fov,
        takeoff_altitude=takeoff_altitude,
        srt=srt,
        srt_offset=srt_offset,
        gps_order=gps_order,
    )
    summary, route_failures, has_map = ReplaySummary(), Counter[str](), bool(maps or html)
    with ExitStack() as stack:
        frames = stack.enter_context(open_source(source, settings.named_image))
        log_file = find_subtitle_file(frames.files[0]) if frames.is_video_file else None
        input_files = [params, srt, log_file, settings.dem]
        inputs = Inputs(sources=[source], files=input_files, settings=[settings])
        guard, write_line = OutputGuard("detect", inputs, overwrite), None
        if str(out) == "-":
            write_line = stack.enter_context(open_stdout_lines())
        elif out:
            results_file = guard.reserve_file("--out", out, is_results_file)
            write_line = stack.enter_context(results_file.open_lines())
        map_outputs = MapOutputs(guard, maps or [], html) if has_map else None
        drawing = stack.enter_context(open_drawing(draw, frames, guard)) if draw else None
        if has_map and not (settings.track or frames.is_stills):
            raise HrldetError("--map needs tracks in a video or bag; remove --no-track")
        needs_positions = bool(has_map or dem or drone_options.list_given())
        drone_positions = None
        if needs_positions or out:
            drone_positions = open_drone_positions(frames, drone_options, settings, needs_positions)
        stream = Stream(load_from_settings(settings, is_live=is_live(source)), settings)
        if drone_positions:
            stream.locator = None  # A mount in --params describes a bag's camera.
        positions = drone_positions or BagPositions(frames, stream, has_map)
        results = map(positions.locate_result, replay_source(frames, stream))
        for result in tqdm(results, None, frames.frame_count, False, disable=None):
            if write_line:
                write_line(result.to_json())
            if drawing:
                drawing(result)
            if map_outputs:
                map_outputs.add_result(result, stream.run)
            summary.add_frame(result.detections, result.ms)
            if route := result.detections.route:
                failures = route.failures.items()
                route_failures.update(f"{name} failed with {error}" for name, error in failures)
    if not summary.times:
        raise HrldetError("; ".join(frames.read_errors[:3]) or f"{source} has no frames")
    notes, omissions = positions.list_warnings()
    text, errors = str(summary), frames.read_errors
    if map_outputs:
        errors += omissions
        object_count = len(map_outputs.objects)
        if omitted_count := map_outputs.count_omitted():
            # Boxes above the horizon have no position on any flight, so they alone are no failure.
            (errors if positions.has_omissions or not object_count else notes).append(
                f"the map lacks {omitted_count} tracks that had no latitude and longitude"
            )
        map_outputs.write_files(Path(source).absolute().name, [*notes, *errors])
        text += f"; {object_count} objects on the map"
    else:
        notes += omissions
    print(text, file=sys.stderr if str(out) == "-" else sys.stdout)
    notes += [f"in {count} frames: {failure}" for failure, count in route_failures.most_common(5)]
    o.report_read_errors(errors, filter(None, [*frames.notes, *notes, stream.suggestion]))
