"""The map as GeoJSON, CSV and KML, and the HTML reports in headless Chromium."""

import csv
import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import cv2
import numpy as np
import pymap3d
import pytest
from drone_files import ORIGIN, Camera, MarkerDetector, write_still
from fake_detector import replace_loader

from hrldet_ros.data import synthetic_flight
from hrldet_ros.geolocation.object_map import MapObject
from hrldet_ros.io.bags.writer import write_bag
from hrldet_ros.pipeline.maps.files import is_map_file, write_map_file
from hrldet_ros.pipeline.maps.report import create_plan, write_map_report

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><b>&amp; {{ 1 }} ]]> Fußgänger"
KML = {"": "http://www.opengis.net/kml/2.2"}
CROP = cv2.imencode(".jpg", np.full((24, 32, 3), 200, np.uint8))[1].tobytes()
FIRST_COLUMNS = (
    "run,id,label,score,latitude,longitude,sigma_m,east,north,seen_at,first_seen,last_seen"
)
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
FIND_COLOR = """(canvas, [red, green, blue]) => {
  const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const pixels = [];
  for (let i = 0; i < data.length; i += 4) {
    if (data[i] === red && data[i + 1] === green && data[i + 2] === blue && data[i + 3] === 255) {
      pixels.push([(i / 4) % width + 0.5, Math.floor(i / 4 / width) + 0.5]);
    }
  }
  return pixels;
}"""
FIRST_COLOR, SECOND_COLOR, PATH_COLOR = [0, 114, 178], [213, 94, 0], [125, 135, 153]


def compute_coordinates(east, north):
    return tuple(map(float, pymap3d.enu2geodetic(east, north, 0, *ORIGIN, 0)[:2]))


def create_object(index=1, label="car", score=0.9, east=0.0, north=0.0, frame_name="a.jpg"):
    latitude, longitude = np.round(compute_coordinates(east, north), 8).tolist()
    return MapObject(
        run=1, id=index, label=label, score=score, latitude=latitude, longitude=longitude,
        sigma_m=2.24, east=east, north=north, seen_at=None, first_seen=None, last_seen=None,
        sightings=3, is_moving=False, covariance=np.diag([1.0, 4.0]), crop=CROP,
        crop_frame_name=frame_name,
    )  # fmt: skip


def test_formats_hold_the_same_objects(tmp_path):
    objects = [create_object(1, "=1+1", east=-5.0, frame_name="@a.jpg"), create_object(2, MARKUP)]
    for name in ("a.csv", "a.geojson", "a.KML"):
        write_map_file(tmp_path / name, objects)
        assert is_map_file(tmp_path / name)
    lines = (tmp_path / "a.csv").read_text("utf-8").splitlines()
    assert lines[0] == f"{FIRST_COLUMNS},sightings,is_moving,frame"
    assert [(row["label"], row["frame"], row["east"]) for row in csv.DictReader(lines)] == [
        ("'=1+1", "'@a.jpg", "-5.0"),
        (MARKUP, "a.jpg", "0.0"),
    ]
    expected = {o.label: [o.longitude, o.latitude] for o in objects}
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert {f["properties"]["label"]: f["geometry"]["coordinates"] for f in features} == expected
    placemarks = ElementTree.parse(tmp_path / "a.KML").findall(".//Placemark", KML)
    assert {
        mark.findtext(".//Data[@name='label']/value", "", KML): json.loads(
            f"[{mark.findtext('Point/coordinates', '', KML)}]"
        )
        for mark in placemarks
    } == expected
    descriptions = "".join(mark.findtext("description", "", KML) for mark in placemarks)
    assert "<" not in descriptions.replace("<br>", "")


def test_undecodable_file_name_gives_valid_files(tmp_path):
    objects = [create_object(frame_name="a\udcff\x01.jpg")]
    for name in ("a.csv", "a.kml"):
        write_map_file(tmp_path / name, objects)
    assert "a?" in (tmp_path / "a.csv").read_text("utf-8")
    value = ElementTree.parse(tmp_path / "a.kml").findtext(".//Data[@name='frame']/value", "", KML)
    assert value == "a\ufffd\ufffd.jpg"


def test_ellipse_follows_the_covariance():
    covariance = np.array([[2.5, 1.5], [1.5, 2.5]])
    plan = create_plan([replace(create_object(), covariance=covariance)], [])
    major, minor, angle = plan["objects"][0]["ellipse"]
    assert (major, minor, np.tan(angle)) == pytest.approx((4.9, 2.45, 1), abs=0.02)


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)


@pytest.fixture
def open_report(browser):
    """Fails the test if a page requests anything or logs an error, such as a blocked request."""
    context, problems = browser.new_context(offline=True), []

    def open_page(path):
        page, prefixes = context.new_page(), (path.as_uri(), "data:")
        page.on("request", lambda r: r.url.startswith(prefixes) or problems.append(r.url))
        page.on("console", lambda entry: entry.type == "error" and problems.append(entry.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []


@pytest.fixture
def open_plan(open_report, tmp_path):
    def open_page(objects, flight_path=(), text="flight"):
        write_map_report(tmp_path / "a.html", create_plan(objects, flight_path), text, [text])
        return open_report(tmp_path / "a.html")

    return open_page


def find_pixels(page, color):
    page.evaluate("new Promise(requestAnimationFrame)")
    return np.reshape(page.locator("canvas").evaluate(FIND_COLOR, color), (-1, 2))


def test_plan_has_north_up_and_a_true_scale(open_plan):
    objects = [create_object(), create_object(2, "bus", 0.5, 30.0, 40.0)]
    page = open_plan(objects, [compute_coordinates(-20, north) for north in (0, 40)])
    for _ in range(2):
        car, bus = (find_pixels(page, color).mean(0) for color in (FIRST_COLOR, SECOND_COLOR))
        scale_bar = page.locator(".plan-scale")
        meters = float(scale_bar.inner_text().removesuffix(" m"))
        pixels_per_meter = scale_bar.bounding_box()["width"] / meters
        np.testing.assert_allclose((bus - car) / pixels_per_meter, (30, -40), atol=0.3)
        path_west = find_pixels(page, PATH_COLOR)[:, 0].min() + 3.5  # Its start is 8 pixels wide.
        assert (path_west - car[0]) / pixels_per_meter == pytest.approx(-20, abs=0.4)
        page.click("[name=zoom-out]")
    page.click("[name=fit]")
    x, y = find_pixels(page, SECOND_COLOR).mean(0)
    page.locator("canvas").click(position={"x": x, "y": y})
    assert "score 0.50, 3 sightings" in page.inner_text("li[aria-current]")
    assert page.locator("li img").evaluate_all("l => l.map(i => i.naturalWidth)") == [32, 32]


def test_filters_apply_to_the_list_and_the_plan(open_plan):
    rows = [("car", 0.9), ("car", 0.4), ("bus", 0.6)]
    page = open_plan([create_object(i, *row, east=20.0 * i) for i, row in enumerate(rows)])
    page.fill("[name=score]", "0.6")
    assert page.locator("li b").all_inner_texts() == ["car", "bus"]
    page.select_option("[name=class]", "bus")
    assert page.locator("li b").all_inner_texts() == ["bus"]
    assert page.inner_text(".plan-count") == "1 of 3 objects"
    assert [len(find_pixels(page, c)) > 0 for c in (FIRST_COLOR, SECOND_COLOR)] == [False, True]


def test_labels_and_file_names_are_html_escaped(open_plan):
    page = open_plan([create_object(label=MARKUP, frame_name=MARKUP)], text=MARKUP)
    for selector in ("li b", "li small:last-child", ".plan-legend", ".note"):
        assert page.inner_text(selector) == MARKUP
    assert page.inner_text("h1 small") == f"of {MARKUP}"
    assert (page.title(), page.locator("img").count()) == ("hrldet map", 1)


def test_ten_thousand_objects_are_paged_and_filtered(open_plan):
    template = create_object()
    objects = [
        replace(
            template, id=i, score=i / 10_000, latitude=47 + i // 100 / 1e4, longitude=i % 100 / 1e4
        )
        for i in range(10_000)
    ]
    page = open_plan(objects)
    assert page.inner_text(".plan-count") == "10000 of 10000 objects"
    assert page.locator("li").count() == 100
    page.fill("[name=score]", "0.98")
    page.click("[name=next]")
    assert "id 9899" in page.locator("li").first.inner_text()
    assert page.is_disabled("[name=next]")


def test_empty_map_opens(open_plan):
    assert open_plan([]).inner_text(".plan-count") == "0 of 0 objects"


def test_detect_writes_every_format_in_one_run(run_cli, open_report, tmp_path, monkeypatch):
    replace_loader(monkeypatch, MarkerDetector)
    write_still(tmp_path / "stills" / "<i>.jpg", Camera(), [(18, 14), (0, 20)])
    options = [word for name in ("a.kml", "a.html") for word in ("--map", tmp_path / name)]
    for _ in range(2):  # The second run replaces its own files.
        run_cli("detect", tmp_path / "stills", *options, "--html", tmp_path / "b.html")
    assert (tmp_path / "a.html").read_bytes() == (tmp_path / "b.html").read_bytes()
    assert len(ElementTree.parse(tmp_path / "a.kml").findall(".//Placemark", KML)) == 2
    page = open_report(tmp_path / "a.html")
    assert page.locator("li small:last-child").all_inner_texts() == ["<i>.jpg"] * 2
    assert ".kml" in run_cli("detect", tmp_path / "stills", "--map", tmp_path / "a.shp", status=2)


def test_eval_report_has_the_plan_of_a_bag(run_cli, open_report, tmp_path, monkeypatch):
    replace_loader(monkeypatch)
    content = synthetic_flight.generate_flight_messages(1)
    write_bag(tmp_path / "flight", synthetic_flight.TOPICS, content)
    (tmp_path / "params.yaml").write_text("mount_rpy: [0, 90, 0]")
    options = "--params", tmp_path / "params.yaml"
    run_cli("eval", tmp_path / "flight", *options, "--html", tmp_path / "a.html")
    page = open_report(tmp_path / "a.html")
    assert page.inner_text(".plan-count") == "1 of 1 objects"
    assert len(find_pixels(page, PATH_COLOR)) > 0
