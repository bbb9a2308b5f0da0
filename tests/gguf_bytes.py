"""Builds GGUF files field by field, so that a test can get any one field wrong."""

import struct
from pathlib import Path

import pytest

FIXTURES = Path(__file__).resolve().parents[2] / "shared" / "fixtures"


def fixture_path(name):
    if not (FIXTURES / name).exists():
        pytest.skip(f"the recorded fixture {name} is not beside the repository")
    return FIXTURES / name


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def uint32(name, value):
    return key(name, 4, struct.pack("<I", value))


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def strings(name, texts):
    return key(name, 9, array(8, len(texts), b"".join(map(string, texts))))


def entry(name, shape=(2, 8), type_id=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), type_id, offset)


def gguf_file(keys=(), entries=(), data=bytes(range(256)), alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", 3, len(entries), len(keys)) + b"".join(keys) + b"".join(entries)
    return header + bytes(-len(header) % alignment) + data


def shard(index, count, names, total, keys=()):
    split = [uint32("split.no", index), uint32("split.count", count), uint32("split.tensors.count", total)]
    return gguf_file([*keys, *split], [entry(name, offset=64 * place) for place, name in enumerate(names)])
