"""Frames in files: .npy, .npz or raw, and the pack that records a stream."""

import io
from pathlib import PurePath
from typing import Literal

import numpy as np

from npuseal.bundle import archive
from npuseal.errors import InputError, RefusedError
from npuseal.graph.arrays import format_npz, parse_npy, parse_npz
from npuseal.graph.model import Graph
from npuseal.graph.user_vectors import read_frames
from npuseal.schema import Bytes, Model, Sha256, canonical, parse_json, sha256


def decode_inputs(graph: Graph, data: bytes, source: str) -> bytes:
    """As the runner takes them. The content decides too, so that a header is never taken for a frame."""
    suffix, size = PurePath(source).suffix.lower(), graph.frame_bytes(graph.inputs)
    if suffix == ".npz":
        arrays = parse_npz(data, source)
    elif suffix == ".npy" or data.startswith(b"\x93NUMPY"):
        arrays = {_only(graph.inputs, source): parse_npy(data, source)}
    elif not data or len(data) % size:
        raise InputError(f"{source}: expected raw frames of {size:,} bytes each, found {len(data):,} bytes")
    else:
        arrays = graph.unpack(graph.inputs, data)
    return graph.pack(graph.inputs, read_frames(graph, arrays, source))


def encode_outputs(graph: Graph, outputs: bytes, name: str) -> bytes:
    suffix, arrays, stream = PurePath(name).suffix.lower(), graph.unpack(graph.outputs, outputs), io.BytesIO()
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
