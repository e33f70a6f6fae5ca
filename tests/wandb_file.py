"""Reads an offline `.wandb` file: a 7-byte header, then LevelDB-style records in 32 KiB blocks."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
FULL, LAST = 1, 4


def records(path):
    data, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (FULL, LAST):
            yield Record.FromString(pending)
            pending = b""


def files(folder):
    return sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.stat().st_mtime_ns)


def rows(path):
    return [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in r.history.item
        }
        for r in records(path)
        if r.HasField("history")
    ]


def axes(path):
    """The key that each explicitly defined metric is plotted against."""
    return {r.metric.name: r.metric.step_metric for r in records(path) if r.HasField("metric")}


def curve(path, key):
    axis = axes(path)[key]
    return [(row[axis], row[key]) for row in rows(path) if key in row]
