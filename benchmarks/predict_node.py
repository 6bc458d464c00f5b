"""The peer for node.py: a node that calls Ultralytics' `predict()` on each frame, as yolo_ros does.

Its YOLO11n is untrained and detects nothing, so it spends no time on building messages.
"""

import os

import rclpy
import torch
from measurement import DETECTIONS_TOPIC
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2DArray

from hrldet_ros.config.choices import CAMERA_TOPIC
from hrldet_ros.detectors.yolo import import_ultralytics_offline
from hrldet_ros.io.image_messages import to_bgr
from hrldet_ros.ros.context import open_plain_node


def main() -> None:
    with import_ultralytics_offline() as ultralytics, open_plain_node("predict") as node:
        model = ultralytics.YOLO("yolo11n.yaml")
        publisher = node.create_publisher(Detection2DArray, DETECTIONS_TOPIC, 10)

        def process_image(message: Image | CompressedImage) -> None:
            torch.set_num_threads(os.cpu_count())
            model.predict(to_bgr(message), imgsz=1280, verbose=False)
            publisher.publish(Detection2DArray(header=message.header))

        node.create_subscription(Image, CAMERA_TOPIC, process_image, 1)
        node.create_subscription(CompressedImage, f"{CAMERA_TOPIC}/compressed", process_image, 1)
        rclpy.spin(node)


if __name__ == "__main__":
    main()
