"""The inputs that every graph is qualified on."""

import functools

import numpy as np

from npuseal.graph.model import Array, Graph, Tensor

SEED = 0x6E707573
STANDARD = ("zero-point", "minimum", "maximum", "ramp", "xorshift32", "realistic")


def xorshift32(count: int, state: int = SEED, skip: int = 0) -> Array:
    """The top bytes of Marsaglia's 13-17-5 generator, which the runner's soak mode also uses, after `skip` of them.

    A step is linear in the state's bits, so the states so far give as many again in one jump.
    """
    states = np.array([state], np.uint32)
    for power in (each for each in range((skip + 1).bit_length()) if skip + 1 >> each & 1):
        states = _jumped(states, power)
    while len(states) < count:
        states = np.concatenate([states, _jumped(states[: count - len(states)], len(states).bit_length() - 1)])
    return (states[:count] >> 24).astype(np.uint8)


def _jumped(states: Array, power: int) -> Array:
    """After 2 ** power steps."""
    tables, octets = _jump_tables(power), states.view(np.uint8).reshape(-1, 4)
    return np.asarray(functools.reduce(np.bitwise_xor, (tables[place][octets[:, place]] for place in range(4))))


@functools.cache
def _jump_tables(power: int) -> Array:
    """Where that jump takes each value of each of a state's four bytes."""
    if power:
        return _jumped(_jump_tables(power - 1).ravel(), power - 1).reshape(4, 256)
    states = np.arange(256, dtype=np.uint32) << np.arange(0, 32, 8, dtype=np.uint32)[:, None]
    states ^= states << 13
    states ^= states >> 17
    return states ^ states << 5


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
