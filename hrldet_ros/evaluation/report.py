"""The `--html` report: one self-contained file."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hrldet_ros.evaluation.jobs import Evaluation
from hrldet_ros.evaluation.matching import MATCH_IOU
from hrldet_ros.evaluation.metrics import Metrics, format_metric_rows, list_notes
from hrldet_ros.pipeline.maps.report import create_environment

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def write_report(path: Path, evaluations: Sequence[Evaluation]) -> None:
    environment = create_environment(Path(__file__).parent)
    runs = [evaluation.metrics for evaluation in evaluations]
    sections = [
        {"run": e.metrics, "notes": list_notes(e.metrics), "charts": _render_charts(e.metrics)}
        | {"visualizations": e.visualizations, "plan": e.plan}
        for e in evaluations
    ]
    template = environment.get_template("report.html")
    page = template.render(rows=format_metric_rows(runs), sections=sections)
    path.write_text(page, encoding="utf-8", errors="replace")


def _render_charts(run: Metrics) -> dict[str, bytes]:
    """Return SVG documents by title."""
    charts: dict[str, Callable[[Axes, Metrics], None]] = {"Latency": _plot_latency}
    if "ap" in run:
        charts["Precision against recall, at IoU 0.5"] = _plot_precision
        charts["Recall against false alarms"] = _plot_false_alarms
        charts["IoU of true positives"] = _plot_iou_histogram
    if "actions" in run:
        charts["Search actions"] = _plot_actions
    documents = {}
    for title, plot in charts.items():
        with rc_context(_STYLE):
            figure = Figure((5.2, 3.4), layout="constrained")
            plot(figure.subplots(), run)
            figure.savefig(buffer := io.BytesIO(), format="svg")
        documents[title] = buffer.getvalue()
    return documents


def _plot_latency(axes: Axes, run: Metrics) -> None:
    ms, seconds = np.array(run["timeline"]["ms"], float), run["timeline"]["seconds"]
    times, dropped = np.array(seconds or range(len(ms))), np.isnan(ms)
    axes.plot(times[~dropped], ms[~dropped], ".-", linewidth=0.6, markersize=3, rasterized=True)
    if dropped.any():
        axes.plot(times[dropped], 0 * times[dropped], "r|", label="dropped", rasterized=True)
        axes.legend()
    axes.set(xlabel="Seconds" if seconds else "Frame", ylabel="ms", ylim=(0, None))


def _plot_precision(axes: Axes, run: Metrics) -> None:
    curves = np.array([entry["precision_by_recall"] for entry in run["classes"].values()])
    lines = [axes.plot(np.linspace(0, 1, len(curve)), curve, linewidth=1)[0] for curve in curves]
    if 0 < len(lines) <= 16:
        axes.legend(lines, run["classes"], fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))


def _plot_false_alarms(axes: Axes, run: Metrics) -> None:
    curve = run["operating_curve"]
    unit = "minute" if curve["false_alarms_per_minute"] else "frame"
    key = f"false_alarms_per_{unit}"
    axes.plot(curve[key], curve["recall"])
    axes.plot(run[key], run["recall"], "o", label=f"threshold {run['conf']:g}")
    axes.legend()
    axes.set_xscale("symlog")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=f"False alarms per {unit}", ylabel="Recall", xlim=(0, None), ylim=(0, 1.02))


def _plot_iou_histogram(axes: Axes, run: Metrics) -> None:
    counts = run["iou_histogram"]
    axes.stairs(counts, np.linspace(MATCH_IOU, 1, len(counts) + 1), fill=True)
    axes.set(xlabel="IoU", ylabel="True positives")


def _plot_actions(axes: Axes, run: Metrics) -> None:
    axes.barh(list(run["actions"]), list(run["actions"].values()))
    axes.invert_yaxis()
    axes.set(xlabel="Count")
