"""Frames in files: .npy, .npz or raw, and the pack that records a stream."""

import io
import logging
from collections.abc import Callable
from pathlib import PurePath
from typing import Literal

import numpy as np

from npuseal.bundle import archive
from npuseal.errors import InputError, RefusedError
from npuseal.graph.arrays import format_npz, parse_npy, parse_npz
from npuseal.graph.model import Array, Graph, Tensor
from npuseal.graph.user_vectors import read_frames
from npuseal.schema import Bytes, Model, Sha256, canonical, parse_json, sha256

logger = logging.getLogger(__name__)


def decode_inputs(graph: Graph, data: bytes, source: str, warn: Callable[[str], None] = logger.warning) -> bytes:
    """As the runner takes them. The content decides too, so that a header is never taken for a frame.

    Floats are quantised, and `warn` is told of those that are out of range.
    """
    suffix, size = PurePath(source).suffix.lower(), graph.frame_bytes(graph.inputs)
    if suffix == ".npz":
        arrays = parse_npz(data, source)
    elif suffix == ".npy" or data.startswith(b"\x93NUMPY"):
        arrays = {_only(graph.inputs, source): parse_npy(data, source)}
    elif not data or len(data) % size:
        raise InputError(f"{source}: expected raw frames of {size:,} bytes each, found {len(data):,} bytes")
    else:
        arrays = graph.unpack(graph.inputs, data)
    for x in graph.select(graph.inputs):
        if x.name in arrays and arrays[x.name].dtype.kind == "f" and arrays[x.name].dtype != x.dtype:
            arrays[x.name] = _quantised(x, arrays[x.name].astype(np.float64), f"{source}: {x.name}", warn)
    return graph.pack(graph.inputs, read_frames(graph, arrays, source))


def _quantised(x: Tensor, reals: Array, source: str, warn: Callable[[str], None]) -> Array:
    if not np.isfinite(reals).all():
        raise InputError(f"{source}: expected finite numbers, found NaN or infinity")
    low, high = x.span
    step = 0 if x.is_float else (high - low) / (256 ** np.dtype(x.dtype).itemsize - 1)
    if clipped := np.count_nonzero((reals < low - step / 2) | (reals > high + step / 2)):
        warn(f"{source}: {clipped:,} of {reals.size:,} values are outside {low:g} to {high:g}, and were clipped")
    is_batched = x.shape[:1] == (1,) and reals.shape[1:] == x.shape[1:]  # as in calibration data
    return x.quantise(reals[:, None] if is_batched else reals)


def encode_outputs(graph: Graph, outputs: bytes, name: str, *, as_floats: bool = False) -> bytes:
    suffix, arrays, stream = PurePath(name).suffix.lower(), graph.unpack(graph.outputs, outputs), io.BytesIO()
    if as_floats:
        arrays = {y: graph.by_name[y].dequantise(codes).astype(np.float32) for y, codes in arrays.items()}
    if suffix == ".npy":
        np.save(stream, arrays[_only(graph.outputs, name)])
    elif suffix == ".npz":
        return format_npz(arrays)
    return stream.getvalue() or outputs


def _only(names: tuple[str, ...], source: str) -> str:
    if len(names) > 1:
        raise InputError(
            f"{source}: a .npy file holds one tensor, and there are {len(names)}", "Use .npz, or raw frames."
        )
    return names[0]


class PackManifest(Model):
    format: Literal[1] = 1
    bundle: Sha256
    ran_on: Literal["simulator", "device"]
    inputs: Sha256
    outputs: Sha256


def write_pack(bundle: str, ran_on: Literal["simulator", "device"], inputs: bytes, outputs: bytes) -> bytes:
    manifest = PackManifest(bundle=bundle, ran_on=ran_on, inputs=sha256(inputs), outputs=sha256(outputs))
    return b"".join(archive.pack({"pack.json": canonical(manifest), "inputs.bin": inputs, "outputs.bin": outputs}))


def replay(pack: Bytes, source: str, bundle: str, graph: Graph, inputs: bytes) -> tuple[bytes, PackManifest]:
    """The recorded outputs, if these are the recorded inputs or the first of them."""
    members = archive.unpack(pack, source)
    if list(members) != ["pack.json", "inputs.bin", "outputs.bin"]:
        raise InputError(f"{source}: expected a pack, found another tar", "`stream --pack FILE` writes one.")
    manifest = parse_json(PackManifest, members["pack.json"], f"{source}: pack.json")
    if (manifest.inputs, manifest.outputs) != (sha256(members["inputs.bin"]), sha256(members["outputs.bin"])):
        raise RefusedError(f"{source}: its frames changed after they were recorded")
    if manifest.bundle != bundle:
        raise RefusedError(f"{source}: expected a recording of the bundle {bundle}, found one of {manifest.bundle}")
    size = graph.frame_bytes(graph.inputs)
    for start in range(0, len(inputs), size):
        if members["inputs.bin"][start : start + size] != inputs[start : start + size]:
            raise RefusedError(f"{source}: the input of frame {start // size:,} is not the one that was recorded")
    return bytes(members["outputs.bin"][: len(inputs) // size * graph.frame_bytes(graph.outputs)]), manifest
