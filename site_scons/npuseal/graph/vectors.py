"""The inputs that every graph is qualified on."""

import numpy as np

from npuseal.graph.model import Array, Graph, Tensor

SEED = 0x6E707573
STANDARD = ("zero-point", "minimum", "maximum", "ramp", "xorshift32", "realistic")


def xorshift32(count: int, state: int = SEED) -> Array:
    """The top bytes of Marsaglia's 13-17-5 generator, which the runner's soak mode also uses."""
    octets = bytearray(count)
    for index in range(count):
        state ^= (state << 13) & 0xFFFFFFFF
        state ^= state >> 17
        state ^= (state << 5) & 0xFFFFFFFF
        octets[index] = state >> 24
    return np.frombuffer(octets, np.uint8)


def from_levels(tensor: Tensor, levels: Array) -> Array:
    """Spread the levels 0 to 255 over an integer type's whole range, or over -2 to 2 for a float."""
    if tensor.is_float:
        return ((levels.astype(np.float64) - 128) / 64).astype(tensor.dtype)
    limits = np.iinfo(tensor.dtype)
    return (levels.astype(np.int64) * ((limits.max - limits.min) // 255) + limits.min).astype(tensor.dtype)


def standard_vectors(graph: Graph) -> bytes:
    """One packed input frame for each name in STANDARD."""
    frames = {}
    for number, tensor in enumerate(graph.select(graph.inputs)):
        place = np.arange(tensor.size)
        noise = xorshift32(tensor.size, SEED + number)
        # Like a voiced spectrum: harmonics that fade with frequency, over a little noise.
        voice = 96 + 130 * np.cos(place * 0.37) ** 4 / (1 + 6 * place / tensor.size) + noise // 16
        levels = [np.zeros(tensor.size), np.full(tensor.size, 255), (place + 85 * number) % 256, noise, voice]
        silence = np.full(tensor.size, tensor.zero_point, tensor.dtype)
        frames[tensor.name] = np.stack([silence, *(from_levels(tensor, each.astype(np.uint8)) for each in levels)])
    return graph.pack(graph.inputs, frames)
