"""Writing a new ROS 2 bag."""

import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import yaml
from mcap.writer import CompressionType, Writer
from rosbags.rosbag2.metadata import dump_qos_v8
from rosbags.typesys import Stores, get_typestore

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.io.bags.reader import METADATA_FILE
from hrldet_ros.io.bags.records import CDR, QOS_KEY, Message, Topic
from hrldet_ros.io.bags.schemas import find_typestore

BAG_MEMBERS = r"metadata\.yaml|[^/]+\.(mcap|db3)(\.zstd|-wal|-shm)?"
"""The relative paths of a ROS 2 bag's files."""
_METADATA_VERSION = 8  # The last one with QoS profiles as strings, which Humble requires.


def write_bag(path: Path, topics: Iterable[Topic], content: Iterable[Message]) -> None:
    """Write an MCAP bag atomically: `path` exists only once the bag is complete.

    `content` is as from `Bag.read_messages`. Topics with non-ROS encodings are copied unchanged.
    """
    if path.exists():
        raise HrldetError(f"{path} exists; choose another name for the bag")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        (staged_path := Path(temporary_directory, path.name)).mkdir()
        storage_name = f"{path.name}.mcap"
        with (staged_path / storage_name).open("wb") as file:
            metadata = _write_storage(file, storage_name, list(topics), content)
        text = yaml.safe_dump({"rosbag2_bagfile_information": metadata})
        (staged_path / METADATA_FILE).write_text(text, encoding="utf-8")
        staged_path.rename(path)


def _write_storage(
    file: IO[bytes], file_name: str, topics: list[Topic], content: Iterable[Message]
) -> dict[str, Any]:
    """Write the MCAP file, and return rosbag2's metadata for it."""
    writer = Writer(file, compression=CompressionType.NONE, enable_crcs=False)
    writer.start("ros2", "hrldet_ros")
    channel_ids, descriptions = {}, {}
    schema_ids = {("", "", ""): 0}
    for topic in topics:
        topic, type_hash = _add_schema(topic)
        schema = topic.schema_name, topic.schema_encoding, topic.definition
        if schema not in schema_ids:
            data = topic.definition.encode(errors="surrogateescape")
            schema_ids[schema] = writer.register_schema(*schema[:2], data)
        name, qos_yaml = topic.recorded_name or topic.name, dump_qos_v8(list(topic.qos))
        channel_ids[topic.name] = writer.register_channel(
            name, topic.encoding, schema_ids[schema], {QOS_KEY: qos_yaml}
        )
        descriptions[topic.name] = {
            "name": name,
            "type": topic.schema_name,
            "serialization_format": topic.encoding,
            QOS_KEY: qos_yaml,
            "type_description_hash": type_hash,
        }
    counts, start_time, end_time = Counter[str](), 2**63 - 1, 0
    for name, time, data in content:
        writer.add_message(channel_ids[name], time, data, time)
        counts[name] += 1
        start_time, end_time = min(start_time, time), max(end_time, time)

    def build_extent() -> dict[str, Any]:  # A shared dictionary would become a YAML alias.
        return {
            "starting_time": {"nanoseconds_since_epoch": start_time},
            "duration": {"nanoseconds": max(0, end_time - start_time)},
            "message_count": counts.total(),
        }

    metadata = build_extent() | {
        "version": _METADATA_VERSION,
        "storage_identifier": "mcap",
        "relative_file_paths": [file_name],
        "files": [{"path": file_name} | build_extent()],
        "topics_with_message_count": [
            {"topic_metadata": description, "message_count": counts[name]}
            for name, description in descriptions.items()
        ],
        "compression_format": "",
        "compression_mode": "",
        "custom_data": None,
        "ros_distro": "",
    }
    writer.add_metadata("rosbag2", {"serialized_metadata": yaml.safe_dump(metadata)})
    writer.finish()
    return metadata


def _add_schema(topic: Topic) -> tuple[Topic, str]:
    """Return `topic` with the schema to write, and the RIHS01 hash of a generated schema."""
    if topic.recorded_name and not topic.schema_name:
        return topic, ""  # A channel without a schema.
    if topic.encoding == CDR and topic.definition:
        return replace(topic, schema_name=topic.schema_name or topic.message_type), ""
    store = find_typestore(topic)
    if topic.encoding == CDR and topic.recorded_name and store:
        # Recorders stored no definitions up to Humble, and some types have changed since.
        humble_store = get_typestore(Stores.ROS2_HUMBLE)
        store = humble_store if topic.message_type in humble_store.types else store
    if store:
        name = topic.message_type
        topic = replace(topic, encoding=CDR, schema_name=name, schema_encoding="ros2msg")
        definition = store.generate_msgdef(name, ros_version=2)[0]
        return replace(topic, definition=definition), store.hash_rihs01(name)
    if topic.encoding == CDR:
        return replace(topic, schema_name=topic.message_type, schema_encoding=""), ""
    return topic, ""
