"""The HTML plan of a flight and its objects, which needs no other file and no network."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from hrldet_ros.common.files import has_title
from hrldet_ros.geolocation.object_map import MapObject
from hrldet_ros.geolocation.reference import GeodeticReference
from hrldet_ros.pipeline.maps.files import create_row

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
_CHI_SQUARED_95 = 5.991
"""With two degrees of freedom."""

Plan = dict[str, Any]
"""The JSON that `plan.js` draws."""


def create_plan(objects: Sequence[MapObject], flight_path: Sequence[tuple[float, float]]) -> Plan:
    """`x` and `y` are metres east and north in one frame, which the runs of a bag may not share."""
    objects = sorted(objects, key=lambda map_object: -map_object.score)
    coordinates = [*flight_path, *((o.latitude, o.longitude) for o in objects)]
    if not coordinates:
        return {"path": [], "objects": []}
    points = GeodeticReference(*coordinates[0]).to_local(np.array(coordinates)).round(2)
    path, positions = points[: len(flight_path)], points[len(flight_path) :].tolist()
    is_new_point = np.diff(path.round(1), axis=0, prepend=np.nan).any(1)
    records = [
        create_row(map_object)
        | {"x": x, "y": y, "ellipse": _compute_ellipse(map_object)}
        | {"crop": encode_base64(map_object.crop)}
        for map_object, (x, y) in zip(objects, positions, strict=True)
    ]
    return {"path": path[is_new_point].tolist(), "objects": records}


def write_map_report(path: Path, plan: Plan, source_name: str, warnings: Sequence[str]) -> None:
    template = create_environment().get_template("map_report.html")
    page = template.render(plan=plan, source_name=source_name, warnings=warnings)
    path.write_text(page, encoding="utf-8", errors="replace")


def is_map_report(path: Path) -> bool:
    return has_title(path, "hrldet map")


def create_environment(*directories: Path) -> jinja2.Environment:
    """For templates in `directories` that import the macros of `plan.html`."""
    loader = jinja2.FileSystemLoader([*directories, _TEMPLATE_DIRECTORY])
    environment = jinja2.Environment(loader=loader, autoescape=True)
    environment.filters["base64"] = encode_base64
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = (_TEMPLATE_DIRECTORY / "plan.js").read_text(encoding="utf-8")
    digest = encode_base64(hashlib.sha256(script.encode()).digest())
    environment.globals.update(plan_script=script, plan_script_digest=digest)
    return environment


def encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _compute_ellipse(map_object: MapObject) -> list[float]:
    """The 95% ellipse: its semi-axes in metres, and the first one's angle from east in radians."""
    variances, axes = np.linalg.eigh(map_object.covariance)
    minor, major = np.sqrt(_CHI_SQUARED_95 * variances.clip(0))
    return [round(float(value), 2) for value in (major, minor, np.arctan2(axes[1, 1], axes[0, 1]))]
