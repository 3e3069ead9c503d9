"""Frames in files: .npy, .npz or raw, and the pack that records a stream."""

import io
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path, PurePath
from typing import BinaryIO, Literal

import numpy as np

from npuseal import files
from npuseal.bundle import archive
from npuseal.conformance.user_vectors import read_frames
from npuseal.data.arrays import format_npz, parse_npz, read_npy
from npuseal.data.folders import Folder
from npuseal.data.samples import NOT_CODES, Input
from npuseal.errors import InputError, RefusedError
from npuseal.execution.spool import Spool, frames_in_chunk
from npuseal.graph.model import Array, Graph, Tensor
from npuseal.graph.state import stream_view
from npuseal.schema import Bytes, Model, Sha256, canonical, parse_json, sha256

logger = logging.getLogger(__name__)

TEXT_SUFFIXES, RAW_SUFFIXES = {".csv", ".tsv", ".txt", ".json"}, {".raw", ".bin"}
# A WAV's header, a byte order mark, or lines of numbers under at most one heading.
NOT_FRAMES = re.compile(
    rb"(?s)RIFF....WAVE|\xef\xbb\xbf[\t\n\r -~]+\Z|(?:[\t -~]*\r?\n)?(?=.*\d[,;\s])[\d\s,;.eE+\[\]-]+\Z"
)


def decode_inputs(graph: Graph, data: bytes, source: str, warn: Callable[[str], None] = logger.warning) -> bytes:
    return b"".join(read_inputs(graph, io.BytesIO(data), source, warn))


def read_inputs(graph: Graph, stream: BinaryIO, source: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    """Chunks of frames, as the runner takes them. Floats are quantised, and `warn` is told of those out of range."""
    clipped: Counter[str] = Counter()
    frames = 0
    for arrays in _arrays(graph, stream, source):
        for x in graph.select(graph.inputs):
            if x.name in arrays and arrays[x.name].dtype.kind == "f" and arrays[x.name].dtype != x.dtype:
                arrays[x.name], outside = _quantised(x, arrays[x.name].astype(np.float64), f"{source}: {x.name}")
                clipped[x.name] += outside
        yield (packed := graph.pack(graph.inputs, read_frames(graph, arrays, source)))
        frames += len(packed) // graph.frame_bytes(graph.inputs)
    for x in graph.select(list(+clipped)):
        found = f"{clipped[x.name]:,} of {frames * x.size:,} values are outside {x.span[0]:g} to {x.span[1]:g}"
        warn(f"{source}: {x.name}: {found}, and were clipped")


def read_media(graph: Graph, path: Path) -> Iterator[bytes]:
    """Frames from a picture, a WAV file or a folder of either, prepared as the bundle says."""
    if not (graph.source and graph.source.preprocess):
        hint = "Build it with preprocess=, or save the frames with numpy.save."
        raise InputError(f"{path}: expected .npy, .npz or raw frames, as the bundle seals no preprocessing", hint)
    view, state = stream_view(graph), [x for x, _ in graph.state]
    inputs = {x.name: Input(x.shape, "float32") for x in graph.select(graph.inputs)}
    for sample in Folder(path, graph.source.preprocess).samples(inputs, state):
        yield view.pack(view.inputs, {name: view.by_name[name].quantise(each)[None] for name, each in sample.items()})


def _arrays(graph: Graph, stream: BinaryIO, source: str) -> Iterator[dict[str, Array]]:
    """The content decides too, so that a header or a text is never taken for frames."""
    suffix, size = PurePath(source).suffix.lower(), graph.frame_bytes(graph.inputs)
    head = stream.read(step := frames_in_chunk(size) * size)
    if suffix == ".npz" or head.startswith(b"PK\3\4"):
        yield _unambiguous(graph, parse_npz(head + stream.read(files.MAX_FILE_BYTES), source), source)
    elif suffix == ".npy" or head.startswith(b"\x93NUMPY"):
        x = graph.by_name[_only(graph.inputs, source)]
        for rows in read_npy(head, stream, source, x.size, frames_in_chunk(size)):
            yield _unambiguous(graph, {x.name: rows}, source)
    elif suffix in TEXT_SUFFIXES or (suffix not in RAW_SUFFIXES and NOT_FRAMES.match(head[:4096])):
        found = "a WAV file" if head.startswith(b"RIFF") else "text"
        hint = "Save the frames with numpy.save, such as those from numpy.loadtxt. Name raw frames .raw."
        raise InputError(f"{source}: expected .npy, .npz or raw frames, found {found}", hint)
    else:
        total = 0
        while head or not total:
            if not head or (total := total + len(head)) % size:
                raise InputError(f"{source}: expected raw frames of {size:,} bytes each, found {total:,} bytes")
            yield graph.unpack(graph.inputs, head)
            head = stream.read(step)


def _unambiguous(graph: Graph, arrays: dict[str, Array], source: str) -> dict[str, Array]:
    """A picture's bytes have the type of codes, and are not what a model that took floats was meant to see."""
    for name in graph.source.float_inputs if graph.source else ():
        if name in arrays and arrays[name].dtype.kind != "f":
            hint = f"{NOT_CODES}\nIf they are already the codes of {graph.by_name[name].describe()}, give --codes."
            raise InputError(f"{source}: {name}: expected floats, found {arrays[name].dtype}", hint)
    return arrays


def _quantised(x: Tensor, reals: Array, source: str) -> tuple[Array, int]:
    """Also returns how many were out of range."""
    if not np.isfinite(reals).all():
        raise InputError(f"{source}: expected finite numbers, found NaN or infinity")
    low, high = x.span
    step = 0 if x.is_float else (high - low) / (256 ** np.dtype(x.dtype).itemsize - 1)
    outside = np.count_nonzero((reals < low - step / 2) | (reals > high + step / 2))
    is_batched = x.shape[:1] == (1,) and reals.shape[1:] == x.shape[1:]  # as in calibration data
    return x.quantise(reals[:, None] if is_batched else reals), int(outside)


def encode_outputs(graph: Graph, outputs: Spool, name: str, *, as_floats: bool = False) -> Iterator[bytes]:
    """A .npz file is made whole, and the others in chunks."""
    suffix, size = PurePath(name).suffix.lower(), graph.frame_bytes(graph.outputs)

    def arrays(chunk: Bytes) -> dict[str, Array]:
        codes = graph.unpack(graph.outputs, chunk)
        return (
            {y: graph.by_name[y].dequantise(each).astype(np.float32) for y, each in codes.items()}
            if as_floats
            else codes
        )

    if suffix == ".npz":
        return iter([format_npz(arrays(outputs.whole()))])
    if suffix in TEXT_SUFFIXES:
        logger.warning("%s gets raw frames, not text. numpy.load reads a name that ends in .npy.", name)
    if suffix != ".npy":
        return outputs.chunks()
    y, header = graph.by_name[_only(graph.outputs, name)], io.BytesIO()
    dtype, shape = np.dtype("float32" if as_floats else y.dtype), (outputs.size // size, *y.shape)
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    rows = (arrays(chunk)[y.name].tobytes() for chunk in outputs.chunks(frames_in_chunk(size) * size))
    return chain([header.getvalue()], rows)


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


def write_pack(bundle: str, ran_on: Literal["simulator", "device"], inputs: Bytes, outputs: Bytes) -> bytes:
    manifest = PackManifest(bundle=bundle, ran_on=ran_on, inputs=sha256(inputs), outputs=sha256(outputs))
    return b"".join(archive.pack({"pack.json": canonical(manifest), "inputs.bin": inputs, "outputs.bin": outputs}))


def replay(pack: Bytes, source: str, bundle: str, graph: Graph, inputs: Bytes) -> tuple[bytes, PackManifest]:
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
