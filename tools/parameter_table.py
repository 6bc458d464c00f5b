"""Rewrite the table of parameters in docs/ros.md from the settings that declare them."""

import json
from pathlib import Path

from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.config.run_settings import RunSettings, StreamSettings

PAGE_PATH = Path(__file__).parents[1] / "docs/ros.md"
TABLE_MARKER = "<!-- tools/parameter_table.py -->\n"


def render_page() -> str:
    fields = RunSettings.model_json_schema()["properties"]
    rows = ["| Parameter | Default | Range | Meaning |", "|---|---|---|---|"]
    groups = (GroundSettings.model_fields, StreamSettings.model_fields)
    for name in sorted(fields, key=lambda name: sum(name in group for group in groups)):
        field = fields[name]
        low = field.get("minimum", field.get("exclusiveMinimum"))
        limits = f"{low:g} to {field['maximum']:g}" if "maximum" in field else ""
        limits = limits or ", ".join(f"`{value}`" for value in field.get("enum", ()) if value)
        description = " ".join(field["description"].split())
        rows.append(f"| `{name}` | `{json.dumps(field['default'])}` | {limits} | {description} |")
    before, _, after = PAGE_PATH.read_text(encoding="utf-8").split(TABLE_MARKER)
    return TABLE_MARKER.join([before, "\n".join(rows) + "\n", after])


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
