"""Reading a `.mcap` or ROS 1 `.bag` file by its index, with a sequential scan as the fallback."""

import heapq
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mcap.reader import SeekingReader
from mcap.records import ChunkIndex
from rosbags import rosbag1

from hrldet_ros.io.bags.records import QOS_KEY, ROS1, Record, Topic, create_topic
from hrldet_ros.io.bags.recovery import McapScanner, Ros1Scanner, Scanner

_RECORD_HEADER_SIZE = 9


class IndexedStorage(ABC):
    # The libraries raise many exception types on a damaged file, hence the broad `suppress`.

    def __init__(self, path: Path, scanner: Scanner) -> None:
        self._path, self._scanner = path, scanner
        self.channels: dict[int, Topic] = {}
        self._has_message_index = False
        with suppress(Exception):
            self._read_summary()
        if not (self.channels or self._has_message_index):
            counts = Counter(record[0] for record in scanner.read_records(()))
            for channel_id, topic in scanner.channels.items():
                self.channels[channel_id] = replace(topic, count=counts[channel_id])

    @property
    def is_damaged(self) -> bool:
        return self._scanner.is_damaged

    def read_records(self, channel_ids: Collection[int]) -> Iterator[Record]:
        yielded_counts = Counter[int]()
        if self._has_message_index:
            with suppress(Exception):
                for record in self._read_indexed_records(channel_ids):
                    yielded_counts[record[0]] += 1
                    yield record
                return
        for record in self._scanner.read_records(channel_ids):
            if record[0] in channel_ids:
                yielded_counts[record[0]] -= 1
                if yielded_counts[record[0]] < 0:
                    yield record

    @abstractmethod
    def _read_summary(self) -> None:
        """Set `channels` and `_has_message_index`, if the file lists its channels and counts."""

    @abstractmethod
    def _read_indexed_records(self, channel_ids: Collection[int]) -> Iterator[Record]: ...


class McapStorage(IndexedStorage):
    """Any MCAP profile. The summary, its statistics and the chunk index are all optional."""

    def __init__(self, path: Path) -> None:
        self._mcap_scanner = McapScanner(path)
        self._chunk_indexes: list[ChunkIndex] = []
        super().__init__(path, self._mcap_scanner)

    def _read_summary(self) -> None:
        with self._path.open("rb") as file:
            summary = SeekingReader(file).get_summary()
        if not (summary and summary.statistics):
            return
        counts = summary.statistics.channel_message_counts
        if sum(counts.get(key, 0) for key in summary.channels) != summary.statistics.message_count:
            return
        channels = {}
        for channel_id, channel in summary.channels.items():
            schema = summary.schemas[channel.schema_id] if channel.schema_id else None
            channels[channel_id] = create_topic(
                channel.topic,
                channel.message_encoding,
                *((schema.name, schema.encoding, schema.data) if schema else ("", "", b"")),
                qos_yaml=channel.metadata.get(QOS_KEY, ""),
                count=counts.get(channel_id, 0),
            )
        self.channels, self._has_message_index = channels, bool(summary.chunk_indexes)
        self._chunk_indexes = sorted(summary.chunk_indexes, key=lambda c: c.message_start_time)

    def _read_indexed_records(self, channel_ids: Collection[int]) -> Iterator[Record]:
        """Yield in time order, even if chunks overlap. The `mcap` package's reader takes twice as
        long on raw images, and stops at a damaged chunk."""
        queue: list[tuple[int, int, Record]] = []
        sequence = itertools.count()
        with self._path.open("rb") as file:
            for chunk in self._chunk_indexes:
                indexed_ids = chunk.message_index_offsets or channel_ids
                if not (chunk.uncompressed_size and any(key in indexed_ids for key in channel_ids)):
                    continue
                while queue and queue[0][0] <= chunk.message_start_time:
                    yield heapq.heappop(queue)[2]
                file.seek(chunk.chunk_start_offset + _RECORD_HEADER_SIZE)
                for record in self._mcap_scanner.read_chunk(file):
                    if record[0] in channel_ids:
                        heapq.heappush(queue, (record[1], next(sequence), record))
        yield from (record for *_, record in sorted(queue))


class Ros1Storage(IndexedStorage):
    def __init__(self, path: Path) -> None:
        super().__init__(path, Ros1Scanner(path))

    def _read_summary(self) -> None:
        with rosbag1.Reader(self._path) as reader:
            for entry in reader.connections:
                name, schema = entry.topic, (entry.msgtype, "ros1msg", entry.msgdef.data.encode())
                self.channels[entry.id] = create_topic(name, ROS1, *schema, count=entry.msgcount)
        self._has_message_index = True

    def _read_indexed_records(self, channel_ids: Collection[int]) -> Iterator[Record]:
        with rosbag1.Reader(self._path) as reader:
            connections = [entry for entry in reader.connections if entry.id in channel_ids]
            for connection, time, data in reader.messages(connections):
                yield connection.id, time, data
