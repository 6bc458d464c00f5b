"""`hrldet eval`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hrldet_ros.cli import options as o


@o.add_options(**o.RUN_OPTIONS)
def evaluate_models(
    paths: Annotated[list[Path], typer.Argument(help="Data sets, bags or videos.")],
    model: Annotated[
        list[str] | None, typer.Option(help="A model's name or directory. Repeat it to compare.")
    ] = None,
    library: Annotated[list[str] | None, typer.Option(help="A library. Repeatable too.")] = None,
    mode: Annotated[
        Literal["every", "recorded", "realtime"],
        typer.Option(
            help="Every frame; the bag's own detections; or dropping frames as in flight."
        ),
    ] = "every",
    labels: Annotated[str | None, typer.Option(help="A bag's topic, or a COCO .json.")] = None,
    detections: Annotated[
        str | None, typer.Option(help="The topic that `recorded` scores.")
    ] = None,
    speed: Annotated[
        float,
        typer.Option(min=1e-3, help="For `realtime`: the drone's speed over this computer's."),
    ] = 1.0,
    split: Annotated[str, typer.Option(help="Of a data set: val, train or held-out.")] = "val",
    topic: o.Topic = None,
    conf: Annotated[
        float | None, typer.Option(help="Threshold for precision, recall and TRC. AP needs none.")
    ] = None,
    params: o.Params = None,
    dem: o.Dem = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write metrics here.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained report here.")] = None,
    require: Annotated[
        list[str] | None, typer.Option(help="Exit with 1 unless met: 'ap50>=0.3'. Repeatable.")
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="Processes to spread the runs over.")] = 1,
    cluster: Annotated[str, typer.Option(help="A Dask scheduler to spread them over.")] = "",
    overwrite: o.Overwrite = False,
    **overrides: Any,
) -> None:
    """Score models on data sets or bags."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from hrldet_ros.config.run_settings import read_params
    from hrldet_ros.evaluation import metrics
    from hrldet_ros.evaluation.jobs import EvaluationJob, is_recording, run_evaluations
    from hrldet_ros.evaluation.result_files import is_report_file, is_scores_file, write_scores
    from hrldet_ros.pipeline.outputs.guard import OutputGuard
    from hrldet_ros.pipeline.outputs.inputs import Inputs

    requirements = [metrics.Requirement.parse(text) for text in require or ()]
    base_settings = read_params(params, image=topic, conf=conf, dem=dem, **overrides)
    models = [base_settings.with_changes("--model", model=name, library="") for name in model or ()]
    models += [base_settings.with_changes("--library", library=name) for name in library or ()]
    models = models or [base_settings]
    job_options = mode, split, base_settings.named_image, labels, detections, speed
    evaluation_jobs = [
        EvaluationJob(path, settings, *job_options, with_visualizations=bool(html))
        for path in paths
        for settings in models
    ]
    inputs = Inputs(
        sources=[path for path in paths if is_recording(path)],
        datasets=[path for path in paths if not is_recording(path)],
        files=[labels, params, base_settings.dem],
        settings=models,
    )
    guard = OutputGuard("eval", inputs, overwrite)
    scores_file = guard.reserve_file("--json", json_file, is_scores_file) if json_file else None
    report_file = guard.reserve_file("--html", html, is_report_file) if html else None
    evaluations = run_evaluations(evaluation_jobs, jobs, cluster)
    runs = [evaluation.metrics for evaluation in evaluations]

    # Before the table, so that the files are written even if standard output is closed.
    if scores_file:
        with scores_file.stage_write() as path:
            write_scores(path, runs)
    if report_file:
        from hrldet_ros.evaluation.report import write_report

        with report_file.stage_write() as path:
            write_report(path, evaluations)
    for start in range(0, len(runs), 3):  # Three columns fit a terminal.
        page = runs[start : start + 3]
        titles = (Text(f"{run['model']}\n{Path(run['source']).name}") for run in page)
        table = Table("", *(Column(title, justify="right") for title in titles), box=None)
        for row in metrics.format_metric_rows(page):
            table.add_row(*map(Text, row))
        Console().print(table)
    o.print_warnings(dict.fromkeys(note for run in runs for note in metrics.list_notes(run)))
    results = (requirement.describe_failure(run) for run in runs for requirement in requirements)
    if failures := list(filter(None, results)):
        print(*(f"failed: {text}" for text in failures), sep="\n", file=sys.stderr)
        raise typer.Exit(o.REQUIREMENT_MISSED)
    if any(run["losses"] for run in runs):
        raise typer.Exit(o.INCOMPLETE)
