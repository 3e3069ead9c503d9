"""Builds small, valid NBGs of every version. Shares no code with the parser, so each checks the other."""

import struct
import zlib
from dataclasses import dataclass

V1_TABLE_ENDS = {
    0x10009: 472,
    0x1000B: 472,
    0x1000C: 496,
    0x1000E: 504,
    0x1000F: 512,
    0x10014: 520,
    0x1001E: 592,
    0x10020: 648,
}
VERSIONS = (*V1_TABLE_ENDS, 0x20000, 0x20005)
FORMATS = {"float32": 0, "float16": 1, "uint8": 2, "int8": 3, "int16": 5, "bfloat16": 7, "int32": 8}
ALIGNMENTS = {24: 64, 19: 256}
LEFTOVER = 0x7FC00000  # as a scale, not a number


@dataclass(frozen=True)
class TensorSpec:
    """Affine if it has a scale, fixed point if it has a position. `dims` are in file order."""

    dims: tuple = (4, 1)
    dtype: str | int = "float16"
    name: str = "tensor"
    scale: float | None = None
    zero_point: int = 0
    fixed_point_pos: int | None = None


ONE_TENSOR = (TensorSpec(),)


def build_nbg(
    *,
    version=0x20000,
    product=0x1000000E,
    inputs=ONE_TENSOR,
    outputs=ONE_TENSOR,
    name="network",
    layers=("Conv", "LUT"),
    weights=b"weights!",
    trailer=b"",
    replace=None,
):
    """`replace` maps a section type to other content, or to None to leave the section out."""
    old = version <= 0x10014
    operations = [
        (0xFFFF, 0xFFFF, 0xFFFF, 0, 0, 1),
        (2, 0, 0, 1, 1, 1),
        (3, 0, 0, 1, 1, 1),
        (1, 0, len(layers) - 1, 1, 1, 1),
        (0xFFFE, 0xFFFF, 0xFFFF, 0, 0xFFFF, 0),
    ]
    operation_size = 28 if version == 0x10014 else 24 if old else 32
    # Type: (record size, the records or the raw bytes).
    sections = {
        1: tensor_records(inputs, version),
        2: tensor_records(outputs, version),
        3: (76, b"".join(name_field(layer) + words(i, 1, i) for i, layer in enumerate(layers))),
        4: (operation_size, b"".join(words(*fields).ljust(operation_size, b"\0") for fields in operations)),
        7: filler(192 if version >= 0x20000 else 128),
        8: filler(192),
        9: filler(8 if version >= 0x1000E else 4),
        10: filler(40 if 0x10014 <= version < 0x20000 else 28, count=2),
        23: (8, words(0, 4, 8, len(weights)) + (words(0, 0) if old else b"")),
        24: (1, b"bias\0\0\0\0" + weights),
    }
    if version >= 0x1000C:
        sections |= {13: (12, words(0, 0, 1)), 14: (8, words(0, 4)), 15: (1, b"boot")}
    if not old:
        sections |= {25: (8, words(0, 4)), 19: (1, b"code"), 26: (8, words(0, 4)), 20: (1, b"dyna")}
        sections |= {27: (8, words(0, 4, 4, 4)), 21: (1, b"loadload")}
    if version < 0x20000:
        header = name_field(name) + words(len(layers), len(operations), len(inputs), len(outputs), 1 << 5)
        return v1_file(version, product, header, replaced(sections, replace), trailer)
    counts = words(len(inputs), len(outputs), len(layers), len(layers), len(operations) + 3, 1)
    sections = {35: (220, (name_field(name) + counts).ljust(220, b"\1")), 38: filler(4)} | sections
    final = replaced(sections, replace)
    crcs = b"".join(words(kind, zlib.crc32(final[kind][1])) for kind in (7, 8, 24, 19, 21) if kind in final)
    return v2_file(version, product, replaced(sections | {40: (8, crcs)}, replace))


def words(*values):
    return struct.pack(f"<{len(values)}I", *values)


def name_field(name):
    return (name.encode() + b"\0").ljust(64, b"\xaa")  # real files have leftovers after the NUL too


def filler(record_size, count=1):
    return record_size, b"\x5a" * record_size * count


def replaced(sections, replace):
    changes = {kind: (sections.get(kind, (1,))[0], content) for kind, content in (replace or {}).items()}
    return {kind: section for kind, section in (sections | changes).items() if section[1] is not None}


def tensor_records(tensors, version):
    size = 112 if version >= 0x20000 else 108 if version == 0x10009 else 116
    return size, b"".join(tensor_record(tensor, version) for tensor in tensors)


def tensor_record(tensor, version):
    kind, position, scale = 0, words(LEFTOVER), words(LEFTOVER)
    if tensor.fixed_point_pos is not None:
        kind, position = 1, struct.pack("<i", tensor.fixed_point_pos)
    if tensor.scale is not None:
        kind, scale = 2, struct.pack("<f", tensor.scale)
    shared = position if kind == 1 else scale
    dims = (*tensor.dims, 1, 1, 1, 1, 1, 1)[: 4 if version == 0x10009 else 6]
    return (
        words(len(tensor.dims), *dims, FORMATS.get(tensor.dtype, tensor.dtype), 0, kind)
        + (shared if version >= 0x20000 else position + scale)
        + struct.pack("<i", tensor.zero_point)
        + name_field(tensor.name)
    )


def v1_file(version, product, header, sections, trailer):
    data = bytearray((b"VPMN" + words(version, product) + header).ljust(376, b"\0"))
    data += words(0xDEAD, 0) * ((V1_TABLE_ENDS[version] - 376) // 8)
    for kind, (_, content) in sections.items():
        data += bytes(-len(data) % ALIGNMENTS.get(kind, 1))
        slot = {23: 5, 24: 6}.get(kind, kind) if version <= 0x10014 else kind
        struct.pack_into("<II", data, 376 + 8 * (slot - 1), len(data), len(content))
        data += content
    data += trailer
    if version >= 0x1001E:
        data[108:112] = words(zlib.crc32(data))
    return bytes(data)


def v2_file(version, product, sections):
    header = b"VPMN" + words(version, product, 0, 0, 0, 48, 12, 1, 0, 0, 0, 60, 44, len(sections))
    data = bytearray(header + bytes(44 * len(sections)))
    contents = b""
    for index, (kind, (record_size, content)) in enumerate(sections.items()):
        alignment = ALIGNMENTS.get(kind, 0)
        data += bytes(-len(data) % (alignment or 1))
        entry = (kind, len(data), len(content), 0, alignment, record_size)
        struct.pack_into("<IQQQII", data, 60 + 44 * index, *entry)
        data += content
        if kind == 40:
            contents += b"".join(content[i : i + 4] + bytes(4) for i in range(0, len(content), 8))
        else:
            contents += content
    struct.pack_into("<Q", data, 16, len(data))
    data[12:16] = words(zlib.crc32(contents if version == 0x20000 else data))
    return bytes(data)
