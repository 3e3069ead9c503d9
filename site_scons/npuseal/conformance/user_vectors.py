"""A user's own test vectors: .npz files whose arrays are named as the graph's inputs and outputs."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from npuseal.conformance.comparison import compare
from npuseal.conformance.vectors import STANDARD, standard_vectors
from npuseal.data.arrays import parse_npz
from npuseal.errors import InputError, unknown
from npuseal.graph.model import MAX_TENSOR_BYTES, Array, Arrays, Graph, Tensor
from npuseal.graph.oracle import Oracle

MAX_FRAMES = 10_000


@dataclass(frozen=True)
class Vectors:
    """A name, a packed input frame and a packed output frame for each."""

    names: tuple[str, ...]
    inputs: bytes
    expected: bytes

    def first(self, count: int) -> "Vectors":
        inputs, expected = (
            each[: len(each) // (len(self.names) or 1) * count] for each in (self.inputs, self.expected)
        )
        return Vectors(self.names[:count], inputs, expected)


def all_vectors(graph: Graph, folder: str = "", files: Iterable[tuple[str, bytes]] = ()) -> Vectors:
    """The standard vectors, if there is an oracle to answer them, then those of `files`, which are in `folder`."""
    parts = []
    if not graph.is_contract:
        inputs = standard_vectors(graph)
        parts.append(Vectors(STANDARD, inputs, Oracle(graph).stream(inputs)))
    frames = 0
    for name, data in files:
        source = f"{folder}/{name}"
        arrays = read_frames(graph, parse_npz(data, source), source, needs_outputs=graph.is_contract)
        count = len(arrays[graph.inputs[0]])
        frames += count
        if frames > MAX_FRAMES or frames * graph.frame_bytes(graph.inputs + graph.outputs) > MAX_TENSOR_BYTES:
            limits = f"the limits of {MAX_FRAMES:,} frames and {MAX_TENSOR_BYTES:,} bytes"
            raise InputError(f"{source}: it brings the graph's vectors to {frames:,} frames, over {limits}")
        names = (name,) if count == 1 else tuple(f"{name}[{index}]" for index in range(count))
        parts.append(Vectors(names, graph.pack(graph.inputs, arrays), _expected(graph, arrays, source)))
    return Vectors(
        tuple(name for part in parts for name in part.names),
        b"".join(part.inputs for part in parts),
        b"".join(part.expected for part in parts),
    )


def read_frames(graph: Graph, arrays: Arrays, source: str, *, needs_outputs: bool = False) -> dict[str, Array]:
    """Each array with a leading frame axis, equally long."""
    ports = graph.inputs + graph.outputs
    for name in arrays:
        if name not in ports:
            mistake = unknown("input or output", name, ports)
            raise InputError(f"{source}: {mistake.message}", mistake.hint)
    if missing := [name for name in (ports if needs_outputs else graph.inputs) if name not in arrays]:
        hint = "A contract has no oracle, so its vectors hold every output too." if needs_outputs else ""
        raise InputError(f"{source}: expected an array named {missing[0]!r}, found {list(arrays)}", hint)
    frames = {name: _as_frames(graph.by_name[name], array, f"{source}: {name}") for name, array in arrays.items()}
    if len({len(each) for each in frames.values()}) > 1:
        found = ", ".join(f"{len(each):,} in {name}" for name, each in frames.items())
        raise InputError(f"{source}: expected equally many frames in each array, found {found}")
    return frames


def _as_frames(tensor: Tensor, array: Array, source: str) -> Array:
    if array.dtype.name != tensor.dtype:
        hint = f"Save the codes of {tensor.describe()}; no type is changed silently."
        raise InputError(f"{source}: expected {tensor.dtype}, found {array.dtype}", hint)
    if tensor.shape not in {array.shape, array.shape[1:]}:
        expected = f"{list(tensor.shape)}, alone or after a frame axis"
        raise InputError(f"{source}: expected shape {expected}, found {list(array.shape)}")
    if not np.isfinite(array).all():
        raise InputError(f"{source}: expected finite numbers, found NaN or infinity")
    return array.reshape(-1, *tensor.shape)


def _expected(graph: Graph, frames: dict[str, Array], source: str) -> bytes:
    if graph.is_contract:
        return graph.pack(graph.outputs, frames)
    expected = Oracle(graph).stream(graph.pack(graph.inputs, frames))
    given = graph.pack(graph.outputs, graph.unpack(graph.outputs, expected) | frames)
    if not (comparison := compare(graph, expected, given)).passed:
        raise InputError(
            f"{source}: its outputs disagree with the oracle: {comparison.describe()}",
            f"The graph's tolerance is {graph.tolerance}. Correct the graph, or the file.",
        )
    return expected
