"""A part as the files of a graph's folder."""

import io
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from npuseal import files
from npuseal.errors import InputError
from npuseal.frontends.onnx.part import Part
from npuseal.frontends.yaml.parse import parse_graph
from npuseal.frontends.yaml.render import render
from npuseal.graph.model import Graph, Tensor
from npuseal.project import GRAPH_FILE


def files_of(part: Part, tolerance: int) -> dict[str, bytes]:
    contents = {}
    lines = ["# Imported from an ONNX model.", "inputs:"]
    lines += [f"  {_yaml(name)}: {_tensor(part.tensors[name])}" for name in part.inputs]
    lines += ["constants:"] if part.constants else []
    for number, (name, codes) in enumerate(part.constants.items()):
        file = f"{number:03}-{re.sub(r'[^A-Za-z0-9_.]+', '_', name)[:60]}.npy"
        np.save(stream := io.BytesIO(), codes)
        contents[file] = stream.getvalue()
        lines.append(f"  {_yaml(name)}: {_tensor(part.tensors[name], file=file)}")
    lines.append("nodes:")
    for node in part.nodes:
        lines += [f"  - op: {node.op}", f"    name: {_yaml(node.name)}", f"    inputs: {_yaml(node.inputs)}"]
        lines += [f"    attributes: {_yaml(node.attributes)}"] if node.attributes else []
        lines += ["    outputs:", *(f"      {_yaml(name)}: {_tensor(part.tensors[name])}" for name in node.outputs)]
    lines += [f"outputs: {_yaml(part.outputs)}", f"tolerance: {tolerance}", ""]
    return contents | {GRAPH_FILE: "\n".join(lines).encode()}


def graph_of(name: str, contents: Mapping[str, bytes]) -> Graph:
    """What a build will make of these files."""
    read = contents.__getitem__
    return parse_graph(name, render(read, f"graphs/{name}", GRAPH_FILE, {}), read)


def require_new(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} already exists", "Choose another name, or remove it.")


def write_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # One level down, what a kill leaves behind is not taken for a graph.
    with tempfile.TemporaryDirectory(prefix=".import-", dir=folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        for name, content in contents.items():
            files.write(draft / name, content)
        require_new(folder)
        draft.rename(folder)
    files.sync(folder.parent)


def _tensor(tensor: Tensor, **more: str) -> str:
    scale = tensor.scales[0] if tensor.axis is None else tensor.scales
    fields = {"dtype": tensor.dtype, "shape": tensor.shape, "zero_point": tensor.zero_point, "axis": tensor.axis}
    return _yaml(more | {key: value for key, value in fields.items() if value is not None} | {"scale": scale})


def _yaml(value: object) -> str:
    """Flow style, with nothing in a string that YAML or Jinja would act on. Keys are npuseal's own words."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if isinstance(value, str):
        return '"' + "".join(c if c.isprintable() and c not in '"\\{' else _escape(ord(c)) for c in value) + '"'
    return repr(value)


def _escape(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\U{code:08x}"
