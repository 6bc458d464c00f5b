"""The EXIF and XMP tags of a still, as one flat mapping."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.parsers import expat

import PIL.Image
from PIL.ExifTags import GPSTAGS, IFD, TAGS, Base

from hrldet_ros.io.image_formats import read_heif_metadata
from hrldet_ros.io.images import TRANSPOSED_ORIENTATIONS, is_heif_file, open_image, read_image_size

_PREFIXES_BY_URI_PART = {
    "drone-dji": "drone-dji",
    "drone-parrot": "drone-parrot",
    "drone-skydio": "drone-skydio",
    "pix4d.com/camera": "Camera",
    "sensefly.com/camera": "Camera",
}
_PREFIX_ALIASES = {"drone": "drone-dji"}  # Autel writes DJI's schema under this prefix.


@dataclass(frozen=True)
class Tags:
    values: dict[str, Any]
    """By EXIF name, such as `FocalLength`, or XMP path, such as `Camera:Yaw`. The field of an XMP
    structure follows a slash: `drone-skydio:CameraOrientationNED/Yaw`."""
    size: tuple[int, int]
    """Width and height of the stored pixels."""

    def get_text(self, name: str) -> str:
        return str(self.values.get(name, "")).partition("\0")[0].strip()

    def get_number(self, *names: str) -> float | None:
        """The first of `names` that holds one finite number."""
        numbers = (self.get_numbers(name) for name in names)
        return next((values[0] for values in numbers if len(values) == 1), None)

    def get_numbers(self, name: str) -> list[float]:
        """Empty unless all are finite. Text may hold fractions, and a date before a semicolon."""
        value = self.values.get(name, ())
        if isinstance(value, str):
            value = value.rpartition(";")[2].split(",")
        try:
            items = value if isinstance(value, tuple | list | bytes) else [value]
            numbers = [_parse_number(item) for item in items]
        except (TypeError, ValueError, ZeroDivisionError):
            return []
        return numbers if all(abs(number) < 1e9 for number in numbers) else []


def read_tags(path: Path) -> Tags:
    """Reads only the header. Damaged metadata gives fewer tags; a damaged image raises."""
    width, height = read_image_size(path)
    values: dict[str, Any] = {}
    with suppress(Exception), warnings.catch_warnings():  # Pillow's parsers fail in many ways.
        warnings.simplefilter("ignore")
        if is_heif_file(path):
            exif_bytes, xmp = read_heif_metadata(path)
            values.update(_parse_xmp(xmp))
            (exif := PIL.Image.Exif()).load(exif_bytes)
            _add_exif(values, exif)
        else:
            with open_image(path) as image:
                exif = image.getexif()
                # A JPEG may have several XMP segments, of which `info` has only the last.
                packets = [data for name, data in getattr(image, "applist", ()) if name == "APP1"]
                for packet in packets or [image.info.get("xmp") or exif.get(Base.XMLPacket, b"")]:
                    values.update(_parse_xmp(packet))
                _add_exif(values, exif)
    is_transposed = values.get("Orientation") in TRANSPOSED_ORIENTATIONS
    return Tags(values, (height, width) if is_transposed else (width, height))


def _add_exif(values: dict[str, Any], exif: PIL.Image.Exif) -> None:
    for directory, names in ((None, TAGS), (IFD.Exif, TAGS), (IFD.GPSInfo, GPSTAGS)):
        for key, value in (exif.get_ifd(directory) if directory else exif).items():
            # Maker notes and previews would be kept for every still of a directory.
            if key in names and not (isinstance(value, bytes | tuple) and len(value) > 16):
                values[names[key]] = value


def _parse_xmp(packet: bytes) -> dict[str, str]:
    """Properties written as attributes, as cameras do, or as elements, as editors do."""
    # Cutting out the RDF element drops padding, and any DTD with its entities.
    start, end = packet.find(b"<rdf:RDF"), packet.rfind(b"</rdf:RDF>")
    if not 0 <= start < end:
        return {}
    text = re.sub(r"[\0-\x08\x0b-\x1f]", "", packet[start:end].decode(errors="replace"))
    values: dict[str, str] = {}
    prefixes, stack = dict(_PREFIX_ALIASES), [""]

    def extend_path(name: str) -> str:
        prefix, _, local_name = name.rpartition(":")
        if prefix in ("rdf", "xml", "xmlns"):
            return stack[-1]
        if stack[-1]:
            return f"{stack[-1]:.200}/{local_name}"
        return f"{prefixes.get(prefix, prefix)}:{local_name}"

    def start_element(name: str, attributes: dict[str, str]) -> None:
        for key, uri in attributes.items():
            for uri_part, prefix in _PREFIXES_BY_URI_PART.items():
                if key.startswith("xmlns:") and uri_part in uri.lower():
                    prefixes[key.removeprefix("xmlns:")] = prefix
        stack.append(extend_path(name))
        for key, value in attributes.items():
            if (path := extend_path(key)) != stack[-1]:
                values[path] = value

    def add_text(content: str) -> None:
        if content := content.strip():  # The items of a sequence are joined by commas.
            path = stack[-1]
            values[path] = f"{values[path]:.500},{content}" if path in values else content

    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.CharacterDataHandler = start_element, add_text
    parser.EndElementHandler = lambda _: stack.pop()
    with suppress(expat.ExpatError):
        parser.Parse(text + "</rdf:RDF>", True)
    return values


def _parse_number(value: Any) -> float:
    if isinstance(value, str) and "/" in value:
        numerator, _, denominator = value.partition("/")
        return float(numerator) / float(denominator)
    return float(value)
