"""The HTML report's size, and its times in headless Chromium, for simulated objects.

python benchmarks/map_report.py [OBJECT_COUNT ...]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
from measurement import BROWSER_FLAGS

from hrldet_ros.data.synthetic_scene import SyntheticScene
from hrldet_ros.geolocation.object_map import MapObject
from hrldet_ros.pipeline.maps.report import create_plan, write_map_report

FILTER_TIMING_SCRIPT = """async () => {
  const start = performance.now(), slider = document.querySelector("[name=score]");
  slider.value = 0.1;
  slider.dispatchEvent(new Event("input", { bubbles: true }));
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  return performance.now() - start;
}"""


def create_objects(count: int) -> list[MapObject]:
    rng = np.random.default_rng(0)
    crop = cv2.imencode(".jpg", SyntheticScene().render_view(0).image[150:278, :128])[1].tobytes()
    return [
        MapObject(
            run=1, id=index, label=("car", "van", "bus")[index % 3], score=round(score, 3),
            latitude=47 + north / 100, longitude=8 + east / 100, sigma_m=2.0, east=0.0, north=0.0,
            seen_at=None, first_seen=None, last_seen=None, sightings=3, is_moving=False,
            covariance=2 * np.eye(2), crop=crop, crop_frame_name=index,
        )
        for index, (score, east, north) in enumerate(rng.random((count, 3)).tolist())
    ]  # fmt: skip


def main(counts: list[int]) -> None:
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        executable = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)
        for count in counts:
            path, objects = Path(directory, f"{count}.html"), create_objects(count)
            start = time.process_time()
            write_map_report(path, create_plan(objects, []), "simulation", [])
            write_seconds = time.process_time() - start
            (page := browser.new_page()).goto(path.as_uri())
            load_ms = page.evaluate("performance.getEntriesByType('navigation')[0].domComplete")
            print(
                f"{count} objects: {path.stat().st_size / 1e6:.1f} MB, written in "
                f"{write_seconds:.2f} s of CPU, opens in {load_ms / 1000:.2f} s, filters in "
                f"{page.evaluate(FILTER_TIMING_SCRIPT):.0f} ms"
            )


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [1000, 10_000])
