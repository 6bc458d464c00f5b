"""Synthetic stills and videos of white markers, with an independent camera model."""

import math
from contextlib import closing
from dataclasses import dataclass

import cv2
import numpy as np
import PIL.Image
import pymap3d
from helpers import create_detections
from PIL.ExifTags import GPS, IFD, Base
from scipy.spatial.transform import Rotation

from hrldet_ros.io.video import VideoWriter

ORIGIN = (47.4, 8.5)
DJI_NAMESPACE = 'xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/"'
FOCAL_24_MM = 24 / 34.613
"""As a fraction of the width of a 4:3 sensor."""


@dataclass(frozen=True)
class Camera:
    """Angles are yaw, pitch and roll in north-east-down, as DJI defines them."""

    east: float = 0.0
    north: float = 0.0
    height: float = 50.0
    angles: tuple[float, float, float] = (30.0, -70.0, 0.0)
    size: tuple[int, int] = (640, 480)
    focal_length: float = FOCAL_24_MM
    principal_offset: tuple[float, float] = (0.0, 0.0)
    distortion: tuple[float, ...] = (0.0,) * 5
    origin: tuple[float, float] = ORIGIN

    @property
    def coordinates(self):
        return pymap3d.enu2geodetic(self.east, self.north, 0, *self.origin, 0)[:2]

    def project_point(self, east, north, up=0.0):
        offset = north - self.north, east - self.east, self.height - up
        rotation = Rotation.from_euler("ZYX", self.angles, degrees=True)
        forward, right, down = rotation.inv().apply(offset)
        matrix = np.diag([self.focal_length * self.size[0]] * 2 + [1.0])
        matrix[:2, 2] = np.divide(self.size, 2) + self.principal_offset
        points, zero = np.array([[right, down, forward]]), np.zeros(3)
        return cv2.projectPoints(points, zero, zero, matrix, np.array(self.distortion))[0].ravel()

    def render_markers(self, markers):
        image = np.zeros((*self.size[::-1], 3), np.uint8)
        for marker in markers:
            center = ((self.project_point(*marker) - 0.5) * 16).round().astype(int).tolist()
            cv2.circle(image, center, 5 * 16, (255, 255, 255), -1, cv2.LINE_AA, 4)
        return image


class MarkerDetector:
    name, runtime, labels = "markers", "test", ("car",)

    def __call__(self, image, conf=0.0, iou=0.0):
        centers = cv2.connectedComponentsWithStats((image[..., 1] > 128).astype(np.uint8))[3][1:]
        return create_detections(np.hstack([centers - 9.5, centers + 10.5]), labels=self.labels)


def create_xmp(properties, namespaces=DJI_NAMESPACE, elements=""):
    attributes = " ".join(f'{name}="{value}"' for name, value in properties.items())
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description rdf:about="" {namespaces} {attributes}>{elements}</rdf:Description>'
        "</rdf:RDF></x:xmpmeta>"
    ).encode()


def create_dji_xmp(camera, **changes):
    """A change of None removes the property."""
    names = "GimbalYawDegree", "GimbalPitchDegree", "GimbalRollDegree", "RelativeAltitude"
    values = (f"{value:+.2f}" for value in (*camera.angles, camera.height))
    properties = dict(zip(names, values, strict=True)) | changes
    return create_xmp({f"drone-dji:{k}": v for k, v in properties.items() if v is not None})


def write_still(path, camera, markers=(), xmp=None, gps=None, **tags):
    """`tags` and `gps` are EXIF values by name. None removes a default."""
    exif = PIL.Image.Exif()
    defaults = {"Make": "DJI", "FocalLength": 4.4, "FocalLengthIn35mmFilm": 24}
    for name, value in (defaults | tags).items():
        if value is not None:
            directory = exif if name in ("Make", "Model", "Orientation") else exif.get_ifd(IFD.Exif)
            directory[Base[name]] = value
    position = {}
    for name, letters, degrees in zip(
        ("GPSLatitude", "GPSLongitude"), ("NS", "EW"), camera.coordinates, strict=True
    ):
        minutes, seconds = divmod(abs(float(degrees)) * 3600, 60)
        position |= {name: (*divmod(minutes, 60), seconds), f"{name}Ref": letters[int(degrees < 0)]}
    for name, value in (position | (gps or {})).items():
        if value is not None:
            exif.get_ifd(IFD.GPSInfo)[GPS[name]] = value
    xmp = create_dji_xmp(camera) if xmp is None else xmp
    if path.suffix == ".tif":
        exif[Base.XMLPacket] = xmp
    path.parent.mkdir(exist_ok=True)
    image = PIL.Image.fromarray(camera.render_markers(markers))
    image.save(path, exif=exif.tobytes(), xmp=xmp)
    return path


def format_cues(texts, period, first_start=0.0):
    def format_time(seconds):
        return f"00:{int(seconds // 60):02d}:{seconds % 60:06.3f}".replace(".", ",")

    starts = first_start + period * np.arange(len(texts))
    return "".join(
        f"{index + 1}\n{format_time(start)} --> {format_time(start + period)}\n{text}\n\n"
        for index, (start, text) in enumerate(zip(starts, texts, strict=True))
    )


def write_video(path, cameras, markers, rate):
    with closing(VideoWriter(path)) as video:
        for index, camera in enumerate(cameras):
            video.write(camera.render_markers(markers), round(index * 1e9 / rate))
    return path


def measure_error(record, marker, origin=ORIGIN):
    """Return the distance in meters from `marker` to the `latitude` and `longitude` of `record`."""
    coordinates = float(record["latitude"]), float(record["longitude"])
    return math.dist(pymap3d.geodetic2enu(*coordinates, 0, *origin, 0)[:2], marker[:2])
