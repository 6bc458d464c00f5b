"""Sequential reading of a file that has no index, or has lost it in a power loss.

Chunks are read as streams, so the complete messages of a truncated chunk are recovered too.
"""

import bz2
import io
import struct
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol

import lz4.frame
from mcap.opcode import Opcode

from hrldet_ros.io.bags.records import QOS_KEY, ROS1, Record, Topic, create_topic
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

MCAP_MAGIC, ROS1_MAGIC = b"\x89MCAP0\r\n", b"#ROSBAG V2.0\n"
_ROS1_MESSAGE, _ROS1_CHUNK, _ROS1_CONNECTION = b"\2", b"\5", b"\7"  # Opcodes.
_MAX_RECORD_BYTES = 1 << 30  # Bounds the allocation for a damaged length field.
_RECORD_HEADER = struct.Struct("<BQ")  # Opcode, length.
_CHUNK_HEADER = struct.Struct("<16xQI")  # Uncompressed size, CRC-32.
_MESSAGE_HEADER = struct.Struct("<H4xQ8x")  # Channel ID, log time.
_PARSE_ERRORS = (EOFError, LookupError, ValueError, RuntimeError, struct.error)
_READ_ERRORS = (OSError, zstd.ZstdError, *_PARSE_ERRORS)
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"none": lambda stream: stream,
    b"zstd": zstd.open,
    b"lz4": lz4.frame.open,
    b"bz2": bz2.open,
}


class Scanner(Protocol):
    channels: dict[int, Topic]
    """The channels found so far, without counts."""
    is_damaged: bool

    def read_records(self, channel_ids: Collection[int]) -> Iterator[Record]:
        """Yield all messages in file order. Data of channels not in `channel_ids` may be empty."""


class McapScanner:
    def __init__(self, path: Path) -> None:
        self.channels: dict[int, Topic] = {}
        self.is_damaged = False
        self._path = path
        self._schemas: dict[int, tuple[str, str, bytes]] = {0: ("", "", b"")}

    def read_records(self, channel_ids: Collection[int]) -> Iterator[Record]:
        file_size = self._path.stat().st_size
        with self._path.open("rb") as file, suppress(*_READ_ERRORS):
            file.seek(len(MCAP_MAGIC))
            while True:
                opcode, size = _RECORD_HEADER.unpack(file.read(_RECORD_HEADER.size))
                if opcode == Opcode.FOOTER:
                    return
                if opcode == Opcode.CHUNK:
                    yield from self.read_chunk(_buffer_chunk(file, size))
                elif not opcode or file.tell() + size > file_size:  # Zeros are unwritten space.
                    break
                elif opcode == Opcode.MESSAGE and size >= _MESSAGE_HEADER.size:
                    channel_id, time = _MESSAGE_HEADER.unpack(file.read(_MESSAGE_HEADER.size))
                    size -= _MESSAGE_HEADER.size
                    if channel_id in channel_ids:
                        yield channel_id, time, _read_exactly(file, size)
                    else:
                        file.seek(size, io.SEEK_CUR)
                        yield channel_id, time, b""
                elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
                    self._register_definition(opcode, _read_exactly(file, size))
                else:
                    file.seek(size, io.SEEK_CUR)
        self.is_damaged = True

    def read_chunk(self, chunk: IO[bytes]) -> Iterator[Record]:
        """Yield the messages of the Chunk record whose content starts at `chunk`'s position."""
        with suppress(*_READ_ERRORS):
            expected_size, expected_crc = _CHUNK_HEADER.unpack(chunk.read(_CHUNK_HEADER.size))
            compression, stream = _read_prefixed(chunk), chunk
            (compressed_size,) = struct.unpack("<Q", chunk.read(8))
            if compression:
                stream = _DECOMPRESSORS[compression](_buffer_chunk(chunk, compressed_size))
            total_size, crc, size_limit = 0, 0, expected_size or _MAX_RECORD_BYTES
            while total_size < size_limit and (header := stream.read(_RECORD_HEADER.size)):
                opcode, size = _RECORD_HEADER.unpack(header)
                if not opcode:
                    break
                body = _read_exactly(stream, size)
                total_size += len(header) + size
                if expected_crc:
                    crc = zlib.crc32(body, zlib.crc32(header, crc))
                if opcode == Opcode.MESSAGE:
                    channel_id, time = _MESSAGE_HEADER.unpack_from(body)
                    yield channel_id, time, body[_MESSAGE_HEADER.size :]
                elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
                    self._register_definition(opcode, body)
            if (total_size, crc) == (expected_size, expected_crc):
                return
        self.is_damaged = True

    def _register_definition(self, opcode: int, body: bytes) -> None:
        """Parse a Schema or a Channel record."""
        stream = io.BytesIO(body)
        (record_id,) = struct.unpack("<H", stream.read(2))
        if opcode == Opcode.SCHEMA:
            name, encoding = _read_string(stream), _read_string(stream)
            self._schemas[record_id] = name, encoding, _read_prefixed(stream)
            return
        (schema_id,) = struct.unpack("<H", stream.read(2))
        name, encoding = _read_string(stream), _read_string(stream)
        end, metadata = 4 + stream.tell() + int.from_bytes(stream.read(4), "little"), {}
        while stream.tell() < end:
            key = _read_string(stream)
            metadata[key] = _read_string(stream)
        schema = self._schemas.get(schema_id, self._schemas[0])
        self.channels[record_id] = create_topic(name, encoding, *schema, metadata.get(QOS_KEY, ""))


class Ros1Scanner:
    def __init__(self, path: Path) -> None:
        self.channels: dict[int, Topic] = {}
        self.is_damaged = False
        self._path = path

    def read_records(self, channel_ids: Collection[int]) -> Iterator[Record]:
        self.is_damaged = True  # The index is mandatory, so only a damaged file is scanned.
        with self._path.open("rb") as file:
            file.seek(len(ROS1_MAGIC))
            yield from self._read_stream(file)

    def _read_stream(self, stream: IO[bytes]) -> Iterator[Record]:
        with suppress(*_READ_ERRORS):
            while True:
                header = _parse_fields(_read_prefixed(stream))
                if header[b"op"] == _ROS1_CHUNK:
                    chunk = _buffer_chunk(stream, *struct.unpack("<I", stream.read(4)))
                    yield from self._read_stream(_DECOMPRESSORS[header[b"compression"]](chunk))
                    continue
                body = _read_prefixed(stream)
                channel_id = int.from_bytes(header.get(b"conn", b""), "little")
                if header[b"op"] == _ROS1_CONNECTION:
                    name, details = header[b"topic"].decode(), _parse_fields(body)
                    schema = details[b"type"].decode(), "ros1msg", details[b"message_definition"]
                    self.channels[channel_id] = create_topic(name, ROS1, *schema)
                elif header[b"op"] == _ROS1_MESSAGE:
                    seconds, nanoseconds = struct.unpack("<II", header[b"time"])
                    yield channel_id, seconds * NANOSECONDS_PER_SECOND + nanoseconds, body


def _buffer_chunk(stream: IO[bytes], size: int) -> IO[bytes]:
    """An unfinished chunk has no valid `size`, and extends to the end of the file."""
    return io.BytesIO(stream.read(min(size or _MAX_RECORD_BYTES, _MAX_RECORD_BYTES)))


def _read_string(stream: IO[bytes]) -> str:
    return _read_prefixed(stream).decode(errors="replace")


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    if size > _MAX_RECORD_BYTES or len(data := stream.read(size)) < size:
        raise EOFError
    return data


def _read_prefixed(stream: IO[bytes]) -> bytes:
    return _read_exactly(stream, *struct.unpack("<I", stream.read(4)))


def _parse_fields(data: bytes) -> dict[bytes, bytes]:
    stream, fields = io.BytesIO(data), {}
    while stream.tell() < len(data):
        name, _, value = _read_prefixed(stream).partition(b"=")
        fields[name] = value
    return fields
