"""A `.db3` file, read directly: rosbags ignores a write-ahead log and rejects a truncated file."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from hrldet_ros.io.bags.records import Record, Topic, create_topic

_MAX_GAP = 100_000  # Recovery stops after this many consecutive unreadable rows.


class SqliteStorage:
    def __init__(self, path: Path) -> None:
        self._path, self.is_damaged = path, False
        with closing(self._open_database()) as database:
            schemas: dict[str, tuple[str, bytes]] = {}
            with suppress(sqlite3.OperationalError):  # Humble's bags have no such table.
                columns = "topic_type, encoding, CAST(encoded_message_definition AS BLOB)"
                rows = database.execute(f"SELECT {columns} FROM message_definitions")
                schemas = {name: (encoding, data or b"") for name, encoding, data in rows}
            counts = Counter(key for _, key in self._read_topic_ids(database))
            self.channels: dict[int, Topic] = {}
            for key, *row in database.execute("SELECT * FROM topics"):
                name, schema_name, encoding, *optional = (str(value or "") for value in row)
                schema = schema_name, *schemas.get(schema_name, ("", b""))
                qos_yaml = optional[0] if optional else ""
                self.channels[key] = create_topic(name, encoding, *schema, qos_yaml, counts[key])

    def read_records(self, channel_ids: Collection[int]) -> Iterator[Record]:
        keys = ",".join(str(int(key)) for key in channel_ids)
        condition, columns = f"topic_id IN ({keys})", "topic_id, timestamp, data"
        with closing(self._open_database()) as database:
            last_id = 0
            if not self.is_damaged:
                query = f"SELECT id, {columns} FROM messages WHERE {condition} ORDER BY timestamp"
                with suppress(sqlite3.DatabaseError):
                    for last_id, key, time, data in database.execute(query):  # noqa: B007
                        yield key, time, data
                    return
            self.is_damaged = True
            for _, key, time, data in self._recover_rows(database, columns, condition, last_id):
                yield key, time, data

    def _read_topic_ids(self, database: sqlite3.Connection) -> Iterator[Any]:
        ((page_size,),) = database.execute("PRAGMA page_size")
        with self._path.open("rb") as file:
            page_count = int.from_bytes(file.read(32)[28:], "big")  # From the file's header.
        self.is_damaged = page_count * page_size > self._path.stat().st_size
        last_id = 0
        if not self.is_damaged:
            with suppress(sqlite3.DatabaseError):
                for row in database.execute("SELECT id, topic_id FROM messages ORDER BY id"):
                    last_id = row[0]
                    yield row
                return
        self.is_damaged = True
        yield from self._recover_rows(database, "topic_id", "1", last_id)

    def _recover_rows(
        self, database: sqlite3.Connection, columns: str, condition: str, last_id: int
    ) -> Iterator[Any]:
        """Query each row after `last_id` separately, since a cursor stops at a damaged row."""
        query = f"SELECT id, {columns} FROM messages WHERE id = ? AND {condition}"
        gap = 0
        while gap < _MAX_GAP:
            last_id, gap = last_id + 1, gap + 1
            with suppress(sqlite3.DatabaseError):
                if database.execute("SELECT id FROM messages WHERE id = ?", (last_id,)).fetchall():
                    gap = 0
                    yield from database.execute(query, (last_id,)).fetchall()

    def _open_database(self) -> sqlite3.Connection:
        """Open without locks or a shared-memory file, so that the bag's directory is unchanged."""
        wal_path = self._path.with_name(f"{self._path.name}-wal")
        has_wal = wal_path.exists() and wal_path.stat().st_size
        options = "vfs=unix-none" if has_wal else "immutable=1"
        database = sqlite3.connect(f"{self._path.resolve().as_uri()}?mode=ro&{options}", uri=True)
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("PRAGMA writable_schema = ON")  # Allows a truncated file to open.
        return database
