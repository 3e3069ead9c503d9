"""The inner structure: names and tensors, and the counts and indexes that tie sections together."""

import math
import struct

from npuseal.nbg.container import Container, expect, expect_zeros, fault
from npuseal.nbg.layout import (
    COMMANDS,
    FEATURES,
    HAVE_OCB_COUNTER,
    OCB_COUNTER,
    PAIRS,
    POOL,
    V1_09,
    V1_1E,
    V1_14,
    V2_0,
    Kind,
    Type,
)
from npuseal.nbg.model import Quantisation, Tensor

# The section that an operation of each kind has its command in.
RECORDS = COMMANDS | {Kind.SHADER: Type.SHADER_OPERATIONS}  # what an operation's index counts


def read_network_name(file: Container) -> str:
    offset = file.sections[Type.NETWORK].offset if file.version >= V2_0 else 12
    return _name("network", bytes(file.data[offset : offset + 64]))


def read_pool_bytes(file: Container) -> int:
    if file.version >= V2_0:
        return sum(size for (size,) in file.records(Type.MEMORY_POOL, "Q"))
    return int.from_bytes(file.data[POOL : POOL + 4], "little")


def is_simulation_mode(file: Container) -> bool:
    has_the_bit = V1_1E <= file.version < V2_0 and file.product in HAVE_OCB_COUNTER
    return has_the_bit and not file.data[FEATURES] & OCB_COUNTER


def read_layers(file: Container) -> tuple[str, ...]:
    return tuple(_name(f"layer {i}", name) for i, (name,) in enumerate(file.records(Type.LAYERS, "64s")))


def read_tensors(file: Container, kind: Type, label: str) -> tuple[Tensor, ...]:
    max_rank = 4 if file.version == V1_09 else 6
    fields = f"I{max_rank}I3I{8 if file.version >= V2_0 else 12}s64s"
    tensors = []
    for index, record in enumerate(file.records(kind, fields)):
        rank, *dims, data_format, object_type, scheme, parameters, name = record
        what = f"{label} {index}"
        if rank > max_rank:
            raise fault(f"rank of {what}", f"at most {max_rank}", rank)
        quantisation = _quantisation(what, scheme, parameters)
        tensors.append(Tensor(_name(what, name), tuple(dims[:rank]), data_format, object_type, quantisation))
    return tuple(tensors)


def _quantisation(what: str, scheme: int, parameters: bytes) -> Quantisation:
    # The position comes first, the scale and zero point last; v2 saves a word by overlapping them.
    (position,) = struct.unpack("<i", parameters[:4])
    scale, zero_point = struct.unpack("<fi", parameters[-8:])
    if scheme == 0:
        return Quantisation("none")
    if scheme == 1:
        return Quantisation("dynamic_fixed_point", fixed_point_pos=position)
    if scheme != 2:
        raise fault(f"quantisation kind of {what}", "0, 1 or 2", scheme)
    if not math.isfinite(scale):
        raise fault(f"scale of {what}", "a finite number", scale)
    return Quantisation("affine", scale, zero_point)


def _name(what: str, field: bytes) -> str:
    name, terminator, _leftovers = field.partition(b"\0")
    if not terminator or not name.isascii():
        raise fault(f"name of {what}", "ASCII ending in a NUL", repr(name))
    return name.decode("ascii")


def check_counts(file: Container) -> None:
    if file.version >= V2_0:
        expect(f"records in section {Type.NETWORK}", 1, file.count(Type.NETWORK))
        [(inputs, outputs, layers, in_layers, operations)] = file.records(Type.NETWORK, "64x5I")
        operations -= 3  # every compiler seen counts three that it does not write
        expect("operations in all layers", in_layers, sum(n for (n,) in file.records(Type.LAYERS, "68xI")))
    else:
        layers, operations, inputs, outputs = struct.unpack_from("<4I", file.data, 76)
    expect("number of inputs", inputs, file.count(Type.INPUTS))
    expect("number of outputs", outputs, file.count(Type.OUTPUTS))
    expect("number of layers", layers, file.count(Type.LAYERS))
    expect("number of operations", operations, file.count(Type.OPERATIONS))


def check_pairs(file: Container) -> None:
    for table, target in PAIRS.items():
        if (table in file.sections) != (target in file.sections):
            present = table if table in file.sections else target
            raise fault(f"sections {table} and {target}", "both or neither", f"only {present}")
        if table in file.sections:
            _check_table(file, table, target)


def _check_table(file: Container, table: Type, target: Type) -> None:
    data, unused = file.content(target), f"unused bytes of section {target}"
    has_placeholders = file.version <= V1_14
    end = 0
    for index, (offset, size) in enumerate(file.records(table, "II")):
        if has_placeholders and offset == size == 0:
            continue
        if offset < end or offset + size > len(data):
            free = f"a range within bytes {end} to {len(data)} of section {target}"
            raise fault(f"entry {index} of section {table}", free, f"{offset} to {offset + size}")
        expect_zeros(unused, data, end, offset)
        end = offset + size
    expect_zeros(unused, data, end, len(data))


def check_operations(file: Container) -> None:
    def refers(what: str, target: Type, first: int, count: int = 1) -> None:
        # The first index of an empty range is a leftover.
        if count and first + count > file.count(target):
            expected = f"an index below {file.count(target)} into section {target}"
            raise fault(what, expected, first + count - 1)

    first_kind = next((f"kind {kind:#x}" for (kind,) in file.records(Type.OPERATIONS, "I")), "none")
    expect("first operation", f"kind {Kind.START:#x}", first_kind)
    states = Type.COEFFICIENT_TABLE if file.version <= V1_14 else Type.LOAD_STATE_TABLE
    for index, (kind, command, layer, state, *patches) in enumerate(file.records(Type.OPERATIONS, "6I")):
        if kind in RECORDS:
            refers(f"command of operation {index}", RECORDS[kind], command)
        if kind not in {Kind.START, Kind.END}:
            refers(f"layer of operation {index}", Type.LAYERS, layer)
        refers(f"load state of operation {index}", states, state)
        refers(f"patches of operation {index}", Type.PATCHES, *patches)
    for index, (state, *patches) in enumerate(file.records(Type.STARTUP_OPERATIONS, "3I")):
        refers(f"state of start-up operation {index}", Type.STARTUP_TABLE, state)
        refers(f"patches of start-up operation {index}", Type.PATCHES, *patches)
