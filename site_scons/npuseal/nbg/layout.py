"""The numbers of the format: versions, section types and record sizes."""

from enum import IntEnum

# The versions at which something changed.
V1_09, V1_0E, V1_0F, V1_14, V1_1E, V1_20 = 0x10009, 0x1000E, 0x1000F, 0x10014, 0x1001E, 0x10020
V2_0, V2_5 = 0x20000, 0x20005

# The length of the section table in each known version of the v1 container.
V1_SLOTS = {V1_09: 12, 0x1000B: 12, 0x1000C: 15, V1_0E: 16, V1_0F: 17, V1_14: 18, V1_1E: 27, V1_20: 34}
VERSIONS = (*V1_SLOTS, V2_0, V2_5)

# In a v1 header.
FEATURES, CRC, POOL = 92, 108, 348
# A bit of the features' first word. These products have it, and the simulator hides it unless it is in export mode.
OCB_COUNTER, HAVE_OCB_COUNTER = 1 << 1, (0x15, 0x88, 0x99, 0x9F, 0xB9, 0x10000016, 0x1000003B)


class Type(IntEnum):
    """The section types whose meaning is known. Any other is kept as opaque bytes."""

    INPUTS = 1
    OUTPUTS = 2
    LAYERS = 3
    OPERATIONS = 4
    NN_COMMANDS = 7
    TP_COMMANDS = 8
    SHADER_OPERATIONS = 9
    PATCHES = 10
    STARTUP_OPERATIONS = 13
    STARTUP_TABLE = 14
    STARTUP_DATA = 15
    SHADER_CODE = 19
    DYNAIO_DATA = 20
    LOAD_STATES = 21
    COEFFICIENT_TABLE = 23
    COEFFICIENTS = 24
    SHADER_TABLE = 25
    DYNAIO_TABLE = 26
    LOAD_STATE_TABLE = 27
    NETWORK = 35
    MEMORY_POOL = 37
    SRAM = 38
    CHECKSUMS = 40


class Kind(IntEnum):
    """Of an operation."""

    SHADER = 1
    NN = 2
    TP = 3
    NN_6, NN_7, NN_8 = 6, 7, 8  # on the newest chips; the A733's stream processor is 6
    END = 0xFFFE
    START = 0xFFFF


# Where each engine's commands are.
COMMANDS: dict[int, Type] = {Kind.TP: Type.TP_COMMANDS}
COMMANDS |= dict.fromkeys((Kind.NN, Kind.NN_6, Kind.NN_7, Kind.NN_8), Type.NN_COMMANDS)


class Source(IntEnum):
    """What the address in a patched word belongs to."""

    COMMAND = 0  # the operation's own command, or its shader's code
    INPUT = 1
    OUTPUT = 2
    POOL = 3
    AXI_SRAM = 4
    COEFFICIENTS = 5
    READ_BUFFER = 6
    WRITTEN_BUFFER = 7
    VIP_SRAM = 8


# Each table of (offset, size), and the section that it points into.
PAIRS = {
    Type.STARTUP_TABLE: Type.STARTUP_DATA,
    Type.COEFFICIENT_TABLE: Type.COEFFICIENTS,
    Type.SHADER_TABLE: Type.SHADER_CODE,
    Type.DYNAIO_TABLE: Type.DYNAIO_DATA,
    Type.LOAD_STATE_TABLE: Type.LOAD_STATES,
}


def record_sizes(version: int) -> dict[int, int]:
    """Record sizes by section type. Those of engine commands depend on the product: the file gives them."""
    tensor = 112 if version >= V2_0 else 108 if version == V1_09 else 116
    return {
        Type.INPUTS: tensor,
        Type.OUTPUTS: tensor,
        Type.LAYERS: 76,
        Type.OPERATIONS: 32 if version >= V1_1E else 28 if version == V1_14 else 24,
        Type.SHADER_OPERATIONS: 8 if version >= V1_0E else 4,
        Type.PATCHES: 40 if V1_14 <= version < V2_0 else 28,
        Type.STARTUP_OPERATIONS: 12,
        Type.NETWORK: 220,
        Type.MEMORY_POOL: 8,
        Type.SRAM: 4,
        Type.CHECKSUMS: 8,
        **dict.fromkeys(PAIRS, 8),
        **dict.fromkeys(PAIRS.values(), 1),
    }
