"""`hrldet bench`."""

from typing import Annotated, Any

import typer

from hrldet_ros.cli import options as o
from hrldet_ros.common.errors import HrldetError


@o.add_options(model=o.Model, library=o.Library, **o.RUN_OPTIONS)
def run_benchmark(
    source: Annotated[
        str | None, typer.Argument(help="Footage, as for `detect`. By default synthetic.")
    ] = None,
    topic: o.Topic = None,
    frames: Annotated[int, typer.Option(min=1, help="At most this many are timed.")] = 100,
    frame: Annotated[str, typer.Option(help="WIDTHxHEIGHT of synthetic frames.")] = "1920x1080",
    params: o.Params = None,
    **overrides: Any,
) -> None:
    """Time each stage on this machine."""
    import resource
    import time
    from contextlib import nullcontext

    from hrldet_ros.config.run_settings import read_params
    from hrldet_ros.diagnostics import bench as timing
    from hrldet_ros.io.sources import open_source
    from hrldet_ros.pipeline.loading import load_from_settings
    from hrldet_ros.pipeline.stream import Stream
    from hrldet_ros.runtime.thread_allocation import ThreadAllocation

    settings, size = read_params(params, image=topic, **overrides), o.parse_frame_size(frame)
    with (
        open_source(source, settings.named_image)
        if source
        else nullcontext(timing.create_synthetic_source(size, frames))
    ) as opened:
        start, threads = time.perf_counter(), ThreadAllocation(settings.threads)
        stream = Stream(detector := load_from_settings(settings, threads), settings)
        seconds = time.perf_counter() - start
        stream.attach_source(opened)
        times = list(timing.time_frames(opened, stream, frames))
    if not times:
        raise HrldetError("; ".join(opened.read_errors[:3]) or f"{source} has no frames")
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{detector.name} on {stream.runtime}, {threads.thread_count} threads")
    print(timing.format_timings(times))
    print(f"Loaded in {seconds:.1f} s; peak memory {memory:.0f} MB")
    note = "" if source else "the time depends on the scene; give your own footage as SOURCE"
    o.report_read_errors(opened.read_errors, filter(None, [*opened.notes, note, stream.suggestion]))
