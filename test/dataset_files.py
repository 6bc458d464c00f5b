"""Writers of small data sets, for the tests of the data set readers."""

import json
import zlib

import numpy as np
import PIL.Image

from hrldet_ros.data.datasets.formats import read_dataset

WIDTH, HEIGHT = 200, 100
CAR = ("car", 10, 20, 40, 60)
YOLO_CAR = "0 0.125 0.4 0.15 0.4"
IMAGE = object()
"""In `write_files`, stands for an image whose pixels depend on its name."""
VOC_OBJECT = (
    "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
    "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object>\n"
)
VOC_OBJECTS = VOC_OBJECT.format("car", 10, 20, 40, 60) + VOC_OBJECT.format("van", 180, 50, 220, 100)
VOC_XML = f'<?xml version="1.0"?>\n<annotation>\n{VOC_OBJECTS}</annotation>\n'
CAR_BOX = "<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>60</ymax></bndbox>"
CORNERS = enumerate([(10, 30), (30, 20), (40, 50), (20, 60)], 1)
POINTS = "".join(f"<x{i}>{x}</x{i}><y{i}>{y}</y{i}>" for i, (x, y) in CORNERS)
CAR_POLYGON = f"<polygon>{POINTS}</polygon>"
COCO = {
    "images": [{"id": 5, "file_name": "é.JPG", "width": 200, "height": 100}],
    "annotations": [
        {"image_id": 5, "category_id": 3, "bbox": [10, 20, 30, 40]},
        {"image_id": 5, "category_id": 9, "bbox": [180, 50, 40, 50]},
    ],
    "categories": [{"id": 3, "name": "car"}, {"id": 9, "name": "van"}],
}
# The same car and van in each format. The van crosses the image's edge.
FORMATS = {
    "visdrone": {"annotations/é.txt": "10,20,30,40,1,4,0,0\n180,50,40,50,1,5,0,0,\n"},
    "voc": {"Annotations/é.xml": VOC_XML},
    "yolo": {
        "labels/é.txt": "0 0.125 0.4 0.15 0.4\n1 1.0 0.75 0.2 0.5\n",
        "data.yaml": "path: /elsewhere\nval: images\nnames:\n  0: car\n  1: van\n",
    },
    "mot": {"annotations/v.txt": "1,7,10,20,30,40,1,4,0,0\n1,8,180,50,40,50,1,5,0,0\n"},
    "rsod": {"cars/Annotation/xml/é.XML": VOC_XML},
    "dior": {
        "Annotations/Horizontal Bounding Boxes/é.xml": VOC_XML,
        "ImageSets/Main/val.txt": "é\n",
    },
    "labelimg": {"e\u0301.xml": VOC_XML},
    "dronevehicle": {"val/vallabel/é.xml": VOC_XML.replace(CAR_BOX, CAR_POLYGON)},
    "nwpu": {"ground truth/é.txt": "( 10, 20),(40,60),10 \n(180,50),(220,100),2\n"},
    "coco 2017": {"annotations/instances_val2017.json": json.dumps(COCO, indent=1)},
    "roboflow": {"valid/_annotations.coco.json": json.dumps(COCO, indent=1)},
    "coco": {"annotations.json": json.dumps(COCO, indent=1, ensure_ascii=False)},
}
IMAGE_PATHS = {
    "mot": "sequences/v/0000001.jpg",
    "rsod": "cars/JPEGImages/é.JPG",
    "dior": "JPEGImages-trainval/é.JPG",
    "labelimg": "é.JPG",
    "dronevehicle": "val/valimg/é.JPG",
    "nwpu": "positive image set/é.JPG",
    "coco 2017": "val2017/é.JPG",
    "roboflow": "valid/é.JPG",
}


def write_image(path, seed, size=(WIDTH, HEIGHT), orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    PIL.Image.fromarray(pixels).save(path, exif=exif)


def write_files(directory, files):
    """Write `files`: each value is `IMAGE`, an image's seed, text, or a JSON document."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE or isinstance(content, int):
            write_image(path, zlib.crc32(name.encode()) if content is IMAGE else content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return directory


def list_boxes(dataset):
    """Return (class name, x1, y1, x2, y2) of every box, rounded to whole pixels."""
    return [
        (dataset.labels[index], *box.round().astype(int).tolist())
        for sample in dataset.samples
        for index, box in zip(sample.classes, sample.boxes, strict=True)
    ]


def read_boxes(directory, files, split="val"):
    return list_boxes(read_dataset(write_files(directory, files), split))


def create_coco(file_name="a.jpg", categories=None, image=None, info=None, **annotation):
    """Return a COCO document of one image with `CAR`, changed by the arguments."""
    return {
        "info": info or {},
        "images": [
            {"id": 1, "file_name": file_name, "width": WIDTH, "height": HEIGHT} | (image or {})
        ],
        "categories": categories or [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 40]} | annotation],
    }


def create_voc(geometry=None, header="", size=(WIDTH, HEIGHT)):
    geometry = geometry or create_voc_box(*CAR[1:])
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{header}{stated}<object><name>car</name>{geometry}</object></annotation>"


def create_voc_box(x1, y1, x2, y2):
    return f"<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>"


def write_blank_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    # The comment makes each file distinct, so that none counts as a copy of another.
    PIL.Image.new("RGB", (200, 100)).save(path, comment=str(path))
    path.with_name(f"._{path.name}").write_bytes(b"macOS")


def write_example_dataset(directory, format_name, transform=lambda text: text):
    """Write the example of `FORMATS[format_name]`, with `transform` applied to its label files."""
    write_blank_image(directory / IMAGE_PATHS.get(format_name, "images/é.JPG"))
    for name, text in FORMATS[format_name].items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(transform(text).encode())
    return directory
