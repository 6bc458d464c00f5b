"""Data sets as CVAT, Roboflow, Label Studio and Ultralytics export them."""

import pickle

import cv2
import numpy as np
import pytest
from dataset_files import (
    CAR,
    IMAGE,
    YOLO_CAR,
    create_coco,
    create_voc,
    create_voc_box,
    list_boxes,
    read_boxes,
    write_files,
    write_image,
)
from hypothesis import given
from hypothesis import strategies as st

from hrldet_ros import HrldetError
from hrldet_ros.data.datasets.dataset import SkippedItem, SkipReason
from hrldet_ros.data.datasets.formats import find_dataset, read_dataset
from hrldet_ros.data.datasets.shapes import enclose_ellipse, enclose_rotated_box

ROBOFLOW = "a_jpg.rf.0123456789abcdef0123456789abcdef"
LABEL_STUDIO = {"contributor": "Label Studio"}
POLYGON = "0 0.05 0.3 0.15 0.2 0.2 0.5 0.1 0.6"
RECTANGLE = {"x": 5, "y": 20, "width": 15, "height": 40, "rotation": 0, "rectanglelabels": ["car"]}
CVAT_BOX = '<box label="car" xtl="10" ytl="20" xbr="40" ybr="60"/>'
CVAT_LABELS = (
    "<labels><label><name>car</name></label><label><name>night</name><type>tag</type></label>"
    "<label><name>wheel</name><parent>car</parent></label></labels>"
)


def create_yolo(row=YOLO_CAR, description="val: images"):
    return {"images/a.jpg": IMAGE, "labels/a.txt": row, "data.yaml": f"names: [car]\n{description}"}


def create_cvat_coco(**annotation):
    document = create_coco(**{"attributes": {"occluded": False}, "segmentation": []} | annotation)
    return {"annotations/instances_default.json": document, "images/default/a.jpg": IMAGE}


def create_cvat(shapes, width=200):
    image = f'<image id="0" name="x/a.jpg" width="{width}" height="100">{shapes}</image>'
    xml = f"<annotations><meta><job>{CVAT_LABELS}</job></meta>{image}</annotations>"
    return {"annotations.xml": xml, "images/x/a.jpg": IMAGE}


def create_task(*values, image="/data/upload/1/3fa2b1c9-a.jpg", **annotation):
    size = {"original_width": 200, "original_height": 100}
    results = [{"id": "r1", "value": value} | size for value in values]
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": results} | annotation]}


def create_label_studio(*tasks, image="a.jpg"):
    return {"project-1-at-2026-05-01-10-00-0a1b2c3d.json": tasks, f"images/{image}": IMAGE}


def create_label_studio_yolo(row=YOLO_CAR, stem="a", image="a.jpg"):
    return {"classes.txt": "car\n", f"labels/{stem}.txt": row, f"images/{image}": IMAGE}


# Each holds one car, whose bounds are `CAR`.
EXPORTS = {
    "cvat coco rotated": create_cvat_coco(bbox=[5, 25, 40, 30], attributes={"rotation": 90.0}),
    "cvat coco mask": create_cvat_coco(iscrowd=1, segmentation={"counts": [1], "size": [100, 200]}),
    "cvat coco rotated ellipse": create_cvat_coco(
        iscrowd=1, segmentation={"counts": [1]}, attributes={"occluded": False, "rotation": 30}
    ),
    "cvat coco unknown size": create_cvat_coco(image={"width": 0, "height": 0}),
    "cvat coco subsets": {
        "annotations/instances_Train.json": create_coco(bbox=[1, 1, 9, 9]),
        "annotations/instances_Validation.json": create_coco(),
        "images/Train/a.jpg": IMAGE,
        "images/Validation/a.jpg": IMAGE,
    },
    "cvat coco custom subset": {
        "annotations/instances_flight_1.json": create_coco("x/a.jpg"),
        "images/flight_1/x/a.jpg": IMAGE,
    },
    "cvat coco keypoints": {
        "annotations/person_keypoints_default.json": create_coco(keypoints=[10, 20, 2, 40, 60, 2]),
        "images/default/a.jpg": IMAGE,
    },
    "cvat darknet": {
        "obj.data": "classes = 1\nValidation = data/Validation.txt\nnames = data/obj.names\n",
        "obj.names": "car\n",
        "Validation.txt": "data/obj_Validation_data/a.jpg\n",
        "obj_Validation_data/a.jpg": IMAGE,
        "obj_Validation_data/a.txt": YOLO_CAR,
    },
    "cvat ultralytics subset": {
        "data.yaml": "Validation: Validation.txt\nnames:\n  0: car\npath: .\n",
        "Validation.txt": "data/images/Validation/x/a.jpg\n",
        "images/Validation/x/a.jpg": IMAGE,
        "labels/Validation/x/a.txt": YOLO_CAR,
    },
    "cvat track id": create_yolo(f"{YOLO_CAR} 17"),
    "cvat rotated box and track id": create_yolo(f"{POLYGON} 17"),
    "cvat voc rotated": {
        "Annotations/x/a.xml": create_voc(
            create_voc_box(5, 25, 45, 55)
            + "<attributes><attribute><name>rotation</name><value>270.0</value></attribute>"
            "</attributes>"
        ),
        "JPEGImages/x/a.jpg": IMAGE,
        "JPEGImages/x/b.jpg": IMAGE,
        "ImageSets/Main/Validation.txt": "x/a\n",
        "ImageSets/Main/Train.txt": "x/b\n",
    },
    "cvat box": create_cvat(CVAT_BOX + '<tag label="night"/>'),
    "cvat rotated": create_cvat(
        '<box label="car" xtl="5" ytl="25" xbr="45" ybr="55" rotation="90"/>'
    ),
    "cvat polygon": create_cvat('<polygon label="car" points="10,30;30,20;40,50;20,60"/>'),
    "cvat ellipse": create_cvat(
        '<ellipse label="car" cx="25" cy="40" rx="20" ry="15" rotation="90"/>'
    ),
    "cvat mask": create_cvat(
        '<mask label="car" rle="1" left="10" top="20" width="30" height="40"/>'
    ),
    "cvat skeleton": create_cvat(
        '<skeleton label="car"><points label="wheel" points="10,20"/><points points="40,60"/>'
        '<points outside="1" points="90,90"/></skeleton>'
    ),
    "cvat video": {
        "annotations.xml": '<annotations><track id="0" label="car">'
        '<box frame="1" outside="0" xtl="10" ytl="20" xbr="40" ybr="60"/>'
        '<box frame="2" outside="1" xtl="10" ytl="20" xbr="40" ybr="60"/></track></annotations>',
        **{f"images/frame_00000{index}.PNG": IMAGE for index in range(3)},
    },
    "cvat project": {
        "annotations.xml": '<annotations><image name="a.jpg" subset="Train"/>'
        f'<image name="a.jpg" subset="Validation">{CVAT_BOX}</image></annotations>',
        "images/Train/a.jpg": IMAGE,
        "images/Validation/a.jpg": IMAGE,
    },
    **{
        f"roboflow coco project {project}": {
            "valid/_annotations.coco.json": create_coco(
                f"{ROBOFLOW}.jpg",
                [
                    {"id": 0, "name": project, "supercategory": "none"},
                    {"id": 1, "name": "car", "supercategory": project},
                ],
                bbox=["10", "20", "30.0", "40.0"],
            ),
            f"valid/{ROBOFLOW}.jpg": IMAGE,
        }
        for project in ("car", "vehicles")
    },
    "roboflow yolo": {
        "data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['car']\n",
        f"valid/images/{ROBOFLOW}.jpg": IMAGE,
        f"valid/labels/{ROBOFLOW}.txt": POLYGON,
    },
    "roboflow darknet": {
        "README.roboflow.txt": "Exported",
        "valid/_darknet.labels": "car",
        f"valid/{ROBOFLOW}.jpg": IMAGE,
        f"valid/{ROBOFLOW}.txt": YOLO_CAR,
    },
    "roboflow voc polygon": {
        f"valid/{ROBOFLOW}.jpg": IMAGE,
        f"valid/{ROBOFLOW}.xml": create_voc(
            "<polygon><x1>10</x1><y1>30</y1><x2>30</x2><y2>20</y2><x3>31</x3><y3>21</y3>"
            "<x4>32</x4><y4>22</y4><x5>40</x5><y5>60</y5></polygon>"
        ),
    },
    "label studio yolo": create_label_studio_yolo(),
    "label studio yolo pose": create_label_studio_yolo(f"{YOLO_CAR} 0.1 0.3 2 0.0 0.0 0"),
    "label studio yolo one keypoint": create_label_studio_yolo(f"{YOLO_CAR} 0.1 0.3 2"),
    "label studio yolo originals": create_label_studio_yolo(
        stem="3fa2b1c9__a%20b", image="a b.JPG"
    ),
    "label studio yolo category ids": create_label_studio_yolo("7" + YOLO_CAR[1:])
    | {"notes.json": {"categories": [{"id": 7, "name": "car"}]}},
    "label studio voc": {"Annotations/3fa2b1c9-a.xml": create_voc(), "images/a.jpg": IMAGE},
    **{
        f"label studio coco {reference}": {
            "result.json": create_coco(reference, image={"width": None, "height": None}),
            "images/a b.jpg": IMAGE,
        }
        for reference in (
            "images/a%20b.jpg",
            "../../label-studio/media/upload/3/3fa2b1c9-a_b.jpg",
            "/data/local-files/?d=flights%2Fa%20b.jpg",
            "https://bucket.example/flights/a%20b.jpg?signature=x/y",
            "C:\\Users\\me\\A B.JPG",
        )
    },
    "label studio rectangle": create_label_studio(create_task(RECTANGLE)),
    "label studio rotated": create_label_studio(
        create_task(RECTANGLE | {"x": 20, "y": 20, "width": 20, "height": 30, "rotation": 90})
    ),
    "label studio polygon": create_label_studio(
        create_task({"points": [[5, 30], [15, 20], [20, 60]], "polygonlabels": ["car"]})
    ),
    "label studio ellipse": create_label_studio(
        create_task({"x": 12.5, "y": 40, "radiusX": 7.5, "radiusY": 20, "ellipselabels": ["car"]})
    ),
    "label studio separate labels": create_label_studio(
        create_task(
            {"x": 5, "y": 20, "width": 15, "height": 40},
            {"x": 5, "y": 20, "width": 15, "height": 40, "labels": ["car"]},
            {"choices": ["night"]},
        )
    ),
    "label studio json-min": create_label_studio(
        {"id": 1, "image": "/data/upload/1/a.jpg", "label": [RECTANGLE], "annotation_id": 1}
    ),
    "ultralytics pose": create_yolo(
        f"{YOLO_CAR} 0.9 0.9 0.8 0.8", "val: images\nkpt_shape: [2, 2]"
    ),
    "ultralytics prediction": create_yolo(f"{YOLO_CAR} 0.87"),
    "ultralytics validation key": create_yolo(description="validation: images\ntest:"),
    "ultralytics one image": create_yolo(description="val: [images/a.jpg]"),
    "ultralytics windows path": create_yolo(description="val: C:\\data\\drone\\images"),
    "ultralytics list file": create_yolo(description="val: lists/autosplit_val.txt")
    | {"lists/autosplit_val.txt": "./images/a.jpg\r\n"},
    "ultralytics root directory": create_yolo(description="val: ."),
    "ultralytics beside the voc that it was converted from": {
        "data.yaml": "names: [car]\nval: images/val",
        "images/val/a.jpg": IMAGE,
        "labels/val/a.txt": YOLO_CAR,
        "Annotations/a.xml": create_voc(create_voc_box(1, 1, 9, 9)),
    },
    "labelimg yolo": {"a.jpg": IMAGE, "a.txt": YOLO_CAR, "classes.txt": "car\n"},
    "rolabelimg": {
        "a.jpg": IMAGE,
        "a.xml": create_voc(
            "<robndbox><cx>25</cx><cy>40</cy><w>40</w><h>30</h><angle>1.5708</angle></robndbox>"
        ),
    },
    "voc unknown size": {"a.jpg": IMAGE, "a.xml": create_voc(size=(0, 0))},
    "coco polygon without bbox": {
        "annotations.json": create_coco(bbox=[], segmentation=[[10, 30, 30, 20, 40, 60]]),
        "images/a.jpg": IMAGE,
    },
}
REFUSED = {
    "has no val split, only train": {
        "train/_annotations.coco.json": create_coco(),
        "train/a.jpg": IMAGE,
    },
    "has no val split, only Train": create_yolo(description="Train: images"),
    "has no val split, only trainval": {
        "Annotations/a.xml": create_voc(),
        "JPEGImages/a.jpg": IMAGE,
        "ImageSets/Main/trainval.txt": "a",
    },
    "site_b/images does not exist": create_yolo(description="val: site_b/images"),
    "valid/images does not exist": create_yolo(description="val: ../valid/images"),
    "a.jpg: no such file.* with its images": {"annotations.json": create_coco()},
    "Pascal VOC labels, but no images": {"Annotations/a.xml": create_voc()},
    "images does not exist": {"classes.txt": "car", "labels/a.txt": YOLO_CAR},
    "no class names": {"images/a.jpg": IMAGE, "labels/a.txt": YOLO_CAR},
    r"none of the labels gives a box.*b\.txt: no image": create_label_studio_yolo(stem="b"),
    "none of the labels gives a box.*<points>": create_cvat('<points label="car" points="1,2"/>'),
    "is 200x100, but its labels are for 400x200: it was resized": {
        "a.jpg": IMAGE,
        "a.xml": create_voc(size=(400, 200)),
    },
    "labels are for 100x200: they ignore its EXIF": create_cvat_coco(
        image={"width": 100, "height": 200}
    ),
    "labels are for 300x100": create_cvat(CVAT_BOX, width=300),
    "expected pixels, not normalized": create_cvat_coco(bbox=[0.1, 0.2, 0.3, 0.4]),
    "found bbox": create_cvat_coco(bbox=[10, 20, 30, 40, 15]),
    "add kpt_shape": create_yolo(f"{YOLO_CAR} 0.1 0.3 2"),
    "the 6 numbers of kpt_shape": create_yolo(POLYGON, "val: images\nkpt_shape: [2, 3]"),
    "in different super-categories": {
        "images/a.jpg": IMAGE,
        "annotations.json": create_coco()
        | {
            "categories": [{"id": i, "name": "mouse", "supercategory": "ab"[i]} for i in (0, 1)],
            "annotations": [{"category_id": 0}, {"category_id": 1}],
        },
    },
    "resolve to this one file": create_yolo(description="val: val.txt")
    | {"val.txt": "x/images/a.jpg\ny/images/a.jpg"},
    "brush mask": create_label_studio(create_task({"rle": [1], "brushlabels": ["car"]})),
    "video and multi-image tasks": create_label_studio(create_task(RECTANGLE, image="a.mp4")),
    "only in SegmentationObject": {
        "JPEGImages/a.jpg": IMAGE,
        "Annotations/a.xml": "<annotation><segmented>1</segmented></annotation>",
    },
    "LabelMe": {"default/a.jpg": IMAGE, "default/a.xml": create_voc(header="<imagesize/>")},
    "Datumaro": {"annotations/val.json": {"items": []}},
    "RetinaNet CSV": {"train/a.jpg": IMAGE, "train/_annotations.csv": "filename,width"},
    "CreateML": {"valid/a.jpg": IMAGE, "valid/_annotations.createml.json": []},
    "YOLOv5 OBB": {"valid/images/a.jpg": IMAGE, "valid/labelTxt/a.txt": ""},
    "is MOT": {"img1/000001.jpg": IMAGE, "gt/gt.txt": ""},
    "NDJSON": {"drones.ndjson": "{}"},
}


@pytest.mark.parametrize("export", EXPORTS)
def test_export_gives_the_axis_aligned_box(export, tmp_path):
    dataset = read_dataset(write_files(tmp_path, EXPORTS[export]), "val")
    assert (list_boxes(dataset), dataset.labels, dataset.warnings) == ([CAR], ("car",), ())


@pytest.mark.parametrize("message", REFUSED)
def test_unusable_export_names_the_cause(message, tmp_path):
    with pytest.raises(HrldetError, match=message) as raised:
        find_dataset(write_files(tmp_path, REFUSED[message]), "val")
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)  # `eval --jobs`


def test_plain_images_with_other_files_are_not_a_dataset(tmp_path):
    files = {"a.jpg": IMAGE, "test/b.jpg": IMAGE, "log.txt": "windy", "camera.yaml": "fx: 500"}
    assert find_dataset(write_files(tmp_path, files), "val") is None


def test_description_without_names_numbers_the_classes(tmp_path):
    files = create_yolo("1" + YOLO_CAR[1:]) | {"data.yaml": "nc: 2\nval: images"}
    assert read_boxes(tmp_path, files) == [("class_1", *CAR[1:])]


def test_split_directory_takes_the_class_names_from_its_parent(tmp_path):
    write_files(tmp_path, EXPORTS["roboflow yolo"])
    assert list_boxes(read_dataset(tmp_path / "valid", "val")) == [CAR]


def test_roboflow_entry_does_not_reach_a_neighboring_dataset(tmp_path):
    write_files(tmp_path, {"valid/images/b.jpg": IMAGE, "valid/labels/b.txt": "0 .5 .5 .1 .1"})
    files = dict(EXPORTS["roboflow yolo"])
    files["data.yaml"] += "roboflow: {version: 1}"
    assert read_boxes(tmp_path / "export", files) == [CAR]


def test_label_studio_coco_of_an_exif_rotated_image(tmp_path):
    """The stated size and the polygon's scale are the stored 100x200; the rectangle is upright."""
    write_image(tmp_path / "images/a.jpg", 0, size=(100, 200), orientation=6)
    categories = [{"id": 1, "name": "car"}, {"id": 2, "name": "default", "keypoints": ["wheel"]}]
    document = create_coco("images/a.jpg", categories, {"width": 100, "height": 200}, LABEL_STUDIO)
    document["annotations"] += [
        {"image_id": 1, "category_id": 1, "bbox": [5, 40, 15, 80], "segmentation": [[5, 40]]},
        {"image_id": 1, "category_id": 2, "bbox": [0, 0, 90, 90], "keypoints": [0, 0, 2]},
    ]
    assert read_boxes(tmp_path, {"result.json": document}) == [CAR, CAR]


def test_label_studio_takes_the_newest_annotation_and_skips_open_tasks(tmp_path):
    task = create_task(RECTANGLE, created_at="2026-02-01")
    for annotation in ({"created_at": "2026-01-01"}, {"created_at": "2027", "was_cancelled": True}):
        task["annotations"] += create_task(RECTANGLE | {"x": 50}, **annotation)["annotations"]
    open_task = {"id": 2, "data": {"image": "b.jpg"}, "annotations": []}
    dataset = read_dataset(write_files(tmp_path, create_label_studio(task, open_task)), "val")
    assert list_boxes(dataset) == [CAR]
    assert dataset.warnings == dataset.skipped
    (item,) = dataset.skipped
    assert item.reason is SkipReason.UNUSED_IMAGE
    assert str(item).endswith("task 2: the task has no submitted annotation")


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.jpg": IMAGE, "annotations/a.txt": "10,20,30,40,0,4,0,0"},
        create_yolo() | {"data.yaml": "names: [DontCare, car]\nval: images"},
        create_cvat_coco(categories=[{"id": 1, "name": "ignored regions"}]),
        create_cvat_coco(iscrowd=1, segmentation={"counts": [1]}, attributes=None),
    ],
    ids=["visdrone score 0", "yolo", "coco", "crowd"],
)
def test_ignored_regions_are_not_objects(files, tmp_path):
    dataset = read_dataset(write_files(tmp_path, files), "val")
    assert list_boxes(dataset) == []
    assert dataset.samples[0].ignored.round().tolist() == [list(CAR[1:])]
    assert not {"DontCare", "ignored regions"} & set(dataset.labels)


@pytest.mark.parametrize(
    ("export", "orphan", "content"),
    [
        ("ultralytics prediction", "labels/lost.txt", YOLO_CAR),
        ("ultralytics prediction", "labels/flight/lost.txt", YOLO_CAR),
        ("cvat voc rotated", "Annotations/lost.xml", create_voc()),
        ("roboflow darknet", "valid/lost.txt", YOLO_CAR),
        ("label studio yolo originals", "labels/0a1b2c3d__lost.txt", YOLO_CAR),
    ],
)
def test_label_file_without_an_image_is_reported(export, orphan, content, tmp_path):
    dataset = read_dataset(write_files(tmp_path, EXPORTS[export] | {orphan: content}), "val")
    message = f"{tmp_path / orphan}: no image has this name"
    assert dataset.warnings == (SkippedItem(SkipReason.MISSING_IMAGE, message),)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(-360, 360))
def test_rotated_bounds_agree_with_opencv(width, height, degrees):
    corners = cv2.boxPoints(((width / 2, height / 2), (width, height), degrees))
    expected = [*corners.min(0), *corners.max(0)]
    np.testing.assert_allclose(
        enclose_rotated_box((0, 0, width, height), degrees), expected, atol=0.01
    )
    outline = cv2.ellipse2Poly((0, 0), (width, height), degrees % 360, 0, 360, 1)
    expected = [*outline.min(0), *outline.max(0)]
    np.testing.assert_allclose(enclose_ellipse(0, 0, width, height, degrees), expected, atol=0.6)
