"""`hrldet bag`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from hrldet_ros.cli import options as o
from hrldet_ros.common.errors import HrldetError

app = typer.Typer(help="Inspect, create, annotate, export and play bags.", no_args_is_help=True)

Bag = Annotated[Path, typer.Argument(help="A ROS 2 bag's directory or file, or a ROS 1 bag.")]
NewBag = Annotated[Path, typer.Option(help="The new bag's directory.")]
Rate = Annotated[float, typer.Option(min=1e-3, max=1e3, help="Frames per second, for stills.")]


@app.command("info")
def list_topics(bag: Bag) -> None:
    """List a bag's topics."""
    from hrldet_ros.io.bags import reader

    with reader.Bag(bag) as opened:
        for topic in opened.topics.values():
            alias = "" if topic.name == topic.recorded_name else f"  on {topic.recorded_name}"
            print(f"{topic.count:8d}  {topic.name}  {topic.message_type}{alias}")
    o.report_read_errors(opened.read_errors, opened.notes)


@app.command("pack")
def pack_frames(
    source: Annotated[Path, typer.Argument(help="A data set, a video or an image directory.")],
    out: NewBag,
    split: o.Split = "val",
    rate: Rate = 10,
    raw: Annotated[bool, typer.Option(help="Image messages in place of JPEG or PNG ones.")] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Pack frames into a bag, losslessly, with a data set's labels on /labels."""
    from tqdm import tqdm

    from hrldet_ros.config.choices import CAMERA_TOPIC
    from hrldet_ros.data.datasets.summary import abridge_notes
    from hrldet_ros.data.recording import create_bag_content, open_for_recording
    from hrldet_ros.io.bags.writer import BAG_MEMBERS, write_bag
    from hrldet_ros.pipeline.outputs.guard import OutputGuard
    from hrldet_ros.pipeline.outputs.inputs import Inputs

    with open_for_recording(source, split) as (frames, dataset):
        inputs = Inputs(datasets=[source]) if dataset else Inputs(sources=[source])
        output = OutputGuard("bag pack", inputs, overwrite).reserve_directory(
            "--out", out, BAG_MEMBERS, (source.resolve(), split, rate, raw)
        )
        frames.frames = iter(tqdm(frames.frames, None, frames.frame_count, False, disable=None))
        topic = CAMERA_TOPIC if raw else f"{CAMERA_TOPIC}/compressed"
        with output.stage_write() as path:
            write_bag(path, *create_bag_content(frames, topic, rate, not raw, dataset))
    print(f"Saved {out}")
    warnings = abridge_notes(dataset.warnings if dataset else ())
    o.report_read_errors(frames.read_errors, [*frames.notes, *warnings])


@app.command("annotate")
@o.add_options(model=o.Model, library=o.Library, runtime=o.Runtime, conf=o.Conf)
def annotate_bag(
    bag: Bag,
    out: NewBag,
    topic: o.Topic = None,
    params: o.Params = None,
    prefix: Annotated[str, typer.Option(help="Of the added topics, if not the node's own.")] = "",
    overwrite: o.Overwrite = False,
    **overrides: Any,
) -> None:
    """Write a copy of a bag with detections added."""
    from tqdm import tqdm

    from hrldet_ros.config.run_settings import read_params
    from hrldet_ros.io.bags.writer import BAG_MEMBERS
    from hrldet_ros.io.sources import open_source
    from hrldet_ros.pipeline import bag_edits
    from hrldet_ros.pipeline.loading import load_from_settings
    from hrldet_ros.pipeline.outputs.guard import OutputGuard
    from hrldet_ros.pipeline.outputs.inputs import Inputs
    from hrldet_ros.pipeline.replay import replay_source
    from hrldet_ros.pipeline.stream import Stream

    settings = read_params(params, image=topic, **overrides)
    with open_source(bag, settings.named_image) as frames:
        if not frames.bag:
            raise HrldetError(f"{bag} is not a bag; make one with `hrldet bag pack`")
        inputs = Inputs(sources=[bag], files=[params], settings=[settings])
        output = OutputGuard("bag annotate", inputs, overwrite).reserve_directory(
            "--out", out, BAG_MEMBERS, (bag.resolve(), settings, prefix)
        )
        stream = Stream(load_from_settings(settings), settings)
        stream.attach_source(frames)
        results = tqdm(replay_source(frames, stream), None, frames.frame_count, False, disable=None)
        prefix = prefix or f"hrldet/{'router' if settings.library else 'search'}"
        with output.stage_write() as path:
            bag_edits.annotate_bag(frames.bag, stream, results, path, "/" + prefix.strip("/"))
    print(f"Saved {out}")
    o.report_read_errors(frames.read_errors, frames.notes)


@app.command("export")
def export_labeled_frames(
    source: Annotated[Path, typer.Argument(help="A bag, a video or an image directory.")],
    out: Annotated[Path, typer.Option(help="A new directory for images and annotations.")],
    frames: Annotated[str, typer.Option(help="Indices from 0, such as 5,40-60,200-.")] = "0-",
    every: Annotated[int, typer.Option(min=1, help="Only every Nth of those.")] = 1,
    containing: Annotated[
        list[str] | None, typer.Option(help="Only frames with such a detection. Repeatable.")
    ] = None,
    model: o.Model = None,
    library: o.Library = None,
    conf: o.Conf = None,
    topic: o.Topic = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Save selected frames with model-labelled COCO boxes, to correct and to train on."""
    import itertools

    from tqdm import tqdm

    from hrldet_ros.config.run_settings import read_params
    from hrldet_ros.io.sources import open_source
    from hrldet_ros.pipeline.bag_edits import EXPORT_MEMBERS, export_frames
    from hrldet_ros.pipeline.loading import load_from_settings
    from hrldet_ros.pipeline.outputs.guard import OutputGuard
    from hrldet_ros.pipeline.outputs.inputs import Inputs
    from hrldet_ros.pipeline.replay import replay_source
    from hrldet_ros.pipeline.stream import Stream

    ranges = _parse_ranges(frames)
    settings = read_params(None, model=model, library=library, conf=conf, track=False)
    with open_source(source, topic) as opened:
        inputs = Inputs(sources=[source], settings=[settings])
        arguments = source.resolve(), settings, ranges, every, containing, topic
        output = OutputGuard("bag export", inputs, overwrite).reserve_directory(
            "--out", out, EXPORT_MEMBERS, arguments
        )
        stream = Stream(load_from_settings(settings), settings)
        numbered = enumerate(tqdm(opened.frames, None, opened.frame_count, False, disable=None))
        selected = (frame for index, frame in numbered if any(index in part for part in ranges))
        opened.frames = itertools.islice(selected, 0, None, every)
        results = replay_source(opened, stream)
        if containing:
            results = (result for result in results if len(result.detections.only(containing)))
        with output.stage_write() as path:
            count = export_frames(results, stream.detector.labels, source.resolve().stem, path)
            if not count:
                raise HrldetError(f"none of the {opened.frame_count} frames of {source} was chosen")
    print(f"Saved {count} frames in {out}")
    o.report_read_errors(opened.read_errors, opened.notes)


@app.command("play")
def play_bag(
    source: Annotated[Path, typer.Argument(help="A bag, a video or an image directory.")],
    topic: Annotated[
        str | None, typer.Option(help="A bag's image topic, or where other frames go.")
    ] = None,
    speed: Annotated[float, typer.Option(min=1e-3, help="2 plays twice as fast.")] = 1,
    rate: Rate = 10,
    loop: Annotated[bool, typer.Option(help="Start again at the end.")] = False,
    wait: Annotated[
        bool, typer.Option(help="Start only when the images have a subscriber.")
    ] = True,
    all_topics: Annotated[
        bool, typer.Option("--all", help="Every topic, commands to the vehicle included.")
    ] = False,
    params: o.Params = None,
) -> None:
    """Publish a bag's camera and telemetry on live topics. Needs ROS."""
    from hrldet_ros.config.run_settings import read_params

    try:
        from hrldet_ros.ros.player import play_source
    except ImportError as error:
        message = f"playing needs ROS 2 ({error}); source it, or run `make setup`"
        raise HrldetError(message) from error
    settings = read_params(params, image=topic)
    o.report_read_errors(play_source(source, settings, speed, rate, loop, wait, all_topics))


def _parse_ranges(text: str) -> list[range]:
    parts = [re.fullmatch(r"\s*(\d+)(-(\d*))?\s*", part) for part in text.split(",")]
    if not all(parts):
        raise HrldetError(f"--frames takes indices and ranges such as 5,40-60,200-; found {text!r}")
    return [range(int(p[1]), int(p[3] or 1 << 62 if p[2] else p[1]) + 1) for p in parts if p]
