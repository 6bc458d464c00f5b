"""`hrldet train` and `hrldet distill`."""

import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from hrldet_ros.cli import options as o
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.choices import Extractor, Preset, RewardName, RouterTraining, SelectorSize

app = Typer(help="Train on your own data.", no_args_is_help=True)

_DEFAULTS = RouterTraining()
DatasetPath = Annotated[
    Path, Argument(help="A VisDrone, COCO, YOLO, Pascal VOC, DroneVehicle or NWPU data set.")
]
OutputDirectory = Annotated[Path, Option("--out", help="A new directory, or a run to resume.")]
Minutes = Annotated[float, Option("--minutes", min=0.01, help="Total time, across resumes.")]
Seed = Annotated[int, Option("--seed", min=0, help="For the held-out split and the batches.")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option("--device", help="auto prefers CUDA.")]
_SEARCH_FILES = (
    ("model.json", "curves.png", "checkpoints/*.pt", "checkpoints/*.jsonl", "checkpoints/*.txt"),
    ("model.safetensors", "checkpoints/run.json"),
)
_RUN_FILES = {
    "train search": _SEARCH_FILES,
    "distill": _SEARCH_FILES,
    "train detector": (("[0-9]*-*alist.pt",), ("library.yaml", "checkpoints/[0-9]*-*alist")),
    "train router": (("selector.json",), ("selector.safetensors", "checkpoints/*/selector.pt")),
}
"""By command: globs of the files that it replaces or resumes, and of those that identify a run."""


def _check_output_directory(command: str, output_directory: Path) -> None:
    from hrldet_ros.pipeline.outputs.guard import OutputGuard
    from hrldet_ros.pipeline.outputs.inputs import Inputs

    guard = OutputGuard(command, Inputs())  # Without --overwrite, no existing file is replaced.
    guard.reserve_run_directory("--out", output_directory, *_RUN_FILES[command])


@app.command("search")
def train_search_model(
    dataset: DatasetPath,
    output_directory: OutputDirectory,
    minutes: Minutes = 60,
    start: Annotated[str | None, Option("--from", help="A start model. Default: ImageNet.")] = None,
    survey_size: o.SurveySize = None,
    preset: Annotated[
        Preset | None,
        Option("--preset", help="flight (default), large for a GPU, or the paper's network."),
    ] = None,
    enabled_parts: Annotated[
        list[str] | None, Option("--with", help="Enable a part of the method.")
    ] = None,
    disabled_parts: Annotated[list[str] | None, Option("--without", help="Disable a part.")] = None,
    thermal: Annotated[
        bool | None,
        Option("--thermal/--no-thermal", help="Train on both polarities. Default: as --from."),
    ] = None,
    overhead: Annotated[
        bool | None,
        Option("--overhead/--no-overhead", help="For a nadir camera: train on all orientations."),
    ] = None,
    background: Annotated[
        list[Path] | None,
        Option("--background", help="A directory of object-free images, as negatives. Repeatable."),
    ] = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Train a box-search model: survey, glimpse, agent, student and planner."""
    start_time = time.monotonic()
    _check_output_directory("train search", output_directory)
    from hrldet_ros.training.search_training import TrainingRequest, train_from_request

    parts = enabled_parts or (), disabled_parts or ()
    options = survey_size, preset, *parts, thermal, overhead, background or ()
    request = TrainingRequest(dataset, output_directory, minutes, start, *options)
    train_from_request(request, device, seed, start_time)


@app.command("detector")
def train_library_detectors(
    dataset: DatasetPath,
    output_directory: OutputDirectory,
    minutes: Minutes = 60,
    generalist: Annotated[
        bool, Option("--generalist/--no-generalist", help="Train one detector for all classes.")
    ] = True,
    specialists: Annotated[
        list[str] | None,
        Option("--specialist", help="Comma-separated classes, or `each`. Repeatable."),
    ] = None,
    start: Annotated[str, Option("--from", help="An architecture, or a .pt file.")] = "yolo11n",
    size: Annotated[
        int, Option("--size", min=64, max=4096, help="Input size, a multiple of 32.")
    ] = 640,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Train Ultralytics detectors (AGPL-3.0), and write a library that lists them."""
    _check_output_directory("train detector", output_directory)
    from hrldet_ros.data.datasets.formats import read_dataset
    from hrldet_ros.data.datasets.summary import summarize_dataset
    from hrldet_ros.training.trainers.yolo import train_detectors

    data = read_dataset(dataset, "train", lenient=True)
    groups = [data.labels] if generalist else []
    for text in specialists or ():
        each = [(label,) for label in data.labels]
        groups += each if text == "each" else [tuple(name.strip() for name in text.split(","))]
    if not (groups := [*dict.fromkeys(groups)]) or size % 32:
        raise HrldetError("expected a generalist or a --specialist, and a --size divisible by 32")
    print(summarize_dataset(data), flush=True)
    try:
        path = train_detectors(data, groups, output_directory, start, size, minutes, device, seed)
    except ImportError as error:
        raise HrldetError(f"train detector needs a package: pip install {error.name}") from error
    print(f"Saved {path}")


@app.command("router")
def train_router_selector(
    library: Annotated[str, Argument(help="A library's file or directory.")],
    datasets: Annotated[list[Path], Argument(help="Images held out from its detectors.")],
    output_directory: OutputDirectory,
    minutes: Annotated[float, Option("--minutes", min=0.01, help="For the selector itself.")] = 3,
    reward: Annotated[RewardName, Option("--reward")] = _DEFAULTS.reward,
    price: Annotated[
        float, Option("--price", min=0, help="Reward subtracted for each millisecond.")
    ] = _DEFAULTS.price,
    method: Annotated[
        Literal["all", "dqn"], Option("--method", help="Regress all rewards, or the paper's DQN.")
    ] = _DEFAULTS.method,
    size: Annotated[SelectorSize, Option("--size")] = _DEFAULTS.size,
    extractor: Annotated[Extractor, Option("--extractor")] = _DEFAULTS.extractor,
    views: Annotated[
        int, Option("--views", min=1, help="Augment each data set to this many views.")
    ] = _DEFAULTS.views,
    seed: Seed = 0,
) -> None:
    """Train the selector that chooses among a library's detectors."""
    _check_output_directory("train router", output_directory)
    from hrldet_ros.config.library import Library
    from hrldet_ros.data.datasets.formats import read_dataset
    from hrldet_ros.data.datasets.summary import summarize_dataset
    from hrldet_ros.training.engine.loop import StageLimit
    from hrldet_ros.training.router_training import select_held_out, train_router
    from hrldet_ros.training.trainers.selector import PAPER_UPDATES

    loaded, limit = Library.find(library), StageLimit(minutes, PAPER_UPDATES)
    data = [select_held_out(read_dataset(path, "train", lenient=True), loaded) for path in datasets]
    print(*map(summarize_dataset, data), sep="\n", flush=True)
    settings = RouterTraining(reward, price, method, size, extractor, views, seed)
    print(train_router(loaded, data, output_directory, limit, settings))
    print(f"Saved {output_directory}")


def distill_model(
    model: Annotated[str, Argument(help="The model whose ODE encoder is the teacher.")],
    dataset: DatasetPath,
    output_directory: OutputDirectory,
    minutes: Minutes = 2,
    device: Device = "auto",
) -> None:
    """Train a model's student encoder again, on the proposals in a data set."""
    _check_output_directory("distill", output_directory)
    from hrldet_ros.training.search_training import distill_from_dataset

    distill_from_dataset(model, dataset, output_directory, minutes, device)
