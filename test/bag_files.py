"""Bags of images in each storage format, written by rosbags and not by the code under test."""

from rosbags import rosbag1, rosbag2
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin
from rosbags.typesys import Stores, get_typestore

from hrldet_ros.io import messages
from hrldet_ros.io.image_messages import create_image_message

ROS2_FORMATS = {
    "mcap": (StoragePlugin.MCAP, CompressionMode.NONE),
    "mcap, zstd chunks": (StoragePlugin.MCAP, CompressionMode.STORAGE),
    "mcap, zstd file": (StoragePlugin.MCAP, CompressionMode.FILE),
    "sqlite": (StoragePlugin.SQLITE3, CompressionMode.NONE),
    "sqlite, zstd messages": (StoragePlugin.SQLITE3, CompressionMode.MESSAGE),
}
STORAGE_FORMATS = [*ROS2_FORMATS, "ros1", "ros1, lz4"]


def write_image_bag(directory, storage_format, images):
    """Return the paths of the bag and of its storage file. Image `i` has the stamp `i + 1`."""
    headers = (messages.create_header(index + 1, "cam") for index in range(len(images)))
    payloads = list(map(create_image_message, images, headers))
    store = messages.get_default_typestore()
    if storage_format in ROS2_FORMATS:
        plugin, compression = ROS2_FORMATS[storage_format]
        path = directory / "flight #1?"
        writer = rosbag2.Writer(directory / "flight", version=8, storage_plugin=plugin)
        writer.set_compression(compression, CompressionFormat.ZSTD)
    else:
        payloads = [store.cdr_to_ros1(data, messages.IMAGE) for data in payloads]
        path, store = directory / "flight.bag", get_typestore(Stores.ROS1_NOETIC)
        writer = rosbag1.Writer(path)
        if "lz4" in storage_format:
            writer.set_compression(writer.CompressionFormat.LZ4)
    with writer:
        connection = writer.add_connection("/camera", messages.IMAGE, typestore=store)
        for index, data in enumerate(payloads):
            writer.write(connection, index + 1, data)
    if storage_format not in ROS2_FORMATS:
        return path, path
    (directory / "flight").rename(path)
    return path, next(path.glob("flight*"))
