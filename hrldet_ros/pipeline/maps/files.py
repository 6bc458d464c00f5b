"""The map's objects as GeoJSON, CSV or KML."""

import csv
import html
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

from hrldet_ros.common.files import has_prefix

if TYPE_CHECKING:
    from hrldet_ros.geolocation.object_map import MapObject

SUFFIXES = (".geojson", ".json", ".csv", ".kml")
_COLUMNS_0_3 = (
    "run", "id", "label", "score", "latitude", "longitude", "sigma_m",
    "east", "north", "seen_at", "first_seen", "last_seen", "sightings",
)  # fmt: skip
_COLUMNS = (*_COLUMNS_0_3, "is_moving", "frame")
_KML_NAMESPACE = "http://www.opengis.net/kml/2.2"
_KML_PREFIX = (
    f"<?xml version='1.0' encoding='utf-8'?>\n<kml xmlns=\"{_KML_NAMESPACE}\">\n"
    '  <Document id="hrldet-map">'
)
_INVALID_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

Row = dict[str, Any]


def write_map_file(path: Path, objects: Sequence["MapObject"]) -> None:
    """Write the format that the suffix of `path` names, which is one of `SUFFIXES`."""
    writer = {".csv": _write_csv, ".kml": _write_kml}.get(path.suffix.lower(), _write_geojson)
    writer(path, [create_row(map_object) for map_object in objects])


def create_row(map_object: "MapObject") -> Row:
    row = {column: getattr(map_object, column) for column in _COLUMNS[:-1]}
    return row | {"frame": map_object.crop_frame_name}


def is_map_file(path: Path) -> bool:
    """Whether `path` has exactly a format that this release or 0.3.0 writes."""
    layouts = _COLUMNS, _COLUMNS_0_3
    if any(has_prefix(path, ",".join(columns) + "\r\n") for columns in layouts):
        return True
    if not has_prefix(path, '{"type": "FeatureCollection", "features": ['):
        return has_prefix(path, _KML_PREFIX)
    content = json.loads(text := path.read_text(encoding="utf-8"))
    expected_keys = [set(columns) - {"latitude", "longitude"} for columns in layouts]
    return json.dumps(content) == text and all(
        set(feature["properties"]) in expected_keys for feature in content["features"]
    )


def _write_geojson(path: Path, rows: list[Row]) -> None:
    features = []
    for row in rows:
        point = {"type": "Point", "coordinates": [row.pop("longitude"), row.pop("latitude")]}
        features.append({"type": "Feature", "geometry": point, "properties": row})
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), "utf-8")


def _write_csv(path: Path, rows: list[Row]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        writer.writerows(map(_escape_formula, row.values()) for row in rows)


def _escape_formula(value: object) -> object:
    """A spreadsheet would evaluate text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _write_kml(path: Path, rows: list[Row]) -> None:
    """One folder per label, so that a viewer can hide a class."""
    root = ElementTree.Element("kml", xmlns=_KML_NAMESPACE)
    document = _add_element(root, "Document", id="hrldet-map")
    _add_element(document, "name", "hrldet map")
    # The default balloon would render the name and the data as HTML.
    balloon = _add_element(_add_element(document, "Style", id="object"), "BalloonStyle")
    _add_element(balloon, "text", "$[description]")
    folders = {}
    for label in sorted({row["label"] for row in rows}):
        folders[label] = _add_element(document, "Folder")
        _add_element(folders[label], "name", label)
    for row in rows:
        values = {column: value for column, value in row.items() if value is not None}
        placemark = _add_element(folders[row["label"]], "Placemark")
        _add_element(placemark, "name", f"{row['label']} {row['id']}")
        _add_element(placemark, "Snippet", maxLines="0")
        lines = (html.escape(f"{column}: {value}") for column, value in values.items())
        _add_element(placemark, "description", "<br>".join(lines))
        _add_element(placemark, "styleUrl", "#object")
        extended_data = _add_element(placemark, "ExtendedData")
        for column, value in values.items():
            _add_element(_add_element(extended_data, "Data", name=column), "value", str(value))
        coordinates = f"{row['longitude']:.8f},{row['latitude']:.8f}"
        _add_element(_add_element(placemark, "Point"), "coordinates", coordinates)
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, "utf-8", xml_declaration=True)


def _add_element(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: str
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, attributes)
    element.text = _INVALID_IN_XML.sub("\ufffd", text)
    return element
