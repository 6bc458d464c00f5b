"""Export formats that are not read, recognized so that the error can name them."""

from pathlib import Path

from hrldet_ros.common.errors import HrldetError

_FORMATS = {
    "*.ndjson": "Ultralytics NDJSON",
    "*.tfrecord": "TFRecord",
    "_annotations.csv": "Roboflow's TensorFlow or RetinaNet CSV",
    "_annotations.txt": "Roboflow's Keras or YOLOv4 PyTorch text",
    "_annotations.createml.json": "CreateML JSON",
    "*annotations*.jsonl": "JSON Lines captions",
    "_classes.csv": "class labels or semantic masks",
    "labelTxt": "DOTA or YOLOv5 OBB text",
    "gt/gt.txt": "MOT",
    "label_2": "KITTI",
    "*/label_2": "KITTI",
    "SegmentationClass": "segmentation masks",
    "gtFine": "Cityscapes masks",
    "label_colors.txt": "CamVid or KITTI masks",
    "wider_face_split": "WIDER Face",
    "annotations/*-annotations-bbox.csv": "Open Images CSV",
    "annotations/default.json": "Datumaro JSON",
    "project-*-at-*.[ct]sv": "Label Studio's CSV",
}


def refuse_unsupported_format(path: Path) -> None:
    """Raise if `path` is, or is a directory that holds, labels that no reader accepts."""
    if path.suffix.lower() == ".zip" and path.is_file():
        raise HrldetError(f"{path} is an archive; extract it, and pass the directory")
    if path.is_dir() and any(path.glob("[Aa]nnotations/**/*.xml")):
        raise HrldetError(
            f"{path} has Pascal VOC labels, but no images for them in JPEGImages/ or images/; "
            "export the data set with its images, or copy them there"
        )
    for pattern, name in _FORMATS.items():
        matches = path.glob(pattern) if path.is_dir() else [path] * path.match(pattern)
        for match in matches:
            raise HrldetError(
                f"{match} is {name}, which is not read; "
                "export the data set as COCO, YOLO or Pascal VOC"
            )
