"""Sequential readers for storage files that have no index, as after a power loss.

Each yields `(topic, message_type, received_ns, data)` and raises at the first corrupt record.
"""

import bz2
import io
import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import apsw
import lz4.frame

from feature_frontend.utils.timestamps import NS_PER_S

RawMessage = tuple[str, str, int, bytes]

# The `op` values of ROS 1's bag format 2.0.
MESSAGE_OP = b"\x02"
CHUNK_OP = b"\x05"
CONNECTION_OP = b"\x07"
ROS1_MAGIC = b"#ROSBAG V2.0\n"
ROS1_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"bz2": bz2.decompress,
    b"lz4": lz4.frame.decompress,
}


def scan_mcap(path: Path) -> Iterator[RawMessage]:
    """Read an MCAP file from its start."""
    from mcap.reader import NonSeekingReader

    with path.open("rb") as file:
        for schema, channel, message in NonSeekingReader(file).iter_messages(log_time_order=False):
            yield channel.topic, schema.name if schema else "", message.log_time, message.data


def scan_sqlite(path: Path) -> Iterator[RawMessage]:
    """Read a rosbag2 SQLite file in insertion order, including its write-ahead log."""
    with closing(apsw.Connection(str(path), apsw.SQLITE_OPEN_READONLY)) as database:
        database.execute("PRAGMA writable_schema = ON")  # Accepts a truncated file.
        topic_rows = database.execute("SELECT id, name, type FROM topics")
        topics = {topic_id: (name, message_type) for topic_id, name, message_type in topic_rows}
        message_rows = database.execute("SELECT topic_id, timestamp, data FROM messages")
        for topic_id, received_ns, data in message_rows:
            yield *topics[topic_id], received_ns, data


def scan_ros1(path: Path) -> Iterator[RawMessage]:
    """Read a ROS 1 bag from its start."""
    with path.open("rb") as file:
        if file.read(len(ROS1_MAGIC)) != ROS1_MAGIC:
            raise ValueError("not a ROS 1 bag of version 2.0")
        yield from _scan_ros1_records(file, path.stat().st_size, {})


def _scan_ros1_records(
    file: BinaryIO, end: int, topics: dict[bytes, tuple[str, str]]
) -> Iterator[RawMessage]:
    """A record is a block of header fields, then a block of data."""
    while file.tell() < end:
        header = _parse_fields(_read_block(file, end))
        if header[b"op"] == CHUNK_OP and header[b"compression"] == b"none":
            file.read(4)  # The chunk's records follow inline, even if it was never closed.
            continue
        data = _read_block(file, end)
        if header[b"op"] == CHUNK_OP:
            chunk = ROS1_DECOMPRESSORS[header[b"compression"]](data)
            yield from _scan_ros1_records(io.BytesIO(chunk), len(chunk), topics)
        elif header[b"op"] == CONNECTION_OP:
            message_type = _parse_fields(data)[b"type"].decode().replace("/", "/msg/")
            topics[header[b"conn"]] = header[b"topic"].decode(), message_type
        elif header[b"op"] == MESSAGE_OP:
            seconds, nanoseconds = struct.unpack("<II", header[b"time"])
            yield *topics[header[b"conn"]], seconds * NS_PER_S + nanoseconds, data


def _read_block(file: BinaryIO, end: int) -> bytes:
    """Read a uint32 length and that many bytes."""
    (length,) = struct.unpack("<I", file.read(4))
    if file.tell() + length > end:
        raise EOFError("a record is truncated")
    return file.read(length)


def _parse_fields(block: bytes) -> dict[bytes, bytes]:
    """Parse a sequence of `name=value` blocks."""
    file, fields = io.BytesIO(block), {}
    while file.tell() < len(block):
        name, _, value = _read_block(file, len(block)).partition(b"=")
        fields[name] = value
    return fields
