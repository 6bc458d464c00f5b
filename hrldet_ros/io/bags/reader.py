"""Reading a bag of any storage format as one stream of ROS 2 messages.

The storage files are authoritative. `metadata.yaml` is used only to exclude copies of them, and to
detect missing messages.
"""

import re
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.files import read_yaml
from hrldet_ros.io import messages
from hrldet_ros.io.bags import schemas
from hrldet_ros.io.bags.indexed import McapStorage, Ros1Storage
from hrldet_ros.io.bags.records import CDR, ROS1, Message, Storage, Topic
from hrldet_ros.io.bags.recovery import MCAP_MAGIC, ROS1_MAGIC, zstd
from hrldet_ros.io.bags.sqlite import SqliteStorage
from hrldet_ros.io.images import list_files

STORAGE_SUFFIXES = frozenset({".mcap", ".db3", ".bag", ".active", ".zstd"})
METADATA_FILE = "metadata.yaml"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def is_bag(path: Path) -> bool:
    if path.is_dir():
        has_only_metadata = (path / METADATA_FILE).exists() and not list_files(path)
        return has_only_metadata or bool(list_files(path, STORAGE_SUFFIXES))
    return path.suffix.lower() in STORAGE_SUFFIXES or path.name == METADATA_FILE


class Bag:
    """A context manager. `read_errors` lists unreadable data, and `notes` harmless anomalies."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.parent if path.name == METADATA_FILE else path
        self.read_errors: list[str] = []
        self.notes: list[str] = []
        self.topics: dict[str, Topic] = {}
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None
        self._storages: dict[Path, Storage] = {}
        self._topic_names: dict[Path, dict[int, str]] = defaultdict(dict)
        metadata = _read_metadata(path) if path.is_dir() else {}
        for file in self._select_files(metadata) if path.is_dir() else [path]:
            try:
                self._storages[file] = self._open_storage(file)
            except (HrldetError, sqlite3.Error) as error:
                self._record_error(f"{file} cannot be read: {error}")
        if not self._storages:
            raise HrldetError(next(iter(self.read_errors), f"{path} has no .mcap or .db3 file"))
        self._merge_channels()
        self._report_damage()
        if path.is_dir() and not any(topic.encoding == ROS1 for topic in self.topics.values()):
            self._check_message_count(metadata)

    def __enter__(self) -> "Bag":
        return self

    def __exit__(self, *_: object) -> None:
        if self._temporary_directory:
            self._temporary_directory.cleanup()

    def list_topic_names(self, *message_types: str) -> list[str]:
        """Return the non-empty topics that have one of `message_types`."""
        topics = self.topics.values()
        return sorted(t.name for t in topics if t.message_type in message_types and t.count)

    def select_topic(self, name: str | None, message_types: tuple[str, ...], option: str) -> str:
        """Return the topic `name`, or the only one of `message_types`. Errors suggest `option`."""
        candidates = self.list_topic_names(*message_types)
        for variant in (name, f"/{name}", f"{name}/compressed") if name else ():
            if variant in candidates:
                return str(variant)
        if not name and len(candidates) == 1:
            return candidates[0]
        types = " or ".join(message_type.rpartition("/")[2] for message_type in message_types)
        if not candidates:
            listed = ", ".join(f"{n}: {t.count} {t.message_type}" for n, t in self.topics.items())
            problem = f"{self.path} has no {types} messages. Its topics: {listed or 'none'}."
            raise HrldetError(" ".join([problem, *self.read_errors]))
        listed = ", ".join(f"{t} ({self.topics[t].count})" for t in candidates)
        problem = f"no {types} messages on {name}" if name else f"several {types} topics"
        raise HrldetError(f"{self.path} has {problem}. Choose with {option}: {listed}")

    def read_messages(self, topics: Collection[str]) -> Iterator[Message]:
        """Yield the messages in recording order. ROS 1 messages are converted to CDR."""
        read_counts = Counter[str]()
        for file, storage in self._storages.items():
            names = {key: name for key, name in self._topic_names[file].items() if name in topics}
            converters = {key: _create_converter(storage.channels[key]) for key in names}
            for channel_id, time, data in storage.read_records(names) if names else ():
                try:
                    data = converters[channel_id](data)
                except Exception:  # A damaged message. The count below reports it.
                    continue
                read_counts[names[channel_id]] += 1
                yield Message(names[channel_id], time, data)
        self._report_damage()
        for name in topics:
            if (count := read_counts[name]) < (total := self.topics[name].count):
                self._record_error(f"{self.path}: read {count} of the {total} messages on {name}")

    def decode_message(self, message: Message) -> Any:
        return schemas.deserialize_message(message.data, self.topics[message.topic])

    def check_decodable(self, name: str) -> None:
        """Raise if the layout of topic `name` is neither stored in the bag nor a known one."""
        if not schemas.has_known_layout(self.topics[name]):
            for message in self.read_messages([name]):
                self.decode_message(message)
                return

    def _merge_channels(self) -> None:
        """Create a topic for each name and type. A name's further types get `name_2` and so on."""
        channels = [
            (file, channel_id, channel)
            for file, storage in self._storages.items()
            for channel_id, channel in storage.channels.items()
        ]
        known_types = messages.get_default_typestore().types
        recorded_names = {channel.name for *_, channel in channels}
        unique_names: dict[tuple[str, str], str] = {}

        def get_sort_key(channel: Topic) -> tuple[bool, ...]:
            is_image = channel.message_type in messages.IMAGE_TYPES
            return not channel.count, not is_image, channel.message_type not in known_types

        for channel in sorted((channel for *_, channel in channels), key=get_sort_key):
            if (key := (channel.name, channel.message_type)) not in unique_names:
                name, number = channel.name, 1
                while name in unique_names.values() or (number > 1 and name in recorded_names):
                    number += 1
                    name = f"{channel.name}_{number}"
                unique_names[key] = name
        for file, channel_id, channel in channels:
            name = unique_names[channel.name, channel.message_type]
            self._topic_names[file][channel_id] = name
            merged = self.topics.get(name, replace(channel, count=0))
            described = merged if merged.definition else channel
            self.topics[name] = replace(described, name=name, count=merged.count + channel.count)

    def _select_files(self, metadata: dict[str, Any]) -> list[Path]:
        """Return the directory's storage files, without converted or recovered copies of them."""
        files = _list_storage_files(self.path)
        listed = metadata.get("relative_file_paths")
        names = listed if isinstance(listed, list) else []
        series = {_get_series(Path(str(name))) for name in names}
        if selected := [file for file in files if _get_series(file) in series]:
            unlisted = (file for file in files if _get_series(file) not in series)
            self.notes += [f"{f} is not in {METADATA_FILE} and was not read" for f in unlisted]
            return selected
        if len(formats := {_get_series(file)[1] for file in files}) > 1:
            raise HrldetError(
                f"{self.path} has {' and '.join(sorted(formats))} files, which may be conversions "
                "of one recording; name one file"
            )
        return files

    def _open_storage(self, file: Path) -> Storage:
        with file.open("rb") as stream:
            magic = stream.read(16)
        if magic.startswith(_ZSTD_MAGIC):
            return self._open_storage(self._decompress_file(file))
        if magic.startswith(b"SQLite format 3"):
            return SqliteStorage(file)
        if magic.startswith(MCAP_MAGIC):
            return McapStorage(file)
        if magic.startswith(ROS1_MAGIC):
            return Ros1Storage(file)
        raise HrldetError("it is not an MCAP, SQLite or ROS 1 bag" if magic else "it is empty")

    def _decompress_file(self, file: Path) -> Path:
        self._temporary_directory = self._temporary_directory or tempfile.TemporaryDirectory()
        output_path = Path(tempfile.mkdtemp(dir=self._temporary_directory.name), file.stem)
        with zstd.open(file) as source, output_path.open("wb") as output:
            try:
                while block := source.read1(1 << 20):
                    output.write(block)
            except (EOFError, zstd.ZstdError):
                self._record_error(f"{file} is truncated; only its intact messages are read")
        return output_path

    def _check_message_count(self, metadata: dict[str, Any]) -> None:
        try:
            expected = int(metadata["message_count"])
        except (LookupError, TypeError, ValueError):
            self.notes.append(f"{self.path} has no usable {METADATA_FILE}; read its storage files")
            return
        if (actual := sum(topic.count for topic in self.topics.values())) < expected:
            self._record_error(f"{self.path}: its files hold {actual} of the {expected} messages")

    def _report_damage(self) -> None:
        for file, storage in self._storages.items():
            if storage.is_damaged:
                self._record_error(f"{file} is truncated or damaged; only intact messages are read")

    def _record_error(self, message: str) -> None:
        if message not in self.read_errors:
            self.read_errors.append(message)


def _create_converter(channel: Topic) -> Callable[[bytes], bytes]:
    """Return a function from the channel's stored bytes to CDR. Non-ROS encodings are unchanged."""
    if channel.encoding == ROS1 and (store := schemas.find_typestore(channel)):
        return lambda data: bytes(store.ros1_to_cdr(data, channel.message_type))
    if channel.encoding == CDR:  # rosbag2's `--compression-mode message` compresses each one.
        return lambda data: zstd.decompress(data) if data.startswith(_ZSTD_MAGIC) else data
    return bytes


def _read_metadata(directory: Path) -> dict[str, Any]:
    """Return an empty dictionary if the file is missing or invalid."""
    try:
        return dict(read_yaml(directory / METADATA_FILE)["rosbag2_bagfile_information"])
    except (OSError, HrldetError, LookupError, TypeError, ValueError):
        return {}


def _get_series(file: Path) -> tuple[str, str]:
    """Return the key that the files of a split recording share: name pattern and format."""
    path = file.with_suffix("") if file.suffix.lower() in (".zstd", ".active") else file
    return re.sub(r"\d+", "0", path.stem), path.suffix.lower()


def _list_storage_files(directory: Path) -> list[Path]:
    """List in numeric order, without each `.zstd` file that playback has decompressed beside it."""
    files = list_files(directory, STORAGE_SUFFIXES)
    files = [file for file in files if file.suffix != ".zstd" or file.with_suffix("") not in files]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.name))
